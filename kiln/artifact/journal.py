"""Swapping a folder's files so that it can be undone, even by a later process.

All old files move aside before a new one moves in, so the two never lie side by side. Removing the journal
commits the swap. Files move by rename, since overwriting a library crashes a process that has it loaded.
"""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from pydantic import ValidationError

from kiln.artifact.checksums import OWN_PREFIX, Checksum, FileName, folders_of, holds, is_reached_directly
from kiln.base.errors import ArtifactError
from kiln.spec.report import Record

SCRATCH = f"{OWN_PREFIX}install.tmp"
_JOURNAL, _OLD, _NEW = f"{SCRATCH}/journal.json", f"{SCRATCH}/old", f"{SCRATCH}/new"


class _Journal(Record):
    old: tuple[FileName, ...]  # files, then the folders that they may leave empty; each is kept by its number
    folders: tuple[FileName, ...]  # to be made
    new: dict[FileName, Checksum]


def swap(directory: Path, source: Path, old: Sequence[str], new: Mapping[str, Checksum]) -> None:
    """Put the `new` files from `source` in the place of the `old`, in order. If this fails, `roll_back`."""
    source.chmod(0o700)
    source.rename(directory / _NEW)
    (directory / _OLD).mkdir(0o700)
    journal = _Journal(
        old=(*old, *sorted(folders_of(old) - folders_of(new), reverse=True)),
        folders=tuple(name for name in sorted(folders_of(new)) if not (directory / name).is_dir()),
        new=dict(new),
    )
    draft = directory / f"{_JOURNAL}.draft"
    draft.write_bytes(journal.model_dump_json().encode())
    draft.rename(directory / _JOURNAL)
    for number, name in enumerate(journal.old):
        if not ((directory / name).is_dir() and os.listdir(directory / name)):
            (directory / name).rename(directory / _OLD / str(number))
    for name in journal.folders:
        (directory / name).mkdir((directory / _NEW / name).stat().st_mode & 0o777)
    for name in journal.new:
        if os.path.lexists(directory / name):
            raise ArtifactError(f"{directory / name} is in the way. Move it, or use another folder.")
        (directory / _NEW / name).rename(directory / name)
    (directory / _JOURNAL).unlink()


def roll_back(directory: Path) -> None:
    """Undo a swap that did not end. Files that were put there since stay. It is safe to repeat."""
    if (journal := _read(directory)) is None:
        return
    for name, checksum in reversed(journal.new.items()):
        if holds(directory, name, [checksum]):
            _move_if_free(directory, name, f"{_NEW}/{name}")
    for name in reversed(journal.folders):
        if is_reached_directly(directory, name):
            with suppress(OSError):
                (directory / name).rmdir()
    for number, name in reversed(list(enumerate(journal.old))):
        _move_if_free(directory, f"{_OLD}/{number}", name)
    (directory / _JOURNAL).unlink()


def replaced_files(directory: Path) -> list[Path]:
    """Those that a swap moved aside, once it has ended or been rolled back."""
    is_own = os.path.isdir(directory / _OLD) and is_reached_directly(directory, f"{_OLD}/_")
    return [path for path in (directory / _OLD).iterdir() if path.is_file()] if is_own else []


def is_half_replaced(path: Path) -> bool:
    """Whether a swap that has not ended, here or in a folder above, moves this file or any in this folder."""
    real = Path(os.path.realpath(path))
    for folder in (real, *real.parents):
        with suppress(PermissionError):
            journal = _read(folder)
            if journal and any((folder / name).is_relative_to(real) for name in (*journal.old, *journal.new)):
                return True
    return False


def require_whole(path: Path) -> None:
    if is_half_replaced(path):
        raise ArtifactError(
            f"{path} is half replaced: a compile or a download was cut off there, or is just ending. "
            "Run that again."
        )


def _move_if_free(directory: Path, source: str, destination: str) -> None:
    if not (is_reached_directly(directory, source) and is_reached_directly(directory, destination)):
        return
    if os.path.lexists(directory / source) and not os.path.lexists(directory / destination):
        with suppress(FileExistsError, NotADirectoryError):  # A file has taken its folder's name.
            (directory / destination).parent.mkdir(parents=True, exist_ok=True)
            (directory / source).rename(directory / destination)


def _read(directory: Path) -> _Journal | None:
    if not (os.path.isfile(directory / _JOURNAL) and is_reached_directly(directory, _JOURNAL)):
        return None
    try:
        return _Journal.model_validate_json((directory / _JOURNAL).read_bytes())
    except FileNotFoundError:
        return None
    except ValidationError:
        raise ArtifactError(f"{directory / _JOURNAL} is damaged. Remove {directory / SCRATCH}.") from None
