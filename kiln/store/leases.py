"""A job's changes of state, each one conditional update.

    queued ── claim ──▶ running ── succeed, fail, cancel ──▶ ended
       ▲── release, expiry ──┘

A claim raises `attempts`, and every later write names that number. So a duplicate message, or a worker
that wakes after its job was handed on, changes nothing.
"""

import json
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from sqlalchemy import ColumnElement, Connection, Engine, and_, exists, func, insert, select, update
from sqlalchemy.dialects import postgresql, sqlite

from kiln.spec.comparison import Comparison
from kiln.spec.job import Notice, State
from kiln.spec.report import Report
from kiln.store.database import Now
from kiln.store.files import JobFile, attach_files
from kiln.store.schema import job_logs, jobs, turns, workers

MAX_ATTEMPTS = 3

_WORKER_LOST = Notice(
    code="worker_lost",
    message=f"The worker died or stopped answering in each of {MAX_ATTEMPTS} attempts. "
    "The model may need more memory than the workers have; see the job's log.",
)
_REQUEUED: dict[str, Any] = {
    "state": State.QUEUED,
    "stage": None,
    "progress": 0,
    "worker": None,
    "rung_at": None,
    "started_at": None,
    "lease_expires_at": None,
}


@dataclass(frozen=True)
class Lease:
    job_id: str
    attempt: int
    worker: str
    request_json: str
    setbacks: int = 0
    compared: Sequence[str] | None = None  # the two jobs of a comparison


class Standing(Enum):
    HELD = auto()
    CANCEL_REQUESTED = auto()
    LOST = auto()


class Leases:
    def __init__(self, engine: Engine, lease_seconds: float, retention_seconds: float) -> None:
        self._engine = engine
        self._lease_seconds = lease_seconds
        self._renewed = {"heartbeat_at": Now(), "lease_expires_at": Now() + lease_seconds}
        self._ended: dict[str, Any] = {
            "stage": None,
            "lease_expires_at": None,
            "finished_at": Now(),
            "expires_at": Now() + retention_seconds,
        }

    def first_in_line(self, job_id: str, queues: Collection[str]) -> str | None:
        """The next job in `queues`, for as long as `job_id` waits too.

        It is the oldest job of the owner who has gone longest without a turn.
        """
        named = jobs.alias()
        still_waits = exists().where(named.c.id == job_id, named.c.state == State.QUEUED)
        waiting = and_(jobs.c.state == State.QUEUED, jobs.c.queue.in_(queues))
        next_owner = (
            select(jobs.c.owner)
            .outerjoin(turns, turns.c.owner == jobs.c.owner)
            .where(waiting, still_waits)
            .group_by(jobs.c.owner)
            .order_by(func.coalesce(func.max(turns.c.taken_at), 0), func.min(jobs.c.created_at))
            .limit(1)
        )
        query = select(jobs.c.id).where(waiting, jobs.c.owner == next_owner.correlate(None).scalar_subquery())
        with self._engine.connect() as connection:
            first: str | None = connection.scalar(query.order_by(jobs.c.created_at, jobs.c.id).limit(1))
        return first

    def claim(self, job_id: str, worker: str) -> Lease | None:
        claim = (
            update(jobs)
            .where(jobs.c.id == job_id, jobs.c.state == State.QUEUED)
            .values(state=State.RUNNING, attempts=jobs.c.attempts + 1, worker=worker, started_at=Now())
            .values(handed_back=None, **self._renewed)
            .returning(jobs.c.attempts, jobs.c.request, jobs.c.owner, jobs.c.setbacks, jobs.c.compared)
        )
        with self._transaction() as connection:
            row = connection.execute(claim).first()
            if row is None:
                return None
            upsert = (postgresql if connection.dialect.name == "postgresql" else sqlite).insert(turns)
            turn = upsert.values(owner=row.owner, taken_at=Now())
            connection.execute(turn.on_conflict_do_update(index_elements=["owner"], set_={"taken_at": Now()}))
            _append_log(connection, job_id, f"Attempt {row.attempts} on {worker}\n")
        return Lease(job_id, row.attempts, worker, row.request, row.setbacks, row.compared)

    def renew(self, lease: Lease, stage: str | None, progress: float, log: str = "") -> Standing:
        renewal = update(jobs).where(_held(lease)).values(stage=stage, progress=progress, **self._renewed)
        with self._transaction() as connection:
            cancel_requested = connection.scalar(renewal.returning(jobs.c.cancel_requested))
            if cancel_requested is None:
                return Standing.LOST
            _append_log(connection, lease.job_id, log)
        return Standing.CANCEL_REQUESTED if cancel_requested else Standing.HELD

    def succeed(self, lease: Lease, report: Report, files: Sequence[JobFile]) -> bool:
        return self._write(
            lease,
            files,
            state=State.SUCCEEDED,
            progress=1,
            fingerprint=select(workers.c.fingerprint).filter_by(name=lease.worker).scalar_subquery(),
            summary=report.summary.model_dump(mode="json"),
            warnings=[warning.model_dump(mode="json") for warning in report.warnings],
            **self._ended,
        )

    def succeed_comparing(self, lease: Lease, comparison: Comparison) -> bool:
        result = json.loads(comparison.model_dump_json())  # There, an infinite error is text.
        return self._write(lease, state=State.SUCCEEDED, progress=1, summary=result, **self._ended)

    def fail(self, lease: Lease, error: Notice) -> bool:
        return self._write(lease, state=State.FAILED, error=error.model_dump(), **self._ended)

    def cancel(self, lease: Lease) -> bool:
        return self._write(lease, state=State.CANCELLED, **self._ended)

    def release(self, lease: Lease, why: str | None = None, *, is_setback: bool = False) -> bool:
        """Hand the job back without spending an attempt, or end it if it was asked to cancel."""
        requeue = update(jobs).where(_held(lease), ~jobs.c.cancel_requested).values(_REQUEUED)
        counts = {"attempts": jobs.c.attempts - 1, "setbacks": jobs.c.setbacks + int(is_setback)}
        with self._transaction() as connection:
            requeued = connection.execute(requeue.values(handed_back=why, **counts)).rowcount
            if requeued and why:
                _append_log(connection, lease.job_id, f"Handed back: {why}\n")
        return bool(requeued) or self.cancel(lease)

    def reap(self) -> None:
        """End or requeue every job whose lease has run out."""
        expired = and_(jobs.c.state == State.RUNNING, jobs.c.lease_expires_at < Now())
        cancelled = update(jobs).where(expired, jobs.c.cancel_requested)
        exhausted = update(jobs).where(expired, jobs.c.attempts >= MAX_ATTEMPTS)
        retried = update(jobs).where(expired, ~jobs.c.cancel_requested, jobs.c.attempts < MAX_ATTEMPTS)
        with self._transaction() as connection:
            # Look first: in SQLite even an update of no rows takes the write lock.
            if connection.scalar(select(jobs.c.id).where(expired).limit(1)) is None:
                return
            connection.execute(cancelled.values(state=State.CANCELLED, **self._ended))
            connection.execute(
                exhausted.values(state=State.FAILED, error=_WORKER_LOST.model_dump(), **self._ended)
            )
            connection.execute(retried.values(_REQUEUED))

    def _write(self, lease: Lease, files: Sequence[JobFile] = (), **values: Any) -> bool:
        with self._transaction() as connection:
            held = connection.execute(update(jobs).where(_held(lease)).values(values)).rowcount == 1
            if held:
                attach_files(connection, lease.job_id, files)
        return held

    @contextmanager
    def _transaction(self) -> Iterator[Connection]:
        with self._engine.begin() as connection:
            if connection.dialect.name == "postgresql":
                # A process that freezes before its commit must not keep the row locked beyond its lease.
                milliseconds = str(max(1, round(self._lease_seconds * 1000)))
                connection.execute(
                    select(func.set_config("idle_in_transaction_session_timeout", milliseconds, True))
                )
            yield connection


def _held(lease: Lease) -> ColumnElement[bool]:
    # A release hands its number back for reuse, so the worker's name is part of the fence.
    return and_(
        jobs.c.id == lease.job_id,
        jobs.c.state == State.RUNNING,
        jobs.c.attempts == lease.attempt,
        jobs.c.worker == lease.worker,
    )


def _append_log(connection: Connection, job_id: str, text: str) -> None:
    if text:
        # PostgreSQL's text cannot hold NUL.
        connection.execute(insert(job_logs).values(job_id=job_id, text=text.replace("\0", "\ufffd")))
