"""Finite inputs on which a rule has to follow ONNX Runtime's own arithmetic."""

import numpy as np
import pytest

from kiln.compiler.frontend.ort.sessions import open_session
from tests.support import build, model
from tests.support.graphs import normal


def assert_same_bits(graph, folder, *feeds):
    compiled, original = build(graph, folder).session(), open_session(graph.SerializeToString())
    for each in feeds:
        for ours, theirs in zip(compiled.run(None, each), original.run(None, each), strict=True):
            np.testing.assert_array_equal(ours, theirs, strict=True)


def test_an_outlier_anywhere_in_a_row_leaves_the_rest_accurate(tmp_path):
    length = 4096
    text = f"g (float[n, {length}] x) => (float[n, {length}] y) {{ y = LayerNormalization (x, ones) }}"
    compiled = build(model(text, initializers={"ones": np.ones(length, np.float32)}), tmp_path)
    places = [0, length // 4, length // 2, 3 * length // 4, length - 1]
    x = normal(len(places), length).astype(np.float32)
    x[range(len(places)), places] = 3000
    exact = (x - x.mean(1, np.float64, keepdims=True)) / x.std(1, np.float64, keepdims=True)
    np.testing.assert_allclose(compiled.run({"x": x})[0], exact, rtol=1e-5, atol=2e-8)


@pytest.mark.parametrize(
    "window",
    [
        "kernel_shape = [2, 2]",
        "kernel_shape = [2, 2], strides = [2, 2]",
        "kernel_shape = [2, 3], pads = [0, 1, 0, 1]",
    ],
)
def test_a_quantised_average_rounds_its_ties_as_onnxruntime_does(window, tmp_path):
    text = f"""g (uint8[1, 99, h, w] x) => (uint8[1, 99, ?, ?] y) <float s = {{0.1}}, uint8 z = {{121}}> {{
        y = com.microsoft.QLinearAveragePool <{window}> (x, s, z, s, z) }}"""
    random = np.random.default_rng(0)
    images = (random.integers(0, 256, (1, 99, *size), np.uint8) for size in ((2, 2), (2, 3), (9, 20)))
    assert_same_bits(model(text), tmp_path, *({"x": x} for x in images))


def test_the_maximum_of_a_window_that_is_masked_whole(tmp_path):
    text = """g (float[2, 3, 8] x, bool[2, 1, 8] mask)
        => (float[2, 3, ?] plain, float[2, 3, ?] whole, float[2, 3, ?] dilated, float[2, 3, ?] by_column) {
        masked = Where (mask, x, hidden)
        plain = MaxPool <kernel_shape = [2]> (masked)
        whole = GlobalMaxPool (masked)
        dilated = MaxPool <kernel_shape = [2], dilations = [2]> (masked)
        by_column = MaxPool <kernel_shape = [2], storage_order = 1> (masked) }"""
    graph = model(text, initializers={"hidden": np.float32(-np.inf)})
    mask = np.arange(8) < np.reshape([3, 0], (2, 1, 1))
    assert_same_bits(graph, tmp_path, {"x": normal(2, 3, 8).astype(np.float32), "mask": mask})


def test_a_computed_size_of_zero_copies_the_size_of_the_input(tmp_path):
    text = """g (float[n, 4] x) => (float[?, ?] y) <int64[1] four = {4}, int64[1] rest = {-1}> {
        rows = Shape <end = 1> (x)  groups = Div (rows, four)  shape = Concat <axis = 0> (groups, rest)
        grouped = Reshape (x, shape)  y = Neg (grouped) }"""
    assert_same_bits(model(text), tmp_path, *({"x": normal(n, 4).astype(np.float32)} for n in (3, 8)))


def test_kernels_that_spell_a_lookup_alike_read_their_own_tensors(tmp_path):
    text = """g (float[a, 4, b, c] x, float[a, d, e, f] z) => (float[?, ?, ?, ?] y) {
        s = DepthToSpace<blocksize=2>(x)  top, at = TopK<axis=2, k=1>(s)  y = Add(top, z) }"""
    assert_same_bits(model(text, opset=8), tmp_path, {"x": normal(2, 4, 9, 3), "z": normal(2, 1, 1, 6)})
