"""What this installation of Kiln has. onnx-kiln is all of it, and onnx-kiln-client lacks the compiler."""

import hashlib
from base64 import urlsafe_b64encode
from contextlib import suppress
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

from kiln.base.errors import InvalidRequestError

WHOLE, CLIENT = "onnx-kiln", "onnx-kiln-client"

_COMPILER = Path(__file__).parents[1] / "compiler" / "__init__.py"


def kiln_version() -> str:
    return next(iter(_versions().values()), "unknown")


def require_compiler(user: str, otherwise: str = "") -> None:
    """`user` is the command or function that needs it, and `otherwise` a way to do without."""
    if not _COMPILER.is_file():
        raise InvalidRequestError(
            f"{user} needs Kiln's compiler, which {CLIENT} lacks. {otherwise}To get it, run `pip install .` "
            "in Kiln's repository, on Linux with Python 3.11 or later. That installs ONNX Runtime's CPU "
            "build, so use another environment if this one has onnxruntime-gpu."
        )
    if len(set((versions := _versions()).values())) > 1 and _is_overwritten(WHOLE):
        raise InvalidRequestError(
            f"{CLIENT} {versions[CLIENT]} has replaced a part of {WHOLE} {versions[WHOLE]}. "
            f"Run `pip uninstall {WHOLE} {CLIENT}`, and install one of them again."
        )


def require_onnxruntime(user: str) -> None:
    if not find_spec("onnxruntime"):
        raise InvalidRequestError(
            f"{user} needs ONNX Runtime. Run `pip install onnxruntime`, or for an NVIDIA GPU "
            "`pip install onnxruntime-gpu`."
        )


def _versions() -> dict[str, str]:
    versions = {}
    for name in (WHOLE, CLIENT):
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions


def _is_overwritten(distribution: str) -> bool:
    for file in metadata.files(distribution) or ():
        if file.hash and file.parts[0] == "kiln":
            digest = hashlib.new(file.hash.mode, file.read_binary()).digest()
            if urlsafe_b64encode(digest).decode().rstrip("=") != file.hash.value:
                return True
    return False
