import os
import shutil
from contextlib import ExitStack
from functools import cache
from types import SimpleNamespace

import pytest
from playwright.sync_api import expect, sync_playwright

from kiln.spec.settings import Settings
from kiln.store import Store
from tests.support.proxy import tls_proxy
from tests.support.service import KILN, serving

PATIENCE_MS = 60_000


@pytest.fixture(scope="module")  # No longer: Playwright keeps an event loop running in this thread.
def browser():
    if not (chromium := shutil.which("chromium")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("chromium is not installed")
    expect.set_options(timeout=PATIENCE_MS)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium)
        yield browser
        browser.close()


@pytest.fixture(params=["direct", pytest.param("proxied", marks=pytest.mark.faults)])
def site_of(request, tmp_path):
    """Gives the address of a service's page: its own, or one behind TLS and below a prefix."""
    if request.param == "direct":
        yield lambda http: str(http.base_url.join("/"))
        return
    with ExitStack() as stack:
        yield cache(lambda http: stack.enter_context(tls_proxy(http.base_url.port, tmp_path)))


@pytest.fixture
def visit(browser, site_of):
    """Opens a path of a client's service. A script's error or a request to another host fails the test."""
    context = browser.new_context(viewport={"width": 1200, "height": 900}, ignore_https_errors=True)
    context.set_default_timeout(PATIENCE_MS)
    faults = []

    def visit(http, path="/", *, expecting=()):
        """`expecting` has words of the failed requests that the test brings about."""
        site = site_of(http)

        def check_message(message):
            if message.type == "error" and not any(words in message.text for words in expecting):
                faults.append(message.text)

        page = context.new_page()
        page.on("console", check_message)
        page.on("pageerror", faults.append)
        page.on("request", lambda request: request.url.startswith(site) or faults.append(request.url))
        page.goto(site + path.removeprefix("/"))
        return page

    yield visit
    context.close()
    assert faults == []


@pytest.fixture(scope="session")
def api_without_worker(tmp_path_factory):
    folder = tmp_path_factory.mktemp("idle")
    with serving([*KILN, "api"], folder / "api.log", KILN_MAX_UPLOAD_BYTES="100000") as (_, http):
        settings = Settings(data_dir=folder / "kiln-data", lease_seconds=600)
        yield SimpleNamespace(http=http, store=Store.open(settings), settings=settings)


@pytest.fixture
def idle(api_without_worker):
    """A real API with no worker, and its store, through which a test takes the worker's place."""
    yield api_without_worker
    # Or else their results would answer the next test's jobs.
    for job in api_without_worker.http.get("/jobs?state=succeeded").json()["jobs"]:
        api_without_worker.http.delete(f"/jobs/{job['id']}")
