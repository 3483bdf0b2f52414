"""Keeps products of quantised tensors in integers.

`dequantize` notes what each float tensor stands for. A matmul or convolution of two such tensors then
multiplies the integers, and the float copies are never made. So QDQ graphs and QLinear ops lower alike.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from kiln.compiler.ir.dims import Dim, Shape
from kiln.compiler.ir.expr import Expr, Tensor, call, select
from kiln.compiler.ir.program_builder import ProgramBuilder, Quantized, constant

BYTES = ("int8", "uint8")
NO_ZERO = constant(np.zeros((), np.int32))


def combine(b: ProgramBuilder, function: Callable[..., Any], *operands: Tensor) -> Tensor:
    """`b.map`, but at compile time for constants. `function` must suit arrays as well."""
    if all(x.data is not None for x in operands):
        with np.errstate(all="ignore"):
            return constant(np.asarray(function(*(x.data for x in operands))))
    return b.map(function, *operands)


def _value_of(values: Any, scale: Any, zero: Any) -> Any:
    return (values.astype("int32") - zero).astype("float32") * scale


def dequantize(b: ProgramBuilder, x: Quantized) -> Tensor:
    operands = x.values, x.scale, x.zero
    # A table of weights stays narrow; a bias is not worth a kernel.
    if x.values.rank <= 1 and all(each.data is not None for each in operands):
        result = combine(b, _value_of, *operands)
    else:
        result = b.map(_value_of, *operands, shape=x.values.shape)
    b.dequantized[result] = x
    return result


def quantize(b: ProgramBuilder, x: Tensor, scale: Tensor, zero: Tensor, dtype: str) -> Tensor:
    sums = b.dequantized.get(x)
    if sums and sums.values.dtype == "int32":
        # One multiplier for both scales, as ORT has it: the rounding is then the same too.
        operands = sums.values, combine(b, operator.truediv, sums.scale, scale), sums.zero, zero
        return b.map(lambda v, m, z, new: saturated(_value_of(v, m, z), new, dtype), *operands, shape=x.shape)
    return b.map(lambda v, s, z: saturated(v / s, z, dtype), x, scale, zero, shape=x.shape)


def saturated(x: Expr, zero: Expr, dtype: str) -> Expr:
    """Rounds, shifts and clamps. NaN becomes the lowest value."""
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    shifted = call("round", x) + zero.astype(x.dtype)
    raised = select(shifted > low, shifted, low)
    return select(raised < high, raised, high).astype(dtype)


def transpose(b: ProgramBuilder, x: Tensor, order: Sequence[int]) -> Tensor:
    result = b.transpose(x, order)
    if source := b.dequantized.get(x):
        parts = (source.values, source.scale, source.zero)
        b.dequantized[result] = Quantized(*(b.transpose(p, order) if p.rank else p for p in parts))
    return result


def reshape(b: ProgramBuilder, x: Tensor, shape: Shape) -> Tensor:
    result, source = b.reshape(x, shape), b.dequantized.get(x)
    if source and result is not x:
        parts = source.scale, source.zero
        if all(
            not part.rank or (part.size == part.shape[-1] and shape[-1:] == x.shape[-1:]) for part in parts
        ):
            lead = (1,) * (len(shape) - 1)
            scale, zero = (b.reshape(part, (*lead, part.size)) if part.rank else part for part in parts)
            b.dequantized[result] = Quantized(b.reshape(source.values, shape), scale, zero)
    return result


def matmul(b: ProgramBuilder, left: Tensor, right: Tensor, batch: Shape | None = None) -> Tensor:
    x, w = _bytes_of(b, left, steady=[-1]), _bytes_of(b, right, steady=[-2])
    if not (x and w):
        return b.matmul(left, _as_weights(b, right), batch)
    sums = b.matmul(x.values, w.values, batch, zeros=(x.zero, w.zero))
    scale = combine(b, operator.mul, x.scale, w.scale)
    if scale.rank:  # That of one matrix of weights lacks the axes of the batch.
        scale = b.reshape(scale, (1,) * (sums.rank - scale.rank) + scale.shape)
    return dequantize(b, Quantized(sums, scale, NO_ZERO))


def conv(b: ProgramBuilder, image: Tensor, weights: Tensor, spatial: Sequence[Dim], **window: Any) -> Tensor:
    x, w = _bytes_of(b, image, steady=range(image.rank)), _bytes_of(b, weights, steady=range(1, weights.rank))
    if not (x and w):
        return b.conv(image, _as_weights(b, weights), spatial, **window)
    sums = b.conv(x.values, w.values, spatial, zeros=(x.zero, w.zero), **window)
    by_channel = b.reshape(w.scale, (1, *w.scale.shape[:-1])) if w.scale.rank else w.scale
    return dequantize(b, Quantized(sums, combine(b, operator.mul, x.scale, by_channel), NO_ZERO))


def add_bias(b: ProgramBuilder, x: Tensor, bias: Tensor, shape: Shape) -> Tensor:
    """Adds `bias`, reshaped to `shape`. One that has the scale of the sums joins them as integers."""
    sums, offsets = b.dequantized.get(x), b.dequantized.get(bias)
    if (
        sums
        and offsets
        and sums.values.dtype == offsets.values.dtype == "int32"
        and _are_equal(sums.scale, offsets.scale)
    ):
        centred = combine(b, operator.sub, offsets.values, offsets.zero)
        return add_integers(b, sums, b.reshape(centred, shape))
    return b.map(operator.add, x, b.reshape(bias, shape), shape=x.shape)


def add_integers(b: ProgramBuilder, sums: Quantized, offsets: Tensor) -> Tensor:
    return dequantize(
        b, replace(sums, values=b.map(operator.add, sums.values, offsets, shape=sums.values.shape))
    )


def _are_equal(scale: Tensor, other: Tensor) -> bool:
    if scale.data is None or other.data is None or other.size not in (1, scale.size):
        return False
    return bool(np.allclose(scale.data.ravel(), other.data.ravel(), rtol=1e-6, atol=0))


def _bytes_of(b: ProgramBuilder, x: Tensor, steady: Sequence[int]) -> Quantized | None:
    """The bytes that `x` stands for, if their scale and zero point do not vary along the `steady` axes."""
    source = b.dequantized.get(x)
    if source is None or source.values.dtype not in BYTES:
        return None
    varies = any(
        each.rank and each.shape[axis] != 1 for each in (source.scale, source.zero) for axis in steady
    )
    return None if varies else source


def _as_weights(b: ProgramBuilder, x: Tensor) -> Tensor:
    """Where only the weights are quantised, they are widened once here, and not at every call."""
    source = b.dequantized.get(x)
    if source and all(each.data is not None for each in (source.values, source.scale, source.zero)):
        return combine(b, _value_of, source.values, source.scale, source.zero)
    return x
