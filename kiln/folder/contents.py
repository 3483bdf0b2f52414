"""The files of a caller's folder that may be compiled or copied, and why each other one may not."""

import os
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path

from kiln import artifact
from kiln.base.errors import InvalidModelError, InvalidRequestError, LimitExceededError
from kiln.folder.index import INDEX_FILE
from kiln.spec.external_data import is_own_file

MAX_FILES = 10_000

HIDDEN, COMPILED = "hidden", "from an earlier compile"


@dataclass(frozen=True)
class Contents:
    """Paths are from `root`. One in `not_copied` may be a whole folder."""

    root: Path
    files: list[str] = field(default_factory=list)
    not_copied: dict[str, str] = field(default_factory=dict)  # with the reason


def read_contents(root: Path, output: Path | None) -> Contents:
    if (root / INDEX_FILE).exists():
        raise InvalidModelError(f"{root} is compiled already. Give the original folder.")
    if output and output.exists() and output.samefile(root):
        raise InvalidRequestError(
            "The compiled folder cannot replace the original. Name another for the output."
        )
    walk, contents = _Walk(_real(root), output and _real(output)), Contents(root)
    pending, folders = [root], 0
    while pending:
        for path in sorted(pending.pop().iterdir()):
            name = path.relative_to(root).as_posix()
            if reason := walk.reason_against(path):
                contents.not_copied[name] = reason
            elif path.is_dir():
                pending.append(path)
                folders += 1
            else:
                contents.files.append(name)
            if max(len(contents.files), folders) > MAX_FILES:
                raise LimitExceededError(f"{root} has over {MAX_FILES:,} files. Give the model's own folder.")
    contents.files.sort()
    return contents


class _Walk:
    """A link is judged by what it leads to. The paths that this keeps are real ones."""

    def __init__(self, root: Path, output: Path | None) -> None:
        self._root = root
        self._output = output if output and output.is_relative_to(root) else None
        self._compiled = _artifact_files(root)

    def reason_against(self, path: Path) -> str | None:
        real = _real(path)
        if path.name.startswith("."):
            return HIDDEN
        if not os.path.exists(path):
            return "a link that leads nowhere" if path.is_symlink() else "cannot be read"
        if not real.is_relative_to(self._root):
            is_blob = path.is_file() and is_own_file(path, self._root)
            return None if is_blob else "a link that leads outside the folder"
        if real == self._output:
            _require_no_original(path)
        for each in (real, *real.parents)[: len(real.relative_to(self._root).parts)]:
            if reason := self._reason_against_all_in(each, is_model=path.suffix == ".onnx"):
                return reason
        if path.is_dir():
            return self._reason_against_folder(path, real)
        if real in self._compiled:
            return COMPILED
        return None if path.is_file() else "not a plain file"

    def _reason_against_all_in(self, real: Path, *, is_model: bool) -> str | None:
        if real.name.startswith(".") and not is_model:  # git-annex and DVC keep models in hidden folders.
            return "a link to something hidden"
        if real == self._output:
            return "the output"
        if os.path.exists(real / INDEX_FILE):
            return COMPILED
        if os.path.isdir(real / "blobs") and (real.name == "kiln-data" or os.path.exists(real / "jobs.db")):
            return "a Kiln service's data"
        return None

    def _reason_against_folder(self, path: Path, real: Path) -> str | None:
        if not os.access(path, os.R_OK | os.X_OK):
            return "cannot be read"
        if real != _real(path.parent) / path.name and self._leads_back(real, _real(path.parent)):
            return "a link in a circle of folders"
        if not os.listdir(path):
            return "empty"
        if artifact.is_half_replaced(real):
            return COMPILED
        self._compiled |= _artifact_files(real)
        return COMPILED if _holds_only(real, self._compiled) else None

    def _leads_back(self, target: Path, start: Path) -> bool:
        """Whether following the links under `target` ever comes to `start` again."""
        pending, seen = [target], {target}
        while pending:
            if start.is_relative_to(folder := pending.pop()):
                return True
            inner = {_real(Path(parent, name)) for parent, names, _ in os.walk(folder) for name in names}
            linked = {each for each in inner - seen if not each.is_relative_to(folder)}
            pending += (each for each in linked if each.is_relative_to(self._root))
            seen |= linked
        return False


def _artifact_files(folder: Path) -> set[Path]:
    """An original may lie beside an artifact, or have taken the place of one of its files."""
    files = set()
    for manifest in artifact.manifests_in(folder):
        files.add(artifact.Artifact(folder, manifest.name) / artifact.MANIFEST_FILE)
        files |= {
            folder / name for name, each in manifest.files.items() if artifact.holds(folder, name, [each])
        }
    return files


def _holds_only(folder: Path, files: Collection[Path]) -> bool:
    inside = [] if folder.is_symlink() or not os.access(folder, os.R_OK) else list(folder.iterdir())
    return bool(inside) and all(
        each in files or (os.path.isdir(each) and _holds_only(each, files)) for each in inside
    )


def _require_no_original(output: Path) -> None:
    """Leaving the output out must not leave out models that were meant."""
    if os.path.exists(output / INDEX_FILE) or artifact.is_half_replaced(output):
        return
    compiled: set[Path] = set()
    for parent, folders, names in os.walk(output):
        folders[:] = [name for name in folders if not name.startswith(".")]
        compiled |= _artifact_files(Path(parent))
        if model := min(
            {Path(parent, name) for name in names if name.endswith(".onnx")} - compiled, default=None
        ):
            raise InvalidRequestError(
                f"The output is part of the original folder, and holds {model}. Name another for the output."
            )


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))
