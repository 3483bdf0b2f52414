"""Puts operands into the form that cp.async fetches: rows of aligned chunks, in the instruction's type."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from kiln.compiler.backends.cuda.instructions import TFLOAT32_ROUNDED_RIGHT, Instruction
from kiln.compiler.fusion.buffers import Array, Buffers, fill_stage
from kiln.compiler.fusion.contractions.right_operand import ConstantMatrices
from kiln.compiler.ir import dims, expr
from kiln.compiler.ir.dims import Atom, Axis, Dim, Shape
from kiln.compiler.ir.expr import Call, Expr, Load, When
from kiln.compiler.ir.program import index_of
from kiln.compiler.ir.stages import Stage


def in_chunks(
    operand: Expr, rows: Sequence[Axis], along: Sequence[Axis], dtype: str, chunk: int
) -> tuple[list[Stage], Expr]:
    """The operand in place if it lies so; else the stage that copies it, with zeros after each row.

    It may vary with `rows`, and a row runs along the axes `along`.
    """
    if (in_place := _in_place(operand, along[-1], dtype, chunk)) is not None:
        return [], in_place
    rows = [axis for axis in rows if axis in operand.variables]
    extents = [axis.extent for axis in along]
    length = dims.product(extents)
    shape = (*(axis.extent for axis in rows), dims.ceil_div(length, chunk) * chunk)

    def element(index: Shape) -> Expr:
        values = (*index[:-1], *dims.unravel(index[-1], extents))
        place: dict[Atom, Dim] = dict(zip((*rows, *along), values, strict=True))
        return expr.if_less(index[-1], length, expr.substitute(operand, place), 0).astype(dtype)

    copy = fill_stage(shape, element)
    at = dims.ravel((*index_of(rows), dims.ravel(index_of(along), extents)), shape)
    return [copy], Load(dtype, copy.output, (at,))


def _in_place(operand: Expr, axis: Axis, dtype: str, chunk: int) -> Expr | None:
    if isinstance(operand, When):
        is_padding = (
            operand.otherwise == expr.const(0, operand.dtype) and axis not in operand.margin.variables
        )
        then = _in_place(operand.then, axis, dtype, chunk) if is_padding else None
        return None if then is None else When(dtype, operand.margin, then, expr.const(0, dtype))
    if isinstance(operand, Call) and operand.op == "cast" and operand.args[0].dtype == dtype:
        operand = operand.args[0]
    if not (isinstance(operand, Load) and operand.dtype == dtype):
        return None
    starts = dims.substitute(operand.index[0], {axis: 0}), axis.extent
    is_aligned = all(dims.exact_div(each, chunk) is not None for each in starts)
    return operand if is_aligned and dims.stride_of(operand.index[0], axis) == 1 else None


def packed_weights(
    weights: ConstantMatrices, instruction: Instruction, buffers: Buffers, column: Dim, k: Dim
) -> Load:
    """As [matrix, column, depth], which suits every tile."""
    count, depth, columns = weights.shape
    shape = count, columns, depth + -depth % instruction.chunk
    rounds = instruction == TFLOAT32_ROUNDED_RIGHT

    @np.errstate(over="ignore")  # A weight too large for float16 becomes infinite, and the check finds it.
    def pack(matrices: Array) -> Array:
        packed = np.zeros(shape, instruction.right)
        packed[..., :depth] = matrices.swapaxes(1, 2)
        return _to_tfloat32(packed) if rounds else packed

    form = "rows", instruction.right, rounds
    buffer = weights.packed(buffers, form, count * columns * shape[2], pack, instruction.right)
    return Load(buffer.dtype, buffer, (dims.ravel((weights.number, column, k), shape),))


def _to_tfloat32(values: Array) -> Array:
    """To ten bits of mantissa, with ties away from zero as in cvt.rna."""
    rounded = (values.view(np.uint32) + np.uint32(0x1000)) & np.uint32(0xFFFFE000)
    return np.where(np.isnan(values), np.float32(np.nan), rounded.view(np.float32))
