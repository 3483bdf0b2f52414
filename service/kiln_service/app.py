"""The FastAPI application."""

from collections.abc import Callable
from importlib.metadata import version
from typing import Any

from fastapi import Depends, FastAPI

from kiln.spec.settings import Settings
from kiln.store import Store
from kiln_service import (
    comparison_routes,
    job_routes,
    openapi,
    page_routes,
    problems,
    result_routes,
    service_routes,
    submit_routes,
)
from kiln_service.access import OwnSiteOnly
from kiln_service.context import Service, authenticate
from kiln_service.metrics import CountRequests


class _Application(FastAPI):
    def openapi(self) -> dict[str, Any]:
        document = super().openapi()
        openapi.amend(document)
        return document


def create_app(store: Store, settings: Settings, is_stopping: Callable[[], bool] = lambda: False) -> FastAPI:
    app = _Application(
        title="Kiln",
        summary="Compiles ONNX models into faster, checked artifacts for stock ONNX Runtime.",
        version=version("onnx-kiln"),
        description=openapi.DESCRIPTION,
        openapi_tags=openapi.TAGS,
        servers=[{"url": "."}],  # Relative, so that the routes can be tried below a proxy's prefix.
        docs_url=None,  # FastAPI's own page loads its scripts from a CDN.
        redoc_url=None,
        responses=openapi.documented("forbidden_host", "forbidden_origin", "internal_error"),
    )
    app.state.service = service = Service.of(store, settings, is_stopping)
    problems.install(app)
    if not settings.api_keys:
        app.add_middleware(OwnSiteOnly, settings)
    app.add_middleware(CountRequests, service.metrics)
    keyed = openapi.documented("unauthorized", "unavailable")
    # Each of these routes takes the caller. Asking for it here too would slow every status poll.
    for routes in (job_routes, submit_routes, result_routes, comparison_routes):
        app.include_router(routes.router, responses=keyed)
    app.include_router(service_routes.router, dependencies=[Depends(authenticate)], responses=keyed)
    app.include_router(service_routes.probes)
    page_routes.install(app)
    return app
