"""Submitting a job."""

import asyncio
import logging
from contextlib import suppress
from functools import partial
from typing import Annotated

from fastapi import APIRouter, BackgroundTasks, Header, Request, Response
from starlette.concurrency import run_in_threadpool

from kiln.base.logs import about_job
from kiln.spec.job import Job
from kiln_service import upload
from kiln_service.admission import Disposition, admit, check_room
from kiln_service.context import CurrentCaller, CurrentService, Service
from kiln_service.form import Form
from kiln_service.openapi import documented, header, upload_body
from kiln_service.views import show_job

_DISCARDING_SECONDS = 2
_RESPONSES = {
    202: {"description": "The job is stored.", "headers": header("Location", "The job's path.")},
    **documented(
        *("invalid_multipart", "upload_stalled", "limit_exceeded", "unsupported_media_type"),
        *("invalid_request", "invalid_shape_hints", "invalid_target", "invalid_options", "invalid_model"),
        *("idempotency_key_reused", "job_not_found", "too_many_jobs", "storage_failed"),
    ),
}

logger = logging.getLogger(__name__)
router = APIRouter(tags=["jobs"])


@router.post("/compile", status_code=202, openapi_extra={"requestBody": upload_body()}, responses=_RESPONSES)
async def submit_job(
    request: Request,  # A declared body would be read, whole, before the key is checked.
    response: Response,
    afterwards: BackgroundTasks,
    service: CurrentService,
    caller: CurrentCaller,
    idempotency_key: Annotated[
        str | None,
        Header(
            alias="Idempotency-Key",
            pattern=r"^[ -~]{1,255}$",
            description="Sent again with the same request, it gives the same job.",
        ),
    ] = None,
) -> Job:
    """Store a model and queue it for compiling, or answer from the cache."""
    await run_in_threadpool(check_room, service, caller, idempotency_key)
    form = Form(service.store.blobs)
    try:
        await upload.receive(request, form, service.settings, service.upload_threads)
    except BaseException:
        # Shielded, since a shutdown cancels this task more than once.
        await asyncio.shield(_discard(service, form))
        raise
    admitted = await service.in_blob_store(
        partial(admit, service, caller, form, idempotency_key), seconds=None
    )
    if admitted.disposition is Disposition.QUEUED:
        afterwards.add_task(service.ring, admitted.job_id, admitted.queue)
    else:
        afterwards.add_task(_discard, service, form)
    service.metrics.submissions.labels(admitted.disposition).inc()
    service.metrics.upload_bytes.inc(sum(file.blob.size for file in form.files))
    with about_job(admitted.job_id):
        logger.info(
            "Job %s was accepted (%s)", admitted.job_id, admitted.disposition, extra={"owner": caller.owner}
        )
    response.headers["Location"] = f"/jobs/{admitted.job_id}"
    return await run_in_threadpool(show_job, service.store, caller, admitted.job_id)


async def _discard(service: Service, form: Form) -> None:
    with suppress(TimeoutError):  # It goes on in its thread, or else the sweeper sees to it.
        await service.in_blob_store(form.discard, _DISCARDING_SECONDS)
