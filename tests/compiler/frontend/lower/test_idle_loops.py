"""Loops that run zero times, compiled whole or on ONNX Runtime around partitions."""

import numpy as np
import pytest

from kiln.compiler.frontend.ort.sessions import open_session
from tests.compiler.output.test_tvm_format import run_in_tvm
from tests.support import assert_compiles, build, compile_artifact, model
from tests.support.graphs import normal

pytestmark = pytest.mark.kernels

HOISTED = """g (float[n] x, int64 k, int64[m] table, int64[p] other) => (int64[m] y)
        <bool go = {{1}}, int64 hundred = {{100}}> {{
    trips = Size (x)
    y = Loop (trips, go, table) <body = l (int64 i, bool on, int64[m] v) => (bool still, int64[m] next) {{
        still = Identity (on)  {invariant}  scaled = Mul (i, same)  next = Add (v, scaled) }}> }}"""


def feeds_of(trips, k, others):
    return {"x": normal(trips), "k": np.array(k), "table": np.arange(3), "other": np.arange(others)}


@pytest.mark.parametrize(
    ("invariant", "k", "others", "error"),
    [
        ("same = Div (hundred, k)", 0, 3, "zero"),
        ("same = Gather (table, k)", 9, 3, "out of bounds"),
        ("both = Add (table, other)  same = ReduceMax <keepdims = 0> (both)", 1, 5, "broadcast"),
    ],
)
def test_what_is_hoisted_fails_only_if_the_loop_runs(tmp_path, invariant, k, others, error):
    proto = model(HOISTED.format(invariant=invariant))
    built = assert_compiles(proto, tmp_path, feeds_of(4, 2, 3), feeds_of(0, k, others))
    with pytest.raises(Exception, match=error):
        built.session().run(None, feeds_of(2, k, others))


def test_hoisting_in_tvms_virtual_machine(tmp_path):
    proto = model(HOISTED.format(invariant="same = Div (hundred, k)"))
    artifact = compile_artifact(proto, tmp_path, format="tvm")
    for feeds in (feeds_of(0, 0, 3), feeds_of(3, 7, 3)):
        [expected] = open_session(artifact.original).run(None, feeds)
        [result] = run_in_tvm(artifact, feeds)
        np.testing.assert_array_equal(result, expected)


def test_hoisting_on_a_gpu(tmp_path, cuda_device):
    def test(_):
        built = build(model(HOISTED.format(invariant="same = Div (hundred, k)")), tmp_path, target="cuda")
        built.assert_matches(feeds_of(4, 2, 3), feeds_of(0, 0, 3), feeds_of(3, 7, 3))

    cuda_device(test)


DOUBLING = """g (float[4] x) => (float[?, ?] stack, float[?] sums)
        <int64 most = {{10}}, float limit = {{90}}, int64[1] first = {{0}}> {{
    top = ReduceMax <keepdims = 0> (x)  go = Less (top, limit)
    last, stack = Loop (most, go, x) <body = l (int64 i, bool on, float[{size}] v)
            => (bool still, float[{size}] next, float[unknown] out) {{
        next = Add (v, v)  peak = ReduceMax <keepdims = 0> (next)  still = Less (peak, limit)
        bent = Tanh (v)  out = {last} (bent) }}>
    sums = ReduceSum <keepdims = 0> (stack, first) }}"""

NESTED = """g (float[4] x) => (float[?, ?, ?] stacks) <int64 two = {2}, float limit = {90}, bool yes = {1}> {
    stacks = Loop (two, yes) <body = o (int64 j, bool on2) => (bool still2, float[?, ?] stack) {
        still2 = Identity (on2)  top = ReduceMax <keepdims = 0> (x)  go = Less (top, limit)
        last, stack = Loop (two, go, x) <body = l (int64 i, bool on, float[4] v)
                => (bool still, float[4] next, float[unknown] out) {
            next = Add (v, v)  still = Identity (on)  out = Tanh (v) }> }> }"""


@pytest.mark.parametrize(
    "text",
    [
        DOUBLING.format(size=4, last="Neg"),
        DOUBLING.format(size="open", last="Softsign"),
        NESTED,
    ],
    ids=["known to ORT", "unknown to ORT", "nested"],
)
def test_an_idle_loop_on_ort_stacks_the_originals_shape(tmp_path, text):
    artifact = compile_artifact(model(text), tmp_path, blocklist_ops=["Softsign"] * ("Softsign" in text))
    report = artifact.report
    assert not report.repairs and "Tanh" not in [node.op_type for node in report.fallback_nodes]
    assert "idle loop" in report.model_dump_json()
    artifact.assert_matches({"x": np.float32([200, 1, 2, 3])}, {"x": np.float32([20, 1, 2, 3])})
