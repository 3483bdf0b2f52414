"""The FastAPI application, and the server that runs it."""

import logging
import socket
from collections.abc import Callable
from importlib.metadata import version
from ipaddress import ip_address
from typing import Any

import uvicorn
from fastapi import Depends, FastAPI

from kiln.settings import Settings, SettingsError
from kiln.store import Store
from kiln.store.sweeper import sweeping
from kiln_service import (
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

logger = logging.getLogger(__name__)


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
    for routes in (job_routes, submit_routes, result_routes):
        app.include_router(routes.router, responses=keyed)
    app.include_router(service_routes.router, dependencies=[Depends(authenticate)], responses=keyed)
    app.include_router(service_routes.probes)
    page_routes.install(app)
    return app


def _check_exposure(settings: Settings, address: str) -> None:
    if not (ip_address(address).is_loopback or settings.api_keys or settings.allow_anonymous):
        raise SettingsError(
            f"On {settings.host}, anyone who reaches the port could run jobs and read them. Set "
            "KILN_API_KEYS=owner:key, or KILN_ALLOW_ANONYMOUS=true if that is what you want."
        )


def listen(settings: Settings) -> socket.socket:
    """Take the port. This comes first, so that a port in use is reported before anything starts."""
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    try:
        address = socket.getaddrinfo(settings.host, settings.port, family, socket.SOCK_STREAM)[0][4]
        _check_exposure(settings, str(address[0]))
        listener = socket.create_server(address, family=family)
    except OSError as error:
        raise SettingsError(
            f"Cannot listen on {settings.host} port {settings.port}: {error.strerror}. "
            "Choose another with --host or --port."
        ) from None
    # asyncio sets this only on sockets of its own making. Without it each answer waits 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def run_api(store: Store, settings: Settings, listener: socket.socket) -> None:
    """Answer requests until SIGTERM or SIGINT. Waits then end at once, and transfers get time to finish."""
    app = create_app(store, settings, is_stopping=lambda: server.should_exit)
    server: uvicorn.Server = uvicorn.Server(
        uvicorn.Config(
            app, log_config=None, access_log=False, timeout_graceful_shutdown=settings.shutdown_seconds
        )
    )
    host, port = listener.getsockname()[:2]
    logger.info("Kiln is listening on http://%s:%d", f"[{host}]" if ":" in host else host, port)
    with sweeping(store, settings):
        server.run(sockets=[listener])
