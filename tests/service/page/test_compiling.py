"""From the form to a working artifact, through a real worker."""

import re

import numpy as np
import onnx
import pytest
from playwright.sync_api import expect

from kiln import artifact
from tests.support.page import choose, press_compile
from tests.support.service import (
    HINTS,
    PIXELS,
    assert_compiled_and_right,
    assert_job_gives_right_artifact,
    finish,
    save_model,
    submit,
)

pytestmark = pytest.mark.slow

MARKUP = "<img src=x onerror=alert(1)>"


def test_a_wrong_hint_is_mended_and_the_download_runs(visit, service, tmp_path):
    model = save_model(tmp_path, "weights.bin")
    np.savez(tmp_path / "real.npz", pixels=PIXELS)
    page = visit(service)
    page.get_by_label("ONNX model").set_input_files(model)
    page.get_by_label("Shape hints").fill("pixles:4x16")
    page.get_by_text("External data and samples").click()
    page.get_by_label("External data", exact=True).set_input_files([tmp_path / "weights.bin", __file__])
    page.get_by_label("Samples").set_input_files(tmp_path / "real.npz")
    page.get_by_text("Options", exact=True).click()
    page.get_by_label("All options").fill('{"cache": false}')
    page.get_by_label("Keep").select_option("all")
    press_compile(page)
    expect(page.locator("#job .error:visible")).to_contain_text("Did you mean 'pixels'?")

    page.get_by_role("link", name="Compile again").click()
    expect(page.get_by_label("Shape hints")).to_have_value('{"pixles":[4,16]}')
    page.get_by_label("Shape hints").fill(HINTS)
    press_compile(page)
    expect(page.locator("#job .badge")).to_have_text("succeeded")
    job_id = re.fullmatch(r".*/#/jobs/([0-9a-f]{32})", page.url)[1]
    report = service.get(f"/jobs/{job_id}/report").json()
    expect(page.get_by_label("Summary")).to_contain_text(f"{report['summary']['speedup']:.2f}×")  # noqa: RUF001
    expect(page.get_by_label("Latency").get_by_text("Before")).to_have_count(len(report["timings"]))
    expect(page.get_by_label("Slowest kernels")).to_contain_text(re.compile(r"MatMul \+ Relu.*[µm]s"))
    expect(page.locator(".box text:first-of-type")).to_have_text(["pixels", "partition_0", "scores"])
    expect(page.get_by_label("Checks")).to_contain_text(re.compile("sample 1.*scores: "))
    expect(page.locator("#job .warning")).to_contain_text(
        ["does not name the data files ['test_compiling.py']"]
    )
    expect(page.get_by_label("Log")).to_contain_text("Stage build took")

    with page.expect_download() as download:
        page.get_by_role("link", name="Download").click()
    artifact.unpack(download.value.path(), tmp_path / "out")
    assert_compiled_and_right(tmp_path / "out")


def test_a_file_that_is_no_model_and_then_old_weights_are_replaced(visit, service, tmp_path):
    model = save_model(tmp_path, "weights/w.bin")
    weights = tmp_path / "weights/w.bin"
    np.savez(tmp_path / "real.npz", pixels=PIXELS)
    parts = [("data", ("weights/w.bin", bytes(weights.stat().st_size)))]
    page = visit(service)
    choose(page)
    page.get_by_label("Shape hints").fill(HINTS)
    page.get_by_text("External data and samples").click()
    page.get_by_label("Samples").set_input_files(tmp_path / "real.npz")
    press_compile(page)
    expect(page.locator("#job .error:visible")).to_contain_text("invalid_model")
    page.go_back()
    expect(page.get_by_label("Shape hints")).to_have_value('{"pixels":[4,16]}')
    expect(page.get_by_label("Keep real.npz")).to_be_checked()

    with_zeros = finish(service, submit(service, model, parts))
    assert with_zeros["state"] == "succeeded"
    page = visit(service, f"/#/again/{with_zeros['id']}")
    expect(page.get_by_label("Keep weights/w.bin")).to_be_checked()
    page.get_by_label("External data", exact=True).set_input_files(weights)
    expect(page.get_by_text("replaced by the new file")).to_be_visible()
    press_compile(page)
    expect(page).to_have_url(re.compile("#/jobs/"))
    assert_job_gives_right_artifact(service, page.url.partition("#")[2], tmp_path)


def test_names_from_a_model_show_as_text(visit, service, tmp_path):
    names = [f"{MARKUP}{number}" for number in range(4)]
    nodes = [
        onnx.helper.make_node(op, [names[n]], [names[n + 1]], name=f"<b>{op}</b>")
        for n, op in enumerate(("Relu", "Sin", "Tanh"))
    ]
    first, last = (onnx.helper.make_tensor_value_info(name, 1, ["<i>n</i>"]) for name in names[::3])
    graph = onnx.helper.make_graph(nodes, "g", [first], [last])
    model = tmp_path / f"{MARKUP}.onnx"
    onnx.save(
        onnx.helper.make_model(graph, ir_version=9, opset_imports=[onnx.helper.make_opsetid("", 20)]), model
    )
    options = f'{{"keep": "all", "blocklist_ops": "Sin", "model_id": "{MARKUP}"}}'
    failed = finish(service, submit(service, model, shape_hints="x:1", options=options))
    location = submit(service, model, shape_hints="", options=options)

    def assert_text(where, text):
        expect(where).to_contain_text(text)
        assert page.locator("main :is(img, b, i)").count() == 0

    page = visit(service, f"/#{location}")
    assert_text(page.get_by_label("Left on ONNX Runtime"), "#1 <b>Sin</b>")
    assert_text(page.get_by_role("heading", level=1), model.name)
    assert_text(page.get_by_label("Slowest kernels"), "<b>Relu</b>")
    assert_text(page.get_by_label("Latency"), "<i>n</i>=")
    expect(page.locator(".box")).to_have_count(5)
    expect(page.locator(".edge")).to_have_count(4)
    for box, name in zip(page.locator(".box").all(), [names[0], *names], strict=True):
        box.click()
        assert_text(page.get_by_label("Selected box"), name)
    page.get_by_role("link", name="Jobs").click()
    assert_text(page.get_by_role("row").nth(1), f"{model.name}{MARKUP}")
    page.locator(f"#jobs a[href$='{failed['id']}']").click()
    assert_text(page.locator("#job .error:visible"), names[0])
