"""What the API and the workers share: job rows, blobs, worker announcements and the queue."""

from dataclasses import dataclass
from typing import Self

from kiln.spec.settings import Settings
from kiln.store.blobs import Blobs
from kiln.store.database import open_database
from kiln.store.doorbell import Doorbell
from kiln.store.folder import FolderBlobs
from kiln.store.jobs import Jobs
from kiln.store.leases import Leases
from kiln.store.s3 import S3Blobs
from kiln.store.workers import Workers


@dataclass(frozen=True)
class Store:
    jobs: Jobs
    leases: Leases
    workers: Workers
    blobs: Blobs
    doorbell: Doorbell

    @classmethod
    def open(cls, settings: Settings) -> Self:
        """Connect, and create or upgrade whatever needs it."""
        settings.data_dir.mkdir(parents=True, exist_ok=True)
        engine = open_database(settings.database)
        return cls(
            jobs=Jobs(engine),
            leases=Leases(engine, settings.lease_seconds, settings.retention_hours * 3600),
            workers=Workers(engine, settings.lease_seconds),
            blobs=_open_blobs(settings),
            doorbell=Doorbell(settings.broker),
        )

    def ring(self, job_id: str, queue: str) -> bool:
        """Tell the workers about a job. If the broker is away, the sweeper tries again."""
        rung = self.doorbell.ring(job_id, queue)
        if rung:
            self.jobs.mark_rung(job_id)
        return rung


def _open_blobs(settings: Settings) -> Blobs:
    url = settings.storage_url or ""
    return S3Blobs(url) if url.startswith("s3://") else FolderBlobs(settings.storage)
