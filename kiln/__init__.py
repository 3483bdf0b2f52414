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
        from kiln.base import errors, installation

        try:
            if name in ("compile", "LocalJob"):
                installation.require_compiler(f"kiln.{name}", "kiln.Client compiles on a server. ")
            elif name in ("autoload", "load"):
                installation.require_onnxruntime(f"kiln.{name}")
        except errors.KilnError as lack:
            return _raising_when_called(name, lack)
        return getattr(import_module(f"kiln.{_MODULES[name]}"), name)

    def _raising_when_called(name: str, lack: Exception) -> type:
        """Importing the name still works, as do `help(kiln)` and `isinstance(job, kiln.LocalJob)`."""

        def refuse(*arguments: object, **named: object) -> None:
            raise lack

        return type(name, (), {"__new__": refuse, "__doc__": str(lack)})

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
