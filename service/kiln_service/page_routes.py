"""The web page and the OpenAPI page. Their files hold no data, so they need no key."""

from pathlib import Path

from fastapi import FastAPI, Response
from fastapi.responses import FileResponse
from fastapi.staticfiles import StaticFiles
from starlette.types import Scope

_FILES = Path(__file__).with_name("page")

_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
)
# With no trusted type allowed, the browser refuses to parse any string as markup.
_PAGE_POLICY = f"{_POLICY}; img-src 'self'; require-trusted-types-for 'script'; trusted-types 'none'"
_SWAGGER_POLICY = f"{_POLICY}; img-src 'self' data:"
_HEADERS = {
    "Cache-Control": "no-cache",  # After an upgrade, a browser must not mix old modules with new ones.
    "Referrer-Policy": "same-origin",  # With no-referrer, a POST's Origin is "null", which is refused.
    "X-Content-Type-Options": "nosniff",
}


class _Files(StaticFiles):
    async def get_response(self, path: str, scope: Scope) -> Response:
        response = await super().get_response(path, scope)
        response.headers.update(_HEADERS | {"Content-Security-Policy": _PAGE_POLICY})
        return response


def install(app: FastAPI) -> None:
    @app.api_route("/", methods=["GET", "HEAD"], include_in_schema=False)
    async def get_page() -> Response:
        return _document("index.html", _PAGE_POLICY)

    @app.api_route("/compare", methods=["GET", "HEAD"], include_in_schema=False)
    async def get_comparing_page() -> Response:
        return _document("compare.html", _PAGE_POLICY)

    @app.api_route("/docs", methods=["GET", "HEAD"], include_in_schema=False)
    async def get_openapi_page() -> Response:
        return _document("docs.html", _SWAGGER_POLICY)

    app.mount("/page", _Files(directory=_FILES))
    app.mount("/docs/assets", _Files(packages=[("fastapi_offline", "static")]))


def _document(name: str, policy: str) -> Response:
    return FileResponse(_FILES / name, headers=_HEADERS | {"Content-Security-Policy": policy})
