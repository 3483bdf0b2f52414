import numpy as np

from tests.support import assert_compiles
from tests.support.graphs import SPECIAL, cases, integers, normal


def test_einsum(tmp_path):
    graph = cases(
        "float[B, M, K] x, float[K, K] square, float[1, 1, K] row",
        'Einsum <equation = "bik,bjk->bij"> (x, x)',
        'Einsum <equation = "...k, kj"> (x, square)',
        'Einsum <equation = "bik,kj,bmj->mi"> (x, square, x)',
        'Einsum <equation = "...k,...k->...k"> (x, row)',
        'Einsum <equation = "ii"> (square)',
    )
    sizes = [(2, 3, 5), (1, 1, 1)]
    feeds = ({"x": normal(b, m, k), "square": normal(k, k), "row": normal(1, 1, k)} for b, m, k in sizes)
    assert_compiles(graph, tmp_path, *feeds)


def test_quantisation_rounds_to_even_and_saturates(tmp_path):
    graph = cases(
        "float[N, 3] x, float[M] finite, int8[N, 3] q",
        "QuantizeLinear (x, 1.0, zero)",
        "QuantizeLinear (x, scales, zeros)",
        "DequantizeLinear (q, scales, zeros)",
        "DequantizeLinear <axis = 1, block_size = 2> (table, blocks)",
        "y, scale, point = DynamicQuantizeLinear (finite)",
        opset=21,
        zero=np.uint8(3),
        scales=np.float32([0.01, 0.5, 3]),
        zeros=np.int8([-5, 0, 100]),
        table=integers(-128, 128, 4, 5, dtype=np.int8),
        blocks=normal(4, 3),
    )
    x, q = np.float32(SPECIAL).reshape(5, 3), integers(-128, 128, 5, 3, dtype=np.int8)
    ranges = [normal(999), np.zeros(3, np.float32), abs(normal(7)), normal(0)]
    assert_compiles(graph, tmp_path, *({"x": x, "finite": finite, "q": q} for finite in ranges))


def test_losses_and_labels(tmp_path):
    graph = cases(
        "float[N, 5, T] x, int64[N, T] labels, int64[N] lengths",
        "SoftmaxCrossEntropyLoss <ignore_index = -1> (x, labels, w)",
        'NegativeLogLikelihoodLoss <ignore_index = -1, reduction = "none"> (x, labels)',
        "OneHot <axis = 1> (labels, 4, [2.0, 7.0])",
        "ReverseSequence <batch_axis = 0, time_axis = 1> (x, lengths)",
        "CenterCropPad <axes = [0, 2]> (x, [3, 4])",
        "MeanVarianceNormalization <axes = [0, 1]> (x)",
        w=abs(normal(5)),
    )
    feeds = (
        {"x": normal(n, 5, t), "labels": integers(-1, 5, n, t), "lengths": integers(1, 6, n)}
        for n, t in [(6, 7), (2, 1)]
    )
    assert_compiles(graph, tmp_path, *feeds)


def test_grid_sampling_inside_and_far_outside_the_image(tmp_path):
    samplers = [
        f'GridSample <mode = "{mode}", padding_mode = "{padding}", align_corners = {align}> (x, grid)'
        for mode, padding, align in [
            ("linear", "zeros", 0),
            ("linear", "reflection", 1),
            ("nearest", "reflection", 0),
            ("cubic", "border", 1),
        ]
    ]
    graph = cases(
        "float[2, 3, H, W] x, float[2, 5, 6, 2] grid, float[2, 2, 3] theta",
        *samplers,
        "AffineGrid (theta, [2, 1, 4, 1])",
        "AffineGrid <align_corners = 1> (theta, [2, 1, 1, 3])",
    )
    grid = normal(2, 5, 6, 2) * 2
    grid[0, 0, :4, 0] = np.nan, np.inf, -np.inf, 1e30
    feeds = ({"x": normal(2, 3, *size), "grid": grid, "theta": normal(2, 2, 3)} for size in [(4, 7), (1, 2)])
    assert_compiles(graph, tmp_path, *feeds)


def test_the_fused_ops_of_optimised_models(tmp_path):
    graph = cases(
        "float[B, S, 6] x, float[B, S, 6] skip, float[B, 2, S, 4] image",
        "com.microsoft.Gelu (x)",
        "com.microsoft.BiasGelu (x, v)",
        "com.microsoft.FastGelu (x, v)",
        "com.microsoft.QuickGelu (x)",
        "com.microsoft.FusedMatMul <alpha = 0.5, transB = 1> (x, skip)",
        "com.microsoft.FusedMatMul <transA = 1, transBatchA = 1, transBatchB = 1> (x, skip)",
        "com.microsoft.SkipLayerNormalization (x, skip, v, u, v)",
        "com.microsoft.SkipSimplifiedLayerNormalization <epsilon = 0.1> (x, skip, v, u)",
        "SimplifiedLayerNormalization (x, v)",
        'com.microsoft.FusedConv <activation = "Clip", activation_params = [0.0, 1.0]> '
        "(image, w, [0.5, -0.5], image)",
        v=normal(6),
        u=normal(6, seed=1),
        w=normal(2, 2, 1, 1),
    )
    feeds = (
        {"x": normal(b, s, 6), "skip": normal(b, s, 6, seed=1), "image": normal(b, 2, s, 4)}
        for b, s in [(2, 5), (1, 1)]
    )
    assert_compiles(graph, tmp_path, *feeds)


def test_a_nan_is_the_extreme_only_where_it_comes_first(tmp_path):
    graph = cases(
        "float[1, N, 3] x",
        "ReduceMax (x, [2])",
        "ReduceMin (x, [2])",
        "Hardmax (x)",
        "y, at = MaxPool <kernel_shape = [3], pads = [1, 0]> (x)",
    )
    x = np.float32([[[np.nan, 1, 2], [1, np.nan, 2], [2, 1, np.nan], [np.nan] * 3]])
    assert_compiles(graph, tmp_path, {"x": normal(1, 4, 3)}, {"x": x})


def test_concat_overlooks_the_other_axes_of_an_empty_part(tmp_path):
    graph = cases("float[A, B] x, float[C, D] y", "_z = Concat <axis = 0> (x, y)", "Neg (_z)")
    shapes = [((2, 3), (4, 3)), ((2, 3), (0, 5)), ((0, 5), (2, 3)), ((0, 5), (0, 3))]
    assert_compiles(graph, tmp_path, *({"x": normal(*x), "y": normal(*y)} for x, y in shapes))


def test_a_computed_size_of_zero_copies_the_inputs_size(tmp_path):
    graph = cases("float[A, B] x, float[C, D] y", "_s = Shape (y)", "_z = Reshape (x, _s)", "Neg (_z)")
    shapes = [(3, 4), (0, 6), (2, 0), (0, 0)]
    assert_compiles(graph, tmp_path, *({"x": normal(2, 6), "y": normal(*y)} for y in shapes))
