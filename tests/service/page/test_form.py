"""What the form sends: after a drop, for "Compile again", and for the next model."""

import json
import re

import pytest
from playwright.sync_api import expect

from kiln.spec.job import Notice
from tests.support.page import DROP, choose, go_to, hold_uploads, press_compile
from tests.support.stand_in import accepted, succeed

pytestmark = pytest.mark.slow

ASKED = ("model_name", "data_files", "sample_files", "shape_hints", "options", "target")
FILES = [("data", ("w/a.bin", b"a")), ("samples", ("one.npz", b"1")), ("samples", ("two.npz", b"2"))]


def asked_of(job):
    return {name: job[name] for name in ASKED}


def sent(page, idle):
    press_compile(page)
    expect(page).to_have_url(re.compile("#/jobs/"))
    return asked_of(idle.http.get(f"/jobs/{page.url.rpartition('/')[2]}").json())


def failed(idle, code):
    job = accepted(idle.http, *FILES, shape_hints="x:1x2", options='{"min_ops": 7}')
    idle.store.leases.fail(idle.store.leases.claim(job["id"], "w"), Notice(code=code, message="No."))
    return job


def again(visit, idle, job):
    page = visit(idle.http, f"/#/again/{job['id']}")
    expect(page.get_by_text(f"Filled in from job {job['id'][:8]}")).to_be_visible()
    return page


def test_compile_again_repeats_the_job_and_takes_more_files(visit, idle):
    options = (
        '{"precision": "int8", "verify": false, "blocklist_ops": "Erf, Sin", "cache": false, '
        '"model_id": "v7"}'
    )
    first = accepted(idle.http, *FILES, shape_hints="x:1x2..8", target="x86-64-v3,x86-64-v4", options=options)
    page = visit(idle.http)
    page.get_by_label("Shape hints").fill("another job's")
    go_to(page, f"#/again/{first['id']}")
    expect(page.get_by_label("Label")).to_have_value("v7")
    assert sent(page, idle) == asked_of(first)

    page = again(visit, idle, first)
    page.get_by_label("Keep one.npz").uncheck()
    page.evaluate(DROP, ["b.bin", "three.npz"])
    expect(page.get_by_text("None of these files is replaced by b.bin")).to_be_visible()
    more = {"data_files": ["w/a.bin", "b.bin"], "sample_files": ["two.npz", "three.npz"]}
    assert sent(page, idle) == asked_of(first) | more

    page = again(visit, idle, first)
    page.evaluate(DROP, ["b.bin", "three.npz"])
    page.get_by_role("button", name="Remove these files").click()
    assert sent(page, idle) == asked_of(first) | {"data_files": [], "sample_files": []}

    page = again(visit, idle, first)
    page.get_by_role("button", name="Clear the form").click()
    expect(page).to_have_url(re.compile("#/$"))
    choose(page)
    assert sent(page, idle) == dict(zip(ASKED, ("m.onnx", [], [], {}, {}, "cpu"), strict=True))


@pytest.mark.parametrize("how", ["chosen", "dropped"])
def test_a_file_that_was_no_model_is_replaced_and_the_rest_kept(visit, idle, how):
    first = failed(idle, "invalid_model")
    page = again(visit, idle, first)
    if how == "chosen":
        page.get_by_label("ONNX model").set_input_files({"name": "new.onnx", "mimeType": "", "buffer": b"1"})
    else:
        page.evaluate(DROP, ["new.onnx"])
    expect(page.get_by_text("new.onnx replaces m.onnx")).to_be_visible()
    assert sent(page, idle) == asked_of(first) | {"model_name": "new.onnx"}


def test_a_new_model_gets_a_good_models_weights_only_on_request(visit, idle):
    first = failed(idle, "timeout")
    for data in ([], ["w/a.bin"]):
        page = again(visit, idle, first)
        page.evaluate(DROP, ["new.onnx"])
        expect(page.get_by_text("Keep the old model's data only if")).to_be_visible()
        if data:
            page.get_by_label("Keep w/a.bin").check()
        assert sent(page, idle) == asked_of(first) | {"model_name": "new.onnx", "data_files": data}


def test_edits_survive_a_look_at_another_job(visit, idle):
    first, other = failed(idle, "timeout"), accepted(idle.http, target="aarch64")
    page = again(visit, idle, first)
    page.get_by_label("Shape hints").fill("x:3x4")
    page.get_by_label("Keep one.npz").uncheck()
    for come_back in (page.go_back, page.get_by_role("link", name="Jobs").click):
        page.locator(f"#jobs a[href$='{other['id']}']").click()
        expect(page.locator("#job")).to_contain_text("aarch64")
        come_back()
    assert sent(page, idle) == asked_of(first) | {"shape_hints": {"x": [3, 4]}, "sample_files": ["two.npz"]}


@pytest.mark.parametrize(
    "implying", [{"verify": False}, {"require_full": True}, {"format": "tvm"}, {"keep": "all"}]
)
def test_compile_again_shows_only_the_options_that_were_chosen(visit, idle, implying):
    page = again(visit, idle, accepted(idle.http, options=json.dumps(implying)))
    expect(page.get_by_label("All options")).to_have_value(json.dumps(implying))


def test_the_fields_and_the_json_are_one_set_of_options(visit, idle):
    page = visit(idle.http, expecting=["422"])
    choose(page)
    page.get_by_text("Options", exact=True).click()
    box, precision = page.get_by_label("All options"), page.get_by_label("Precision")
    box.fill('{"precision":"int7"}')
    press_compile(page)
    expect(page.get_by_role("alert")).to_contain_text("Option precision cannot take 'int7'")
    expect(precision).to_be_focused()
    expect(precision).to_have_value("int7")

    box.fill('{"precision": "int8", "verify": false, "min_ops": 2}')
    expect(precision).to_have_value("int8")
    expect(page.get_by_label("Check and time")).not_to_be_checked()
    precision.select_option("fp16")
    page.get_by_label("Check and time").check()
    page.get_by_label("Seconds to tune").press_sequentially("0.05")
    page.get_by_label("Label").fill("7")
    expect(box).to_have_value('{"precision": "fp16", "min_ops": 2, "tune_seconds": 0.05, "model_id": "7"}')

    box.fill('{"min_ops": ')
    precision.select_option("int4")
    expect(page.get_by_role("alert")).to_contain_text("not valid JSON")
    expect(precision).to_have_value("fp16")
    expect(box).to_have_value('{"min_ops": ')

    box.fill('{"min_ops": 3}')
    expect(precision).to_have_value("fp32")
    assert sent(page, idle)["options"] == {"min_ops": 3}


def test_a_lower_precision_or_auto_offers_the_accuracy_to_hold(visit, idle):
    page = again(visit, idle, accepted(idle.http))  # The browser shows a request's body only without files.
    figures = {"Cosine": "0.9", "Top-1 agreement": "1", "Rank correlation": "0.99"}
    expect(page.get_by_label("Cosine")).to_be_hidden()
    page.get_by_label("Precision").select_option("int8")
    page.get_by_label("Cosine").fill("0.5")
    page.get_by_label("Precision").select_option("fp32")
    expect(page.get_by_label("Cosine")).to_be_hidden()
    expect(page.get_by_label("All options")).to_have_value("")

    page.get_by_label("Precision").select_option("auto")
    for label, figure in figures.items():
        page.get_by_label(label).fill(figure)
    options = re.search(r'name="options"\s+(.*)', hold_uploads(page)().request.post_data)[1]
    wanted = {"precision": "auto", "min_cosine": 0.9, "min_top1_agreement": 1, "min_rank_correlation": 0.99}
    assert json.loads(options) == wanted


def test_drops_add_up_and_the_next_model_inherits_nothing(visit, idle):
    page = visit(idle.http)
    page.evaluate(DROP, ["a.safetensors"])
    press_compile(page)
    expect(page.get_by_role("alert")).to_contain_text("a.safetensors counts as external data")
    for names in (["old.onnx", "b.bin"], ["one.npz"], ["model.pb"], ["two.npz"], ["c.safetensors"]):
        page.evaluate(DROP, names)
    page.get_by_label("Precision").select_option("fp16")
    files = ["model.pb", ["a.safetensors", "b.bin", "c.safetensors"], ["one.npz", "two.npz"]]
    assert list(sent(page, idle).values())[:3] == files
    expect(page.locator("#job")).to_contain_text("one.npz, two.npz")

    page.get_by_role("link", name="Jobs").click()
    choose(page)
    assert sent(page, idle) == dict(zip(ASKED, ("m.onnx", [], [], {}, {}, "cpu"), strict=True))


def test_a_dropped_file_with_the_name_of_the_jobs_data_is_data(visit, idle):
    page = again(visit, idle, accepted(idle.http, ("data", ("w/weights.pb", b"a"))))
    page.evaluate(DROP, ["weights.pb"])
    assert list(sent(page, idle).values())[:2] == ["m.onnx", ["weights.pb"]]


def test_a_dropped_folder_is_named_as_the_cause(visit, idle, tmp_path):
    page = visit(idle.http)
    expect(page.get_by_label("ONNX model")).to_be_visible()
    data = {"items": [], "files": [str(tmp_path)], "dragOperationsMask": 1}
    devtools = page.context.new_cdp_session(page)
    for kind in ("dragEnter", "dragOver", "drop"):
        devtools.send("Input.dispatchDragEvent", {"type": kind, "x": 600, "y": 700, "data": data})
    expect(page.get_by_role("alert")).to_contain_text("A folder cannot be sent")


def test_stop_shows_a_job_that_the_upload_became_all_the_same(visit, idle):
    page = visit(idle.http, expecting=["net::ERR_"])
    start = hold_uploads(page)
    choose(page)
    start()
    expect(page.get_by_role("button", name="Stop")).to_be_focused()
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_have_text("The upload was stopped.")
    expect(page.get_by_role("button", name="Compile", exact=True)).to_be_focused()
    # It arrived, and its answer is on the way.
    job = accepted(idle.http, headers={"Idempotency-Key": start().request.headers["idempotency-key"]})
    page.get_by_role("button", name="Stop").click()
    expect(page).to_have_url(re.compile(job["id"]))


def test_an_upload_that_ends_behind_another_view_is_told_of_by_name(visit, idle):
    other = succeed(
        idle.store, accepted(idle.http, ("model", ("other.onnx", b"2")), options='{"cache": false}')
    )
    page = visit(idle.http, expecting=["net::ERR_"])
    start, alert = hold_uploads(page), page.get_by_role("alert")
    choose(page)
    page.get_by_label("Shape hints").fill("x:5")

    def start_and_leave():
        upload = start()
        go_to(page, f"#/jobs/{other['id']}")
        expect(page.get_by_role("heading", level=1)).to_have_text("other.onnx")
        return upload

    start_and_leave().abort()
    expect(alert).to_contain_text("m.onnx did not become a job. The upload broke off")
    page.get_by_role("link", name="Back to the form").click()

    for ending in ("fails", "arrives"):
        expect(page.get_by_label("Shape hints")).to_have_value("x:5")
        upload = start_and_leave()
        page.get_by_role("link", name="Compile again").click()
        expect(alert).to_contain_text("m.onnx is still being sent")
        if ending == "fails":
            upload.abort()
            expect(alert).to_contain_text("m.onnx did not become a job")
            expect(page).to_have_url(re.compile("#/$"))
            expect(page.get_by_text("Filled in from")).to_be_hidden()
    upload.continue_()
    expect(page.get_by_text("It uses other.onnx")).to_be_visible()
    page.get_by_role("link", name="See its job").click()
    expect(page.locator("#job")).to_contain_text("x=5")
    expect(alert).to_be_hidden()
