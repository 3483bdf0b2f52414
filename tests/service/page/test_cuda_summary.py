"""The page names the rival of a CUDA job that could only race the CPU."""

import pytest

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
