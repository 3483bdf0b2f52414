"""What the form sends: after a drop, for "Compile again", and for the next model."""

import re

import pytest
from playwright.sync_api import expect

from tests.support.page import DROP, choose
from tests.support.stand_in import accepted, succeed

pytestmark = pytest.mark.slow

ASKED = ("model_name", "data_files", "sample_files", "shape_hints", "options", "target")


def sent(page, idle):
    page.get_by_role("button", name="Compile", exact=True).click()
    expect(page).to_have_url(re.compile("#/jobs/"))
    job = idle.http.get(f"/jobs/{page.url.rpartition('/')[2]}").json()
    return {name: job[name] for name in ASKED}


def test_compile_again_repeats_the_job_and_takes_more_files(visit, idle):
    files = [("data", ("a.bin", b"a")), ("samples", ("one.npz", b"1")), ("samples", ("two.npz", b"2"))]
    options = (
        '{"precision": "int8", "verify": false, "blocklist_ops": "Erf, Sin", "cache": false, '
        '"model_id": "v7"}'
    )
    first = accepted(idle.http, *files, shape_hints="x:1x2..8", target="x86-64-v3,x86-64-v4", options=options)
    succeed(idle.store, first)
    asked = {name: first[name] for name in ASKED}
    page = visit(idle.http)
    page.get_by_label("Shape hints").fill("another job's")
    page.evaluate(f"location.hash = '#/again/{first['id']}'")
    expect(page.get_by_label("Label")).to_have_value("v7")
    assert sent(page, idle) == asked

    page = visit(idle.http, f"/#/again/{first['id']}")
    page.get_by_label("Keep one.npz").uncheck()
    page.evaluate(DROP, ["b.bin", "three.npz"])
    assert sent(page, idle) == asked | {
        "data_files": ["a.bin", "b.bin"],
        "sample_files": ["two.npz", "three.npz"],
    }

    page = visit(idle.http, f"/#/again/{first['id']}")
    expect(page.get_by_label("Label")).to_have_value("v7")
    page.evaluate(DROP, ["new.onnx"])
    assert sent(page, idle) == dict(zip(ASKED, ("new.onnx", [], [], {}, {}, "cpu"), strict=True))


def test_drops_add_up_and_the_next_model_inherits_nothing(visit, idle):
    page = visit(idle.http)
    for names in (["old.onnx", "a.bin"], ["b.bin", "one.npz"], ["model.pb"], ["two.npz"]):
        page.evaluate(DROP, names)
    page.get_by_text("Options", exact=True).click()
    page.get_by_label("Label").fill("first")
    page.get_by_label("Other options").fill('{"verify": false, "precision": "fp16"}')
    page.get_by_label("Label").focus()
    expect(page.get_by_label("Precision")).to_have_value("fp16")
    expect(page.get_by_label("Check and time")).not_to_be_checked()
    page.get_by_label("Precision").select_option("")
    page.get_by_role("button", name="Compile", exact=True).click()
    expect(page.get_by_role("alert")).to_contain_text("precision has one value in its own field")
    page.get_by_label("Precision").select_option("fp16")
    job = sent(page, idle)
    assert [job[name] for name in ASKED[:3]] == ["model.pb", ["a.bin", "b.bin"], ["one.npz", "two.npz"]]
    expect(page.locator("#job")).to_contain_text("one.npz, two.npz")

    page.get_by_role("link", name="Jobs").click()
    choose(page)
    assert sent(page, idle) == dict(zip(ASKED, ("m.onnx", [], [], {}, {}, "cpu"), strict=True))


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
    held = []
    page.route("**/compile", held.append)

    def start():
        page.get_by_role("button", name="Compile", exact=True).click()
        while not held:
            page.wait_for_timeout(20)
        return held.pop().request.headers["idempotency-key"]

    choose(page)
    start()
    page.get_by_role("button", name="Stop").click()
    expect(page.get_by_role("alert")).to_have_text("The upload was stopped.")
    job = accepted(
        idle.http, headers={"Idempotency-Key": start()}
    )  # It arrived, and its answer is on the way.
    page.get_by_role("button", name="Stop").click()
    expect(page).to_have_url(re.compile(job["id"]))
