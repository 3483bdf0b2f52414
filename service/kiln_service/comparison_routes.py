"""Comparing two jobs. The API opens no model, so a comparison is a job of its own, which a worker runs."""

import logging
from collections.abc import Sequence
from typing import Annotated

from fastapi import APIRouter, BackgroundTasks, Path, Query, Response
from starlette.concurrency import run_in_threadpool

from kiln.base.errors import KilnError
from kiln.base.logs import about_job
from kiln.spec.comparison import ComparisonJob
from kiln.spec.job import State
from kiln.spec.report import Report
from kiln.spec.request import CompileRequest
from kiln.store.admission import Admission
from kiln.store.digests import comparison_key
from kiln.store.doorbell import queue_for
from kiln.store.files import Role
from kiln.store.workers import Announcement
from kiln_service.access import Caller
from kiln_service.context import CurrentCaller, CurrentService, Service
from kiln_service.openapi import documented, header
from kiln_service.result_routes import read_result
from kiln_service.views import find_result, find_row, show_comparison

ComparisonId = Annotated[str, Path(description="The comparison's id.")]

logger = logging.getLogger(__name__)
router = APIRouter(tags=["comparisons"])


@router.post(
    "/comparisons",
    status_code=202,
    responses={
        202: {"description": "The comparison, new or earlier.", "headers": header("Location", "Its path.")},
        **documented("job_not_found", "job_not_succeeded", "no_common_worker", "result_lost"),
        **documented("invalid_request", "too_many_jobs"),
    },
)
async def compare_jobs(
    a: Annotated[str, Query(description="The id of the job to measure against.")],
    b: Annotated[str, Query(description="The id of the other job.")],
    response: Response,
    afterwards: BackgroundTasks,
    service: CurrentService,
    caller: CurrentCaller,
    again: Annotated[bool, Query(description="Race anew, even if these two have been compared.")] = False,
) -> ComparisonJob:
    """Have a worker race two jobs' artifacts and compare their outputs, as `kiln compare` does."""
    store = service.store
    reports = [await run_in_threadpool(find_result, store, caller, each, Role.REPORT) for each in (a, b)]
    key = comparison_key(caller.owner, a, b)
    row = await run_in_threadpool(store.jobs.last_comparison, key)
    if row is None or row["state"] == State.FAILED or (again and State(row["state"]).ended):
        levels = [_levels(await read_result(service, blob, Role.REPORT)) for blob in reports]
        job_id, queue = await run_in_threadpool(_create, service, caller, (a, b), levels, key)
        afterwards.add_task(service.ring, job_id, queue)
    else:
        job_id = row["id"]
    response.headers["Location"] = f"/comparisons/{job_id}"
    return await run_in_threadpool(show_comparison, store, caller, job_id)


@router.get(
    "/comparisons/{comparison_id}",
    response_description="The comparison.",
    responses=documented("job_not_found"),
)
def get_comparison(
    comparison_id: ComparisonId, service: CurrentService, caller: CurrentCaller
) -> ComparisonJob:
    """Its state and, once it has succeeded, its result."""
    return show_comparison(service.store, caller, comparison_id)


@router.delete(
    "/comparisons/{comparison_id}",
    status_code=204,
    response_description="The comparison is gone.",
    responses=documented("job_not_found"),
)
def delete_comparison(comparison_id: ComparisonId, service: CurrentService, caller: CurrentCaller) -> None:
    """Remove a comparison, stopping it if it runs."""
    find_row(service.store, caller, comparison_id, is_comparison=True)
    service.store.jobs.remove(comparison_id)


def _levels(report_json: bytes) -> list[str]:
    report = Report.model_validate_json(report_json)
    return [level.target for level in report.levels] or [str(report.target)]


def _create(
    service: Service, caller: Caller, jobs: tuple[str, str], levels: Sequence[Sequence[str]], key: str
) -> tuple[str, str]:
    request = CompileRequest.parse(target=_common_level(levels, service.store.workers.live()))
    admission = Admission(cache_key=key, max_queued=service.settings.max_queued_jobs)
    queue = queue_for(request)
    job_id = service.store.jobs.create(request, (), queue, caller.owner, admission, compared=jobs)
    with about_job(job_id):
        logger.info("Job %s compares %s with %s", job_id, *jobs, extra={"owner": caller.owner})
    return job_id, queue


def _common_level(levels: Sequence[Sequence[str]], live: Sequence[Announcement]) -> str:
    """The one whose queue is surest to be answered by a worker that runs both artifacts."""

    def share_that_runs_both(level: str) -> float:
        takers = [set(worker.targets) for worker in live if level in worker.targets]
        return sum(all(targets.intersection(each) for each in levels) for targets in takers) / (
            len(takers) or 1
        )

    best = max((level for each in levels for level in each), key=share_that_runs_both)
    if not share_that_runs_both(best):
        a, b = (" or ".join(each) for each in levels)
        raise KilnError(
            f"No live worker runs both artifacts: A needs {a}, and B needs {b}. Start one that does, or "
            "use `kiln compare` on such a host.",
            code="no_common_worker",
        )
    return best
