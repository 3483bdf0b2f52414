"""A worker's own folder on its host. A marker tells it from a user's, and a lock from a killed worker's."""

import logging
import re
import shutil
import stat
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from kiln.store.permissions import make_folder, reserve_file

_PREFIX = "worker-"
_LOCK = "lock"
_MARKER = "made-by-kiln"  # It holds the folder's name, so a copy that someone keeps is not marked.
_TEMPORARY_NAME = re.compile(_PREFIX + "[a-z0-9_]{8}")
_WORKSPACE_NAME = re.compile("[0-9a-f]{32}")

logger = logging.getLogger(__name__)


@contextmanager
def scratch_folder(parent: Path) -> Iterator[Path]:
    """Make a folder under `parent` for the block, and remove those that killed workers left there."""
    make_folder(parent)
    reserve_file(parent / _LOCK)
    with ExitStack() as stack:
        with FileLock(parent / _LOCK):
            for folder in parent.glob(f"{_PREFIX}*"):
                with suppress(OSError):  # Its worker lives, has just ended, or is another user's.
                    _remove_if_left_behind(folder)
            own = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=parent))
            stack.callback(_remove, own)
            (own / _MARKER).write_text(own.name)
            stack.enter_context(FileLock(own / _LOCK, mode=0o600))
        yield own


def _remove_if_left_behind(folder: Path) -> None:
    if _is_a_workers(folder):
        with FileLock(folder / _LOCK, blocking=False):
            _remove(folder)
        logger.info("Removed %s, which a killed worker left", folder)


def _is_a_workers(folder: Path) -> bool:
    if folder.is_symlink() or not _TEMPORARY_NAME.fullmatch(folder.name):
        return False
    if (folder / _MARKER).exists():
        return (folder / _MARKER).read_bytes() == folder.name.encode()
    # Earlier releases wrote no marker. Theirs have mkdtemp's mode, an empty lock and else only workspaces.
    others = (path for path in folder.iterdir() if path.name != _LOCK)
    return (
        folder.stat().st_mode & 0o777 == stat.S_IRWXU
        and (folder / _LOCK).stat().st_size == 0
        and all(_WORKSPACE_NAME.fullmatch(path.name) and path.is_dir() for path in others)
    )


def _remove(folder: Path) -> None:
    """The marker goes last, so that a removal which is cut short is taken up again."""
    for workspace in folder.glob("*/"):
        shutil.rmtree(workspace, ignore_errors=True)
    shutil.rmtree(folder, ignore_errors=True)
