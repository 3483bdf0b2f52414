"""The FastAPI application, and the server that runs it."""

import logging
import os
import socket
from collections.abc import Callable
from importlib.metadata import version

import uvicorn
from fastapi import FastAPI

from kiln.settings import Settings, SettingsError
from kiln.store import Store
from kiln.store.sweeper import sweeping
from kiln_service import job_routes, problems, service_routes

_SHUTDOWN_SECONDS = 5

logger = logging.getLogger(__name__)


def create_app(store: Store, settings: Settings, is_stopping: Callable[[], bool] = lambda: False) -> FastAPI:
    app = FastAPI(
        title="Kiln",
        summary="Compiles ONNX models into faster, checked artifacts for stock ONNX Runtime.",
        version=version("onnx-kiln"),
        redoc_url=None,
        responses=problems.DOCUMENTED,
    )
    app.state.store = store
    app.state.settings = settings
    app.state.is_stopping = is_stopping
    problems.install(app)
    app.include_router(job_routes.router)
    app.include_router(service_routes.router)
    return app


def listen(settings: Settings) -> socket.socket:
    """Take the port. This comes first, so that a port in use is reported before anything starts."""
    if os.environ.get("KILN_API_KEYS"):
        raise SettingsError(
            "KILN_API_KEYS is set, but this version of Kiln checks no keys. Unset it, and put the service "
            "behind a proxy that authenticates."
        )
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    try:
        listener = socket.create_server((settings.host, settings.port), family=family)
    except OSError as error:
        raise SettingsError(
            f"Cannot listen on {settings.host} port {settings.port}: {error.strerror}. "
            "Choose another with --host or --port."
        ) from None
    # asyncio sets this only on sockets of its own making. Without it each answer waits 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def run_api(store: Store, settings: Settings, listener: socket.socket) -> None:
    """Answer requests until SIGTERM or SIGINT."""
    app = create_app(store, settings, is_stopping=lambda: server.should_exit)
    server: uvicorn.Server = uvicorn.Server(
        uvicorn.Config(app, log_config=None, timeout_graceful_shutdown=_SHUTDOWN_SECONDS)
    )
    host, port = listener.getsockname()[:2]
    logger.info("Kiln is listening on http://%s:%d", f"[{host}]" if ":" in host else host, port)
    with sweeping(store, settings):
        server.run(sockets=[listener])
