"""An artifact's files give way to a folder's own files of the same names, and its manifest says so."""

from collections.abc import Collection, Iterable
from pathlib import Path

from kiln.artifact.checksums import Checksum, folders_of
from kiln.artifact.layout import (
    DATA_FILE,
    LIBRARY_FILE,
    LOOSE_FILES,
    MANIFEST_FILE,
    MODEL_FILE,
    TRITON_FILE,
    Artifact,
    names_for,
    unnamed,
)
from kiln.artifact.manifest import read_manifest
from kiln.base.errors import InvalidModelError, quote


def free_names(files: Iterable[str], name: str, taken: Collection[str]) -> dict[str, str]:
    """What to call each of the default artifact's `files` in the one of this name, beside those `taken`."""
    files, occupied = list(files), {*taken, *folders_of(taken)}

    def clashes(file: str) -> bool:
        return file in occupied or any(folder in taken for folder in folders_of([file]))

    alone = [file for file in files if file in (MODEL_FILE, DATA_FILE, *LOOSE_FILES)]
    together = [file for file in files if file not in alone]  # check.py finds them by its own prefix.
    chosen: dict[str, str] = {}
    for group in filter(None, [*([file] for file in alone), together]):
        choices = list(zip(*(names_for(file, name) for file in group), strict=True))
        if (free := next((each for each in choices if not any(map(clashes, each))), None)) is None:
            clash = next(filter(clashes, choices[-1]))
            raise InvalidModelError(
                f"The compiled model needs the name {quote(clash)}, which the folder uses. Rename that."
            )
        chosen |= zip(group, free, strict=True)
    return chosen


def move_beside(where: Artifact, directory: Path, taken: Collection[str]) -> Artifact:
    """Move the artifact into a scratch folder in which the names `taken` are not for it."""
    manifest, old_library = read_manifest(where.directory, where.name), (where / LIBRARY_FILE).name
    current = {unnamed(file, where.name): file for file in manifest.files}
    names = free_names([*current, MANIFEST_FILE], where.name, taken)
    checksums = {names[file]: manifest.files[old] for file, old in current.items()}
    (where / MANIFEST_FILE).rename(own := directory / names[MANIFEST_FILE])
    for file, old in current.items():
        (directory / names[file]).parent.mkdir(parents=True, exist_ok=True)
        (where.directory / old).replace(directory / names[file])
    if TRITON_FILE in names and names[LIBRARY_FILE] != old_library:
        config, paths = directory / names[TRITON_FILE], (f'/{old_library}"', f'/{names[LIBRARY_FILE]}"')
        config.write_bytes(config.read_bytes().replace(paths[0].encode(), paths[1].encode()))
        checksums[config.name] = Checksum.of(config)
    if checksums != manifest.files:
        manifest.model_copy(update={"files": checksums}).write(own)
    return Artifact(directory, where.name)
