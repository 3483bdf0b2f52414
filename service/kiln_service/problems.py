"""Every error becomes an RFC 9457 problem document here, and nowhere else."""

import logging
from collections.abc import Mapping
from http import HTTPStatus
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel
from sqlalchemy.exc import OperationalError
from starlette.exceptions import HTTPException

from kiln.errors import InvalidRequestError, KilnError

MEDIA_TYPE = "application/problem+json"

_STATUS_OF_CODE = {
    "invalid_multipart": HTTPStatus.BAD_REQUEST,
    "job_not_found": HTTPStatus.NOT_FOUND,
    "upload_stalled": HTTPStatus.REQUEST_TIMEOUT,
    "job_not_succeeded": HTTPStatus.CONFLICT,
    "limit_exceeded": HTTPStatus.REQUEST_ENTITY_TOO_LARGE,
    "unsupported_media_type": HTTPStatus.UNSUPPORTED_MEDIA_TYPE,
    "unavailable": HTTPStatus.SERVICE_UNAVAILABLE,
    "storage_failed": HTTPStatus.INSUFFICIENT_STORAGE,
}

logger = logging.getLogger(__name__)


class Problem(BaseModel, frozen=True):
    type: str = "about:blank"
    title: str
    status: int
    detail: str
    code: str


# Naming the ranges keeps FastAPI from documenting its own 422 body, which is never sent.
DOCUMENTED: dict[int | str, dict[str, Any]] = {
    statuses: {"description": "A problem", "content": {MEDIA_TYPE: {"schema": Problem.model_json_schema()}}}
    for statuses in ("4XX", "5XX")
}


def install(app: FastAPI) -> None:
    @app.exception_handler(KilnError)
    async def kiln_error(_: Request, error: KilnError) -> Response:
        default = 422 if isinstance(error, InvalidRequestError) else 500
        return _problem(_STATUS_OF_CODE.get(error.code, default), error.code, error.message)

    @app.exception_handler(RequestValidationError)
    async def bad_parameter(_: Request, error: RequestValidationError) -> Response:
        faults = (f"{fault['loc'][-1]}: {fault['msg']}." for fault in error.errors())
        return _problem(422, InvalidRequestError.code, " ".join(faults))

    @app.exception_handler(HTTPException)
    async def no_such_route(_: Request, error: HTTPException) -> Response:
        code = HTTPStatus(error.status_code).name.lower()
        return _problem(error.status_code, code, f"{error.detail}. /docs lists the routes.", error.headers)

    @app.exception_handler(OperationalError)
    async def database_away(_: Request, error: OperationalError) -> Response:
        logger.warning("The database is unavailable: %s", error.orig)
        return _problem(503, "unavailable", "The service cannot reach its database. Try again shortly.")

    @app.exception_handler(Exception)
    async def bug(_: Request, __: Exception) -> Response:
        return _problem(500, KilnError.code, "The service failed. Its log has the details.")


def _problem(status: int, code: str, detail: str, headers: Mapping[str, str] | None = None) -> Response:
    problem = Problem(title=HTTPStatus(status).phrase, status=status, detail=detail, code=code)
    return Response(problem.model_dump_json(), status, headers, MEDIA_TYPE)
