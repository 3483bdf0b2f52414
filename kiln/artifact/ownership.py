"""Which of a folder's files Kiln may replace: those that it wrote, if they are unchanged and no input."""

import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import product
from pathlib import Path
from typing import TypeAlias

from kiln.artifact.checksums import Checksum, folders_of, holds, is_reached_directly, require_unedited
from kiln.artifact.layout import MANIFEST_FILE, SHARED_FILES, Artifact
from kiln.artifact.manifest import manifests_in, read_manifest
from kiln.base.errors import ArtifactError

Earlier: TypeAlias = Mapping[str, Sequence[Checksum]]  # by name, the contents that are safe to replace

_ADVICE = "Move it, or use another folder."


def files_of(artifacts: Collection[Artifact], root: Path, arriving: Collection[str]) -> Earlier:
    """Those that go when these artifacts make way for the `arriving` files. Names are from `root`."""
    files: dict[str, list[Checksum]] = {}
    for each in artifacts:
        parent = each.directory.relative_to(root)
        files |= {(parent / name).as_posix(): [checksum] for name, checksum in _listed(each).items()}
    for directory, shared in product({each.directory for each in artifacts}, SHARED_FILES):
        # The last artifact to arrive in a folder brings each hook, and the last to leave takes it.
        hook = (directory / shared).relative_to(root).as_posix()
        sharing = [each for each in manifests_in(directory) if shared in each.files]
        if sharing and (
            hook in arriving or all(Artifact(directory, each.name) in artifacts for each in sharing)
        ):
            files[hook] = [each.files[shared] for each in sharing]
        else:
            files.pop(hook, None)
    return files


def _listed(where: Artifact) -> dict[str, Checksum]:
    """The manifest comes first."""
    try:
        manifest = read_manifest(where.directory, where.name)
    except ArtifactError:
        return {}
    if manifest.name != where.name:  # a copy of another artifact's
        return {}
    return {(where / MANIFEST_FILE).name: require_unedited(where / MANIFEST_FILE), **manifest.files}


def make_way(
    directory: Path, arriving: Collection[str], earlier: Earlier, inputs: Iterable[Path]
) -> list[str]:
    """The earlier files that must go. Raises if anything else is in the way. It changes nothing."""
    leaving = [name for name, checksums in earlier.items() if holds(directory, name, checksums)]
    touched, free = [*arriving, *leaving], set(leaving)
    folders = [".", *sorted(folders_of(touched))]
    _require_no_input(directory, [*touched, *folders], inputs)
    for name in folders[1:]:
        path = directory / name
        if path.is_symlink() or not is_reached_directly(directory, f"{name}/_"):
            raise ArtifactError(f"{path} is a link, and Kiln does not write through one. {_ADVICE}")
        if path.exists() and not path.is_dir() and name not in free:
            raise ArtifactError(f"{path} is a file, where a folder is needed. {_ADVICE}")
    for name in arriving:
        if os.path.lexists(directory / name) and not _will_be_free(directory, name, free):
            fault = "has changed since Kiln wrote it" if name in earlier else "exists and is not from Kiln"
            raise ArtifactError(f"{directory / name} {fault}. {_ADVICE}")
    for parent in sorted({(directory / name).parent for name in touched}):
        nearest = next(each for each in (parent, *parent.parents) if each.is_dir())
        if not os.access(nearest, os.W_OK | os.X_OK):
            raise ArtifactError(f"{nearest} is read-only. Make it writable, or use another folder.")
    return leaving


def identity(path: Path) -> tuple[int, int] | None:
    """What every path, link and hard link to one file have in common."""
    try:
        status = path.stat()
    except OSError:
        return None
    return (status.st_dev, status.st_ino) if status.st_ino else None


def _require_no_input(directory: Path, names: Iterable[str], inputs: Iterable[Path]) -> None:
    known = {key: path for path in inputs if (key := identity(path))}
    for name in names:
        if (key := identity(directory / name)) and key in known:
            alias = "" if (directory / name).absolute() == known[key] else f" ({known[key]})"
            raise ArtifactError(
                f"{directory / name} exists and is an input of this compile{alias}. Use another folder."
            )


def _will_be_free(directory: Path, name: str, leaving: Collection[str]) -> bool:
    path = directory / name
    if path.is_symlink() or not path.is_dir():
        return name in leaving
    inside = os.listdir(path)
    return bool(inside) and all(_will_be_free(directory, f"{name}/{each}", leaving) for each in inside)
