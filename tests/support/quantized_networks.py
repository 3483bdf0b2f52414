"""Small quantised networks, each as its graph, some feeds and its hints."""

import numpy as np

from tests.support.graphs import cases, integers, normal


def signed(*shape, limit=128):
    return integers(-limit, limit, *shape, dtype=np.int8)


def unsigned(*shape):
    return integers(0, 256, *shape, dtype=np.uint8)


def scales(*shape):
    return (abs(normal(*shape)) + 0.5) / 100


def integer_matmuls():
    """Weights of seven bits, of eight, and with zero points; a depth that fills no whole word."""
    graph = cases(
        "uint8[m, 37] x, uint8 zero, int8[m, 64] s, uint8[2, 37, n] other, uint8[37] vector",
        "MatMulInteger (x, seven, zero)",
        "MatMulInteger (x, eight, fixed)",
        "MatMulInteger (x, shifted, zero, each)",
        "MatMulInteger (s, deep, low)",
        "MatMulInteger (x, other, zero, fixed)",
        "MatMulInteger (vector, eight, zero)",
        "MatMulInteger (x, column, zero)",
        seven=signed(37, 70, limit=64),
        eight=np.concatenate([signed(37, 20), np.full((37, 1), -128, np.int8)], axis=1),
        shifted=unsigned(37, 33),
        each=unsigned(33),
        deep=signed(64, 40, limit=64),
        column=signed(37, 1),
        fixed=np.uint8(3),
        low=np.int8(-5),
    )
    feeds = [
        {
            "x": np.maximum(unsigned(m, 37), floor),
            "zero": np.array(131, np.uint8),
            "s": signed(m, 64),
            "other": unsigned(2, 37, n),
            "vector": unsigned(37),
        }
        for m, n, floor in [(13, 19, 0), (1, 1, 0), (7, 40, 255)]
    ]
    return graph, feeds, "m=1..13..20,n=1..19..40"


def integer_convolutions():
    graph = cases(
        "uint8[1, 3, 11, 12] x, uint8 zero, uint8[1, 72, 6, 7] wide",
        "ConvInteger <pads = [2, 1, 1, 2], strides = [2, 1]> (x, stem, zero)",
        "ConvInteger <pads = [1, 1, 1, 1]> (wide, body)",
        "ConvInteger <pads = [1, 1, 1, 1], group = 4, dilations = [1, 2]> (wide, grouped, zero, shift)",
        "ConvInteger <pads = [1, 1, 1, 1], group = 72> (wide, depthwise, zero, shift)",
        stem=(signed(20, 3, 4, 3, limit=64) + 64).astype(np.uint8) // 2,
        body=unsigned(35, 72, 3, 3) // 4,
        grouped=unsigned(12, 18, 3, 3),
        depthwise=unsigned(72, 1, 3, 3),
        shift=np.uint8(99),
    )
    feeds = {"x": unsigned(1, 3, 11, 12), "zero": np.array(77, np.uint8), "wide": unsigned(1, 72, 6, 7)}
    return graph, [feeds], None


def dynamic_layer():
    """As ORT's quantize_dynamic writes a dense layer."""
    graph = cases(
        "float[b, 5, 48] x",
        "_q, _scale, _zero = DynamicQuantizeLinear (x)",
        "_sums = MatMulInteger (_q, w, _zero)",
        "_floats = Cast <to = 1> (_sums)",
        "_scales = Mul (_scale, scale)",
        "_scaled = Mul (_floats, _scales)",
        "Add (_scaled, bias)",
        w=signed(48, 50),
        scale=scales(50),
        bias=normal(50),
    )
    return graph, [{"x": normal(b, 5, 48)} for b in (2, 1, 3)], "b=1..2..3"


def sums_at_their_limits():
    """Weights that just fit a 16-bit sum over four steps, two, one and none, and that just pass each."""
    weights = {}
    for run, size in [(4, 16), (2, 32), (1, 64)]:
        fits = np.repeat([[size, -size] * 10], 40, axis=0).astype(np.int8)
        weights |= {f"fits{run}": fits, f"passes{run}": fits + np.eye(40, 20, -21, np.int8) * np.sign(fits)}
    graph = cases("uint8[9, 40] x", *(f"MatMulInteger (x, {name})" for name in weights), **weights)
    return graph, [{"x": np.full((9, 40), 255, np.uint8)}, {"x": unsigned(9, 40)}], None


def few_large_weights():
    """As one scale for all weights leaves them: a pair or two would saturate."""
    matrix, filters = signed(96, 40, limit=30), signed(24, 16, 3, 3, limit=30)
    matrix[4:6, 3], matrix[90:92, 39] = 127, -128
    filters[5, 2:4, 0, 2], filters[23, 14:16, 2, 1] = 127, -100
    graph = cases(
        "uint8[2, 5, 96] x, uint8[1, 16, 7, 8] image, uint8 zero",
        "MatMulInteger (x, matrix, zero)",
        "ConvInteger <pads = [1, 2, 1, 1], strides = [2, 1], dilations = [1, 2]> (image, filters, zero)",
        matrix=matrix,
        filters=filters,
    )
    feeds = {"x": unsigned(2, 5, 96), "image": unsigned(1, 16, 7, 8), "zero": np.array(9, np.uint8)}
    return graph, [feeds, {name: np.full_like(x, 255) if x.ndim else x for name, x in feeds.items()}], None


def winograd_convolution():
    graph = cases(
        "uint8[2, 33, 13, 14] image, uint8 zero",
        "ConvInteger <pads = [1, 1, 1, 0]> (image, filters, zero, shift)",
        filters=unsigned(40, 33, 3, 3),
        shift=np.uint8(3),
    )
    images = unsigned(2, 33, 13, 14), np.full((2, 33, 13, 14), 255, np.uint8)
    return (
        graph,
        [{"image": x, "zero": np.array(zero, np.uint8)} for x, zero in zip(images, (77, 0), strict=True)],
        None,
    )
