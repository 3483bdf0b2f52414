"""Winograd's algorithm is allowed only where nothing ahead magnifies its error."""

import numpy as np
import pytest

from kiln.compiler.frontend.analysis.sensitivity import tolerating_noise
from tests.support import build, model
from tests.support.graph_loading import load
from tests.support.graphs import normal

WEIGHTS = {
    "w": abs(normal(32, 32, 3, 3)) / 288,
    "learnt": normal(32),
    "faint": np.full(32, 1e-6, np.float32),
    "tiny": np.float32(1e-6),
    "half": np.float32(0.5),
    "two": np.float32(2),
    "huge": np.float32(1e6),
    "flat": np.array([1, -1]),
    "five": np.array([5]),
    "yes": np.array(True),
    "trips": np.array(3),
}
LAST = "t = Transpose<perm = [0, 2, 3, 1]>"
SPELT_OUT = """m = ReduceMean<axes = [1]>({0}) d = Sub({0}, m) p = Pow(d, two) v = ReduceMean<axes = [1]>(p)
    e = Add(v, tiny) r = Sqrt(e) y = Div(d, r)"""
BRANCH = "y = If(yes) <then_branch = a () => (p) { p = Log(c) }, else_branch = b () => (q) { q = Neg(c) }>"
LOOP = """z, y = Loop(trips, yes, x) <body = b (int64 i, bool go, float[1, 32, 32, 32] s)
    => (bool on, float[1, 32, 32, 32] next, float[1, 32, 32, 32] out)
    {{ on = Identity(go) out = {}(s) next = Add(s, c) }}>"""


def network(tail, bias=""):
    text = f"""g (float[1, 32, 32, 32] x) => (y) {{
        [first] c = Conv<pads = [1, 1, 1, 1]>(x, w{bias and ", " + bias}) {tail} }}"""
    return model(text, opset=17, initializers=WEIGHTS)


def is_allowed(folder, tail, bias):
    return "first" in {node.name for node in tolerating_noise(load(network(tail, bias), folder))}


@pytest.mark.parametrize(
    ("tail", "bias"),
    [
        ("y = Log(c)", "learnt"),
        ("y = Sqrt(c)", ""),
        ("y = Pow(c, half)", ""),
        ("y = Pow(two, c)", ""),
        ("y = Reciprocal(c)", ""),
        ("y = Acos(c)", ""),
        ("y = Div(x, c)", ""),
        ("e = Add(x, tiny) y = Div(c, e)", ""),
        ("e = Add(x, tiny) r = Reciprocal(e) y = Mul(r, c)", ""),
        ("d = Conv(c, w, learnt) y = Log(d)", ""),
        ("d = Conv(c, w, faint) y = Sign(d)", ""),
        ("d = Mul(c, huge) y = Tanh(d)", ""),
        ("y = Floor(c)", ""),
        ("p = GlobalMaxPool(c) y = Sign(p)", ""),
        ("n = NonZero(c) y = Shape(n)", ""),
        ("y = ArgMax<axis = 1>(c)", ""),
        ("y = LpNormalization<axis = 1>(c)", ""),
        (f"{LAST}(c) y = LayerNormalization(t, learnt)", ""),
        (f"{LAST}(c) y = LayerNormalization(t, learnt)", "faint"),
        ("y = LayerNormalization(c, learnt)", "learnt"),
        ("y = InstanceNormalization<epsilon = 0.0>(c, learnt, learnt)", ""),
        (SPELT_OUT.format("c"), ""),
        (BRANCH, ""),
        (LOOP.format("Sqrt"), ""),
    ],
)
def test_noise_would_be_magnified(tmp_path, tail, bias):
    assert not is_allowed(tmp_path, tail, bias)


@pytest.mark.parametrize(
    ("tail", "bias"),
    [
        ("r = Relu(c) y = Add(r, x)", ""),
        ("y = Div(c, two)", ""),
        ("y = Pow(c, two)", ""),
        ("y = Softmax<axis = 1>(c)", ""),
        ("p = GlobalAveragePool(c) f = Flatten(p) y = ArgMax<axis = 1>(f)", ""),
        ("d = Conv(c, w, learnt) s = Sigmoid(d) f = Reshape(s, flat) y, i = TopK(f, five)", ""),
        (f"{LAST}(c) y = LayerNormalization(t, learnt)", "learnt"),
        ("y = InstanceNormalization(c, learnt, learnt)", ""),
        (SPELT_OUT.format("c"), "learnt"),
        (LOOP.format("Tanh"), ""),
    ],
)
def test_noise_stays_small(tmp_path, tail, bias):
    assert is_allowed(tmp_path, tail, bias)


@pytest.mark.parametrize("tail", ["y = Sqrt(c)", "e = Add(c, tiny) y = Log(e)"])
def test_an_image_that_is_half_black(tmp_path, tail):
    x = normal(1, 32, 32, 32) ** 2
    x[..., 17:] = 0
    build(network(tail), tmp_path).assert_matches({"x": x})
