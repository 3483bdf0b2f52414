"""Requests to one Kiln server: its key, its errors, and retries while it is away."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

import httpx2
from pydantic import BaseModel, ValidationError

from kiln.base.errors import KilnError, quote

_TIMEOUT = httpx2.Timeout(120, connect=10)
_FIRST_PAUSE, _LONGEST_PAUSE = 0.25, 5.0
# An address that has never answered is more likely mistyped than restarting.
_FIRST_CONTACT_SECONDS = 3.0
_LAST_PORT = 65535
_TRANSIENT_STATUSES = (408, 502, 503, 504)

_Result = TypeVar("_Result")
_Record = TypeVar("_Record", bound=BaseModel)


class TransientError(KilnError):
    """The same request may well succeed in a moment."""

    code = "server_unreachable"


class _Problem(BaseModel):
    detail: str
    code: str


class Connection:
    def __init__(self, url: str, api_key: str | None, retry_seconds: float) -> None:
        key = (api_key or os.environ.get("KILN_API_KEY", "")).strip()
        if not (key.isascii() and key.isprintable()):
            raise KilnError("The API key must be one line of ASCII. Check KILN_API_KEY.", code="unauthorized")
        url = url.strip().partition("#")[0]  # as copied from the web page's address bar
        self.url = (url if "://" in url else f"http://{url}").rstrip("/")
        self._retry_seconds = retry_seconds
        self._has_connected = False
        with self._translating_errors():
            headers = {"Authorization": f"Bearer {key}"} if key else {}
            if (httpx2.URL(self.url).port or 0) > _LAST_PORT:  # The system would wrap it round to another.
                raise httpx2.InvalidURL(f"ports end at {_LAST_PORT}")
            self._open = partial(httpx2.Client, base_url=self.url, headers=headers, timeout=_TIMEOUT)
            self._http = self._open()

    def close(self) -> None:
        self._http.close()

    def fetch(self, method: str, path: str, **arguments: Any) -> bytes:
        """The answer to a request that is safe to repeat."""

        def once() -> bytes:
            with self.stream(method, path, **arguments) as response:
                return response.read()

        return self.with_retries(once)

    def record(self, kind: type[_Record], method: str, path: str, **arguments: Any) -> _Record:
        try:
            return kind.model_validate_json(self.fetch(method, path, **arguments))
        except ValidationError:
            raise self._not_kiln(f"something other than a {kind.__name__.lower()}") from None

    @contextmanager
    def stream(self, method: str, path: str, **arguments: Any) -> Iterator[httpx2.Response]:
        if self._http.is_closed:  # A job may outlive its client's `with`.
            self._http = self._open()
        with self._translating_errors(), self._http.stream(method, path, **arguments) as response:
            self._has_connected = True
            if not response.is_success:
                raise self._refusal(response)
            yield response

    def with_retries(self, step: Callable[[], _Result], bytes_done: Callable[[], int] = lambda: 0) -> _Result:
        """Repeat `step` through transient faults. The time allowed restarts when `bytes_done` grows."""
        since, pause, furthest = None, _FIRST_PAUSE, bytes_done()
        while True:
            try:
                return step()
            except TransientError:
                if since is None or bytes_done() > furthest:
                    since, pause, furthest = time.monotonic(), _FIRST_PAUSE, bytes_done()
                if (left := since + self._retry_window - time.monotonic()) <= 0:
                    raise
            time.sleep(min(pause, left))
            pause = min(2 * pause, _LONGEST_PAUSE)

    @property
    def _retry_window(self) -> float:
        return min(
            self._retry_seconds, self._retry_seconds if self._has_connected else _FIRST_CONTACT_SECONDS
        )

    def _refusal(self, response: httpx2.Response) -> KilnError:
        kind = TransientError if response.status_code in _TRANSIENT_STATUSES else KilnError
        try:
            problem = _Problem.model_validate_json(response.read())
        except ValidationError:
            where = f", to {quote(response.headers['location'])}" if response.has_redirect_location else ""
            return self._not_kiln(f"{response.status_code} {response.reason_phrase}{where}", kind)
        return kind(problem.detail, code=problem.code)

    def _not_kiln(self, answer: str, kind: type[KilnError] = KilnError) -> KilnError:
        message = f"{self.url} answered {answer}. Check that it is the address of a running Kiln server."
        return kind(message, code=TransientError.code)

    @contextmanager
    def _translating_errors(self) -> Iterator[None]:
        try:
            yield
        except (httpx2.RequestError, httpx2.InvalidURL) as error:
            is_mistyped = isinstance(error, httpx2.InvalidURL | httpx2.UnsupportedProtocol)
            if not (is_mistyped or isinstance(error, httpx2.ConnectError | httpx2.ConnectTimeout)):
                self._has_connected = True
            raise (KilnError if is_mistyped else TransientError)(
                f"Cannot reach {quote(self.url)} ({error}). Check the address, and that `kiln serve` runs.",
                code=TransientError.code,
            ) from error
