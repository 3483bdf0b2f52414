"""Scans, rankings, transforms and layers with a state, at sizes that take each of their paths."""

import numpy as np
import pytest

from tests.support import assert_compiles, build
from tests.support.graphs import SPECIAL, cases, integers, normal


def scans():
    graph = cases(
        "float[n, m, 20] x",
        "CumSum <exclusive=1, reverse=1> (x, 1)",
        "_sums = CumSum (x, -1)",
        "Relu (_sums)",
        "values, at = TopK <largest=0> (x, [3])",
    )
    return graph, [{"x": np.round(normal(n, m, 20))} for n, m in [(3, 9), (1, 1), (2, 0)]]


def long_rankings():
    graph = cases(
        "float[2, n] x, float[3000] fixed",
        "_size = Shape <start=1> (x)",
        "_k = Min (_size, [3])",
        "best, at = TopK (x, _k)",
        "least, where = TopK <largest=0> (fixed, [5])",
        "_rounded = Round (fixed)",
        "many, places = TopK (_rounded, [300])",
        "_whole = Cast <to=6> (fixed)",
        "lowest, spots = TopK <largest=0> (_whole, [3000])",
    )
    rows = [np.round(normal(2, n) * 4) for n in (2001, 1, 18)] + [np.full((2, 70), -np.inf, np.float32)]
    rows.append(np.resize(np.float32(SPECIAL), (2, 40)))
    return graph, [{"x": x, "fixed": normal(3000)} for x in rows]


def transforms():
    graph = cases(
        "float[n, m, 1] x, float[n, 150, 2] z",
        "STFT (x, 100, window)",
        "DFT <inverse=1> (z)",
        "DFT <onesided=1> (x, 12)",
        window=np.hanning(256).astype(np.float32),
    )
    return graph, [{"x": normal(n, m, 1) / 64, "z": normal(n, 150, 2)} for n, m in [(2, 700), (1, 256)]]


def states():
    graph = cases(
        "float[n, t, 12] q, float[n, t, 6] k, float[n, t, 40] v, float[n, 2, 3, 20] past, float[n, t, 2] g",
        "_rate = Sigmoid (g)",
        "_decay = Neg (_rate)",
        "y, state = LinearAttention <q_num_heads=4, kv_num_heads=2> (q, k, v, past, _decay, _rate)",
        "_channels = Transpose <perm=[0, 2, 1]> (k)",
        'z, tail = CausalConvWithState <activation="silu"> (_channels, taps)',
        opset=27,
        taps=normal(6, 1, 3),
    )
    widths = {"q": 12, "k": 6, "v": 40, "g": 2}
    return graph, [
        {name: normal(n, t, width) / 2 for name, width in widths.items()} | {"past": normal(n, 2, 3, 20)}
        for n, t in [(2, 5), (1, 1)]
    ]


def quantized_lstm():
    graph = cases(
        "float[t, 1, 7] x",
        'y, h, c = com.microsoft.DynamicQuantizeLSTM <hidden_size=40, direction="bidirectional">'
        '(x, w, r, "", "", "", "", "", scale, zero, scale, zero)',
        w=integers(70, 190, 2, 7, 160, dtype=np.uint8),
        r=integers(70, 190, 2, 40, 160, dtype=np.uint8),
        scale=np.float32([0.01, 0.004]),
        zero=np.uint8([128, 120]),
    )
    return graph, [{"x": normal(t, 1, 7)} for t in (3, 1)]


def adaptive_boxes():
    graph = cases("float[1, 8, 9, 9] x, float[k, 4] boxes, int64[k] images", "RoiAlign (x, boxes, images)")
    boxes = np.float32([[1, 2, 6.5, 5], [6, 5, 2, 1], [-4, -3, 30, 21]])
    return graph, [{"x": normal(1, 8, 9, 9), "boxes": boxes, "images": np.zeros(3, np.int64)}]


def looked_up_sums():
    graph = cases(
        "float[n, 3, 3] x", "Det (x)", "_best = ArgMax <axis=2> (x)", "Gather (table, _best)", table=normal(3)
    )
    return graph, [{"x": normal(5, 3, 3)}, {"x": np.zeros((1, 3, 3), np.float32)}]


@pytest.mark.parametrize(
    "example", [scans, long_rankings, transforms, states, quantized_lstm, looked_up_sums]
)
def test_on_the_cpu(example, tmp_path):
    graph, feeds = example()
    assert_compiles(graph, tmp_path, *feeds)


@pytest.mark.parametrize("example", [scans, states, adaptive_boxes])
def test_on_a_gpu(example, tmp_path, cuda_device):
    def test(_):
        graph, feeds = example()
        build(graph, tmp_path, target="cuda").assert_matches(*feeds)

    cuda_device(test)
