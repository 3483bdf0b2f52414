import numpy as np

from tests.support import assert_compiles
from tests.support.graphs import cases, integers, normal

KINDS = ["Sum", "Mean", "Max", "Min", "Prod", "SumSquare", "L1", "L2", "LogSum", "LogSumExp"]


def test_reductions_including_those_of_nothing(tmp_path):
    graph = cases(
        "float[A, B, 5] x",
        *[f"Reduce{kind} (x, [1])" for kind in KINDS],
        "ReduceSum <keepdims = 0> (x, [-1, 0])",
        "ReduceMax <keepdims = 0> (x)",
        "ReduceSum <noop_with_empty_axes = 1> (x)",
        "ReduceSumSquare <noop_with_empty_axes = 1> (x)",
    )
    assert_compiles(graph, tmp_path, *({"x": normal(a, b, 5)} for a, b in [(3, 7), (1, 1), (2, 0)]))


def test_reductions_of_integers_and_truth_values(tmp_path):
    graph = cases(
        "int64[A, B] x, bool[A, B] p",
        *[f"Reduce{kind} (x, [1])" for kind in ("Sum", "Mean", "Max", "Min", "Prod", "L1")],
        "ReduceMax (p, [0])",
        "ReduceMin (p, [0])",
        "ArgMax <axis = 1> (x)",
    )
    assert_compiles(graph, tmp_path, {"x": integers(-9, 9, 3, 8), "p": normal(3, 8) > 0})


def test_positions_of_extremes_break_ties_as_asked(tmp_path):
    graph = cases(
        "float[A, B] x",
        *[
            f"{op} <axis = {axis}, select_last_index = {last}, keepdims = {last}> (x)"
            for op in ("ArgMax", "ArgMin")
            for axis in (0, -1)
            for last in (0, 1)
        ],
    )
    special = np.float32([[-np.inf] * 3, [1, np.inf, np.inf], [np.nan, 1, 2], [1, np.nan, 2]])
    assert_compiles(graph, tmp_path, {"x": integers(0, 3, 6, 19, dtype=np.float32)}, {"x": special})


def test_softmax_takes_masks_and_large_values(tmp_path):
    graph = cases(
        "float[A, 3, B] x", "Softmax (x)", "Softmax <axis = 1> (x)", "LogSoftmax (x)", "Hardmax (x)"
    )
    masked = normal(2, 3, 9)
    masked[0, 0, 4:] = -np.inf
    masked[1, 1] = -np.inf
    rows = [1000 + normal(2, 3, 21), masked, normal(1, 3, 1), normal(1, 3, 0)]
    assert_compiles(graph, tmp_path, *({"x": x} for x in rows))


def test_old_opsets_keep_their_meaning(tmp_path):
    graph = cases(
        "float[A, 3, 4, 1] x",
        "Softmax (x)",
        "LogSoftmax <axis = 2> (x)",
        "Hardmax (x)",
        "ReduceMean <axes = [1, 2], keepdims = 0> (x)",
        "Clip <min = -0.5> (x)",
        "Squeeze <axes = [3]> (x)",
        "Unsqueeze <axes = [0, 2]> (x)",
        "Slice <starts = [1], ends = [-1], axes = [2]> (x)",
        "Pad <pads = [0, 1, 0, 2, 0, 0, 1, 0], value = 3.0> (x)",
        "first, second = Split <axis = 1, split = [1, 2]> (x)",
        "Upsample (x, [1.0, 1.0, 1.5, 2.0])",
        'Upsample <mode = "linear"> (x, [1.0, 1.0, 2.0, 2.0])',
        "Dropout (x)",
        opset=9,
    )
    assert_compiles(graph, tmp_path, {"x": normal(2, 3, 4, 1)})


def test_normalizations(tmp_path):
    graph = cases(
        "float[N, 6, H, 4] x, float[6] given",
        "LayerNormalization (x, four, four)",
        "y, mean, inverse = LayerNormalization <axis = 2, epsilon = 0.1> (x, four)",
        "RMSNormalization (x, four)",
        "InstanceNormalization (x, six, given)",
        "GroupNormalization <num_groups = 3> (x, six, given)",
        "BatchNormalization (x, six, six, six, variance)",
        "BatchNormalization <epsilon = 0.1> (x, given, six, given, variance)",
        "LpNormalization (x)",
        "LpNormalization <p = 1, axis = 1> (x)",
        "LRN <size = 3, alpha = 0.5> (x)",
        opset=23,
        four=normal(4),
        six=normal(6),
        variance=np.abs(normal(6, seed=2)),
    )
    images = [normal(2, 6, 5, 4), 10 + normal(1, 6, 1, 4), np.zeros((1, 6, 2, 4), np.float32)]
    assert_compiles(graph, tmp_path, *({"x": x, "given": normal(6, seed=1)} for x in images))


def test_pooling(tmp_path):
    windows = [
        "kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]",
        "kernel_shape = [3, 2], strides = [2, 2], pads = [1, 0, 0, 1], ceil_mode = 1",
        'kernel_shape = [2, 3], strides = [1, 2], auto_pad = "SAME_LOWER"',
        "kernel_shape = [2, 2], dilations = [2, 3], pads = [1, 1, 1, 1]",
    ]
    graph = cases(
        "float[N, 3, H, W] x",
        *[f"{op} <{window}> (x)" for op in ("MaxPool", "AveragePool") for window in windows],
        *[f"AveragePool <{window}, count_include_pad = 1> (x)" for window in windows],
        f"LpPool <{windows[0]}, p = 3> (x)",
        f"a, by_rows = MaxPool <{windows[0]}> (x)",
        f"b, by_columns = MaxPool <{windows[1]}, storage_order = 1> (x)",
        "GlobalAveragePool (x)",
        "GlobalMaxPool (x)",
        "GlobalLpPool (x)",
    )
    assert_compiles(graph, tmp_path, {"x": normal(2, 3, 7, 10)}, {"x": np.round(normal(1, 3, 4, 5)) - 3})
