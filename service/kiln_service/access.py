"""Who is calling, and whether they may. All of it is decided from the headers, before any body is read."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from ipaddress import ip_address
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from kiln.base.errors import KilnError, quote
from kiln.spec.settings import Settings
from kiln.store.jobs import ANONYMOUS
from kiln_service import problems


@dataclass(frozen=True)
class Caller:
    owner: str
    is_admin: bool = False

    def sees(self, owner: str) -> bool:
        return self.is_admin or owner == self.owner


class Keyring:
    def __init__(self, settings: Settings) -> None:
        # By hash, so that the time that a look-up takes says nothing about any key.
        self._callers: Mapping[bytes, Caller] = {
            _hash(key): Caller(owner, owner in settings.admins) for key, owner in settings.api_keys.items()
        }

    def caller(self, key: str | None) -> Caller:
        if not self._callers:
            return Caller(ANONYMOUS)
        if key and (caller := self._callers.get(_hash(key))):
            return caller
        fault = "does not know that key" if key else "needs a key"
        raise KilnError(
            f"This service {fault}. Send yours as `Authorization: Bearer KEY`; "
            "the kiln command reads it from KILN_API_KEY.",
            code="unauthorized",
        )


class OwnSiteOnly:
    """Keeps web pages from using a service that has no keys, through a visitor's browser.

    A page can post a form to any address, which `Origin` gives away. It can also point its own
    domain at this address and so read the answers, which `Host` gives away.
    """

    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        self._app = app
        self._names = {"localhost", *map(_host_name, (settings.host, *settings.allowed_hosts))} - {""}
        self._any_address = settings.allow_anonymous

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        error = self._refusal(Headers(scope=scope)) if scope["type"] == "http" else None
        await (problems.answer(error) if error else self._app)(scope, receive, send)

    def _refusal(self, headers: Headers) -> KilnError | None:
        host = headers.get("host", "")
        if not self._is_ours(_host_name(host)):
            return KilnError(
                f"This service has no keys, and does not answer to the host {quote(host)}. "
                "Use localhost, or add the name to KILN_ALLOWED_HOSTS.",
                code="forbidden_host",
            )
        origin = headers.get("origin")
        if origin is not None and origin.partition("://")[2].lower() != host.lower():
            return KilnError(
                f"This service has no keys, so it refuses requests from pages of {quote(origin)}. "
                "Call it from a program, or from its own pages.",
                code="forbidden_origin",
            )
        return None

    def _is_ours(self, name: str) -> bool:
        if name in self._names:
            return True
        try:
            return ip_address(name).is_loopback or self._any_address
        except ValueError:
            return False


def _host_name(authority: str) -> str:
    try:
        return urlsplit(f"//{authority}").hostname or ""
    except ValueError:
        return ""


def _hash(key: str) -> bytes:
    return hashlib.sha256(key.encode()).digest()
