"""The one way to write into a caller's folder: take a turn, build in its scratch, and swap the files."""

import os
import re
import shutil
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from kiln.artifact import journal
from kiln.artifact.checksums import OWN_PREFIX, Checksum
from kiln.artifact.ownership import Earlier, make_way
from kiln.base.errors import ArtifactError
from kiln.spec.job import WAITING
from kiln.spec.origin import HAS_MODES
from kiln.spec.submission import Progress, no_progress

if TYPE_CHECKING:
    from filelock import BaseFileLock

_LOCK = f"{OWN_PREFIX}install.lock"
_PARTIAL = re.compile(rf"{re.escape(OWN_PREFIX)}[0-9a-f]{{16}}\.part")
_REPLACED = re.compile(rf"{re.escape(OWN_PREFIX)}[0-9a-f]{{32}}\.old")
_PATIENCE_SECONDS = 0.25
_MOST_MISSES = 20
_SHARING_VIOLATION = 32  # of Windows


@dataclass(frozen=True)
class OutputFolder:
    """A folder that no other Kiln writes into for now."""

    directory: Path
    is_new: bool

    def scratch(self) -> Path:
        """A new, private folder on the same file system. It goes when the turn ends."""
        folder = (self.directory / journal.SCRATCH / f"tmp{uuid.uuid4().hex[:8]}").absolute()
        folder.mkdir(0o700 if HAS_MODES else 0o777)
        return folder

    def partial_download(self, key: str) -> Path:
        """A file that outlasts the turn, until anything is installed. The key does not choose its path."""
        return self.directory / f"{OWN_PREFIX}{Checksum.of_bytes(key.encode()).sha256[:16]}.part"

    def replace(
        self, source: Path, files: Mapping[str, Checksum], earlier: Earlier, inputs: Iterable[Path]
    ) -> None:
        """Move `files` in from the scratch folder `source`, and the earlier ones out. Once in a turn."""
        try:
            journal.swap(self.directory, source, make_way(self.directory, files, earlier, inputs), files)
        except PermissionError as error:
            if getattr(error, "winerror", None) != _SHARING_VIOLATION:
                raise
            raise ArtifactError(
                f"{error.filename} is open in a program. Close it there, or use another folder."
            ) from None
        _remove_all(self.directory, _PARTIAL)


@contextmanager
def taking_turn(directory: Path, progress: Progress = no_progress) -> Iterator[OutputFolder]:
    """Waits for any other writer, and undoes what a killed one left. However the turn ends, the folder is
    then wholly old or wholly new, and folders that were made for it go again if they are empty.
    """
    from filelock import FileLock  # Only writers need it.

    if directory.is_file() or (directory.is_symlink() and not directory.is_dir()):
        kind = "a file" if directory.exists() else "a link that leads nowhere"
        raise ArtifactError(f"{directory} is {kind}. Name a folder for the artifact.")
    root = Path(os.path.realpath(directory))
    lock = FileLock(root / _LOCK)
    made: set[Path] = set()
    try:
        _acquire(lock, made, progress)
        _settle(directory)
        (directory / journal.SCRATCH).mkdir()
        yield OutputFolder(directory, root in made)
    finally:
        try:
            if lock.is_locked:
                _to_the_end(partial(_settle, directory))
        finally:
            _to_the_end(partial(_release, lock, made))


def _acquire(lock: "BaseFileLock", made: set[Path], progress: Progress) -> None:
    """Adds to `made` the folders that the lock's file needed."""
    path, misses = Path(lock.lock_file), 0
    while not lock.is_locked:
        made |= {folder for folder in path.parents if not folder.exists()}
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            lock.acquire(_PATIENCE_SECONDS)
        except (TimeoutError, FileNotFoundError, FileExistsError):
            # A writer that fails removes the folders that it made, maybe while this one makes them.
            if os.path.lexists(path):
                progress(WAITING, 0)
            elif (misses := misses + 1) > _MOST_MISSES:
                raise ArtifactError(f"No file can be made in {path.parent}. Use another folder.") from None
        except PermissionError:
            raise ArtifactError(
                f"{path.parent} is read-only, or locked by another user. Use another folder."
            ) from None


def _release(lock: "BaseFileLock", made: set[Path]) -> None:
    if not lock.is_locked and os.path.lexists(lock.lock_file):
        with suppress(OSError):  # Ctrl-C may have come between making the file and locking it.
            lock.acquire(blocking=False)
    if lock.is_locked:
        try:
            with suppress(OSError):  # Windows refuses, and there the release removes it.
                os.unlink(lock.lock_file)  # A waiter sees that its file has gone, and makes another.
        finally:
            lock.release()
    for folder in sorted(made, reverse=True):
        with suppress(OSError):
            folder.rmdir()


def _settle(directory: Path) -> None:
    """Whoever has the turn knows that the scratch is not in use."""
    try:
        journal.roll_back(directory)
    except OSError as error:
        raise ArtifactError(
            f"{directory} is half replaced, and its earlier files cannot be put back: {error}. "
            "Mend that, and run this again."
        ) from None
    if os.name == "nt":
        # A file that a process has mapped can be moved, but outlasts its removal and would keep the scratch.
        for path in journal.replaced_files(directory):
            with suppress(OSError):
                path.rename(directory / f"{OWN_PREFIX}{uuid.uuid4().hex}.old")
        _remove_all(directory, _REPLACED)
    shutil.rmtree(directory / journal.SCRATCH, ignore_errors=True)


def _remove_all(directory: Path, names: re.Pattern[str]) -> None:
    for path in directory.glob(f"{OWN_PREFIX}*"):
        if names.fullmatch(path.name):
            with suppress(OSError):
                path.unlink()


def _to_the_end(step: Callable[[], None]) -> None:
    """Ctrl-C takes effect once the step, which is safe to repeat, has ended."""
    try:
        step()
    except KeyboardInterrupt:
        _to_the_end(step)
        raise
