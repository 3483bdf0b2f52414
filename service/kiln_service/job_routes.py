"""Submitting a job, following it, and fetching its results."""

import asyncio
import time
from typing import Annotated

from fastapi import APIRouter, BackgroundTasks, Query, Request, Response
from fastapi.responses import FileResponse, PlainTextResponse
from starlette.concurrency import run_in_threadpool

from kiln.job import Job
from kiln.report import Report
from kiln.store.doorbell import queue_for
from kiln.store.jobs import Role
from kiln_service import upload
from kiln_service.context import CurrentSettings, CurrentStore
from kiln_service.form import Form, openapi_schema
from kiln_service.views import find_result, find_row, show_job

MAX_WAIT_SECONDS = 3600
_POLL_SECONDS = 0.1

_FORM = {"requestBody": {"required": True, "content": {"multipart/form-data": {"schema": openapi_schema()}}}}

router = APIRouter(tags=["jobs"])


@router.post("/compile", status_code=202, openapi_extra=_FORM)
async def submit_job(
    request: Request,
    response: Response,
    afterwards: BackgroundTasks,
    store: CurrentStore,
    settings: CurrentSettings,
) -> Job:
    """Store a model and queue it for compiling."""
    form = Form(store.blobs)
    try:
        await upload.receive(request, form, settings)
        compile_request = await run_in_threadpool(form.finish)
    except BaseException:
        form.discard()
        raise
    # If the commit's outcome is unknown the blobs must stay. The sweeper removes them if no row names them.
    queue = queue_for(compile_request)
    job_id = await run_in_threadpool(store.jobs.create, compile_request, form.files, queue)
    afterwards.add_task(store.ring, job_id, queue)
    response.headers["Location"] = f"/jobs/{job_id}"
    return await run_in_threadpool(show_job, store, job_id)


@router.get("/jobs/{job_id}")
async def get_job(
    job_id: str,
    request: Request,
    store: CurrentStore,
    wait: Annotated[
        float, Query(ge=0, allow_inf_nan=False, description="Seconds to hold the answer until the job ends.")
    ] = 0,
) -> Job:
    """The job's state, progress and outcome."""
    deadline = time.monotonic() + min(wait, MAX_WAIT_SECONDS)
    while True:
        job = await run_in_threadpool(show_job, store, job_id)
        if job.state.ended or time.monotonic() >= deadline or await request.is_disconnected():
            return job
        if request.app.state.is_stopping():
            return job
        await asyncio.sleep(_POLL_SECONDS)


@router.head("/jobs/{job_id}/artifact", include_in_schema=False)
@router.get(
    "/jobs/{job_id}/artifact",
    response_class=FileResponse,
    responses={200: {"content": {"application/zip": {}}}},
)
def get_artifact(job_id: str, request: Request, store: CurrentStore) -> Response:
    """The zip, once the job has succeeded. Its ETag is its SHA-256."""
    blob = find_result(store, job_id, Role.ARTIFACT).blob
    headers = {"ETag": f'"{blob.sha256}"'}
    if headers["ETag"] in request.headers.get("if-none-match", ""):
        return Response(status_code=304, headers=headers)
    return FileResponse(
        store.blobs.path(blob.key), headers=headers, media_type="application/zip", filename=f"{job_id}.zip"
    )


@router.get("/jobs/{job_id}/report", response_model=Report)
def get_report(job_id: str, store: CurrentStore) -> Response:
    """What was compiled, what was not and why, and the checks and timings."""
    blob = find_result(store, job_id, Role.REPORT).blob
    return FileResponse(store.blobs.path(blob.key), media_type="application/json")


@router.get("/jobs/{job_id}/log", response_class=PlainTextResponse)
def get_log(job_id: str, store: CurrentStore) -> Response:
    """The compiler's log so far, over all attempts."""
    find_row(store, job_id)
    return PlainTextResponse(store.jobs.log(job_id), headers={"X-Content-Type-Options": "nosniff"})
