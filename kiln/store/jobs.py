"""Creating, reading and removing job rows. `leases` has the changes of state."""

import uuid
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from enum import StrEnum

from sqlalchemy import Connection, Engine, RowMapping, delete, insert, or_, select, update

from kiln.job import State
from kiln.request import CompileRequest
from kiln.store.blobs import Blob
from kiln.store.database import Now
from kiln.store.schema import job_files, job_logs, jobs

ANONYMOUS = ""


class Role(StrEnum):
    MODEL = "model"
    DATA = "data"
    SAMPLES = "samples"
    ARTIFACT = "artifact"
    REPORT = "report"


@dataclass(frozen=True)
class JobFile:
    role: Role
    name: str
    blob: Blob


class Jobs:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def create(
        self, request: CompileRequest, files: Sequence[JobFile], queue: str, owner: str = ANONYMOUS
    ) -> str:
        job_id = uuid.uuid4().hex
        with self._engine.begin() as connection:
            connection.execute(
                insert(jobs).values(
                    id=job_id,
                    owner=owner,
                    model_id=request.options.model_id,
                    request=request.model_dump_json(),
                    target=request.target,
                    queue=queue,
                    state=State.QUEUED,
                    created_at=Now(),
                )
            )
            attach_files(connection, job_id, files)
        return job_id

    def get(self, job_id: str) -> RowMapping | None:
        with self._engine.connect() as connection:
            return connection.execute(select(jobs).where(jobs.c.id == job_id)).mappings().first()

    def files(self, job_id: str, *roles: Role) -> list[JobFile]:
        query = select(job_files).where(job_files.c.job_id == job_id, job_files.c.role.in_(roles))
        with self._engine.connect() as connection:
            rows = connection.execute(query.order_by(job_files.c.role, job_files.c.position))
            return [JobFile(Role(row.role), row.name, Blob(row.blob, row.size, row.sha256)) for row in rows]

    def log(self, job_id: str) -> str:
        query = select(job_logs.c.text).where(job_logs.c.job_id == job_id).order_by(job_logs.c.id)
        with self._engine.connect() as connection:
            return "".join(connection.scalars(query))

    def mark_rung(self, job_id: str) -> None:
        with self._engine.begin() as connection:
            connection.execute(update(jobs).where(jobs.c.id == job_id).values(rung_at=Now()))

    def unanswered(self, seconds: float, queues: Collection[str] | None, limit: int) -> list[tuple[str, str]]:
        """The id and queue of the oldest jobs that wait and were not rung for in the last `seconds`."""
        query = select(jobs.c.id, jobs.c.queue).where(
            jobs.c.state == State.QUEUED, or_(jobs.c.rung_at.is_(None), jobs.c.rung_at < Now() - seconds)
        )
        if queues is not None:
            query = query.where(jobs.c.queue.in_(queues))
        with self._engine.connect() as connection:
            rows = connection.execute(query.order_by(jobs.c.created_at).limit(limit))
            return [(row.id, row.queue) for row in rows]

    def remove_expired(self, limit: int) -> set[str]:
        """Remove jobs that are past their retention. Returns the blobs that they named."""
        expired = select(jobs.c.id).where(jobs.c.expires_at < Now()).limit(limit)
        with self._engine.begin() as connection:
            ids = connection.scalars(expired).all()
            if not ids:
                return set()
            keys = set(connection.scalars(select(job_files.c.blob).where(job_files.c.job_id.in_(ids))))
            connection.execute(delete(jobs).where(jobs.c.id.in_(ids)))
        return keys

    def names_blob(self, key: str) -> bool:
        with self._engine.connect() as connection:
            return connection.scalar(select(job_files.c.blob).where(job_files.c.blob == key)) is not None


def attach_files(connection: Connection, job_id: str, files: Sequence[JobFile]) -> None:
    counts: Counter[Role] = Counter()
    for file in files:
        blob = {"blob": file.blob.key, "size": file.blob.size, "sha256": file.blob.sha256}
        connection.execute(
            insert(job_files).values(
                job_id=job_id, role=file.role, position=counts[file.role], name=file.name, **blob
            )
        )
        counts[file.role] += 1
