"""A worker's own folder on its host. A lock tells a live worker's folder from a killed one's."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

_PREFIX = "worker-"
_LOCK = "lock"


@contextmanager
def scratch_folder(parent: Path) -> Iterator[Path]:
    """Make a folder under `parent` for the block, and remove those that killed workers left there."""
    parent.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        with FileLock(parent / _LOCK):
            for folder in parent.glob(f"{_PREFIX}*"):
                with suppress(Timeout, FileNotFoundError), FileLock(folder / _LOCK, blocking=False):
                    shutil.rmtree(folder, ignore_errors=True)
            own = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=parent))
            stack.callback(shutil.rmtree, own, ignore_errors=True)
            stack.enter_context(FileLock(own / _LOCK))
        yield own
