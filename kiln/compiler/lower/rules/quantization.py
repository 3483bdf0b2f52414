"""Linear quantisation to and from whole-byte integers."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from kiln.compiler import dims
from kiln.compiler.dims import Shape
from kiln.compiler.lower.builder import Builder, Unsupported, replaced
from kiln.compiler.lower.operation import Operation, axis_in
from kiln.compiler.lower.registry import ANY_VALUE, MICROSOFT, rule
from kiln.compiler.program.expr import Expr, Tensor, call, const, equal, select

_QUANTIZED = ("int8", "uint8", "int16", "uint16")
_QUANTIZE_ATTRIBUTES = {"output_dtype": ANY_VALUE, "saturate": ANY_VALUE, "precision": (0,)}


@rule("QuantizeLinear", dtypes=("float16", "float32"), attributes=_QUANTIZE_ATTRIBUTES)
@rule("QuantizeLinear", domain=MICROSOFT, dtypes=("float16", "float32"))
def quantize(b: Builder, op: Operation, *, axis: int = 1, block_size: int = 0) -> Tensor:
    x = op.tensor(0)
    scale, zero = (_parameter(b, op, position, axis, block_size) for position in (1, 2))
    return b.compute(x.shape, lambda i: _quantized(x[i] / scale(i), zero(i).astype(x.dtype), op.dtype))


@rule("DequantizeLinear", dtypes=(*_QUANTIZED, "int32"), attributes={"output_dtype": ANY_VALUE})
@rule("DequantizeLinear", domain=MICROSOFT, dtypes=(*_QUANTIZED, "int32"))
def dequantize(b: Builder, op: Operation, *, axis: int = 1, block_size: int = 0) -> Tensor:
    x = op.tensor(0)
    scale, zero = (_parameter(b, op, position, axis, block_size) for position in (1, 2))
    return b.compute(
        x.shape, lambda i: (x[i].astype("int32") - zero(i).astype("int32")).astype("float32") * scale(i)
    )


@rule("DynamicQuantizeLinear", dtypes=("float32",))
def dynamic_quantize(b: Builder, op: Operation) -> list[Tensor]:
    """The range always includes 0, and never a NaN."""
    x = op.tensor(0)
    least = b.reduce("min", (), x.shape, lambda _, r: select(x[r] < 0, x[r], 0))
    most = b.reduce("max", (), x.shape, lambda _, r: select(x[r] > 0, x[r], 0))
    low, high = call("min", least[()], 0), call("max", most[()], 0)
    scale = b.compute((), lambda _: select(equal(low, high), 1, (high - low) / 255))
    zero = b.compute((), lambda _: _quantized(-low / scale[()], const(0, x.dtype), "uint8"))
    y = b.compute(x.shape, lambda i: _quantized(x[i] / scale[()], zero[()].astype(x.dtype), "uint8"))
    return [y, scale, zero]


def _quantized(x: Expr, zero: Expr, dtype: str) -> Expr:
    """Rounds and saturates. NaN becomes the lowest value."""
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    shifted = call("round", x) + zero
    return select(shifted > low, select(shifted < high, shifted, high), low).astype(dtype)


def _parameter(b: Builder, op: Operation, position: int, axis: int, block: int) -> Callable[[Shape], Expr]:
    """Reads the scale or the zero point: one for the tensor, for each slice along `axis`, or each block."""
    if not op.has(position):
        return lambda _: const(0, "int32")
    x, parameter = op.tensor(0), op.tensor(position)
    if position == 1 and parameter.dtype != "float32":
        raise Unsupported(f"a scale of type {parameter.dtype} is not implemented")
    if parameter.size == 1:
        return lambda _: parameter[(0,) * parameter.rank]
    axis = axis_in(axis, x.rank)
    if not block:
        b.require_shape(parameter.shape, x.shape[axis : axis + 1], "each slice needs one scale")
        return lambda i: parameter[i[axis]]
    blocks = replaced(x.shape, axis, dims.ceil_div(x.shape[axis], block))
    b.require_shape(parameter.shape, blocks, "each block needs one scale")
    return lambda i: parameter[replaced(i, axis, i[axis] // block)]
