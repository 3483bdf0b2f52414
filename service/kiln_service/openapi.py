"""The parts of the OpenAPI document that FastAPI cannot derive from the routes."""

from collections import defaultdict
from typing import Any

from kiln.spec.options import Options
from kiln.store.files import Role
from kiln.target import GPU_ARCHITECTURES, TARGETS, Target
from kiln_service.form import FILE_PARTS, TEXT_PARTS
from kiln_service.problems import CODES, HEADERS, MEDIA_TYPE, Problem

DESCRIPTION = """
Send a model to `POST /compile`, wait with `GET /jobs/{job_id}?wait=60`, and fetch
`GET /jobs/{job_id}/artifact`. The [web page](./) does the same.

If the service has keys, send one as a bearer token. An error is an RFC 9457 problem document with a stable
`code`. An unknown path is `not_found` (404), and a wrong method `method_not_allowed` (405).
"""
TAGS = [
    {"name": "jobs", "description": "Submit, follow, stop and remove jobs."},
    {"name": "results", "description": "What a job made."},
    {"name": "comparisons", "description": "Two jobs side by side."},
    {"name": "service", "description": "The service's targets, limits and health."},
]

Responses = dict[int | str, dict[str, Any]]


def documented(*codes: str) -> Responses:
    """The responses for these error codes."""
    causes = defaultdict(list)
    for code in codes:
        status, cause = CODES[code]
        causes[status].append(f"`{code}`: {cause}")
    content = {MEDIA_TYPE: {"schema": _reference("Problem")}}
    return {
        status: {"description": "\n\n".join(lines), "content": content, "headers": _error_headers(status)}
        for status, lines in causes.items()
    }


def _error_headers(status: int) -> dict[str, object]:
    return {
        name: {"schema": {"type": "string"}, "example": value}
        for name, value in HEADERS.get(status, {}).items()
    }


def header(name: str, description: str) -> dict[str, object]:
    return {name: {"description": description, "schema": {"type": "string"}}}


def upload_body() -> dict[str, object]:
    file = {"type": "string", "format": "binary", "contentMediaType": "application/octet-stream"}
    files, text = {"type": "array", "items": file}, {"type": "string", "default": ""}
    targets = [*TARGETS, *(Target.of_gpu(number).name for number in GPU_ARCHITECTURES)]
    # Without a default or an example, Swagger UI fills a part with values of its own making.
    shapes: dict[str, dict[str, Any]] = {
        Role.MODEL: file,
        Role.DATA: files | {"default": []},
        Role.SAMPLES: files | {"default": []},
        "target": text | {"examples": targets},  # The web page offers these.
        "options": _reference("Options") | {"examples": [{}]},
    }
    parts = {
        str(name): shapes.get(name, text) | {"description": description}
        for name, description in (*FILE_PARTS.items(), *TEXT_PARTS.items())
    }
    schema = {"type": "object", "properties": parts, "additionalProperties": False}
    return {
        "description": "The parts may come in any order. A blank text part means its default.",
        "required": True,
        "content": {"multipart/form-data": {"schema": schema}},
    }


def amend(document: dict[str, Any]) -> None:
    schemas = document["components"]["schemas"]
    schemas.update(Options=Options.model_json_schema(), Problem=Problem.model_json_schema())
    _drop_validation_errors(document)
    paths = document["paths"]
    document["paths"] = {"/compile": paths["/compile"]} | paths  # Readers start with it.
    # FastAPI describes events with `itemSchema`, which the OpenAPI 3.1 that it declares does not have.
    content = paths["/jobs/{job_id}/events"]["get"]["responses"]["200"]["content"]
    events = content["text/event-stream"]
    if "itemSchema" in events:
        events["schema"] = events.pop("itemSchema")


def _drop_validation_errors(document: dict[str, Any]) -> None:
    """FastAPI's own 422 body is never sent."""
    for name in ("HTTPValidationError", "ValidationError"):
        document["components"]["schemas"].pop(name, None)
    for methods in document["paths"].values():
        for operation in methods.values():
            if MEDIA_TYPE not in operation["responses"].get("422", {}).get("content", {}):
                operation["responses"].pop("422", None)


def _reference(schema: str) -> dict[str, Any]:
    return {"$ref": f"#/components/schemas/{schema}"}
