"""A dimension's name is a hint: axes that share one must be equal only where an op needs that."""

import json

import numpy as np
import onnx
import pytest

from kiln.artifact import MODEL_FILE
from kiln.compiler.frontend.load import load_graph
from kiln.spec.options import Options
from tests.support import assert_compiles, assert_pipeline_compiles, build, compile_artifact, model

SIMILARITY = "g (float[batch,8] t, float[batch,8] p) => (float[batch,batch] y) {a=Transpose(t) y=MatMul(p,a)}"
MASKED = """g (float[batch,n,16] x, float[batch,1,n] mask) => (float[batch,n,16] y) {
    q = MatMul(x, w)  k = Transpose<perm=[0,2,1]>(x)  s = MatMul(q, k)  m = Add(s, mask)
    p = Softmax(m)  a = MatMul(p, x)  y = MatMul(a, w)
}"""


def noise(*shape):
    return np.random.default_rng(shape).standard_normal(shape).astype(np.float32)


def feeds(**shapes):
    return {name: noise(*shape) for name, shape in shapes.items()}


def masked(text=MASKED):
    return model(text, initializers={"w": noise(16, 16) / 4})


def loaded(text, tmp_path):
    onnx.save(model(text), tmp_path / "model.onnx")
    return load_graph(tmp_path / "model.onnx", {}, Options())


CASES = {
    "texts and images": (SIMILARITY, [{"t": (5, 8), "p": (2, 8)}, {"t": (3, 8), "p": (3, 8)}]),
    "twice in one input": (
        "g (float[n,n] x) => (float[n,n] y) {t = Transpose(x) y = Softmax(t)}",
        [{"x": (3, 7)}, {"x": (4, 4)}],
    ),
    "either side broadcasts": (
        "g (float[n,4] a, float[n,4] b) => (float[n,4] y, float[n,4] z) {y = Add(a, b) z = Tanh(a)}",
        [{"a": (4, 4), "b": (1, 4)}, {"a": (1, 4), "b": (4, 4)}, {"a": (1, 4), "b": (0, 4)}],
    ),
    "concatenated": (
        "g (float[b,s,4] u, float[b,s,4] v) => (float[b,s,4] y) {c = Concat<axis=1>(u, v) y = Tanh(c)}",
        [{"u": (2, 3, 4), "v": (2, 5, 4)}],
    ),
    "cross attention": (
        """g (float[b,s,16] q, float[b,s,16] c) => (float[b,s,16] y) {
            k = Transpose<perm=[0,2,1]>(c)  d = MatMul(q, k)  p = Softmax(d)  y = MatMul(p, c)
        }""",
        [{"q": (2, 3, 16), "c": (2, 9, 16)}, {"q": (2, 5, 16), "c": (1, 5, 16)}],
    ),
    "a difference of sizes": (
        """g (float[n] a, float[n] b) => (float[n] y) {
            s = Shape(a)  t = Shape(b)  d = Sub(s, t)  f = Cast<to=1>(d)  y = Add(a, f)
        }""",
        [{"a": (5,), "b": (2,)}, {"a": (3,), "b": (3,)}],
    ),
    "never equal": (
        "g (float[n] a, float[n] b) => (float y) {c = Concat<axis=0>(a, a) y = MatMul(c, b)}",
        [{"a": (3,), "b": (6,)}],
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_sizes_under_one_name_may_differ(name, tmp_path):
    text, calls = CASES[name]
    assert_compiles(model(text), tmp_path, *(feeds(**shapes) for shapes in calls))


def test_sizes_that_an_op_needs_equal_are_one_symbol(tmp_path):
    graph = loaded("g (float[m,k] a, float[k,m] b) => (float[m,m] y) {y = MatMul(a, b)}", tmp_path)
    a, b = graph.inputs
    assert a.shape[1] == b.shape[0]
    assert a.shape[0] != b.shape[1]


def test_a_broadcast_mask_costs_neither_kernels_nor_weights(tmp_path):
    shared = build(masked(), tmp_path)
    alone = build(masked(MASKED.replace("float[batch,1,n] mask", "float[1,1,1] mask")), tmp_path)
    assert shared.families == alone.families
    assert any("attention" in family for family in shared.families)
    sizes = [onnx.load(each.dir / MODEL_FILE).graph.initializer[-1].dims for each in (shared, alone)]
    assert sizes[0] == sizes[1]
    masks = (4, 1, 9), (1, 1, 9), (4, 1, 1), (4, 1, 9)
    shared.assert_matches(*(feeds(x=(4, 9, 16), mask=shape) for shape in masks))


def test_a_hint_holds_for_every_axis_with_its_name(tmp_path):
    artifact = assert_pipeline_compiles(
        model(SIMILARITY), tmp_path, feeds(t=(5, 8), p=(2, 8)), hints="batch=1..6"
    )
    assert list(json.loads((artifact.dir / "manifest.json").read_text())["shape_ranges"]) == ["batch"]
    with pytest.raises(Exception, match=r"'batch in p' is 7, outside the range 1\.\.6"):
        artifact.run(feeds(t=(2, 8), p=(7, 8)))


def test_a_fallback_takes_what_any_axis_has_outside_the_hints(tmp_path):
    artifact = compile_artifact(model(SIMILARITY), tmp_path, hints="batch=1..6", on_shape_miss="fallback")
    artifact.assert_matches(feeds(t=(5, 8), p=(2, 8)), feeds(t=(2, 8), p=(7, 8)))


def test_the_checks_hold_unequal_and_broadcast_sizes(tmp_path):
    text = "g (float[n,m] a, float[n,m] b) => (float[n,m] y) {s = ReduceSum<axes=[1]>(b) y = Add(a, s)}"
    report = compile_artifact(model(text, opset=11), tmp_path).report
    assert not report.repairs
    assert {"unequal", "broadcast", "first broadcast"} <= {check.label for check in report.checks}


def test_onnxruntime_plans_no_memory_by_a_false_name(tmp_path):
    text = """g (float[n,8] a, float[n,8] b) => (float[n,8] y) {
        c = Softsign(a)  d = Softsign(c)  r = ReduceSum<axes=[0]>(d)  e = Sub(b, r)  f = Softsign(e)
        h = Softsign(f)  y = Tanh(h)
    }"""
    artifact = compile_artifact(
        model(text, opset=11), tmp_path, blocklist_ops=["Softsign", "Sub", "ReduceSum"]
    )
    given = feeds(a=(2, 8), b=(5, 8))

    def twice(x):
        return x / (1 + 2 * abs(x))

    expected = np.tanh(twice(given["b"] - twice(given["a"]).sum(0)))
    np.testing.assert_allclose(artifact.run(given)[0], expected, atol=1e-5)
