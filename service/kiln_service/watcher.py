"""Waiting for jobs to change. One query in each interval serves every long poll and event stream."""

import asyncio
from collections.abc import AsyncIterator, Callable
from itertools import islice

from starlette.concurrency import run_in_threadpool

from kiln.spec.job import Job
from kiln.store import Store
from kiln_service.views import show_jobs

_INTERVAL_SECONDS = 0.1
_IDS_IN_A_QUERY = 500


class Watcher:
    def __init__(self, store: Store, is_stopping: Callable[[], bool]) -> None:
        self._store = store
        self._is_stopping = is_stopping
        self._wanted: set[str] = set()
        self._next_look: asyncio.Task[dict[str, Job]] | None = None

    async def follow(self, job: Job) -> AsyncIterator[Job | None]:
        """The job in each interval until it ends or the API stops. A last None says that it was deleted."""
        while not job.state.ended and not self._is_stopping():
            self._wanted.add(job.id)
            if self._next_look is None or self._next_look.done():
                self._next_look = asyncio.create_task(self._look())
            seen = (await asyncio.shield(self._next_look)).get(job.id)
            yield seen
            if seen is None:
                return
            job = seen

    async def _look(self) -> dict[str, Job]:
        await asyncio.sleep(_INTERVAL_SECONDS)
        wanted, self._wanted, self._next_look = self._wanted, set(), None
        return await run_in_threadpool(self._read, wanted)

    def _read(self, job_ids: set[str]) -> dict[str, Job]:
        remaining = iter(job_ids)
        batches = iter(lambda: list(islice(remaining, _IDS_IN_A_QUERY)), [])
        rows = [row for batch in batches for row in self._store.jobs.get_many(batch)]
        return {job.id: job for job in show_jobs(self._store, rows)}
