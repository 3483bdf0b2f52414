"""The form, the list and a job's page, while the test decides what becomes of each job."""

import json
import re

import pytest
from playwright.sync_api import expect

from kiln.spec.job import Notice
from kiln.spec.report import Report, Summary
from kiln.spec.request import CompileRequest
from kiln.spec.settings import Settings
from kiln.store import Store
from kiln.store.files import Role
from kiln.store.leases import Standing
from tests.support.page import DROP, choose, press_compile
from tests.support.service import KILN, serving
from tests.support.stand_in import ZIP, accepted, announce, succeed

pytestmark = pytest.mark.slow


def job_count(http):
    return len(http.get("/jobs").json()["jobs"])


def test_a_refusal_shows_beside_the_form_and_loses_nothing(visit, idle):
    announce(idle.store)
    before = job_count(idle.http)
    page = visit(idle.http, expecting=["422"])

    def assert_refused(words):
        press_compile(page)
        expect(page.get_by_role("alert")).to_contain_text(words)

    assert_refused("Choose an ONNX file")
    choose(page, bytes(200_000))
    assert_refused("this service takes 100 kB")
    page.evaluate(DROP, ["w.bin", "Net.ONNX", "real.npz"])
    page.get_by_label("Target").select_option("cuda-sm_90")
    expect(page.get_by_text("No live worker runs this target")).to_be_visible()
    page.get_by_label("Shape hints").fill("x:1x2")
    page.get_by_text("Options", exact=True).click()
    page.get_by_label("Check and time").uncheck()
    page.get_by_label("Threads").fill("many")
    assert_refused("Option threads cannot take 'many'")
    expect(page.get_by_label("Threads")).to_be_focused()
    page.get_by_label("Threads").fill(" 3 ")
    options = page.get_by_label("All options")
    expect(options).to_have_value('{"verify": false, "threads": 3}')
    for text, words in {
        "{a: 1}": "not valid JSON",
        "[1]": "not a JSON object",
        '{"threads": 2, "threads": 3}': "two different values",
        '{"min_op": 2}': "min_ops",
    }.items():
        options.fill(text)
        assert_refused(words)
        expect(options).to_be_focused()
    assert job_count(idle.http) == before

    options.fill("{\u201cmin_ops\u201d: 2, 'verify': False, 'threads': 3,}")
    page.locator("#submit-form").evaluate("form => { form.requestSubmit(); form.requestSubmit() }")
    expect(page.get_by_role("heading", level=1)).to_have_text("Net.ONNX")
    assert job_count(idle.http) == before + 1
    job_id = page.url.rpartition("/")[2]
    files = {file.role: file.name for file in idle.store.jobs.files(job_id, *Role)}
    assert files == {Role.MODEL: "Net.ONNX", Role.DATA: "w.bin", Role.SAMPLES: "real.npz"}
    wanted = CompileRequest.parse("x:1x2", "cuda-sm_90", {"verify": False, "threads": 3, "min_ops": 2})
    assert idle.store.jobs.get(job_id)["request"] == wanted.model_dump_json()


def test_a_job_is_followed_live_and_cancelled(visit, idle):
    job = accepted(idle.http, target="aarch64")
    page = visit(idle.http, f"/#/jobs/{job['id']}")
    expect(page.locator("#job")).to_contain_text(job["waiting_reason"])
    lease = idle.store.leases.claim(job["id"], "stand-in")
    idle.store.leases.renew(lease, "load", 0.1, "first <b>line</b>\n")
    expect(page.get_by_label("Log")).to_have_text("Attempt 1 on stand-in first <b>line</b>")
    idle.store.leases.renew(lease, "build", 0.4, "second\n")
    expect(page.get_by_label("Log")).to_have_text("Attempt 1 on stand-in first <b>line</b> second")
    expect(page.get_by_role("heading", name="Building kernels")).to_be_visible()
    expect(page.get_by_label("Progress")).to_have_attribute("value", "0.4")
    expect(page.locator("#job")).to_contain_text(re.compile(r"40% · [\d.]+ s"))
    for stage, words in {
        "start": "Fetching the model",
        "waiting": "Another compile",
        "store": "Storing",
    }.items():
        idle.store.leases.renew(lease, stage, 0.4)
        expect(page.locator("#job")).to_contain_text(words)

    with page.expect_response("**/cancel"):
        page.get_by_role("button", name="Cancel job").press("Enter")
    expect(page.get_by_role("button", name="Cancelling")).to_be_focused()
    assert idle.store.leases.renew(lease, "build", 0.5) is Standing.CANCEL_REQUESTED
    idle.store.leases.cancel(lease)
    expect(page.locator("#job .badge")).to_have_text("cancelled")
    expect(page.get_by_role("button", name="Cancel")).to_be_hidden()
    expect(page.get_by_role("link", name="Compile again")).to_be_focused()
    expect(page.get_by_role("link", name="Compare")).to_be_hidden()


def test_a_deleted_job_says_so(visit, idle):
    job = accepted(idle.http)
    page = visit(idle.http, f"/#/jobs/{job['id']}.", expecting=["404"])
    expect(page.locator("#job .badge")).to_have_text("queued")
    idle.http.delete(f"/jobs/{job['id']}")
    expect(page.get_by_role("heading", level=1)).to_have_text("No such job")


def test_the_list_pages_filters_and_refreshes(visit, idle):
    for job in idle.http.get("/jobs").json()["jobs"]:
        idle.http.delete(f"/jobs/{job['id']}")
    page = visit(idle.http)
    expect(page.get_by_text("No jobs yet")).to_be_visible()
    names = [f"{number}.onnx" for number in range(17)]
    jobs = [accepted(idle.http, ("model", (name, b"x"))) for name in names]
    links = page.get_by_role("table").get_by_role("link")
    expect(links).to_have_text(names[:1:-1])
    page.get_by_role("button", name="Older").press("Enter")
    expect(links).to_have_text(["1.onnx", "0.onnx"])
    expect(page.get_by_role("button", name="Newer")).to_be_focused()
    page.reload()
    expect(links).to_have_text(["1.onnx", "0.onnx"])
    page.get_by_role("button", name="Newer").click()
    expect(links).to_have_count(15)
    idle.store.leases.fail(idle.store.leases.claim(jobs[0]["id"], "w"), Notice(code="c", message="m"))
    page.get_by_label("State").select_option("failed")
    expect(links).to_have_text(["0.onnx"])
    page.reload()
    expect(links).to_have_text(["0.onnx"])
    page.get_by_label("State").select_option("")
    accepted(idle.http, options='{"model_id": "Ranker 100%"}')
    for text, found in (
        (jobs[3]["id"][:8], ["3.onnx"]),
        (" ranker", ["m.onnx"]),
        ("16.", ["16.onnx"]),
        ("%", ["m.onnx"]),
    ):
        page.get_by_label("Search jobs").fill(text)
        expect(links).to_have_text(found)
    page.reload()
    expect(page.get_by_label("Search jobs")).to_have_value("%")
    expect(links).to_have_text(["m.onnx"])


def row_of(page, job):
    return page.get_by_role("row").filter(has_text=job["id"][:8])


def test_the_list_shows_precision_error_and_whether_a_speed_up_is_noise(visit, idle):
    def built(options, **summary):
        job = accepted(idle.http, options=json.dumps(options | {"cache": False}))
        return succeed(idle.store, job, report=Report(summary=Summary(**summary)))

    unsure = built({"precision": "int8"}, max_error=0.03, speedup=1.4, speedup_interval=(0.9, 1.8))
    sure = built({}, max_error=2e-7, speedup=1.02, speedup_interval=(1.01, 1.03))
    old = built({}, speedup=1.5)
    failed = accepted(idle.http, options='{"precision": "fp16"}')
    idle.store.leases.fail(idle.store.leases.claim(failed["id"], "w"), Notice(code="timeout", message="m"))
    page = visit(idle.http)
    for job, texts in (
        (unsure, ["succeeded", "cpu", "int8", "3.0e-2", "1.40\u00d7within noise"]),
        (sure, ["succeeded", "cpu", "fp32", "2.0e-7", "1.02\u00d7"]),
        (old, ["succeeded", "cpu", "fp32", "\u2013", "1.50\u00d7"]),
        (failed, ["failedtimeout", "cpu", "fp16", "\u2013", "\u2013"]),
    ):
        expect(row_of(page, job).locator("td:not(.name)")).to_have_text(texts)

    link = row_of(page, sure).get_by_role("link")
    link.focus()
    expect(row_of(page, accepted(idle.http, options='{"cache": false}'))).to_be_visible()
    expect(link).to_be_focused()
    link.press("Enter")
    compare = page.get_by_role("link", name="Compare with another job")
    assert compare.evaluate("link => link.href") == f"{page.url.partition('#')[0]}compare?a={sure['id']}"


def test_the_list_shows_what_auto_chose_and_a_pass_mark(visit, idle):
    job = succeed(idle.store, accepted(idle.http, options='{"cache": false}'))
    job = idle.http.get(f"/jobs/{job['id']}").json() | {"options": {"precision": "auto"}}
    page = visit(idle.http)
    page.route("**/jobs?*", lambda route: route.fulfill(json={"jobs": [job], "next_cursor": None}))
    expect(row_of(page, job).get_by_role("cell").nth(3)).to_have_text("auto")
    job["summary"] |= {"precision": "int8", "max_error": 0.47, "margin": {"verdict": "pass"}}
    expect(row_of(page, job).get_by_role("cell").nth(3)).to_have_text("int8by auto")
    expect(row_of(page, job).get_by_role("cell").nth(4)).to_have_text("4.7e-1pass")


@pytest.mark.parametrize("width", [1200, 920, 390])
def test_a_list_of_levels_leaves_room_for_the_name(visit, idle, width):
    model = ("model", ("ms-marco-MiniLM-L6.onnx", b"x"))
    job = accepted(idle.http, model, target="x86-64-v2,x86-64-v3,x86-64-v4")
    page = visit(idle.http)
    page.set_viewport_size({"width": width, "height": 900})
    assert row_of(page, job).get_by_role("link").evaluate("link => link.getClientRects().length") == 1
    expect(row_of(page, job).get_by_text("fp32")).to_be_visible()
    assert page.evaluate("document.documentElement.scrollWidth") <= width


def test_a_job_that_is_tried_again_says_so(visit, idle):
    job = accepted(idle.http, target="cuda-sm_90")
    listing, page = visit(idle.http), visit(idle.http, f"/#/jobs/{job['id']}")
    state, again = row_of(listing, job).locator(".state"), page.get_by_text("tried again, as attempt 2")
    first = idle.store.leases.claim(job["id"], "doomed")
    expect(state).to_have_text("running0%")
    expect(page.locator("#job .badge")).to_have_text("running")
    expect(page.get_by_text("tried again")).to_be_hidden()

    Store.open(idle.settings.model_copy(update={"lease_seconds": -1})).leases.renew(first, "load", 0)
    idle.store.leases.reap()
    expect(state).to_have_text("queuedattempt 2")
    expect(again).to_be_visible()
    second = idle.store.leases.claim(job["id"], "stand-in")
    expect(state).to_have_text("running0% · attempt 2")
    expect(page.locator("#job .badge")).to_have_text("running")
    expect(again).to_be_visible()
    succeed(idle.store, job, second)
    expect(again).to_be_hidden()
    expect(page.locator("#job .facts").first).to_contain_text("Attempts2")


def test_show_more_keeps_the_focus_and_then_hands_it_to_what_it_showed(visit, idle):
    page = visit(idle.http)
    page.evaluate("""async () => {
        const { nameList } = await import("./page/widgets.js");
        document.body.append(nameList(Array.from({ length: 110 }, (_, number) => `name ${number}`), 4));
    }""")
    page.get_by_role("button", name="Show 100 more").press("Enter")
    expect(page.get_by_role("button", name="Show 6 more")).to_be_focused()
    page.keyboard.press("Enter")
    expect(page.get_by_text("name 104")).to_be_focused()


def test_with_keys_and_across_a_restart(visit, tmp_path):
    key = "s3;cr%20t="
    command, keys = [*KILN, "api"], {"KILN_API_KEYS": f"ann:{key}"}
    urls = []
    with serving(command, tmp_path / "first.log", **keys) as (_, http):
        page = visit(http, expecting=["401", "502", "net::ERR_"])
        page.on("request", lambda request: urls.append(request.url))
        for typed, words in (("clé", "ASCII"), ("wrong", "does not know that key")):
            page.get_by_label("API key").fill(typed)
            page.keyboard.press("Enter")
            expect(page.get_by_role("alert")).to_contain_text(words)
        page.get_by_label("API key").fill(f" {key} ")
        page.keyboard.press("Enter")
        expect(page.get_by_role("heading", name="Compile a model")).to_be_focused()
        choose(page)
        press_compile(page)
        expect(page.locator("#job .badge")).to_have_text("queued")
        page.reload()
        expect(page.locator("#job .badge")).to_have_text("queued")
    expect(page.get_by_text("This page keeps trying")).to_be_visible()

    succeed(Store.open(Settings(data_dir=tmp_path / "kiln-data")), {"id": page.url.rpartition("/")[2]})
    with serving(command, tmp_path / "second.log", port=http.base_url.port, **keys):
        with page.expect_download() as download:
            page.get_by_role("link", name="Download").click()
        assert download.value.path().read_bytes() == ZIP
        expect(page.get_by_text("This page keeps trying")).to_be_hidden()
        assert "s3" not in json.dumps([*urls, download.value.url]) + page.locator("body").inner_text()

        assert page.context.cookies()
        page.reload()
        page.get_by_role("button", name="Forget key").click()
        expect(page.get_by_label("API key")).to_be_visible()
        assert page.evaluate("localStorage.length") == 0
        assert page.context.cookies() == []


def test_a_download_that_cannot_work_says_why(visit, tmp_path):
    keys = {"KILN_API_KEYS": "ann:new"}
    with serving([*KILN, "api"], tmp_path / "api.log", **keys) as (_, http):
        http.headers["Authorization"] = "Bearer new"
        job = succeed(Store.open(Settings(data_dir=tmp_path / "kiln-data")), accepted(http))
        page = visit(http, f"/#/jobs/{job['id']}", expecting=["401", "404"])
        page.get_by_label("API key").fill("new")
        page.keyboard.press("Enter")
        expect(page.get_by_label("Use the artifact")).to_contain_text(f"-d kiln-{job['id'][:8]}")
        page.evaluate("localStorage.setItem('kiln-api-key', 'expired')")
        page.get_by_role("link", name="Download").click()
        page.get_by_label("API key").fill("new")
        with page.expect_download() as download:
            page.keyboard.press("Enter")
        assert download.value.path().read_bytes() == ZIP
        http.delete(f"/jobs/{job['id']}")
        page.get_by_role("link", name="Download").click()
        expect(page.get_by_role("alert")).to_contain_text("cannot be downloaded. There is no job")
