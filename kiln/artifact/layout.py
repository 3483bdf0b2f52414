"""The names of an artifact's files, and how to find the artifacts in a folder."""

from dataclasses import dataclass
from pathlib import Path

from kiln.base.errors import ArtifactError, quote

DEFAULT_NAME = "model"

# The files of an artifact of the default name.
MODEL_FILE = "model.onnx"
DATA_FILE = "model.onnx.data"
LIBRARY_FILE = "kernels.so"
TVM_MODULE_FILE = "module.so"
MANIFEST_FILE = "manifest.json"
REPORT_FILE = "report.json"
TRITON_FILE = "config.pbtxt"
HOOK_FILE = "kiln_autoload.py"  # The artifacts in a folder share it.


def named(file: str, name: str | None) -> str:
    """What the default artifact's file is called in one of this name. hook.py knows this too."""
    if name in (None, DEFAULT_NAME) or file == HOOK_FILE:
        return file
    return f"{name}{file.removeprefix(DEFAULT_NAME)}" if file in (MODEL_FILE, DATA_FILE) else f"{name}.{file}"


@dataclass(frozen=True, order=True)
class Artifact:
    """Where an unpacked artifact is, or will be."""

    directory: Path
    name: str = DEFAULT_NAME

    def __truediv__(self, file: str) -> Path:
        return self.directory / named(file, self.name)


def artifacts_in(directory: Path) -> list[Artifact]:
    """Those directly in the folder: each a manifest beside its library."""
    suffix = f".{MANIFEST_FILE}"
    names = {DEFAULT_NAME, *(path.name.removesuffix(suffix) for path in directory.glob(f"*{suffix}"))}
    found = (Artifact(directory, name) for name in sorted(names))
    return [each for each in found if (each / MANIFEST_FILE).is_file() and (each / LIBRARY_FILE).is_file()]


def locate(path: Path) -> Artifact:
    """The artifact that `path` is the model of, or the only one in that folder."""
    if path.is_file() and path.suffix == ".onnx":
        return Artifact(path.parent, path.stem)
    found = artifacts_in(path)
    if len(found) > 1 and not (path / MANIFEST_FILE).is_file():
        models = quote([(each / MODEL_FILE).name for each in found], 300)
        raise ArtifactError(f"{path} holds several artifacts. Give the path of one's model: {models}.")
    return found[0] if len(found) == 1 else Artifact(path)
