"""Gives every onnxruntime.InferenceSession on a Kiln artifact's model that artifact's library.

Each artifact carries this file as kiln_autoload.py. It needs only ONNX Runtime. Copy it beside your program,
and before the model is opened:

    import kiln_autoload
"""

import functools
import os
import re
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import onnxruntime
from onnxruntime.capi import _pybind_state

SYSTEM = {"win32": "windows", "darwin": "macOS"}.get(sys.platform, sys.platform)

_MARK = "_loads_kiln_artifacts"
_LIBRARIES = {"linux": "kernels.so", "windows": "kernels.dll"}
_COPY_PREFIX = "kiln-copy-"
_DOMAIN = re.compile(rb"ai\.kiln\.[0-9a-f]{20}")
_OPSET_IMPORT, _NUMBER, _SIZED = 8, 0, 2  # a field of ModelProto, and two of protobuf's wire types
# An ONNX model of IR 7 and opset 13, in which Identity turns a float x into y.
_SMALLEST_MODEL = bytes.fromhex(
    "08073a2b0a100a017812017922084964656e746974791201675a090a017812040a02080162090a017912040a0208014202100d"
)


def autoload() -> None:
    """From now on, a session on the path of an artifact's model gets the library that has its ops.

    Calling it again does nothing.
    """
    original = onnxruntime.InferenceSession.__init__
    if getattr(original, _MARK, False):
        return

    @functools.wraps(original)
    def with_library(
        self: Any, path_or_bytes: Any, sess_options: Any = None, *more: Any, **named: Any
    ) -> None:
        model = Path(path_or_bytes) if isinstance(path_or_bytes, (str, os.PathLike)) else None
        if library := model and _library_of(model, SYSTEM):
            sess_options = _copy(sess_options) if sess_options else onnxruntime.SessionOptions()
            register_anew(sess_options, *library)
        try:
            original(self, path_or_bytes, sess_options, *more, **named)
        except Exception as error:  # Not before, as the caller's options may bring a library.
            if model and not library and SYSTEM != "linux" and _library_of(model, "linux"):
                raise RuntimeError(no_library_message(model)) from error
            raise

    setattr(with_library, _MARK, True)
    # On the class itself, so that it holds under every name that the class was imported by, and in
    # subclasses.
    onnxruntime.InferenceSession.__init__ = with_library


def register_anew(options: Any, library: Path, code: bytes) -> None:
    """A loader answers a name or a file that it knows with the code that it loaded then.

    So this loads a copy of the library's `code`, which also leaves the original free to be replaced.
    """
    try:
        with _copied(code) as copy:
            options.register_custom_ops_library(copy)
    except Exception:  # ONNX Runtime's errors share no narrower base.
        if SYSTEM == "windows":
            raise
        # A temporary folder may forbid execution. That does not bind the target of a link.
        with tempfile.TemporaryDirectory(prefix="kiln-") as folder:
            Path(folder, library.name).symlink_to(library.absolute())
            options.register_custom_ops_library(os.path.join(folder, library.name))


@contextmanager
def _copied(code: bytes) -> Iterator[str]:
    """Windows deletes no file that is open or loaded. So there, each call clears away the earlier copies."""
    suffix = f".{_LIBRARIES[SYSTEM]}"
    descriptor, path = tempfile.mkstemp(suffix, _COPY_PREFIX)
    try:
        # Windows loads no file that is open for writing. The reader keeps others from clearing it away.
        with open(descriptor, "wb") as writer, open(path, "rb"):
            writer.write(code)
            writer.close()
            yield path
    finally:
        earlier = Path(path).parent.glob(f"{_COPY_PREFIX}*{suffix}") if SYSTEM == "windows" else ()
        for each in (Path(path), *earlier):
            with suppress(OSError):
                each.unlink()


def no_library_message(model: Path) -> str:
    advice = f'Compile it with the option os at "{SYSTEM}".' if SYSTEM in _LIBRARIES else "Run it on Linux."
    return f"The artifact of {model} has no library for this system ({SYSTEM}). {advice}"


def needs_library(model: Path) -> bool:
    return _kiln_domain(model) is not None


def _library_of(model: Path, system: str) -> "tuple[Path, bytes] | None":
    """A hub's cache holds a whole folder as links, and a deployment may link to a model alone."""
    if not (file := _LIBRARIES.get(system)):
        return None
    folders = (model.parent, Path(os.path.realpath(model)).parent)
    beside = [path for folder in folders for path in sorted(folder.glob(f"*{file}")) if path.is_file()]
    if not (beside and model.is_file() and (domain := _kiln_domain(model))):
        return None
    beside.sort(key=lambda path: path.name != f"{model.stem}.{file}")
    return next(((path, code) for path in beside if domain in (code := path.read_bytes())), None)


def _kiln_domain(model: Path) -> "bytes | None":
    """From the model's opset imports. It steps over the other fields, so no weight is read."""
    with model.open("rb") as file:
        while (key := _varint(file)) and key & 7 in (_NUMBER, _SIZED):
            size = _varint(file)
            if key >> 3 == _OPSET_IMPORT and (found := _DOMAIN.search(file.read(min(size, 1024)))):
                return found[0]
            if key >> 3 != _OPSET_IMPORT and key & 7 == _SIZED:
                file.seek(min(size, 1 << 31), os.SEEK_CUR)
    return None


def _varint(file: BinaryIO) -> int:
    """0 at the end of the file."""
    value = 0
    for shift in range(0, 70, 7):
        byte = ord(file.read(1) or b"\0")
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            break
    return value


def _copy(options: Any) -> Any:
    """Every setting, but no library.

    ONNX Runtime has no call for this, but a session hands back such a copy.
    """
    return _pybind_state.InferenceSession(options, _SMALLEST_MODEL, False, False).session_options


if __name__ != "kiln.artifact.hook":
    autoload()
