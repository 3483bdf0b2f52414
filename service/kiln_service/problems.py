"""Every error becomes an RFC 9457 problem document here, and nowhere else."""

import logging
import sqlite3
from collections.abc import Mapping
from http import HTTPStatus

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel, Field
from sqlalchemy import exc as sql_errors
from starlette.exceptions import HTTPException

from kiln.base.errors import InvalidRequestError, KilnError
from kiln.store.database import is_away

MEDIA_TYPE = "application/problem+json"

CODES = {
    "invalid_multipart": (400, "The body is malformed or cut off."),
    "unauthorized": (401, "The key is missing or unknown."),
    "forbidden_host": (403, "A service without keys was called by a name that is not its own."),
    "forbidden_origin": (403, "A service without keys was called from another site's page."),
    "job_not_found": (404, "The job does not exist, or is another owner's."),
    "upload_stalled": (408, "The upload sent nothing for too long."),
    "job_not_succeeded": (409, "The job has no artifact or report."),
    "no_common_worker": (409, "No live worker runs both of the artifacts to compare."),
    "result_lost": (410, "The stored artifact or report is missing or damaged."),
    "limit_exceeded": (413, "The upload is past one of /limits."),
    "unsupported_media_type": (415, "The body is not multipart/form-data."),
    "range_not_satisfiable": (416, "The range lies outside the artifact."),
    "invalid_request": (422, "A part, a filename, a header or a parameter is bad."),
    "invalid_shape_hints": (422, "The shape hints cannot be read."),
    "invalid_target": (422, "The target is unknown."),
    "invalid_options": (422, "An option is unknown or has a bad value."),
    "invalid_model": (422, "The model is empty."),
    "idempotency_key_reused": (422, "The Idempotency-Key belongs to a different request."),
    "too_many_jobs": (429, "The owner has as many queued jobs as /limits allows."),
    "internal_error": (500, "A bug; the API's log has the traceback."),
    "unavailable": (503, "The database or the blob store cannot be reached."),
    "storage_failed": (507, "The upload or its job could not be written."),
}
HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    408: {"Connection": "close"},
    429: {"Retry-After": "30"},
    503: {"Retry-After": "5"},
}
_POSTGRESQL_DISK_FULL = "53100"

logger = logging.getLogger(__name__)


class Problem(BaseModel, frozen=True):
    """An error, as RFC 9457 has it."""

    type: str = Field(default="about:blank", description="Always this; `code` tells errors apart.")
    title: str = Field(description="The name of the HTTP status.")
    status: int = Field(description="The HTTP status.")
    detail: str = Field(description="The cause and what to do next, for people.")
    code: str = Field(description="Stable, for programs.")


def answer(error: KilnError, headers: Mapping[str, str] | None = None) -> Response:
    default = 422 if isinstance(error, InvalidRequestError) else 500
    status = CODES[error.code][0] if error.code in CODES else default
    return _problem(status, error.code, error.message, headers or HEADERS.get(status))


def install(app: FastAPI) -> None:
    @app.exception_handler(KilnError)
    async def kiln_error(_: Request, error: KilnError) -> Response:
        return answer(error)

    @app.exception_handler(RequestValidationError)
    async def bad_parameter(_: Request, error: RequestValidationError) -> Response:
        faults = (f"{fault['loc'][-1]}: {fault['msg']}." for fault in error.errors())
        return answer(InvalidRequestError(" ".join(faults)))

    @app.exception_handler(HTTPException)
    async def no_such_route(_: Request, error: HTTPException) -> Response:
        code = HTTPStatus(error.status_code).name.lower()
        return _problem(error.status_code, code, f"{error.detail}. /docs lists the routes.", error.headers)

    @app.exception_handler(sql_errors.DBAPIError)
    @app.exception_handler(sql_errors.TimeoutError)
    async def database_away(_: Request, error: Exception) -> Response:
        if isinstance(error, sql_errors.DBAPIError) and not is_away(error):
            raise error
        cause = getattr(error, "orig", error)
        logger.warning("The database is unavailable: %s", cause)
        if (
            getattr(cause, "sqlite_errorcode", None) == sqlite3.SQLITE_FULL
            or getattr(cause, "sqlstate", None) == _POSTGRESQL_DISK_FULL
        ):
            return answer(KilnError("The database's disk is full. Tell the operator.", code="storage_failed"))
        return answer(
            KilnError("The service cannot reach its database. Try again shortly.", code="unavailable")
        )

    @app.exception_handler(OSError)
    async def storage_away(_: Request, error: OSError) -> Response:
        logger.warning("The blob store is unavailable: %r", error)
        return answer(
            KilnError("The service cannot read its storage. Try again shortly.", code="unavailable")
        )

    @app.exception_handler(Exception)
    async def bug(_: Request, __: Exception) -> Response:
        return answer(KilnError("The service failed. Its log has the details."))


def _problem(status: int, code: str, detail: str, headers: Mapping[str, str] | None) -> Response:
    problem = Problem(title=HTTPStatus(status).phrase, status=status, detail=detail, code=code)
    return Response(problem.model_dump_json(), status, headers, MEDIA_TYPE)
