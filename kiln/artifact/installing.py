"""Putting an artifact into a folder, in place of an earlier one and beside any other files."""

import tempfile
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from kiln.artifact.layout import (
    DEFAULT_NAME,
    HOOK_FILE,
    LIBRARY_FILE,
    MANIFEST_FILE,
    MODEL_FILE,
    REPORT_FILE,
    named,
)
from kiln.artifact.manifest import Manifest, manifests_in, read_manifest
from kiln.base.errors import ArtifactError


def require_room(directory: Path, name: str | None = None) -> None:
    """Raises unless an artifact can go into `directory`. A model of its name may be the caller's original."""
    files = [named(file, name) for file in (MODEL_FILE, LIBRARY_FILE, REPORT_FILE)]
    require_free(directory, files, installed_files(directory, name or DEFAULT_NAME))


def require_free(directory: Path, files: Iterable[str], replaceable: Collection[str]) -> None:
    if directory.exists() and not directory.is_dir():
        raise ArtifactError(f"{directory} is a file. Name a folder for the artifact.")
    for file in files:
        if file not in replaceable and (directory / file).exists():
            raise ArtifactError(
                f"{directory / file} exists and is not from a Kiln artifact. Move it, or use another folder."
            )


@contextmanager
def staging(directory: Path) -> Iterator[Path]:
    """A scratch folder to `install` from. Folders that were made for it go again if they stay empty."""
    require_free(directory, (), ())
    made = [folder for folder in (directory, *directory.parents) if not folder.exists()]
    directory.mkdir(parents=True, exist_ok=True)
    try:
        with tempfile.TemporaryDirectory(dir=directory, prefix=".kiln-") as scratch:
            yield Path(scratch).absolute()
    finally:
        with suppress(OSError):
            for folder in made:
                folder.rmdir()


def install(source: Path, directory: Path, name: str = DEFAULT_NAME) -> Manifest:
    """Move the artifact in `source` into `directory`, replacing an earlier one of its name."""
    manifest = read_manifest(source, name)
    files, earlier = [*manifest.files, named(MANIFEST_FILE, name)], installed_files(directory, name)
    if any(HOOK_FILE in each.files for each in manifests_in(directory) if each.name != name):
        earlier = earlier | {HOOK_FILE} if HOOK_FILE in files else earlier - {HOOK_FILE}
    move_in(source, directory, files, earlier)
    return manifest


def move_in(source: Path, directory: Path, files: Collection[str], earlier: set[str]) -> None:
    """Put `files` in the place of the `earlier` ones, on the same file system. No other file is touched.

    They arrive by rename, because overwriting a library in place crashes a process that has it loaded.
    """
    require_free(directory, files, earlier)
    for file in files:
        (directory / file).parent.mkdir(parents=True, exist_ok=True)
        (source / file).replace(directory / file)
    for file in earlier.difference(files):
        (directory / file).unlink(missing_ok=True)


def installed_files(directory: Path, name: str = DEFAULT_NAME) -> set[str]:
    try:
        return {*read_manifest(directory, name).files, named(MANIFEST_FILE, name)}
    except ArtifactError:
        return set()
