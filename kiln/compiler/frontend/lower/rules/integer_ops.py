"""Ops on quantised tensors: ONNX's own, and those that ORT's quantiser and optimiser leave in models."""

from __future__ import annotations

import operator
from collections.abc import Callable

import numpy as np

from kiln.compiler.frontend.graph.geometry import window
from kiln.compiler.frontend.lower import quantized
from kiln.compiler.frontend.lower.operation import Operation
from kiln.compiler.frontend.lower.quantized import BYTES, combine
from kiln.compiler.frontend.lower.registry import MICROSOFT, rule
from kiln.compiler.frontend.lower.rules.convolution import WINDOW_ATTRIBUTES, by_filter, convolve
from kiln.compiler.frontend.lower.rules.linear import vector_or_matrix_product
from kiln.compiler.frontend.lower.rules.movement import concatenate
from kiln.compiler.frontend.lower.rules.normalization import softmax_along, softmax_axes
from kiln.compiler.frontend.lower.rules.pooling import window_means
from kiln.compiler.frontend.lower.rules.quantization import parameters, quantize_by_range, zero_point
from kiln.compiler.ir import dims
from kiln.compiler.ir.expr import Expr, Tensor, call, const, fma, if_inside, if_less, index_value, select
from kiln.compiler.ir.program_builder import ProgramBuilder, Quantized, Unsupported, constant

_ONE = constant(np.ones((), np.float32))


def _floats(b: ProgramBuilder, op: Operation, first: int, axis: int = 1) -> Tensor:
    """The tensor that three inputs in a row stand for: values, scale and zero point."""
    x = op.tensor(first)
    return quantized.dequantize(b, Quantized(x, *parameters(b, op, first + 1, x.shape, axis)))


def _unscaled(b: ProgramBuilder, op: Operation, position: int, axis: int) -> Tensor:
    """An operand of MatMulInteger or ConvInteger, less its zero point."""
    x = op.tensor(position)
    return quantized.dequantize(b, Quantized(x, _ONE, zero_point(b, op, position + 2, x.shape, axis)))


def _result(b: ProgramBuilder, op: Operation, x: Tensor, scale: int) -> Tensor:
    """`x`, quantised by the input at position `scale` and the zero point that follows it."""
    return quantized.quantize(b, x, *parameters(b, op, scale, x.shape), op.dtype)


def _sums(b: ProgramBuilder, product: Tensor) -> Quantized:
    if product not in b.dequantized:
        raise Unsupported("its scales or zero points vary along the sum")
    return b.dequantized[product]


@rule("MatMulInteger", dtypes=BYTES)
def matmul_integer(b: ProgramBuilder, op: Operation) -> Tensor:
    product = vector_or_matrix_product(b, _unscaled(b, op, 0, -2), _unscaled(b, op, 1, -1), op.shape)
    return _sums(b, product).values


@rule("QLinearMatMul", dtypes=BYTES)
def qlinear_matmul(b: ProgramBuilder, op: Operation) -> Tensor:
    product = vector_or_matrix_product(b, _floats(b, op, 0, -2), _floats(b, op, 3, -1), op.shape)
    return _result(b, op, product, 6)


@rule("MatMulIntegerToFloat", domain=MICROSOFT, dtypes=BYTES)
def matmul_integer_to_float(b: ProgramBuilder, op: Operation) -> Tensor:
    def side(position: int, axis: int) -> Tensor:
        x = op.tensor(position)
        return quantized.dequantize(b, Quantized(x, *parameters(b, op, position + 2, x.shape, axis, gap=2)))

    return _plus_bias(b, op, vector_or_matrix_product(b, side(0, -2), side(1, -1), op.shape), 6)


@rule("DynamicQuantizeMatMul", domain=MICROSOFT, dtypes=("float32",))
def dynamic_quantize_matmul(b: ProgramBuilder, op: Operation) -> Tensor:
    left = quantized.dequantize(b, quantize_by_range(b, op.tensor(0)))
    return _plus_bias(b, op, vector_or_matrix_product(b, left, _floats(b, op, 1, -1), op.shape), 4)


def _plus_bias(b: ProgramBuilder, op: Operation, x: Tensor, position: int) -> Tensor:
    return b.map(operator.add, x, op.tensor(position), shape=x.shape) if op.has(position) else x


@rule("QGemm", domain=MICROSOFT, dtypes=BYTES)
def quantized_gemm(
    b: ProgramBuilder, op: Operation, *, alpha: float = 1.0, transA: int = 0, transB: int = 0
) -> Tensor:
    x = op.tensor(0)
    scale, zero = parameters(b, op, 1, x.shape)
    left = quantized.dequantize(b, Quantized(x, combine(b, lambda s: s * alpha, scale), zero))
    left = quantized.transpose(b, left, (1, 0) if transA else (0, 1))
    right = quantized.transpose(b, _floats(b, op, 3, 0 if transB else 1), (1, 0) if transB else (0, 1))
    product = quantized.matmul(b, left, right)
    if op.has(6):
        product = quantized.add_integers(b, _sums(b, product), op.tensor(6))
    return _result(b, op, product, 7) if op.has(7) else product


@rule("ConvInteger", dtypes=BYTES, attributes=WINDOW_ATTRIBUTES)
def conv_integer(b: ProgramBuilder, op: Operation, *, group: int = 1) -> Tensor:
    return _sums(b, convolve(b, op, _unscaled(b, op, 0, 1), _unscaled(b, op, 1, 0), group)).values


@rule("QLinearConv", dtypes=BYTES, attributes=WINDOW_ATTRIBUTES)
def qlinear_conv(b: ProgramBuilder, op: Operation, *, group: int = 1) -> Tensor:
    result = convolve(b, op, _floats(b, op, 0), _floats(b, op, 3, 0), group)
    if op.has(8):
        bias = op.tensor(8)
        result = quantized.add_integers(b, _sums(b, result), b.reshape(bias, by_filter(b, bias, result)))
    return _result(b, op, result, 6)


def _scalars(b: ProgramBuilder, op: Operation, *positions: int) -> list[Tensor]:
    """Scales and zero points, as floats. A zero point may be left out."""
    given = (b.reshape(op.tensor(at), ()) if op.has(at) else quantized.NO_ZERO for at in positions)
    return [b.cast(each, "float32") for each in given]


def _rounded(x: Expr, dtype: str) -> Expr:
    return quantized.saturated(x, const(0, "int32"), dtype)


# These two follow the order of ORT's operations, which decides results that lie close to a half.
@rule("QLinearAdd", domain=MICROSOFT, dtypes=BYTES)
def qlinear_add(b: ProgramBuilder, op: Operation) -> Tensor:
    x_scale, x_zero, y_scale, y_zero, scale, zero = _scalars(b, op, 1, 2, 4, 5, 6, 7)
    p, q = (combine(b, operator.truediv, each, scale) for each in (x_scale, y_scale))
    offset = combine(b, lambda p, x, q, y, z: z - (p * x + q * y), p, x_zero, q, y_zero, zero)

    def element(x: Expr, y: Expr) -> Expr:
        return _rounded(
            fma(x.astype("float32"), p[()], fma(y.astype("float32"), q[()], offset[()])), op.dtype
        )

    return b.map(element, op.tensor(0), op.tensor(3), shape=op.shape)


@rule("QLinearMul", domain=MICROSOFT, dtypes=BYTES)
def qlinear_mul(b: ProgramBuilder, op: Operation) -> Tensor:
    x_scale, x_zero, y_scale, y_zero, scale, zero = _scalars(b, op, 1, 2, 4, 5, 6, 7)
    ratio = combine(b, lambda x, y, result: x * y / result, x_scale, y_scale, scale)

    def element(x: Expr, y: Expr) -> Expr:
        product = (x.astype("float32") - x_zero[()]) * (y.astype("float32") - y_zero[()])
        return _rounded(product * ratio[()] + zero[()], op.dtype)

    return b.map(element, op.tensor(0), op.tensor(3), shape=op.shape)


def _activation(b: ProgramBuilder, op: Operation, function: Callable[[Expr], Expr]) -> Tensor:
    return _result(b, op, b.map(function, _floats(b, op, 0)), 3)


@rule("QLinearSigmoid", domain=MICROSOFT, dtypes=BYTES)
def qlinear_sigmoid(b: ProgramBuilder, op: Operation) -> Tensor:
    return _activation(b, op, lambda x: call("sigmoid", x))


@rule("QLinearLeakyRelu", domain=MICROSOFT, dtypes=BYTES)
def qlinear_leaky_relu(b: ProgramBuilder, op: Operation, *, alpha: float = 0.01) -> Tensor:
    return _activation(b, op, lambda x: select(x < 0, x * alpha, x))


@rule("QLinearSoftmax", domain=MICROSOFT, dtypes=BYTES)
def qlinear_softmax(b: ProgramBuilder, op: Operation, *, opset: int, axis: int = -1) -> Tensor:
    x = _floats(b, op, 0)
    scale, zero = _scalars(b, op, 3, 4)
    levels = call("floor", 1 / scale[()])  # ORT drops the fraction too.
    shares = softmax_along(b, x, softmax_axes(opset, x.rank, axis))
    return b.map(lambda share: quantized.saturated(share * levels, zero[()], op.dtype), shares)


@rule("QLinearConcat", domain=MICROSOFT, dtypes=("float32",))
def qlinear_concat(b: ProgramBuilder, op: Operation, *, axis: int) -> Tensor:
    """The result's scale and zero point come first, and then each part with its own."""
    parts = [_result(b, op, _floats(b, op, first), 0) for first in range(2, len(op.node.inputs), 3)]
    return concatenate(b, op, parts, axis)


@rule(
    "QLinearAveragePool",
    domain=MICROSOFT,
    dtypes=BYTES,
    attributes={**WINDOW_ATTRIBUTES, "channels_last": (0,), "ceil_mode": (0,)},
)
def qlinear_average_pool(b: ProgramBuilder, op: Operation, *, count_include_pad: int = 0) -> Tensor:
    # A sum would not round a bare product first, and ORT's ties depend on that rounding.
    rounded = b.map(lambda x: x + 0.0, _floats(b, op, 0))
    means = window_means(b, op, rounded, with_padding=bool(count_include_pad))
    scale, zero = _scalars(b, op, 3, 4)
    # ORT adds the zero point before it rounds, which decides ties.
    windowed = b.map(lambda mean: _rounded(mean / scale[()] + zero[()], op.dtype), means)
    x, kernel = op.tensor(0), op.node.attributes["kernel_shape"]
    placed = window(op.node, x.shape[2:], tuple(kernel))
    margins = [dims.maximum(size - k, k - size) for size, k in zip(x.shape[2:], kernel, strict=True)]
    slack = sum([*margins, *placed.pads_before, *placed.pads_after])
    if dims.at_most(1, slack):
        return windowed
    # ORT takes a window that is the whole image for a global pool, whose ties fall another way.
    corner = b.compute((*x.shape[:2], *kernel), lambda i: if_inside(i[2:], x.shape[2:], x[i], 0))
    whole = _global_means(b, op, corner, range(2, x.rank))
    return b.compute(op.shape, lambda i: if_less(0, slack, windowed[i], whole[i]))


@rule("QLinearGlobalAveragePool", domain=MICROSOFT, dtypes=BYTES)
def qlinear_global_average_pool(b: ProgramBuilder, op: Operation, *, channels_last: int = 0) -> Tensor:
    x = op.tensor(0)
    axes = range(1, x.rank - 1) if channels_last else range(2, x.rank)
    b.require_at_most(1, dims.product(x.shape[axis] for axis in axes), "the image must not be empty")
    return _global_means(b, op, x, axes)


def _global_means(b: ProgramBuilder, op: Operation, x: Tensor, axes: range) -> Tensor:
    count = dims.product(x.shape[axis] for axis in axes)
    x_scale, x_zero, scale, zero = _scalars(b, op, 1, 2, 3, 4)
    sums = b.reduce_axes("add", x.shape, axes, lambda i: x[i].astype("int32") - x_zero[()].astype("int32"))
    ratio = x_scale[()] / (scale[()] * index_value(count).astype("float32"))
    return b.map(lambda total: quantized.saturated(total.astype("float32") * ratio, zero[()], op.dtype), sums)
