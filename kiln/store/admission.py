"""The conditions that a new job must pass, checked in the transaction that creates it."""

from dataclasses import dataclass

from sqlalchemy import Connection, func, select

from kiln.base.errors import KilnError, quote
from kiln.spec.job import State
from kiln.store.schema import jobs


@dataclass(frozen=True)
class Admission:
    """The terms on which a job is created."""

    cache_key: str | None = None
    idempotency_key: str | None = None
    request_digest: str | None = None
    max_queued: int | None = None
    # The job whose blobs the new one shares.
    source_job: str | None = None


class JobNotFoundError(KilnError):
    code = "job_not_found"

    def __init__(self, job_id: str) -> None:
        super().__init__(f"There is no job {quote(job_id)}. It may have expired.")


class DuplicateKeyError(Exception):
    """The owner already has a job with this idempotency key."""


def admit(connection: Connection, owner: str, admission: Admission) -> None:
    """Raises unless the job may be created. Its locks hold until the transaction ends."""
    _lock_owner(connection, owner)
    if admission.idempotency_key is not None:
        same_key = select(jobs.c.id).filter_by(owner=owner, idempotency_key=admission.idempotency_key)
        if connection.scalar(same_key):
            raise DuplicateKeyError
    if admission.max_queued is not None:
        check_room(connection, owner, admission.max_queued)
    if admission.source_job is not None:
        # Whoever removes the source waits for this commit, and then finds its blobs named.
        source = select(jobs.c.id).filter_by(id=admission.source_job).with_for_update(read=True)
        if not connection.scalar(source):
            raise JobNotFoundError(admission.source_job)


def _lock_owner(connection: Connection, owner: str) -> None:
    """Admit one owner's jobs one at a time, so that what is checked still holds at the commit."""
    if connection.dialect.name == "sqlite":
        connection.exec_driver_sql("BEGIN IMMEDIATE")
    else:
        connection.execute(select(func.pg_advisory_xact_lock(func.hashtext(owner))))


def check_room(connection: Connection, owner: str, max_queued: int) -> None:
    queued = select(func.count()).where(jobs.c.owner == owner, jobs.c.state == State.QUEUED)
    if connection.execute(queued).scalar_one() >= max_queued:
        raise KilnError(
            f"You have {max_queued} jobs queued, which is this service's limit (KILN_MAX_QUEUED_JOBS). "
            "Wait for one to start, or cancel some.",
            code="too_many_jobs",
        )
