"""Two jobs side by side."""

import json
import re

import pytest
from playwright.sync_api import expect

from kiln.spec.job import Notice
from kiln.spec.report import Report, Summary
from tests.support.service import KILN, finish, serving, submit
from tests.support.stand_in import accepted, succeed

pytestmark = pytest.mark.slow

MARKUP = "<img src=x onerror=alert(1)>"
WIDTHS = "[document.documentElement.scrollWidth, document.documentElement.clientWidth]"


def stood_in(idle, target="x86-64-v2", **options):
    job = accepted(idle.http, options=json.dumps({"cache": False, **options}))
    report = Report(summary=Summary(verified="model", speedup=1.5, max_error=0.03), target=target)
    return succeed(idle.store, job, report=report)["id"]


def test_a_second_job_is_chosen_and_a_worker_races_the_two(visit, service, model):
    options = json.dumps({"keep": "all", "precision": "bf16", "model_id": MARKUP})
    a = finish(service, submit(service, model))["id"]
    b = finish(service, submit(service, model, options=options))["id"]
    page = visit(service, f"/compare?a={a}")
    page.get_by_label("Search by").fill(b)
    expect(page.locator("tbody tr")).to_have_count(1)
    page.get_by_role("link", name="dense.onnx").click()
    expect(page.get_by_label("Side by side")).to_contain_text(MARKUP)
    expect(page.locator(".differs")).to_have_text(["precisiondefaultbf16"])

    tiles = page.get_by_label("B beside A")
    expect(tiles).to_contain_text("Same model")
    first = service.post("/comparisons", params={"a": a, "b": b}).json()
    race, output = first["result"]["races"][0], first["result"]["outputs"][0]
    low, high = race["speedup_interval"]
    expect(tiles).to_contain_text(re.compile(f"{race['speedup']:.3f}.*{low:.3f}. to {high:.3f}"))
    expect(page.get_by_label("Outputs")).to_contain_text(re.compile(f"scores.*{output['cosine']:.5f}"))
    page.set_viewport_size({"width": 390, "height": 800})
    assert page.evaluate(WIDTHS) == [390, 390]

    again = page.get_by_role("button", name="Race again")
    with page.expect_response(re.compile("again=true")) as second:
        again.click()
    assert second.value.json()["id"] != first["id"]
    expect(again).to_be_enabled()
    expect(again).to_be_focused()
    expect(tiles).to_contain_text("Same model")


def test_the_jobs_own_figures_show_while_the_race_waits_and_after_it_fails(visit, idle):
    a, b = stood_in(idle), stood_in(idle, precision="int8")
    page = visit(idle.http, f"/compare?a={a}&b={b}")
    expect(page.get_by_role("row", name="Built in")).to_contain_text("fp32int8")
    expect(page.get_by_role("row", name="Error against")).to_contain_text("3.0e-2")
    expect(page.get_by_label("The race is in the queue")).to_contain_text("Waiting for a free worker")
    waiting = idle.http.post("/comparisons", params={"a": a, "b": b}).json()["id"]
    error = Notice(code="not_comparable", message=MARKUP)
    idle.store.leases.fail(idle.store.leases.claim(waiting, "stand-in"), error)
    expect(page.locator("main .error")).to_have_text(f"not_comparable{MARKUP}")
    expect(page.get_by_label("Side by side")).to_be_visible()


def test_it_asks_for_a_key_and_then_offers_jobs(visit, tmp_path):
    with serving([*KILN, "api"], tmp_path / "api.log", KILN_API_KEYS="ann:secret") as (_, http):
        page = visit(http, "/compare", expecting=("401",))
        page.get_by_label("API key").fill("secret")
        page.get_by_role("button", name="Continue").click()
        expect(page.get_by_label("Choose the first job")).to_contain_text("No other job")


def test_what_cannot_be_compared_is_explained(visit, idle):
    a, queued = stood_in(idle), accepted(idle.http, options='{"cache": false}')["id"]
    for b, words in {
        stood_in(idle, "aarch64"): "No live worker runs both",
        queued: "its state is queued",
        "0" * 32: "No such job",
        "../limits": "No such job",
    }.items():
        page = visit(idle.http, f"/compare?a={a}&b={b}", expecting=("404", "409"))
        expect(page.locator("main")).to_contain_text(words)
    idle.http.delete(f"/jobs/{queued}")
