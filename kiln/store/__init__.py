"""What the API and the workers share: job rows, blobs, worker announcements and the queue."""

import re
from dataclasses import dataclass
from typing import Self

from kiln.spec.settings import Settings
from kiln.store.blobs import Blobs
from kiln.store.database import open_database
from kiln.store.doorbell import Doorbell
from kiln.store.folder import FolderBlobs
from kiln.store.jobs import Jobs
from kiln.store.leases import Leases
from kiln.store.ownership import Ownership
from kiln.store.permissions import make_folder, restrict_tree
from kiln.store.s3 import S3Blobs
from kiln.store.workers import Workers


@dataclass(frozen=True)
class Store:
    jobs: Jobs
    leases: Leases
    workers: Workers
    blobs: Blobs
    ownership: Ownership
    doorbell: Doorbell

    @classmethod
    def open(cls, settings: Settings) -> Self:
        """Connect, and create or upgrade whatever needs it. Another database's blob store is refused."""
        store = cls.connect(settings)
        store.ownership.confirm_at_start()
        if isinstance(store.blobs, FolderBlobs):
            store.blobs.restrict()
        restrict_tree(settings.data_dir, _own_paths(settings))
        return store

    @classmethod
    def connect(cls, settings: Settings) -> Self:
        """As `open`, but nobody has asked yet whose the blob store is."""
        settings.data_dir.parent.mkdir(parents=True, exist_ok=True)
        make_folder(settings.data_dir)
        engine, blobs = open_database(settings.database), _open_blobs(settings)
        ownership = Ownership(engine, blobs, settings.retention_hours * 3600)
        blobs.guard = ownership.confirm
        return cls(
            jobs=Jobs(engine),
            leases=Leases(engine, settings.lease_seconds, settings.retention_hours * 3600),
            workers=Workers(engine, settings.lease_seconds),
            blobs=blobs,
            ownership=ownership,
            doorbell=Doorbell(settings.broker),
        )

    def ring(self, job_id: str, queue: str) -> bool:
        """Tell the workers about a job. If the broker is away, the sweeper tries again."""
        rung = self.doorbell.ring(job_id, queue)
        if rung:
            self.jobs.mark_rung(job_id)
        return rung


def _own_paths(settings: Settings) -> re.Pattern[str]:
    """In the data folder. The name of a part that lies elsewhere may be that of a user's file."""
    parts = {
        r"jobs\.db(-journal)?": settings.database_url,
        r"queue\.db(-journal|\.lock)?": settings.broker_url,
        "blobs": settings.storage_url,
        r"worker-alive|scratch(/lock|/worker-\w{8})?": None,
    }
    return re.compile("|".join(pattern for pattern, elsewhere in parts.items() if not elsewhere))


def _open_blobs(settings: Settings) -> Blobs:
    url = settings.storage_url or ""
    return S3Blobs(url) if url.startswith("s3://") else FolderBlobs(settings.storage)
