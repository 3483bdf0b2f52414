import itertools

import numpy as np
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument, RuntimeException

from kiln.compiler.frontend.graph.geometry import slice_range, window
from kiln.compiler.ir.dims import Symbol, evaluate
from tests.support.graph_loading import (
    assert_agrees_with_ort,
    feeds_at,
    fresh_symbols,
    load,
    parse,
    run_everything,
    spelled,
    values,
)

CONSTANTS = {
    "zero": 0,
    "one": 1,
    "minus_three": -3,
    "front": [0],
    "second": [1],
    "last": [-1],
    "two": [2],
    "start": [-(2**63)],
    "end": [2**63 - 1],
    "keep_and_merge": [0, -1],
    "margins": [0, 0, 1, 2, 0, 0, 3, -1],
    "scales": np.float32([1, 1, 2, 1.5]),
    "kernel": np.ones((4, 2, 3, 3), np.float32),
    "matrix": np.ones((4, 6), np.float32),
    "gain": np.ones(4, np.float32),
    "nought": np.float32(0),
    "unit": np.float32(1),
}


def graph_of(body, folder, **options):
    text = f"g (float[n, 4, h, w] x) => (y) {{ {body} }}"
    return load(parse(text, **CONSTANTS), folder, **options)


def assert_right_at_two_sizes(graph):
    for sizes in ({"n": 1, "h": 8, "w": 6}, {"n": 3, "h": 10, "w": 14}):
        assert_agrees_with_ort(graph, run_everything(graph, feeds_at(graph, **sizes)))


@pytest.mark.parametrize(
    "body",
    [
        "m = ReduceMean(x, last) y = Sub(x, m)",
        "t = Transpose<perm=[0,2,3,1]>(x) y = MatMul(t, matrix)",
        "t = Transpose<perm=[0,2,3,1]>(x) y = MatMul(t, gain)",
        "f = Flatten(x) y = Gemm<transB=1>(f, f)",
        'y = Einsum<equation="...ij,...kj->...ik">(x, x)',
        'y = Einsum<equation="nchw,cd">(x, matrix)',
        "y = Conv<group=2, strides=[2,3], dilations=[2,1], pads=[1,0,2,1]>(x, kernel)",
        "y = ConvTranspose<strides=[2,3], output_padding=[1,0], pads=[1,0,1,1]>(x, kernel)",
        'y = ConvTranspose<strides=[2,3], auto_pad="SAME_UPPER">(x, kernel)',
        "y, i = MaxPool<kernel_shape=[3,3], strides=[2,2], ceil_mode=1>(x)",
        "p = GlobalAveragePool(x) s = Squeeze(p, last) y = Unsqueeze(s, front)",
        "y = Reshape(x, keep_and_merge)",
        "a, b, c = Split<axis=2, num_outputs=3>(x) y = Concat<axis=2>(c, a)",
        "y = Slice(x, second, last, two, two)",
        "y = Slice(x, last, start, last, last)",
        "s = Shape(x) y = Tile(x, s)",
        "y = Pad(x, margins)",
        'y = Resize(x, "", scales)',
        's = Shape(x) d = Add(s, s) y = Resize(x, "", "", d)',
        "d = DepthToSpace<blocksize=2>(x) y = SpaceToDepth<blocksize=2>(d)",
        "i = ArgMax<axis=1>(x) y = GatherElements<axis=1>(x, i)",
        "i = ArgMax<axis=3>(x) y = GatherND(matrix, i)",
        "k = Shape<start=-1>(x) y, i = TopK(x, k)",
        "k = Size(x) y = Range(k, zero, minus_three)",
        "k = Size(x) f = Cast<to=1>(k) y = Range(nought, f, unit)",
        "t = Transpose<perm=[0,2,3,1]>(x) y, m, d = LayerNormalization(t, gain)",
        "g = com.microsoft.Gelu(x) y = com.microsoft.FusedMatMul<transA=1>(g, x)",
        "s = Shape(x) a = Slice(s, front, two) t = Concat<axis=0>(a, last) y = Reshape(x, t)",
        """s = Shape<end=1>(x) t = Concat<axis=0>(s, last, last) r = Shape(t)
           ones = ConstantOfShape<value=int64[1] {1}>(r) m = Mul(ones, last) e = Equal(t, m)
           u = Where(e, ones, t) y = Expand(matrix, u)""",
    ],
)
def test_shapes_follow_from_the_input_sizes(body, tmp_path):
    graph = graph_of(body, tmp_path)
    assert not fresh_symbols(graph)
    assert all(value.shape is not None for value in values(graph).values())
    assert_right_at_two_sizes(graph)


@pytest.mark.parametrize(
    "body",
    [
        "y = Gather(s, last)",
        "y = Slice(s, end, start, front, last)",
        "d = Sub(two, s) y = Div(d, minus_three)",
        "d = Sub(two, s) y = Mod(d, minus_three)",
        "d = Sub(two, s) y = Mod<fmod=1>(d, two)",
        "a = Min(s, two) y = Max(a, one, zero)",
        "y = ReduceProd<keepdims=0>(s)",
        "c = Cast<to=6>(s) y = Neg(c)",
        "a, b = Split<num_outputs=2>(s) y = Mul(a, b)",
        "u = Unsqueeze(s, front) t = Transpose(u) y = Expand(t, two)",
        "l = Less(s, zero) k = Not(l) y = Where(k, s, one)",
    ],
)
def test_arithmetic_on_sizes_is_followed(body, tmp_path):
    graph = graph_of(f"s = Shape(x) {body}", tmp_path)
    assert graph.outputs[0].sizes is not None
    assert_right_at_two_sizes(graph)


@pytest.mark.parametrize("body", ["y = Equal(s, two)", "y = Cast<to=3>(s)", "y = Mul(s, end)"])
def test_what_cannot_be_proved_or_may_wrap_is_not_followed(body, tmp_path):
    assert not graph_of(f"s = Shape(x) {body}", tmp_path).outputs[0].is_known


def test_fixed_sizes_make_shape_arithmetic_constant(tmp_path):
    (y,) = graph_of("s = Shape(x) y = Mul(s, two)", tmp_path, hints="x:1x4x5x6").outputs
    assert y.constant.tolist() == [2, 8, 10, 12]
    assert y.sizes is None


def test_a_size_that_depends_on_data_is_one_fresh_symbol(tmp_path):
    graph = graph_of("i = NonZero(x) t = Transpose(i) y = GatherND(x, t)", tmp_path)
    (count,) = fresh_symbols(graph)
    assert (graph.symbols[count].value.name, graph.symbols[count].axis) == ("i", 1)
    assert graph.outputs[0].shape == (count.dim,)
    assert count in graph.usual
    assert_right_at_two_sizes(graph)


def test_a_squeeze_of_sizes_that_may_be_one_has_no_rank(tmp_path):
    assert graph_of("y = Squeeze(x)", tmp_path).outputs[0].shape is None


def test_a_branch_gives_its_rank_and_captures_what_it_reads(tmp_path):
    graph = load(
        """g (bool c, float[n, 2] x) => (y) {
             r = Relu(x)
             y = If(c) <then_branch = a () => (float[7, 2] p) { p = Neg(r) },
                        else_branch = b () => (float[7, 2] q) { q = Concat<axis=0>(r, x) }>
           }""",
        tmp_path,
    )
    assert {value.name for value in graph.outer_nodes[1].captured} == {"r", "x"}
    assert graph.outputs[0].dtype == "float32"
    assert len(fresh_symbols(graph)) == 1


def test_sizes_do_not_survive_a_sequence(tmp_path):
    graph = graph_of("q = SequenceConstruct(x, matrix) y = SequenceAt(q, one)", tmp_path)
    assert values(graph)["q"].dtype is None
    assert (graph.outputs[0].dtype, graph.outputs[0].shape) == ("float32", None)


@pytest.mark.parametrize("op", ["MaxPool", "AveragePool"])
@pytest.mark.parametrize("padding", ["pads=[1,0]", 'auto_pad="VALID"', 'auto_pad="SAME_LOWER"'])
def test_pooled_sizes_are_orts(op, padding, tmp_path):
    compared = 0
    for kernel, stride, dilation, ceil in itertools.product((2, 3), (1, 3), (1, 2), (0, 1)):
        sliding = f"kernel_shape=[{kernel}], strides=[{stride}], dilations=[{dilation}], ceil_mode={ceil}"
        graph = load(f"g (float[1, 1, w] x) => (y) {{ y = {op}<{sliding}, {padding}>(x) }}", tmp_path)
        for width in (1, 2, 5, 6, 7):
            try:
                real = run_everything(graph, feeds_at(graph, w=width))
            except (Fail, InvalidArgument, RuntimeException):
                continue
            assert_agrees_with_ort(graph, real)
            compared += 1
    assert compared > 60


@pytest.mark.parametrize("call", ["Conv<{}>(x, k)", "AveragePool<kernel_shape=[1], {}>(x)"])
@pytest.mark.parametrize("side", ["UPPER", "LOWER"])
def test_same_padding_crops_as_ort_does(call, side, tmp_path):
    node = call.format(f'strides=[7], auto_pad="SAME_{side}"')
    model = parse(f"g (float[1, 1, w] x) => (y) {{ y = {node} }}", k=np.ones((1, 1, 1), np.float32))
    graph = load(model, tmp_path)
    for width in range(1, 9):
        real = run_everything(graph, {"x": np.arange(width, dtype=np.float32)[None, None]})
        assert real["y"][0, 0, 0] == -window(graph.nodes[0], [width], [1]).pads_before[0]


def test_symbolic_slices_are_pythons():
    size, start, end = Symbol("size"), Symbol("start", -9, 9), Symbol("end", -9, 9)
    for step in (1, 2, -1, -3):
        first, count = slice_range(size.dim, start.dim, end.dim, step)
        for length, a, b in itertools.product((0, 1, 5), (-1, 0, 2, 7), (-9, -2, 0, 3, 9)):
            sizes = {size: length, start: a, end: b}
            taken = [evaluate(first, sizes) + step * index for index in range(evaluate(count, sizes))]
            assert taken == list(range(length))[a:b:step]


def test_constants_are_folded_and_weights_are_viewed(tmp_path):
    graph = graph_of("t = Transpose(matrix) s = Slice(t, last, start, front, last) y = Exp(s)", tmp_path)
    assert all(value.constant is not None for value in values(graph).values())
    assert np.shares_memory(values(graph)["s"].constant, graph.nodes[0].inputs[0].constant)
    assert_right_at_two_sizes(graph)


@pytest.mark.parametrize(
    "body",
    [
        "y = RandomUniformLike(matrix)",
        "q = Cast<to=3>(matrix) y = DequantizeLinear(q, unit)",
        "s = Constant<value_ints=[1000, 1000]>() y = ConstantOfShape(s)",
        "d = Sub(two, two) y = Div(two, d)",
        "y = Div(start, last)",
        "h = Cast<to=10>(matrix) y = Exp(h)",
        "y = Gather(matrix, end)",
    ],
)
def test_what_is_random_quantised_huge_failing_or_rounded_is_not_folded(body, tmp_path):
    (y,) = graph_of(body, tmp_path).outputs
    assert y.constant is None
    assert y.shape is not None


def test_folding_can_be_switched_off(tmp_path):
    (y,) = graph_of("y = Exp(matrix)", tmp_path, disable_passes="fold_constants").outputs
    assert y.constant is None
    assert spelled(y) == ["4", "6"]
