"""The port, and the server that runs the application on it."""

import logging
import socket
from ipaddress import ip_address

import uvicorn

from kiln.spec.settings import Settings, SettingsError
from kiln.store import Store
from kiln.store.sweeper import sweeping
from kiln_service.app import create_app

logger = logging.getLogger(__name__)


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
