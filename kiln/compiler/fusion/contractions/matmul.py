"""Stages for matrix multiplication."""

from __future__ import annotations

from kiln.compiler.fusion.buffers import Buffers, Order, fill_stage
from kiln.compiler.ir import dims
from kiln.compiler.ir.dims import Dim
from kiln.compiler.ir.expr import Expr, Load, Total
from kiln.compiler.ir.program import Compute, MatMul, axes_of, broadcast_index, index_of
from kiln.compiler.ir.stages import Contraction, Stage


def runs_along(operand: Expr, axis: dims.Axis) -> bool:
    """Whether `operand` is just a load of consecutive elements along `axis`."""
    return isinstance(operand, Load) and (axis.extent == 1 or dims.stride_of(operand.index[0], axis) == 1)


def as_reduction(op: MatMul) -> Compute:
    *batch, row, column = index_of(axes_of(op.output.shape))
    (k,) = index_of(axes_of(op.left.shape[-1:], "r"))

    def factor(side: int, *place: Dim) -> Expr:
        x = op.inputs[side]
        index = (*broadcast_index(batch, x.shape[:-2], op.output.shape[:-2]), *place)
        if not op.zeros:
            return x[index]
        zero = op.zeros[side]
        return x[index].astype("int32") - zero[broadcast_index(index, zero.shape, x.shape)]

    return Compute(op.output, factor(0, row, k) * factor(1, k, column), "add", op.left.shape[-1:])


def is_worth_tiling(op: MatMul) -> bool:
    """Packing at each call does not pay for a row or two, and one column would fill one lane."""
    if 0 in (op.output.size, op.left.size) or op.output.shape[-1] == 1:
        return False
    return op.right.data is not None or dims.interval(op.output.shape[-2])[1] > 2


def matmul_stages(op: MatMul, buffers: Buffers, order: Order) -> list[Stage]:
    *batch, _, columns = op.output.shape
    shares_right = all(size == 1 for size in op.right.shape[:-2])
    # With one right operand for the whole batch, the batch is just more rows.
    outer = () if shares_right else tuple(size for size in batch if size != 1)
    rows = dims.product(op.output.shape[:-1]) if shares_right else op.output.shape[-2]
    shape = (*outer, rows, columns)
    *outer_index, row, column = index_of(axes_of(shape))
    if shares_right:
        *batch_index, row = dims.unravel(row, op.output.shape[:-1])
    else:
        batch_index = [0 if size == 1 else outer_index.pop(0) for size in batch]
    left_batch, right_batch = (broadcast_index(batch_index, side.shape[:-2], batch) for side in op.inputs)

    stages = []
    extents = 1, op.left.shape[-1]
    k_axis = axes_of(extents, "r")[1]
    (k,) = index_of([k_axis])
    left_index = (*left_batch, row, k)
    left = buffers.flatten(op.left[left_index])
    if not runs_along(left, k_axis):
        stages.append(fill_stage(op.left.shape, lambda index: buffers.flatten(op.left[index])))
        left = Load(op.left.dtype, stages[-1].output, (dims.ravel(left_index, op.left.shape),))
    right = buffers.flatten(op.right[(*right_batch, k, column)])
    core = Contraction(extents, left, right, len(outer), op.precision)

    buffers.place(op.output, None if shares_right else order)
    output, offset = buffers.locate(op.output, (*batch_index, row, column))
    return [*stages, Stage(output, shape, offset, Total(core.dtype), core)]
