"""The page of a CUDA job, which names its rival if it could only race the CPU."""

import re

import pytest
from playwright.sync_api import expect

from kiln.artifact import REPORT_FILE
from kiln.spec.report import Report
from tests.support import compile_artifact
from tests.support.emulated_gpu import NAME, emulated
from tests.support.report_view import assert_readable, show
from tests.support.telling_reports import branches_model

pytestmark = pytest.mark.slow


TILES = """async summary => {
    const { summaryTiles } = await import("./page/report/summary.js");
    return summaryTiles(summary).textContent;
}"""


@pytest.mark.parametrize("raced_cpu_only", [True, False])
def test_the_speed_up_says_when_it_is_over_the_cpu(idle, visit, raced_cpu_only):
    summary = {"verified": "model", "speedup": 40, "compiled_share": 1, "raced_cpu_only": raced_cpu_only}
    text = visit(idle.http).evaluate(TILES, summary)
    assert "over ONNX Runtime" in text
    assert ("on the CPU only" in text) == raced_cpu_only


def test_a_cuda_jobs_figures(visit, idle, tmp_path):
    emulated(
        tmp_path, lambda _: compile_artifact(branches_model(), tmp_path, target="cuda", precision="fp16")
    )
    [stored] = tmp_path.glob(f"*/out/{REPORT_FILE}")
    report = Report.model_validate_json(stored.read_bytes())
    page = show(visit, idle, report, target=report.target)
    expect(page.get_by_label("Summary")).to_contain_text(
        re.compile(r"2\.00. to 2\.00.; over.*Passed.*in fp16")
    )
    expect(page.get_by_label("Latency")).to_contain_text(
        re.compile(f"in choice/.*in choice/.*{re.escape(NAME)}")
    )
    expect(page.get_by_label("Checks")).to_contain_text(re.compile("y: .* is allowed"))
    kernel = page.get_by_label("Slowest kernels").get_by_role("row").filter(has_text="MatMul")
    expect(kernel.get_by_role("cell").nth(1)).to_have_text("1")
    first, second = (box.bounding_box() for box in page.locator(".box.partition rect").all())
    assert first["y"] == pytest.approx(second["y"], abs=2)
    assert_readable(page)
