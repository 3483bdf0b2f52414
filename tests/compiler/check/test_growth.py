"""Generated sizes stay cheap whatever the graph hides, and only the sizes that somebody uses are timed."""

import numpy as np
import onnx
import pytest

from kiln.compiler import check
from kiln.compiler.check.original import growth
from kiln.compiler.frontend.analysis.sizes import with_usual_sizes
from kiln.compiler.frontend.load import load_graph
from kiln.compiler.frontend.load.samples import read_samples
from kiln.spec.request import CompileRequest
from tests.support import compile_artifact, model
from tests.support.graphs import normal

# The model makes 4 MB for each element of its input, and no shape in the graph says so.
HIDDEN = """g (float[batch, seq] x) => (float y) <int64[1] width = {1000000}, int64[1] rows = {1}> {
    found = NonZero (x)  count = Shape <start = 1> (found)  shape = Concat <axis = 0> (count, width)
    top = ReduceMax <keepdims = 0> (x)  wide = Expand (top, shape)  y = ReduceMax <keepdims = 0> (wide) }"""
PLAIN = "g (float[batch, seq] x) => (float[batch, seq] y) { y = Exp (x) }"


def checked(tmp_path, text, hints=None, sample=None):
    onnx.save(model(text, opset=17), tmp_path / "m.onnx")
    request = CompileRequest.parse(hints, None, {})
    graph = load_graph(tmp_path / "m.onnx", request.shape_hints, request.options)
    if sample is not None:
        np.savez(tmp_path / "sample.npz", x=sample)
    samples = read_samples(graph, [] if sample is None else [tmp_path / "sample.npz"])
    graph = with_usual_sizes(graph, request.options, samples)
    found = check.run_reference(graph, tmp_path / "m.onnx", tmp_path / "ref", request.options, samples, 1)
    found = check.measure_sizes(graph, found)
    return check.with_measured_sizes(graph, found), {each.case.label: each.case for each in found.answers}


@pytest.fixture
def small_budgets(monkeypatch):
    monkeypatch.setattr(growth, "FULL_BUDGET", growth.Budget(60, 100 << 20))
    monkeypatch.setattr(growth, "SMALL_BUDGET", growth.Budget(60, 50 << 20))
    monkeypatch.setattr(growth, "_FIRST_SIZE", 2)


def test_sizes_grow_only_while_the_memory_that_was_measured_fits(tmp_path, small_budgets):
    graph, cases = checked(tmp_path, HIDDEN)
    assert max(case.feeds["x"].size for case in cases.values()) <= 25
    assert cases["usual"].dimensions == {"batch": 1, "seq": 16}
    assert sorted(graph.usual.values()) == [1, 16, 16]  # The last is what NonZero found.
    assert "'seq': 16" in graph.warnings[0].message


def test_a_hinted_size_is_checked_whatever_it_costs(tmp_path, small_budgets):
    _, cases = checked(tmp_path, HIDDEN, hints={"batch": 1, "seq": "1..40..4000"})
    assert cases["usual"].dimensions == {"seq": 40} and "largest" not in cases


def test_a_run_that_never_ends_is_stopped(tmp_path, monkeypatch):
    monkeypatch.setattr(growth, "FULL_BUDGET", growth.Budget(0.02, 1 << 30))
    monkeypatch.setattr(growth, "SMALL_BUDGET", growth.Budget(0.02, 1 << 30))
    # The search for a case that enters the body finds the endless run too, and has limits of its own.
    monkeypatch.setattr("kiln.compiler.check.original.bodies._SEARCH_SECONDS", 2.0)
    monkeypatch.setattr("kiln.compiler.check.original.bodies._CASE_SECONDS", 2.0)
    text = """g (float[1, seq] x) => (float[1, seq] y) <int64 most = {40}> {
        n = Size (x)  long = Greater (n, most)
        y = Loop (, long, x) <body = b (int64 i, bool c, float[1, seq] v) => (bool again, float[1, seq] w) {
            w = Neg (v)  again = Identity (c) }> }"""
    _, cases = checked(tmp_path, text)
    assert 8 <= max(case.dimensions["seq"] for case in cases.values()) <= 40


def timed(cases):
    return [tuple(case.dimensions.values()) for case in cases.values() if case.is_timed]


def test_a_batch_that_nobody_asked_for_is_checked_but_not_timed(tmp_path):
    _, cases = checked(tmp_path, PLAIN)
    assert cases["largest"].dimensions["batch"] > 1 and timed(cases) == [(1, 128), (1, 1)]


def test_a_hinted_batch_is_timed(tmp_path):
    assert (8, 256) in timed(checked(tmp_path, PLAIN, hints="batch=1..8")[1])


def test_samples_are_timed_at_and_around_their_sizes(tmp_path):
    _, cases = checked(tmp_path, PLAIN, sample=normal(1, 50))
    assert set(timed(cases)) == {(1, 50), (1, 100)} and cases["awkward"].dimensions["batch"] == 3


def test_with_nothing_compiled_nothing_is_timed(tmp_path):
    report = compile_artifact(model(PLAIN), tmp_path, blocklist_ops=["Exp"]).report
    assert (report.timings, report.summary.speedup, report.summary.verified) == ((), 1, "model")
