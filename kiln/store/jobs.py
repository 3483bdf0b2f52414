"""Creating, reading and removing job rows. `leases` has the changes of state that workers make."""

import logging
import uuid
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

from sqlalchemy import (
    Connection,
    Engine,
    Executable,
    RowMapping,
    and_,
    bindparam,
    delete,
    false,
    func,
    insert,
    or_,
    select,
    tuple_,
    update,
)

from kiln.base.logs import about_job
from kiln.spec.job import State
from kiln.spec.request import CompileRequest
from kiln.store.admission import Admission, admit, check_room
from kiln.store.blobs import Blob
from kiln.store.database import Now
from kiln.store.files import JobFile, Role, attach_files
from kiln.store.schema import job_files, job_logs, jobs

ANONYMOUS = ""

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Tally:
    by_state: dict[str, int]  # of compiles
    # For each queue, how many jobs wait and for how many seconds the oldest has.
    waiting: dict[str, tuple[int, float]]


_UNCONDITIONAL = Admission()
_CACHE_CANDIDATES = 100

# A status poll is this one statement, built once.
_MODEL, _ARTIFACT = job_files.alias("model"), job_files.alias("artifact")
_ROWS = (
    select(
        jobs,
        _MODEL.c.name.label("model_name"),
        _ARTIFACT.c.size.label("artifact_size"),
        _ARTIFACT.c.sha256.label("artifact_sha256"),
    )
    .outerjoin_from(jobs, _MODEL, and_(_MODEL.c.job_id == jobs.c.id, _MODEL.c.role == Role.MODEL))
    .outerjoin_from(jobs, _ARTIFACT, and_(_ARTIFACT.c.job_id == jobs.c.id, _ARTIFACT.c.role == Role.ARTIFACT))
)
_ROW = _ROWS.where(jobs.c.id == bindparam("id"))
_IS_COMPILE = jobs.c.compared.is_(None)
_EXPIRED = select(jobs.c.id).where(jobs.c.expires_at < Now())


class Jobs:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def create(
        self,
        request: CompileRequest,
        files: Sequence[JobFile],
        queue: str,
        owner: str = ANONYMOUS,
        admission: Admission = _UNCONDITIONAL,
        **columns: Any,
    ) -> str:
        """Commit a job, which is queued unless `columns` say otherwise."""
        job_id = uuid.uuid4().hex
        row = {
            "id": job_id,
            "owner": owner,
            "model_id": request.options.model_id,
            "request": request.model_dump_json(),
            "target": request.target,
            "queue": queue,
            "state": State.QUEUED,
            "created_at": Now(),
            "cache_key": admission.cache_key,
            "idempotency_key": admission.idempotency_key,
            "request_digest": admission.request_digest,
            "file_names": {
                role: [f.name for f in files if f.role is role] for role in (Role.DATA, Role.SAMPLES)
            },
        } | columns
        with self._engine.begin() as connection:
            admit(connection, owner, admission)
            connection.execute(insert(jobs).values(row))
            attach_files(connection, job_id, files)
        return job_id

    def create_cached(
        self,
        request: CompileRequest,
        uploaded: Sequence[JobFile],
        entry: RowMapping,
        admission: Admission,
        retention_seconds: float,
    ) -> str:
        """Commit a job that has already succeeded, with the files and the outcome of `entry`.

        The model and the samples keep the names that they were `uploaded` with. An artifact among those
        takes the place of the entry's.
        """
        files = self.files(entry["id"], Role.DATA, Role.REPORT)
        files += [file for file in uploaded if file.role is Role.ARTIFACT] or self.files(
            entry["id"], Role.ARTIFACT
        )
        for role in (Role.MODEL, Role.SAMPLES):
            names = [file.name for file in uploaded if file.role is role]
            # An entry that was removed just now has no files, and `create` says so.
            stored = zip(self.files(entry["id"], role), names, strict=False)
            files += (replace(file, name=name) for file, name in stored)
        return self.create(
            request,
            files,
            entry["queue"],
            entry["owner"],
            replace(admission, cache_key=None, max_queued=None, source_job=entry["id"]),
            state=State.SUCCEEDED,
            cached=True,
            progress=1,
            started_at=Now(),
            finished_at=Now(),
            expires_at=Now() + retention_seconds,
            **{name: entry[name] for name in ("worker", "summary", "warnings")},
        )

    def require_writable(self) -> None:
        """Raises what a write would, and changes nothing."""
        with self._engine.connect() as connection:
            if connection.dialect.name == "postgresql":  # In SQLite it would wait for the write lock.
                connection.execute(update(jobs).where(false()).values(progress=0))
            connection.execute(select(jobs.c.id).limit(1))

    def check_room(self, owner: str, max_queued: int) -> None:
        with self._engine.connect() as connection:
            check_room(connection, owner, max_queued)

    def get(self, job_id: str) -> RowMapping | None:
        with self._engine.connect() as connection:
            return connection.execute(_ROW, {"id": job_id}).mappings().first()

    def get_many(self, job_ids: Collection[str]) -> Sequence[RowMapping]:
        return self._rows(_ROWS.where(jobs.c.id.in_(job_ids)))

    def with_idempotency_key(self, owner: str, key: str) -> RowMapping | None:
        rows = self._rows(_ROWS.where(jobs.c.owner == owner, jobs.c.idempotency_key == key))
        return rows[0] if rows else None

    def cache_entry(self, cache_key: str, fingerprints: Sequence[object]) -> RowMapping | None:
        """The newest job with this key that a worker with one of these fingerprints compiled."""
        # Only successes have a fingerprint. A condition on the state could lead the planner to its index.
        query = select(jobs).where(jobs.c.cache_key == cache_key, jobs.c.fingerprint.is_not(None))
        rows = self._rows(query.order_by(jobs.c.finished_at.desc()).limit(_CACHE_CANDIDATES))
        return next((row for row in rows if row["fingerprint"] in fingerprints), None)

    def last_comparison(self, key: str) -> RowMapping | None:
        query = select(jobs).where(jobs.c.cache_key == key).order_by(jobs.c.created_at.desc())
        return next(iter(self._rows(query.limit(1))), None)

    def forget_cache_entries(self, blob: str) -> None:
        """No later job is answered with a result that includes this blob."""
        naming = select(job_files.c.job_id).where(job_files.c.blob == blob)
        with self._engine.begin() as connection:
            connection.execute(update(jobs).where(jobs.c.id.in_(naming)).values(fingerprint=None))

    def page(
        self,
        limit: int,
        before: tuple[float, str] | None = None,
        search: str | None = None,
        **filters: str | None,
    ) -> Sequence[RowMapping]:
        """Compiles, newest first, from the last page's last `(created_at, id)`. None filters nothing."""
        query = _ROWS.where(*(jobs.c[name] == value for name, value in filters.items() if value is not None))
        query = query.where(_IS_COMPILE)
        if search:
            texts = (column.icontains(search, autoescape=True) for column in (jobs.c.model_id, _MODEL.c.name))
            query = query.where(or_(jobs.c.id.istartswith(search, autoescape=True), *texts))
        if before is not None:
            query = query.where(tuple_(jobs.c.created_at, jobs.c.id) < before)
        return self._rows(query.order_by(jobs.c.created_at.desc(), jobs.c.id.desc()).limit(limit))

    def tally(self) -> Tally:
        states = select(jobs.c.state, func.count()).where(_IS_COMPILE).group_by(jobs.c.state)
        queues = (
            select(jobs.c.queue, func.count(), Now() - func.min(jobs.c.created_at))
            .where(jobs.c.state == State.QUEUED)
            .group_by(jobs.c.queue)
        )
        with self._engine.connect() as connection:
            return Tally(
                by_state={row[0]: row[1] for row in connection.execute(states)},
                waiting={queue: (count, age) for queue, count, age in connection.execute(queues)},
            )

    def cancel(self, job_id: str, retention_seconds: float) -> None:
        """End a queued job. A running one gets a flag, which its worker's next heartbeat reads."""
        job = update(jobs).where(jobs.c.id == job_id)
        with self._engine.begin() as connection:
            # The flag first: that locks the row, so the job cannot change state between the two.
            unfinished = jobs.c.state.in_((State.QUEUED, State.RUNNING))
            connection.execute(job.where(unfinished).values(cancel_requested=True))
            connection.execute(
                job.where(jobs.c.state == State.QUEUED).values(
                    state=State.CANCELLED, finished_at=Now(), expires_at=Now() + retention_seconds
                )
            )

    def remove(self, job_id: str) -> set[str]:
        """Remove a job in any state; its worker finds its lease lost. Returns the blobs that it named."""
        with self._engine.begin() as connection:
            # Locks the row, so that a worker cannot attach results that the next statement misses.
            connection.execute(update(jobs).where(jobs.c.id == job_id).values(cancel_requested=True))
            return _delete(connection, [job_id])

    def _rows(self, query: Executable) -> Sequence[RowMapping]:
        with self._engine.connect() as connection:
            return connection.execute(query).mappings().all()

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

    def has_expired(self) -> bool:
        return bool(self._rows(_EXPIRED.limit(1)))

    def remove_expired(self, limit: int) -> set[str]:
        """Remove jobs that are past their retention. Returns the blobs that they named."""
        with self._engine.begin() as connection:
            ids = connection.scalars(_EXPIRED.limit(limit)).all()
            keys = _delete(connection, ids) if ids else set()
        for job_id in ids:
            with about_job(job_id):
                logger.info("Job %s has expired, and was removed", job_id)
        return keys


def _delete(connection: Connection, job_ids: Collection[str]) -> set[str]:
    keys = set(connection.scalars(select(job_files.c.blob).where(job_files.c.job_id.in_(job_ids))))
    connection.execute(delete(jobs).where(jobs.c.id.in_(job_ids)))
    return keys
