"""Gives every onnxruntime.InferenceSession on a Kiln artifact's model that artifact's library.

Each artifact carries this file as kiln_autoload.py. It needs only ONNX Runtime. Copy it beside your program,
and before the model is opened:

    import kiln_autoload
"""

import functools
import json
import os
from pathlib import Path
from typing import Any

import onnxruntime
from onnxruntime.capi import _pybind_state

_MARK = "_loads_kiln_artifacts"
# An ONNX model of IR 7 and opset 13, in which Identity turns a float x into y.
_SMALLEST_MODEL = bytes.fromhex(
    "08073a2b0a100a017812017922084964656e746974791201675a090a017812040a02080162090a017912040a0208014202100d"
)


def autoload() -> None:
    """From now on, a session on the path of an artifact's model gets its library.

    Calling it again does nothing.
    """
    original = onnxruntime.InferenceSession.__init__
    if getattr(original, _MARK, False):
        return

    @functools.wraps(original)
    def with_library(
        self: Any, path_or_bytes: Any, sess_options: Any = None, *more: Any, **named: Any
    ) -> None:
        if isinstance(path_or_bytes, (str, os.PathLike)) and (library := _library_of(Path(path_or_bytes))):
            sess_options = _copy(sess_options) if sess_options else onnxruntime.SessionOptions()
            sess_options.register_custom_ops_library(str(library.absolute()))
        original(self, path_or_bytes, sess_options, *more, **named)

    setattr(with_library, _MARK, True)
    # On the class itself, so that it holds under every name that the class was imported by, and in
    # subclasses.
    onnxruntime.InferenceSession.__init__ = with_library


def _library_of(model: Path) -> "Path | None":
    """A hub's cache holds a whole folder as links, and a deployment may link to a model alone."""
    for path in (model, Path(os.path.realpath(model))):
        prefix = "" if path.stem == "model" else f"{path.stem}."
        try:
            files = json.loads((path.parent / f"{prefix}manifest.json").read_bytes())["files"]
            if path.name in files and f"{prefix}kernels.so" in files:
                return path.parent / f"{prefix}kernels.so"
        except (OSError, ValueError, KeyError, TypeError):
            continue
    return None


def _copy(options: Any) -> Any:
    """Every setting, but no library.

    ONNX Runtime has no call for this, but a session hands back such a copy.
    """
    return _pybind_state.InferenceSession(options, _SMALLEST_MODEL, False, False).session_options


if __name__ != "kiln.artifact.hook":
    autoload()
