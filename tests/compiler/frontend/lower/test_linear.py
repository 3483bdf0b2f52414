import numpy as np

from tests.support import assert_compiles, model
from tests.support.graphs import cases, integers, normal


def test_matmul_promotes_vectors_and_broadcasts_batches(tmp_path):
    graph = cases(
        "float[A, 1, M, K] x, float[B, K, 7] y, float[K] v, int64[M, 3] n",
        "MatMul (x, y)",
        "MatMul (x, v)",
        "MatMul (v, y)",
        "MatMul (v, v)",
        "MatMul (y, w)",
        "MatMul (n, [[1, -2], [3, 4], [9007199254740993, 0]])",
        w=normal(7, 19),
    )
    feeds = [
        {"x": normal(a, 1, m, k), "y": normal(b, k, 7), "v": normal(k), "n": integers(-9, 9, m, 3)}
        for a, b, m, k in [(2, 3, 5, 9), (1, 1, 1, 1), (2, 1, 0, 4), (1, 2, 3, 0)]
    ]
    assert_compiles(graph, tmp_path, *feeds)


def test_gemm(tmp_path):
    graph = cases(
        "float[M, 6] x, float[M, 1] column",
        "Gemm (x, w)",
        "Gemm (x, w, bias)",
        "Gemm <alpha = 0.5, beta = -2.0> (x, w, column)",
        "Gemm <transB = 1> (x, square, 1.5)",
        "Gemm <transA = 1> (x, x, square)",
        "Gemm <beta = 0.0> (x, w, nan)",
        w=normal(6, 5),
        bias=normal(5),
        square=normal(6, 6),
        nan=np.float32([np.nan]),
    )
    assert_compiles(graph, tmp_path, *({"x": normal(m, 6), "column": normal(m, 1)} for m in (1, 9)))


def test_conv(tmp_path):
    graph = cases(
        "float[N, 4, H, W] x, float[N, 4, W] line, float[2, 4, 2, 2] given",
        "Conv <pads = [1, 0, 2, 1], strides = [2, 1]> (x, w, bias)",
        "Conv <dilations = [2, 1]> (x, w)",
        'Conv <auto_pad = "SAME_UPPER", strides = [2, 2]> (x, w)',
        'Conv <auto_pad = "SAME_LOWER", strides = [2, 3]> (x, w)',
        "Conv <group = 4, pads = [1, 1, 1, 1]> (x, depthwise)",
        "Conv <group = 2> (line, grouped, bias)",
        "Conv (x, given)",
        w=normal(6, 4, 3, 3),
        bias=normal(6),
        depthwise=normal(4, 1, 3, 3),
        grouped=normal(6, 2, 3),
    )
    feeds = [
        {"x": normal(n, 4, h, w), "line": normal(n, 4, w), "given": normal(2, 4, 2, 2)}
        for n, h, w in [(1, 5, 3), (2, 8, 11)]
    ]
    assert_compiles(graph, tmp_path, *feeds)


def test_conv_transpose(tmp_path):
    graph = cases(
        "float[N, 4, H, W] x, float[1, 4, 5] line",
        "ConvTranspose (x, w, bias)",
        "ConvTranspose <strides = [2, 3], pads = [1, 0, 0, 1], output_padding = [1, 2]> (x, w)",
        "ConvTranspose <strides = [2, 1], dilations = [2, 3], group = 2> (x, w)",
        'ConvTranspose <strides = [2, 2], auto_pad = "SAME_UPPER"> (x, w)',
        'ConvTranspose <strides = [2, 2], auto_pad = "SAME_LOWER"> (x, w)',
        "ConvTranspose <strides = [4], pads = [2, 2]> (line, long)",
        "ConvTranspose <strides = [2], output_shape = [13]> (line, long)",
        w=normal(4, 3, 3, 2),
        bias=normal(3),
        long=normal(4, 2, 8),
    )
    feeds = [{"x": normal(*shape), "line": normal(1, 4, 5)} for shape in [(1, 4, 1, 1), (2, 4, 5, 4)]]
    assert_compiles(graph, tmp_path, *feeds)


def test_16_bit_integers_multiply_into_32_bits(tmp_path):
    text = """g (int16[m, 3] p, int16[2, 3, m] q) => (int32[m, 4] r, int32[2, m, m] s) {
        r = com.microsoft.MatMulInteger16 (p, weights)
        s = com.microsoft.MatMulInteger16 (p, q)
    }"""
    p, q, weights = (integers(-20000, 20000, *shape, dtype=np.int16) for shape in [(6, 3), (2, 3, 6), (3, 4)])
    assert_compiles(model(text, initializers={"weights": weights}), tmp_path, {"p": p, "q": q})
