"""What routes are handed."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Annotated, TypeVar, cast
from urllib.parse import unquote

from anyio import CapacityLimiter, fail_after, to_thread
from fastapi import Depends, Request
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer

from kiln.spec.settings import Settings
from kiln.store import Store
from kiln.store.detached import detached
from kiln_service.access import Caller, Keyring
from kiln_service.metrics import Metrics
from kiln_service.watcher import Watcher

BLOB_SECONDS = 20

Result = TypeVar("Result")

_BEARER = HTTPBearer(auto_error=False, description="A key from KILN_API_KEYS, if the service has any.")
_Bearer = Annotated[HTTPAuthorizationCredentials | None, Depends(_BEARER)]


@dataclass(frozen=True)
class Service:
    store: Store
    settings: Settings
    keyring: Keyring
    metrics: Metrics
    watcher: Watcher
    # Each kind of blocking work has threads of its own, so a slow disk or a frozen broker holds up no
    # status poll. Polls get few: more would only fight the event loop for the interpreter.
    poll_threads: CapacityLimiter = field(default_factory=lambda: CapacityLimiter(4))
    upload_threads: CapacityLimiter = field(default_factory=lambda: CapacityLimiter(8))
    blob_threads: CapacityLimiter = field(default_factory=lambda: CapacityLimiter(64))
    broker_threads: CapacityLimiter = field(default_factory=lambda: CapacityLimiter(2))

    @classmethod
    def of(cls, store: Store, settings: Settings, is_stopping: Callable[[], bool]) -> "Service":
        return cls(store, settings, Keyring(settings), Metrics(store), Watcher(store, is_stopping))

    @property
    def retention_seconds(self) -> float:
        return self.settings.retention_hours * 3600

    async def in_blob_store(self, call: Callable[[], Result], seconds: float | None = BLOB_SECONDS) -> Result:
        """The call is left behind when the time is up, the caller goes away or the API stops."""
        with fail_after(seconds):
            async with self.blob_threads:
                return await asyncio.wrap_future(detached(call))

    async def ring(self, job_id: str, queue: str) -> None:
        await to_thread.run_sync(self.store.ring, job_id, queue, limiter=self.broker_threads)


async def _service(request: Request) -> Service:
    return cast(Service, request.app.state.service)


async def authenticate(request: Request, bearer: _Bearer) -> Caller:
    return (await _service(request)).keyring.caller(bearer.credentials if bearer else None)


async def _authenticate_download(request: Request, bearer: _Bearer) -> Caller:
    """A link can send no header, so the web page lends its key to a download in a short-lived cookie."""
    key = bearer.credentials if bearer else unquote(request.cookies.get("kiln_key", ""))
    return (await _service(request)).keyring.caller(key)


CurrentService = Annotated[Service, Depends(_service)]
CurrentCaller = Annotated[Caller, Depends(authenticate)]
DownloadingCaller = Annotated[Caller, Depends(_authenticate_download)]
