"""Listing jobs, following one, and stopping or removing it."""

import logging
import struct
import time
from collections.abc import AsyncIterable
from typing import Annotated

from anyio import to_thread
from fastapi import APIRouter, Depends, Path, Query, Request, Response
from fastapi.sse import EventSourceResponse
from sqlalchemy.exc import SQLAlchemyError
from starlette.concurrency import run_in_threadpool

from kiln.base.logs import about_job
from kiln.spec.job import Job, JobPage, State
from kiln.store.admission import JobNotFoundError
from kiln.store.sweeper import delete_unnamed
from kiln_service.context import CurrentCaller, CurrentService
from kiln_service.openapi import documented
from kiln_service.views import find_row, show_job, show_jobs

MAX_WAIT_SECONDS = 3600
MAX_PAGE_SIZE = 1000

_DELETING_SECONDS = 3
_CURSOR = struct.Struct(">d16s")  # The creation time and the id of a page's last job.
_NO_SUCH_JOB = documented("job_not_found")

JobId = Annotated[str, Path(description="The job's id.")]

logger = logging.getLogger(__name__)
router = APIRouter(tags=["jobs"])


async def _current_job(job_id: JobId, service: CurrentService, caller: CurrentCaller) -> Job:
    return await to_thread.run_sync(show_job, service.store, caller, job_id, limiter=service.poll_threads)


@router.get("/jobs", response_description="One page of jobs.", responses=documented("invalid_request"))
def list_jobs(
    service: CurrentService,
    caller: CurrentCaller,
    state: Annotated[State | None, Query(description="Only jobs in this state.")] = None,
    model_id: Annotated[
        str | None, Query(max_length=200, pattern=r"^[^\x00]*$", description="Only jobs with this label.")
    ] = None,
    search: Annotated[
        str | None,
        Query(
            max_length=200,
            pattern=r"^[^\x00]*$",
            description="Only jobs whose id starts with this, or whose label or model's name holds it.",
        ),
    ] = None,
    idempotency_key: Annotated[
        str | None,
        Query(pattern=r"^[ -~]{0,255}$", description="Only the job that was sent with this Idempotency-Key."),
    ] = None,
    limit: Annotated[int, Query(ge=1, le=MAX_PAGE_SIZE, description="The most jobs in the answer.")] = 100,
    cursor: Annotated[
        str | None, Query(pattern=r"^([0-9a-f]{48})?$", description="The last page's next_cursor.")
    ] = None,
) -> JobPage:
    """The caller's jobs, or for an admin everyone's, newest first."""
    before = None
    if cursor:
        created_at, job_id = _CURSOR.unpack(bytes.fromhex(cursor))
        before = created_at, job_id.hex()
    owner = None if caller.is_admin else caller.owner
    filters = {"state": state, "model_id": model_id or None, "idempotency_key": idempotency_key or None}
    rows = service.store.jobs.page(limit + 1, before, (search or "").strip(), owner=owner, **filters)
    next_cursor = None
    if len(rows) > limit:
        last = rows[limit - 1]
        next_cursor = _CURSOR.pack(last["created_at"], bytes.fromhex(last["id"])).hex()
    return JobPage(jobs=show_jobs(service.store, rows[:limit]), next_cursor=next_cursor)


@router.get(
    "/jobs/{job_id}",
    response_description="The job.",
    responses=documented("job_not_found", "invalid_request"),
)
async def get_job(
    job_id: JobId,
    request: Request,
    service: CurrentService,
    caller: CurrentCaller,
    wait: Annotated[
        float, Query(ge=0, allow_inf_nan=False, description="Seconds to hold the answer until the job ends.")
    ] = 0,
) -> Job:
    """The job's state, progress and outcome."""
    deadline = time.monotonic() + min(wait, MAX_WAIT_SECONDS)
    job = await _current_job(job_id, service, caller)
    if wait:
        async for seen in service.watcher.follow(job):
            if seen is None:
                raise JobNotFoundError(job_id)
            job = seen
            if time.monotonic() >= deadline or await request.is_disconnected():
                break
    return job


@router.get(
    "/jobs/{job_id}/events",
    response_class=EventSourceResponse,
    response_description="Events whose data is the job.",
    responses=_NO_SUCH_JOB,
)
async def follow_job(
    job: Annotated[Job, Depends(_current_job)], service: CurrentService
) -> AsyncIterable[Job]:
    """The job now and after each change, as server-sent events. The stream closes when the job ends."""
    yield job
    try:
        async for seen in service.watcher.follow(job):
            if seen is not None and seen.model_copy(update={"heartbeat_at": job.heartbeat_at}) != job:
                job = seen
                yield job
    except SQLAlchemyError as error:  # It is too late for a status. The client connects again.
        with about_job(job.id):
            logger.warning("The events of job %s broke off: %s", job.id, error)


@router.post(
    "/jobs/{job_id}/cancel",
    response_description="The job has ended, now or earlier.",
    responses={202: {"model": Job, "description": "The job's worker is about to stop it."}, **_NO_SUCH_JOB},
)
def cancel_job(job_id: JobId, response: Response, service: CurrentService, caller: CurrentCaller) -> Job:
    """Stop a job. One that has ended stays as it is."""
    find_row(service.store, caller, job_id)
    service.store.jobs.cancel(job_id, service.retention_seconds)
    with about_job(job_id):
        logger.info("Job %s was asked to stop", job_id, extra={"owner": caller.owner})
    job = show_job(service.store, caller, job_id)
    response.status_code = 200 if job.state.ended else 202
    return job


@router.delete(
    "/jobs/{job_id}", status_code=204, response_description="The job is gone.", responses=_NO_SUCH_JOB
)
async def delete_job(job_id: JobId, service: CurrentService, caller: CurrentCaller) -> None:
    """Remove a job, stopping it if it runs, and those of its files that no other job shares."""
    store = service.store
    await run_in_threadpool(find_row, store, caller, job_id)
    keys = await run_in_threadpool(store.jobs.remove, job_id)
    with about_job(job_id):
        logger.info("Job %s was deleted", job_id, extra={"owner": caller.owner})
        try:
            await service.in_blob_store(lambda: delete_unnamed(store, keys), _DELETING_SECONDS)
        except OSError as error:
            logger.warning("The files of job %s are left to the sweeper: %r", job_id, error)
