"""Whether a worker can do a job at all. One that cannot takes none, or it would fail the whole queue."""

import logging
import time
from pathlib import Path

from kiln.base.disk import write_problem
from kiln.compiler.support.cache import cache_dir
from kiln.store import Store

_LONGEST_REST_SECONDS = 30
_STAMP_SECONDS = 1.0

logger = logging.getLogger(__name__)


class Health:
    def __init__(self, scratch: Path, store: Store) -> None:
        self.problem: str | None = None
        self._folders = {"its data folder": scratch, "KILN_CACHE_DIR": cache_dir()}
        self._store = store
        self._rests_until = 0.0

    def examine_before_a_job(self) -> str | None:
        return self.problem or self.examine(with_blobs=not self._store.ownership.holds(_STAMP_SECONDS))

    def examine(self, *, with_blobs: bool) -> str | None:
        """Once it is unwell, the blob store is probed in any case."""
        if time.monotonic() < self._rests_until:
            return self.problem
        problems = ((name, write_problem(folder)) for name, folder in self._folders.items())
        found = next((f"it cannot write to {name} ({why})" for name, why in problems if why), None)
        if not found and (with_blobs or self.problem) and not self._store.blobs.takes_writes():
            refusal = self._store.ownership.refusal
            found = refusal.strerror if refusal else "the blob store cannot be reached or written"
        if found != self.problem:
            logger.warning("This worker %s", f"takes no jobs: {found}" if found else "is well again")
        self.problem = found
        return found

    def rest(self, why: str, setbacks: int) -> None:
        """After a fault that no probe shows, leave the job to others, and for longer each time."""
        self.problem = why
        self._rests_until = time.monotonic() + min(2**setbacks, _LONGEST_REST_SECONDS)
