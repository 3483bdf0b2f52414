"""Partitions inside the bodies of If, Loop and Scan."""

from dataclasses import replace

import numpy as np
import onnx
import pytest

from kiln.base.errors import InvalidOptionsError, InvalidSamplesError
from kiln.compiler.commands.explain import explain_model
from kiln.compiler.commands.profile import profile_artifact
from kiln.compiler.commands.verify import verify_artifact
from kiln.compiler.frontend.load import load_graph
from kiln.compiler.frontend.lower import registry
from kiln.compiler.frontend.ort.sessions import open_session
from kiln.compiler.measure import races
from kiln.spec.report import Timing
from kiln.spec.request import CompileRequest
from tests.support import assert_equal_values, compile_artifact, model
from tests.support.graphs import normal

pytestmark = pytest.mark.slow

# Each rate takes its own length, and both branches use the same names.
RATES = """g (float[n, length] x, int64 rate) => (float[n, 8] y) <int64 high = {16000}> {
    is_high = Equal (rate, high)
    [choice] y = If (is_high) <
        then_branch = t () => (float[n, 8] out) { [product] p = MatMul (x, wide)  out = Tanh (p) },
        else_branch = e () => (float[n, 8] out) { [product] p = MatMul (x, narrow)  out = Sin (p) }> }"""
RATE_WEIGHTS = {"wide": normal(36, 8), "narrow": normal(18, 8)}
HIGH, LOW = {"x": normal(2, 36), "rate": np.array(16000)}, {"x": normal(3, 18), "rate": np.array(8000)}

# The state grows, the trip count is an input, and only the fifth iteration takes the then branch.
NESTED = """g (float[1, 4] x, int64 trips) => (float[m, 4] y) <bool go = {1}, int64 four = {4}> {
    more = Add (trips, four)  most = Add (more, four)
    [loop] y = Loop (most, go, x) <body = l (int64 i, bool on, float[a, 4] rows)
            => (bool still, float[b, 4] next) {
        still = Identity (on)  is_fifth = Equal (i, four)  mean = ReduceMean <axes = [0]> (rows)
        [choice] row = If (is_fifth) <
            then_branch = t () => (float[1, 4] p) { e = Exp (mean)  [faulty] p = Tanh (e) },
            else_branch = e () => (float[1, 4] q) { q = Cos (mean) }>
        next = Concat <axis = 0> (rows, row) }> }"""


def loaded(proto, tmp_path, hints=None, **options):
    onnx.save(proto, tmp_path / "model.onnx")
    request = CompileRequest.parse(hints, None, options)
    return load_graph(tmp_path / "model.onnx", request.shape_hints, request.options)


def compiled(report):
    """The op types in partitions, by body."""
    found = {}
    for node in (node for partition in report.partitions for node in partition.nodes):
        found.setdefault(node.body, []).append(node.op_type)
    return found


def on_onnxruntime(report):
    return {node.op_type: node.code for node in report.fallback_nodes}


@pytest.mark.parametrize("has_sample", [False, True])
def test_each_branch_is_compiled_and_checked_at_sizes_of_its_own(tmp_path, has_sample):
    np.savez(tmp_path / "sample.npz", **HIGH)
    proto = model(RATES, initializers=RATE_WEIGHTS)
    artifact = compile_artifact(
        proto, tmp_path, samples=[tmp_path / "sample.npz"][:has_sample], keep="faster"
    )
    report = artifact.report
    expected = {"choice/then_branch": ["MatMul", "Tanh"], "choice/else_branch": ["MatMul", "Sin"]}
    assert compiled(report) == expected
    assert on_onnxruntime(report) == {"Equal": "only_scalars", "If": "control_flow"}
    lengths = {(check.bodies, check.dimensions["length"]) for check in report.checks if not check.skipped}
    assert lengths >= {(("choice/then_branch",), 36), (("choice/else_branch",), 18)}
    assert all(each.max_error is not None and each.timing for each in report.partitions)
    artifact.assert_matches(HIGH, LOW)
    if not has_sample:
        assert compiled(explain_model(artifact.original, CompileRequest.parse())) == expected
        assert "MatMul" in profile_artifact(artifact.dir, threads=1).kernels[0].op_types


def test_a_branch_that_no_case_takes_stays_on_onnx_runtime(tmp_path):
    text = """g (float[n, 4] x) => (float[n, 4] y) <float secret = {0.4321}> {
        s = Sin (x)  top = ReduceMax <keepdims = 0> (s)  opens = Equal (top, secret)
        [choice] y = If (opens) <then_branch = t () => (float[n, 4] p) { p = Tanh (x) },
                                 else_branch = e () => (float[n, 4] q) { q = Exp (x) }> }"""
    report = compile_artifact(model(text), tmp_path).report
    assert on_onnxruntime(report) == {"Tanh": "not_entered", "If": "control_flow"}
    assert compiled(report)["choice/else_branch"] == ["Exp"]
    assert "not_entered" in {warning.code for warning in report.warnings}


def test_a_fault_in_a_branch_in_a_loop_is_traced_to_its_node(tmp_path, monkeypatch):
    wrong = [replace(rule, function=lambda b, op: op.tensor(0)) for rule in registry._rules["", "Tanh"]]
    monkeypatch.setitem(registry._rules, ("", "Tanh"), wrong)
    artifact = compile_artifact(model(NESTED, opset=17), tmp_path, debug=True)
    [repair] = artifact.report.repairs
    assert [node.name for node in repair.nodes] == ["faulty"]
    found = compiled(artifact.report)
    assert (found["choice/then_branch"], found["choice/else_branch"]) == (["Exp"], ["Cos"])
    assert {"ReduceMean", "Concat"} <= set(found["loop/body"])
    artifact.assert_matches(*({"x": normal(1, 4), "trips": np.array(trips)} for trips in (-8, -7, 3)))
    folder = artifact.dir / repair.reproducer
    assert open_session(folder / "model.onnx").run(None, dict(np.load(folder / "inputs.npz")))


def test_a_slow_branch_goes_back_alone(tmp_path, monkeypatch):
    def time_partitions(reference, directory, partitions, stopwatch):
        speedups = [0.5 if edges.body == "choice/else_branch" else 2 for edges in partitions]
        return [Timing(original_ms=speedup, compiled_ms=1, speedup=speedup) for speedup in speedups]

    monkeypatch.setattr(races, "time_partitions", time_partitions)
    artifact = compile_artifact(model(RATES, initializers=RATE_WEIGHTS), tmp_path, keep="faster")
    assert list(compiled(artifact.report)) == ["choice/then_branch"]
    assert on_onnxruntime(artifact.report)["Sin"] == "not_faster"
    artifact.assert_matches(HIGH, LOW)


def test_sizes_flow_into_bodies_and_out_again(tmp_path):
    graph = loaded(model(RATES, initializers=RATE_WEIGHTS), tmp_path)
    assert [str(size) for size in graph.outputs[0].shape] == ["n", "8"]
    assert not graph.equalities, "what one branch demands is not demanded of the model"
    graph = loaded(model(NESTED, opset=17), tmp_path)
    rows, width = graph.bodies[0].inputs[2].shape
    assert width == 4 and not isinstance(rows, int)


def test_a_condition_that_the_hints_decide_leaves_one_partition(tmp_path):
    text = """g (float[n, 4] x) => (float[n, 4] y) <int64[1] one = {1}> {
        rows = Shape <end = 1> (x)  is_single = Equal (rows, one)
        r = If (is_single) <then_branch = t () => (float[n, 4] p) <float two = {2}> { p = Mul (x, two) },
                            else_branch = e () => (float[n, 4] q) { q = Exp (x) }>
        y = Neg (r) }"""
    artifact = compile_artifact(model(text), tmp_path, hints="n=1", require_full=True)
    artifact.assert_matches({"x": normal(1, 4)})
    free = compile_artifact(model(text), tmp_path)
    assert len(compiled(free.report)) == 3
    free.assert_matches({"x": normal(1, 4)}, {"x": normal(3, 4)})


def test_weights_that_branches_share_are_stored_once(tmp_path):
    text = """g (float[n, 128] x, bool flag) => (float[n, 128] y) {
        y = If (flag) <then_branch = t () => (float[n, 128] p) { a = MatMul (x, w)  p = Tanh (a) },
                       else_branch = e () => (float[n, 128] q) { b = Mul (x, gain)  q = MatMul (b, w) }> }"""
    weights = {"w": normal(128, 128), "gain": normal(128)}
    artifact = compile_artifact(model(text, initializers=weights), tmp_path, hints="n=3")
    assert len(artifact.report.partitions) == 2
    stored = sum(path.stat().st_size for path in artifact.dir.glob("model.onnx*"))
    assert stored < 1.2 * weights["w"].nbytes
    artifact.assert_matches(*({"x": normal(3, 128), "flag": np.array(flag)} for flag in (True, False)))


def test_a_pinned_input_goes_and_takes_the_other_branch_with_it(tmp_path):
    np.savez(tmp_path / "sample.npz", **LOW)
    proto, samples = model(RATES, initializers=RATE_WEIGHTS), [tmp_path / "sample.npz"]
    artifact = compile_artifact(proto, tmp_path, samples=samples, constants="rate=8000", require_full=True)
    assert [each.name for each in artifact.session().get_inputs()] == ["x"]
    assert artifact.report.constants == {"rate": 8000} and artifact.report.timings
    assert_equal_values(artifact.run({"x": LOW["x"]})[0], open_session(artifact.original).run(None, LOW)[0])
    verified = verify_artifact(artifact.dir, baseline=artifact.original, samples=samples, threads=1)
    assert verified.values == "match" and not verified.warnings
    with pytest.raises(InvalidSamplesError, match="pins it to 16000"):
        compile_artifact(proto, tmp_path, samples=samples, constants={"rate": 16000})


@pytest.mark.parametrize(
    ("constants", "message"),
    [
        ({"rates": 1}, "Did you mean 'rate'"),
        ({"rate": 0.5}, "does not fit its type, int64"),
        ({"rate": 2**70}, "does not fit its type"),
        ({"rate": [1, 2]}, r"of shape \[2\]"),
        ({"x": [[1], [1, 2]]}, "rows differ"),
        ({"rate": "high"}, "each value is a number"),
        ("rate", "sr=16000"),
    ],
)
def test_a_constant_that_does_not_fit_is_refused(tmp_path, constants, message):
    with pytest.raises(InvalidOptionsError, match=message):
        loaded(model(RATES, initializers=RATE_WEIGHTS), tmp_path, constants=constants)
