"""The names of an artifact's files, and how to find the artifacts in a folder."""

import json
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from kiln.artifact.journal import require_whole
from kiln.base.errors import ArtifactError, quote
from kiln.target.record import LINUX, WINDOWS

DEFAULT_NAME = "model"

# The files of an artifact of the default name.
MODEL_FILE = "model.onnx"
DATA_FILE = "model.onnx.data"
LIBRARY_FILE = "kernels.so"  # Every artifact has it, as the checks run on it.
LIBRARY_FILES = {LINUX: LIBRARY_FILE, WINDOWS: "kernels.dll"}
TVM_MODULE_FILE = "module.so"
MANIFEST_FILE = "manifest.json"
REPORT_FILE = "report.json"
TRITON_FILE = "config.pbtxt"
HOOK_FILE = "kiln_autoload.py"
NATIVE_HOOK_FILE = "kiln_autoload.so"

SHARED_FILES = (HOOK_FILE, NATIVE_HOOK_FILE)  # The artifacts in a folder have one of each between them.
LOOSE_FILES = (MANIFEST_FILE, REPORT_FILE, TRITON_FILE, *SHARED_FILES)  # No other file goes by their names.
USUAL_FILES = (MODEL_FILE, DATA_FILE, LIBRARY_FILE, *LOOSE_FILES)

_LAST_RESORT = ".kiln"


def named(file: str, name: str | None) -> str:
    """What the default artifact's file is usually called in one of this name."""
    if name in (None, DEFAULT_NAME) or file in SHARED_FILES:
        return file
    return f"{name}{file.removeprefix(DEFAULT_NAME)}" if file in (MODEL_FILE, DATA_FILE) else f"{name}.{file}"


def names_for(file: str, name: str) -> list[str]:
    """The usual name, and then those for a compiled folder whose original has a file of that name."""
    names = [named(file, name)]
    if file not in (MODEL_FILE, DATA_FILE):
        names.append(f"{name}.{file}")
    if file in LOOSE_FILES:
        names.append(f"{name}{_LAST_RESORT}.{file}")
    return list(dict.fromkeys(names))


def unnamed(file: str, name: str) -> str:
    """The reverse of `names_for`."""
    usual = (each for each in USUAL_FILES if file in names_for(each, name))
    return next(usual, file.removeprefix(f"{name}."))


@dataclass(frozen=True, order=True)
class Artifact:
    """Where an unpacked artifact is, or will be."""

    directory: Path
    name: str = DEFAULT_NAME

    def __truediv__(self, file: str) -> Path:
        listed, names = self._listed(), names_for(file, self.name)
        return self.directory / next((each for each in names if each in listed), names[0])

    def _listed(self) -> set[str]:
        """Its files and folders, if a manifest of its own is there."""
        for manifest in (self.directory / each for each in names_for(MANIFEST_FILE, self.name)):
            with suppress(OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
                document = json.loads(manifest.read_bytes()) if manifest.is_file() else {}
                is_kilns = {"format_version", "requires"} <= document.keys()
                if is_kilns and document.get("name", DEFAULT_NAME) == self.name:
                    return {manifest.name, *(file.partition("/")[0] for file in document["files"])}
        return set()


def artifacts_in(directory: Path) -> list[Artifact]:
    """Those directly in the folder: each a manifest beside a library."""
    suffix = f".{MANIFEST_FILE}"
    names = {DEFAULT_NAME, *(path.name.removesuffix(suffix) for path in directory.glob(f"*{suffix}"))}
    names |= {name.removesuffix(_LAST_RESORT) for name in names}
    return [
        each
        for each in (Artifact(directory, name) for name in sorted(names))
        if os.path.isfile(each / MANIFEST_FILE)
        and any(os.path.isfile(each / file) for file in LIBRARY_FILES.values())
    ]


def locate(path: Path) -> Artifact:
    """The artifact that `path` is the model of, or the only one in that folder."""
    require_whole(path)
    if path.is_file() and path.suffix == ".onnx":
        return Artifact(path.parent, path.stem)
    found = artifacts_in(path)
    if len(found) > 1 and Artifact(path) not in found:
        models = quote([(each / MODEL_FILE).name for each in found], 300)
        raise ArtifactError(f"{path} holds several artifacts. Give the path of one's model: {models}.")
    return found[0] if len(found) == 1 else Artifact(path)
