"""Fetching what a job made."""

import re
from collections.abc import AsyncIterator
from typing import Annotated

from fastapi import APIRouter, Header, Request, Response
from fastapi.responses import PlainTextResponse, StreamingResponse
from starlette.concurrency import run_in_threadpool

from kiln.base.errors import KilnError
from kiln.spec.report import Report
from kiln.store.blobs import Blob, LostBlobError
from kiln.store.files import Role
from kiln_service import problems
from kiln_service.context import CurrentCaller, CurrentService, DownloadingCaller, Service
from kiln_service.job_routes import JobId
from kiln_service.openapi import Responses, documented, header
from kiln_service.views import find_result, find_row

_ZIP = "application/zip"
_ONE_RANGE = re.compile(r"bytes=\s*([0-9]{0,30})-([0-9]{0,30})", re.IGNORECASE)

_BYTES = {_ZIP: {"schema": {"type": "string", "format": "binary"}}}
_ETAG = header("ETag", "The zip's SHA-256, in quotes.")
_NO_RESULT = documented("job_not_found", "job_not_succeeded", "result_lost")
_ARTIFACT: Responses = {
    200: {"description": "The whole zip.", "content": _BYTES, "headers": _ETAG},
    206: {
        "description": "The range that was asked for.",
        "content": _BYTES,
        "headers": _ETAG | header("Content-Range", "The range, and the zip's size."),
    },
    304: {"description": "If-None-Match names this zip.", "headers": _ETAG},
    **_NO_RESULT,
    **documented("range_not_satisfiable"),
}

router = APIRouter(tags=["results"])


@router.head("/jobs/{job_id}/artifact", response_class=Response, responses=_ARTIFACT, name="head_artifact")
@router.get("/jobs/{job_id}/artifact", response_class=Response, responses=_ARTIFACT)
async def get_artifact(
    job_id: JobId,
    request: Request,
    service: CurrentService,
    caller: DownloadingCaller,
    wanted: Annotated[str, Header(alias="Range", description="One range, such as bytes=1000-.")] = "",
    if_range: Annotated[str, Header(description="Range counts only if this is the zip's ETag.")] = "",
    if_none_match: Annotated[str, Header(description="ETags that the caller already has.")] = "",
) -> Response:
    """The zip, once the job has succeeded."""
    blob = await run_in_threadpool(find_result, service.store, caller, job_id, Role.ARTIFACT)
    etag = f'"{blob.sha256}"'
    headers = {"ETag": etag, "Accept-Ranges": "bytes", "Cache-Control": "private"}
    if etag in if_none_match or if_none_match == "*":
        return Response(status_code=304, headers=headers)
    part = _byte_range(wanted, blob.size) if if_range in ("", etag) else None
    start, end = part or (0, blob.size)
    if part and start >= end:
        error = KilnError(
            f"The artifact has {blob.size} bytes. Ask for some of those.", code="range_not_satisfiable"
        )
        return problems.answer(error, {"Content-Range": f"bytes */{blob.size}"})
    if part:
        headers["Content-Range"] = f"bytes {start}-{end - 1}/{blob.size}"
    headers["Content-Length"] = str(end - start)
    headers["Content-Disposition"] = f'attachment; filename="{job_id}.zip"'
    chunks = await _opened(service, blob, Role.ARTIFACT, start, end)
    return StreamingResponse(
        iter(()) if request.method == "HEAD" else chunks, 206 if part else 200, headers, _ZIP
    )


@router.get(
    "/jobs/{job_id}/report", response_model=Report, response_description="The report.", responses=_NO_RESULT
)
async def get_report(job_id: JobId, service: CurrentService, caller: CurrentCaller) -> Response:
    """What was compiled, what was not and why, and the checks and timings."""
    blob = await run_in_threadpool(find_result, service.store, caller, job_id, Role.REPORT)
    chunks = await _opened(service, blob, Role.REPORT, 0, blob.size)
    return StreamingResponse(
        chunks, headers={"Content-Length": str(blob.size)}, media_type="application/json"
    )


@router.get(
    "/jobs/{job_id}/log",
    response_class=PlainTextResponse,
    response_description="The log.",
    responses=documented("job_not_found"),
)
def get_log(job_id: JobId, service: CurrentService, caller: CurrentCaller) -> Response:
    """The compiler's log so far, over all attempts."""
    row = find_row(service.store, caller, job_id)
    log = (
        "Answered from the cache; nothing was compiled.\n"
        if row["cached"]
        else service.store.jobs.log(job_id)
    )
    return PlainTextResponse(log, headers={"X-Content-Type-Options": "nosniff"})


async def read_result(service: Service, blob: Blob, role: Role) -> bytes:
    return b"".join([chunk async for chunk in await _opened(service, blob, role, 0, blob.size)])


async def _opened(service: Service, blob: Blob, role: Role, start: int, end: int) -> AsyncIterator[bytes]:
    """The first chunk is read now, while an error can still have its status.

    Later damage breaks the answer off.
    """
    chunks = service.store.blobs.verified(blob, start, end)

    def read() -> bytes:
        try:
            return next(chunks, b"")
        except LostBlobError as error:
            service.store.jobs.forget_cache_entries(blob.key)
            message = f"The service's copy of the {role} is lost: {error.strerror}. Submit the job again."
            raise KilnError(message, code="result_lost") from None

    async def rest(chunk: bytes) -> AsyncIterator[bytes]:
        while chunk:
            yield chunk
            chunk = await service.in_blob_store(read)

    return rest(await service.in_blob_store(read))


def _byte_range(text: str, size: int) -> tuple[int, int] | None:
    """The start and the exclusive end. None means the whole, as RFC 9110 allows for any other Range."""
    match = _ONE_RANGE.fullmatch(text)
    if not match or not any(match.groups()):
        return None
    first, last = match.groups()
    if not first:
        return max(size - int(last), 0), size
    return int(first), min(int(last) + 1, size) if last else size
