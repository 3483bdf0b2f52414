"""Noise is measured on the cheap cases, and on a costly one only if they leave it with a miss."""

from dataclasses import replace

import onnx
import pytest

from kiln.compiler import check
from kiln.compiler.check.original.runner import Runner
from kiln.compiler.frontend.load import load_graph
from kiln.spec.options import Options
from tests.support import model

# Cancellation leaves the last bits of `big`, far beyond the tolerance of so small a result.
CANCELS = """g (float[n, 64] x) => (float[n, 64] y) <float c = {16384}> {
    big = Add (x, c)  y = Sub (big, c) }"""


@pytest.mark.parametrize(("error", "is_excused"), [(8e-3, True), (0.5, False)])
def test_a_costly_case_borrows_the_noise_of_the_cheap_ones(tmp_path, monkeypatch, error, is_excused):
    onnx.save(model(CANCELS), tmp_path / "m.onnx")
    options = Options(profiles=[{"n": 50}, {"n": 20}])
    graph = load_graph(tmp_path / "m.onnx", {}, options)
    found = check.run_reference(graph, tmp_path / "m.onnx", tmp_path / "original", options, (), 1)
    costly, cheap = found.answers[:2]
    found = replace(found, answers=(replace(costly, is_costly=True), cheap))
    log, run = tmp_path / "rows", Runner.run

    def logged(runner, feeds):
        with log.open("a") as file:
            print(len(feeds["x"]), file=file)
        return run(runner, feeds)

    def artifact(feeds):
        return {"y": (costly if len(feeds["x"]) == 50 else cheap).outputs["y"] + error}

    monkeypatch.setattr(Runner, "run", logged)
    outcome = check.Checker(graph, found, check.Tolerance()).outputs_of(lambda: artifact)
    assert (outcome.fault is None) == is_excused and outcome.comparable
    assert set(log.read_text().split()) == ({"20"} if is_excused else {"20", "50"})
