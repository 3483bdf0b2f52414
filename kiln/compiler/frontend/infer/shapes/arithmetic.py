"""Shapes of the operators that compute: element-wise, products, windows and reductions."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from kiln.compiler.frontend.graph.geometry import transposed_window, window
from kiln.compiler.frontend.infer.node_view import Contradiction, NodeView, Undecided, axis_in, fixed
from kiln.compiler.frontend.infer.shapes.registry import MICROSOFT, Shapes, shape_rule
from kiln.compiler.ir.dims import Dim, Shape, exact_div, product


@shape_rule("Add Sub Mul Div Pow Mod And Or Xor BitwiseAnd BitwiseOr BitwiseXor BitShift PRelu StringConcat")
@shape_rule("Equal Less LessOrEqual Greater GreaterOrEqual Where Min Max Sum Mean")
def _broadcasting(op: NodeView) -> Shapes:
    return [op.broadcast(*map(op.shape, op.present))]


@shape_rule("GroupNormalization MeanVarianceNormalization")
def _like_input(op: NodeView) -> Shapes:
    return [op.shape()]


@shape_rule("LayerNormalization SimplifiedLayerNormalization")
def _layer_normalization(op: NodeView) -> Shapes:
    shape = op.shape()
    axis = axis_in(op.attribute("axis", -1), len(shape))
    statistics = shape[:axis] + (1,) * (len(shape) - axis)
    return [shape, statistics, statistics]


def matrix_product(op: NodeView, a: Shape, b: Shape) -> Shape:
    if not a or not b:
        raise Contradiction("a scalar is not a matrix")
    op.same(a[-1], b[-2] if len(b) > 1 else b[0])
    return op.broadcast(a[:-2], b[:-2]) + a[-2:-1] + (b[-1:] if len(b) > 1 else ())


@shape_rule("MatMul MatMulInteger QLinearMatMul")
@shape_rule("DynamicQuantizeMatMul MatMulIntegerToFloat MatMulInteger16", MICROSOFT)
def _matmul(op: NodeView) -> Shapes:
    return [matrix_product(op, op.shape(0), op.shape(_weights_position(op)))]


def _weights_position(op: NodeView) -> int:
    return 3 if op.node.op_type.startswith("Q") else 1  # after the input's scale and zero point


@shape_rule("Gemm")
@shape_rule("FusedGemm QGemm", MICROSOFT)
def _gemm(op: NodeView) -> Shapes:
    a, b = op.shape(0), op.shape(_weights_position(op))
    if len(a) != 2 or len(b) != 2:
        raise Undecided
    a, b = (a[::-1] if op.attribute("transA") else a), (b[::-1] if op.attribute("transB") else b)
    return [matrix_product(op, a, b)]


@shape_rule("Einsum")
def _einsum(op: NodeView) -> Shapes:
    terms, arrow, result = op.attribute("equation").replace(" ", "").partition("->")
    sizes: dict[str, Dim] = {}
    batch: Shape = ()
    for position, term in enumerate(terms.split(",")):
        shape = op.shape(position)
        before, _, after = term.partition("...")
        end = len(shape) - len(after)
        batch = op.broadcast(batch, shape[len(before) : end])
        for letter, size in zip(before + after, shape[: len(before)] + shape[end:], strict=True):
            (sizes[letter],) = op.broadcast([sizes.get(letter, 1)], [size])
    if not arrow:
        uses = Counter(terms)
        result = "..." + "".join(sorted(letter for letter in sizes if uses[letter] == 1))
    before, ellipsis, after = result.partition("...")
    return [[*(sizes[x] for x in before), *(batch if ellipsis else ()), *(sizes[x] for x in after)]]


@shape_rule("Conv ConvInteger DeformConv QLinearConv")
@shape_rule("FusedConv", MICROSOFT)
def _conv(op: NodeView) -> Shapes:
    image, weights = _image_and_weights(op)
    op.same(image[1], weights[1] * op.attribute("group", 1))
    output = window(op.node, image[2:], weights[2:]).output
    if any(isinstance(size, int) and size <= 0 for size in output):
        raise Contradiction("the input is smaller than the kernel")
    return [(image[0], weights[0], *output)]


@shape_rule("ConvTranspose")
def _conv_transpose(op: NodeView) -> Shapes:
    image, weights = _image_and_weights(op)
    op.same(image[1], weights[0])
    output = transposed_window(op.node, image[2:], weights[2:]).output
    return [(image[0], weights[1] * op.attribute("group", 1), *output)]


def _image_and_weights(op: NodeView) -> tuple[Shape, Shape]:
    image, weights = op.shape(0), op.shape(_weights_position(op))
    if len(image) != len(weights):
        raise Contradiction(f"the input must have rank {len(weights)}")
    return image, weights


@shape_rule("MaxPool AveragePool LpPool")
def _pool(op: NodeView) -> Shapes:
    image = op.shape()
    shape = image[:2] + window(op.node, image[2:], op.attribute("kernel_shape")).output
    return [shape, shape]


@shape_rule("MaxUnpool")
def _unpool(op: NodeView) -> Shapes:
    if op.has(2):
        return [op.dims_or_unknown(2)]
    image = op.shape()
    return [image[:2] + transposed_window(op.node, image[2:], op.attribute("kernel_shape")).output]


@shape_rule("Col2Im")
def _columns_to_image(op: NodeView) -> Shapes:
    batch, rows, _ = op.shape()
    return [(batch, rows // product(op.dims(2)), *op.dims_or_unknown(1))]


@shape_rule("ReduceSum ReduceMean ReduceMax ReduceMin ReduceProd ReduceL1 ReduceL2")
@shape_rule("ReduceLogSum ReduceLogSumExp ReduceSumSquare")
def _reduce(op: NodeView) -> Shapes:
    shape, axes = op.shape(), reduced_axes(op)
    if op.attribute("keepdims", 1):
        return [[1 if axis in axes else size for axis, size in enumerate(shape)]]
    return [[size for axis, size in enumerate(shape) if axis not in axes]]


def reduced_axes(op: NodeView) -> tuple[int, ...]:
    rank = len(op.shape())
    axes = op.ints(1, "axes") if rank else []
    if not axes and not op.attribute("noop_with_empty_axes"):
        return tuple(range(rank))
    return tuple({axis_in(axis, rank) for axis in axes})


@shape_rule("TopK")
def _top_k(op: NodeView) -> Shapes:
    shape: list[Dim | None] = list(op.shape())
    (shape[op.attribute("axis", -1)],) = op.dims_or_unknown(1) if op.has(1) else [op.attribute("k")]
    return [shape, shape]


@shape_rule("Resize Upsample")
def _resize(op: NodeView) -> Shapes:
    shape = op.shape()
    axes = op.attribute("axes") or range(len(shape))
    resized: Sequence[Dim | None]
    if op.has(3) and op.shape(3) != (0,):
        resized = op.dims_or_unknown(3)
        if (policy := op.attribute("keep_aspect_ratio_policy", "stretch")) != "stretch":
            old = [shape[axis] for axis in axes]
            # ORT departs from the standard, and skips an axis that counts from the end.
            scale = common_scale(old, resized, policy) if min(axes) >= 0 else None
            resized = [None if scale is None else int(float(np.float32(scale * fixed(n))) + 0.5) for n in old]
    else:
        scales = op.attribute("scales") or op.constant(2 if op.has(2) else 1).tolist()
        resized = [_scaled(shape[axis], scale) for axis, scale in zip(axes, scales, strict=True)]
    result: list[Dim | None] = list(shape)
    for axis, size in zip(axes, resized, strict=True):
        result[axis] = size
    return [result]


def common_scale(old: Sequence[Dim], wanted: Sequence[Dim | None], policy: str) -> float | None:
    """The one scale by which Resize keeps the aspect ratio; None unless the sizes are fixed."""
    ratios = []
    for size, limit in zip(old, wanted, strict=True):
        if not (isinstance(size, int) and isinstance(limit, int) and size):
            return None
        ratios.append(float(np.float32(limit) / np.float32(size)))
    return min(ratios) if policy == "not_larger" else max(ratios)


def _scaled(size: Dim, scale: float) -> Dim | None:
    """ORT multiplies in float32, which is exact only for a scale with few bits."""
    if isinstance(size, int):
        return int(np.float32(size) * np.float32(scale))
    ratio = Fraction(scale)
    if ratio > 0 and ratio.numerator // (ratio.numerator & -ratio.numerator) <= 256:
        return size * ratio.numerator // ratio.denominator
    # A multiple of n times a rounded 1 / n rounds to the quotient, unless the scale is too far below.
    divisor = max(round(1 / ratio), 1)
    return exact_div(size, divisor) if -(2**-25) <= ratio * divisor - 1 <= 2**-24 else None


@shape_rule("Attention")
def _attention(op: NodeView) -> Shapes:
    query, key, value = op.shape(0), op.shape(1), op.shape(2)
    batch, length = query[0], query[-2]
    total = op.same(key[-2], value[-2]) + (op.shape(4)[2] if op.has(4) else 0)
    if len(query) == 4:
        heads, kv_heads, key_width, value_width = query[1], key[1], key[3], value[3]
        output: Shape = (batch, heads, length, value_width)
    else:
        heads, kv_heads = op.attribute("q_num_heads"), op.attribute("kv_num_heads")
        key_width, value_width = key[2] // kv_heads, value[2] // kv_heads
        output = (batch, length, heads * value_width)
    # From opset 25, ORT lets keys or values with a batch of one serve every sequence.
    keys, values = (x[0] if op.node.opset >= 25 else op.same(batch, x[0]) for x in (key, value))
    caches = (keys, kv_heads, total, key_width), (values, kv_heads, total, value_width)
    rows = (batch, heads, length)
    if op.has(3) and (mask := op.value(3).shape):  # It may be broadcast, but the scores never are.
        for size, stretched in zip(rows, op.broadcast(mask[:-1], rows), strict=True):
            op.same(size, stretched)
    return [output, *caches, (*rows, total)]


@shape_rule("NegativeLogLikelihoodLoss SoftmaxCrossEntropyLoss")
def _loss(op: NodeView) -> Shapes:
    batch, _, *others = op.shape(0)
    rows = [op.same(size, labelled) for size, labelled in zip((batch, *others), op.shape(1), strict=True)]
    return [rows if op.attribute("reduction", "mean") == "none" else (), op.shape(0)]
