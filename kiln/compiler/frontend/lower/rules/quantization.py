"""Linear quantisation to and from whole-byte integers."""

from __future__ import annotations

from kiln.compiler.frontend.lower import quantized
from kiln.compiler.frontend.lower.operation import Operation, axis_in
from kiln.compiler.frontend.lower.registry import ANY_VALUE, MICROSOFT, rule
from kiln.compiler.frontend.lower.rules.block_quantization import NIBBLES, blocked_weights
from kiln.compiler.ir import dims
from kiln.compiler.ir.dims import Shape
from kiln.compiler.ir.expr import Expr, Tensor, call, const, equal, select
from kiln.compiler.ir.program import Reducer
from kiln.compiler.ir.program_builder import ProgramBuilder, Quantized, Unsupported, replaced

_QUANTIZED = ("int8", "uint8", "int16", "uint16")
_QUANTIZE_ATTRIBUTES = {"output_dtype": ANY_VALUE, "saturate": ANY_VALUE, "precision": (0,)}


@rule("QuantizeLinear", dtypes=("float16", "float32"), attributes=_QUANTIZE_ATTRIBUTES)
@rule("QuantizeLinear", domain=MICROSOFT, dtypes=("float16", "float32"))
def quantize(b: ProgramBuilder, op: Operation, *, axis: int = 1, block_size: int = 0) -> Tensor:
    x = op.tensor(0)
    scale, zero = parameters(b, op, 1, x.shape, axis, block_size)
    if op.node.opset < 23 or op.value(1).dtype != "float16":
        return quantized.quantize(b, x, scale, zero, op.dtype)

    def in_float16(value: Expr) -> Expr:
        return value.astype("float16").astype("float32")

    def element(value: Expr, step: Expr, shift: Expr) -> Expr:
        """From opset 23, the division has the scale's precision."""
        return quantized.saturated(in_float16(in_float16(value) / step), shift, op.dtype)

    return b.map(element, x, scale, zero, shape=x.shape)


@rule("DequantizeLinear", dtypes=(*_QUANTIZED, *NIBBLES, "int32"), attributes={"output_dtype": ANY_VALUE})
@rule("DequantizeLinear", domain=MICROSOFT, dtypes=(*_QUANTIZED, "int32"))
def dequantize(b: ProgramBuilder, op: Operation, *, axis: int = 1, block_size: int = 0) -> Tensor:
    if (weights := blocked_weights(op, axis, block_size)) is not None:
        matrix = b.compute(op.shape, lambda i: weights.element(*i))
        b.block_weights[matrix] = weights
        return matrix
    x = op.tensor(0)
    return quantized.dequantize(b, Quantized(x, *parameters(b, op, 1, x.shape, axis, block_size)))


@rule("DynamicQuantizeLinear", dtypes=("float32",))
def dynamic_quantize(b: ProgramBuilder, op: Operation) -> list[Tensor]:
    x = quantize_by_range(b, op.tensor(0))
    return [x.values, x.scale, b.cast(x.zero, "uint8")]


def quantize_by_range(b: ProgramBuilder, x: Tensor, apart: int = 0) -> Quantized:
    """The range always includes 0, and never a NaN. Each index of the first `apart` axes has its own."""
    shape = (*x.shape[:apart], *[1] * (x.rank - apart)) if apart else ()

    def extreme(reducer: Reducer) -> Tensor:
        def beyond_zero(value: Expr) -> Expr:
            return select(value < 0 if reducer == "min" else value > 0, value, 0)

        # Row by row first: that shares out among threads, and fuses with whatever makes the rows.
        rows = b.reduce(reducer, x.shape[:-1], x.shape[-1:], lambda i, r: beyond_zero(x[*i, *r]))
        return b.reduce(reducer, shape, rows.shape[apart:], lambda i, r: rows[*i[:apart], *r])

    def step(low: Expr, high: Expr) -> Expr:
        low, high = call("min", low, 0), call("max", high, 0)
        return select(equal(low, high), 1, (high - low) / 255)

    def zero_of(low: Expr, step: Expr) -> Expr:
        steps = -call("min", low, 0) / step
        steps = select(steps < 255, steps, 255)  # As in ORT, also for the NaN that minus infinity leads to.
        return quantized.saturated(steps, const(0, "int32"), "uint8").astype("int32")

    lowest = extreme("min")
    scale = b.map(step, lowest, extreme("max"))
    zero = b.map(zero_of, lowest, scale)
    return Quantized(quantized.quantize(b, x, scale, zero, "uint8"), scale, zero)


def parameters(
    b: ProgramBuilder, op: Operation, position: int, shape: Shape, axis: int = 1, block: int = 0, gap: int = 1
) -> tuple[Tensor, Tensor]:
    """The scale at `position` and the zero point `gap` later, as `Quantized` holds them."""
    scale = op.tensor(position)
    if scale.dtype != "float32":
        raise Unsupported(f"a scale of type {scale.dtype} is not implemented")
    return _spread(b, scale, shape, axis, block), zero_point(b, op, position + gap, shape, axis, block)


def zero_point(
    b: ProgramBuilder, op: Operation, position: int, shape: Shape, axis: int = 1, block: int = 0
) -> Tensor:
    if not op.has(position):
        return quantized.NO_ZERO
    return _spread(b, b.cast(op.tensor(position), "int32"), shape, axis, block)


def _spread(b: ProgramBuilder, parameter: Tensor, shape: Shape, axis: int, block: int) -> Tensor:
    """There is one for the tensor, for each slice along `axis`, or for each block."""
    if parameter.size == 1:
        return b.reshape(parameter, ())
    axis = axis_in(axis, len(shape))
    if block:
        blocks = replaced(shape, axis, dims.ceil_div(shape[axis], block))
        b.require_shape(parameter.shape, blocks, "each block needs one scale")
        return b.compute(shape, lambda i: parameter[replaced(i, axis, i[axis] // block)])
    if parameter.rank == len(shape) > 1:  # the columns of each matrix in a batch
        b.require_shape(parameter.shape, replaced(shape, len(shape) - 2, 1), "each column needs one scale")
        return parameter
    b.require_shape(parameter.shape, shape[axis : axis + 1], "each slice needs one scale")
    return b.reshape(parameter, replaced((1,) * len(shape), axis, shape[axis]))
