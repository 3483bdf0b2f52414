"""Kiln compiles ONNX models with TVM into artifacts that stock ONNX Runtime loads.

Each name is imported when it is first used, so that the `kiln` command starts quickly.
"""

from importlib import import_module
from typing import TYPE_CHECKING

__all__ = ["Client", "FolderJob", "Job", "KilnError", "LocalJob", "Report", "autoload", "compile", "load"]

if TYPE_CHECKING:
    from kiln.artifact.hook import autoload
    from kiln.artifact.loading import load
    from kiln.base.errors import KilnError
    from kiln.client import Client, Job
    from kiln.folder import FolderJob
    from kiln.runner.local import LocalJob, compile
    from kiln.spec.report import Report
else:
    _MODULES = {
        "Client": "client",
        "FolderJob": "folder",
        "Job": "client",
        "KilnError": "base.errors",
        "LocalJob": "runner.local",
        "Report": "spec.report",
        "autoload": "artifact.hook",
        "compile": "runner.local",
        "load": "artifact.loading",
    }

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module 'kiln' has no attribute {name!r}")
        return getattr(import_module(f"kiln.{_MODULES[name]}"), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
