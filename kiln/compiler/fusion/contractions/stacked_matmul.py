"""Products whose rows each choose a matrix: the sort that brings those of one matrix together, and stages."""

from __future__ import annotations

from dataclasses import replace

from kiln.compiler.fusion.buffers import Buffers
from kiln.compiler.fusion.contractions.block_matmul import block_matmul_stages, consecutive
from kiln.compiler.ir import dims
from kiln.compiler.ir.block_weights import BlockWeights
from kiln.compiler.ir.dims import Dim, Shape
from kiln.compiler.ir.expr import Expr, Tensor, Total, if_less, index_value, lookup
from kiln.compiler.ir.program import BlockMatMul, SortedRows, StackedMatMul, axes_of, index_of
from kiln.compiler.ir.program_builder import ProgramBuilder, constant
from kiln.compiler.ir.stages import Bundles, Contraction, Stage


def sort_rows(b: ProgramBuilder, choices: Tensor, matrices: int) -> SortedRows:
    """A counting sort. Its state is the next free place of each matrix, and then the row at each place."""
    rows = choices.size
    flat = b.reshape(choices, (rows,))
    starts = b.reduce(
        "add",
        (matrices + 1,),
        (rows,),
        lambda i, r: (flat[r] < index_value(i[0]).astype(flat.dtype)).astype("int32"),
    )
    state = Tensor((matrices + 1 + rows,), "int32")

    def place(_: Shape, r: Shape) -> tuple[Shape, Expr]:
        row, advances = r
        free = state[lookup(flat[row], matrices)]
        target = if_less(0, advances, flat[row].astype("int32"), free + (matrices + 1))
        value = if_less(0, advances, free + 1, index_value(row).astype("int32"))
        return (lookup(target, state.size),), value

    b.scatter_in_order(state, b.lengthen(starts, 0, rows), (), (rows, 2), place)
    return SortedRows(starts, b.compute((rows,), lambda i: state[matrices + 1 + i[0]]))


def stacked_matmul_stages(op: StackedMatMul, buffers: Buffers) -> list[Stage]:
    """Unless the rows have been sorted, each is a bundle of its own."""
    lead = op.output.shape[:-1]
    rows = dims.product(lead)
    place = dims.unravel(index_of(axes_of((rows,)))[0], lead)
    matrix = lookup(buffers.flatten(op.choices[place]), op.matrices)
    if isinstance(op.weights, BlockWeights):
        plain = BlockMatMul(op.output, op.left, op.weights)
        *copies, product = block_matmul_stages(plain, buffers, gathers=False, matrix=matrix)
    else:
        *copies, product = _float_stages(op, op.weights, matrix, buffers)
    bundle, position = index_of(Bundles.axes(op.matrices, rows))
    starts, order = index_value(bundle), index_value(position)
    if op.sorted_rows:
        starts, order = op.sorted_rows.starts[bundle], op.sorted_rows.order[position]
    bundles = Bundles(op.matrices, rows, starts, order).map(buffers.flatten)
    return [*copies, replace(product, bundles=bundles)]


def _float_stages(op: StackedMatMul, weights: Tensor, matrix: Dim, buffers: Buffers) -> list[Stage]:
    assert weights.data is not None
    *lead, columns = op.output.shape
    shape, extents = (dims.product(lead), columns), (1, weights.shape[-1])
    row, column = index_of(axes_of(shape))
    k = index_of(axes_of(extents, "r"))[1]
    copies: list[Stage] = []
    left = consecutive(op.left[0], row, k, buffers, copies)
    right = buffers.flatten(constant(weights.data.swapaxes(1, 2))[matrix, k, column])
    core = Contraction(extents, left, right, 0, op.precision)
    return [*copies, Stage(buffers.place(op.output), shape, row * columns + column, Total("float32"), core)]
