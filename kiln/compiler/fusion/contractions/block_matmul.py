"""Products with block-quantised weights, as stages for a backend that unpacks them."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Self

from kiln.compiler.fusion.buffers import Buffers, fill_stage
from kiln.compiler.fusion.contractions.matmul import runs_along
from kiln.compiler.ir import dims, expr
from kiln.compiler.ir.block_weights import BlockWeights
from kiln.compiler.ir.dims import Axis, Dim
from kiln.compiler.ir.expr import Expr, Load, Tensor, Total
from kiln.compiler.ir.program import BlockMatMul, StackedMatMul, axes_of, index_of
from kiln.compiler.ir.program_builder import ProgramBuilder
from kiln.compiler.ir.stages import Contraction, Rewriter, Stage


@dataclass(frozen=True)
class BlockContraction(Contraction):
    """`right` is only the number of a matrix among `weights`. With int8 activations, `row_factors` are the
    first of the row's scales and the first of its sums, which the others follow in memory."""

    weights: BlockWeights
    row_factors: tuple[Expr, ...]

    @property
    def dtype(self) -> str:
        return "float32"

    @property
    def exprs(self) -> tuple[Expr, ...]:
        return self.left, self.right, *self.row_factors

    def map(self, rewrite: Rewriter) -> Self:
        return replace(super().map(rewrite), row_factors=tuple(map(rewrite, self.row_factors)))


def block_matmul_stages(op: BlockMatMul, buffers: Buffers, *, gathers: bool, matrix: Dim = 0) -> list[Stage]:
    """A kernel that `gathers` reads its left operand through any view."""
    *lead, columns = op.output.shape
    shape, extents = (dims.product(lead), columns), (1, op.weights.depth)
    row, column = index_of(axes_of(shape))
    place, depth_axis = dims.unravel(row, lead), axes_of(extents, "r")[1]
    stages: list[Stage] = []

    def along_memory(x: Tensor, position: Dim) -> Expr:
        return (
            buffers.flatten(x[*place, position])
            if gathers
            else consecutive(x, row, position, buffers, stages)
        )

    left, factors = along_memory(op.left[0], depth_axis.dim), tuple(along_memory(x, 0) for x in op.left[1:])
    core = BlockContraction(extents, left, expr.index_value(matrix), 0, "float32", op.weights, factors)
    buffers.place(op.output)
    output, offset = buffers.locate(op.output, (*place, column))
    return [*stages, Stage(output, shape, offset, Total("float32"), core)]


def consecutive(x: Tensor, row: Dim, position: Dim, buffers: Buffers, copies: list[Stage]) -> Expr:
    """An element of a row whose elements lie side by side. If those of `x` do not, this adds a copy."""
    place, depth_axis = dims.unravel(row, x.shape[:-1]), Axis("depth", x.shape[-1])
    if runs_along(buffers.flatten(x[*place, depth_axis.dim]), depth_axis):
        return buffers.flatten(x[*place, position])
    copies.append(fill_stage(x.shape, lambda index: buffers.flatten(x[index])))
    return Load(x.dtype, copies[-1].output, (row * x.shape[-1] + position,))


def float_activations(b: ProgramBuilder, op: BlockMatMul | StackedMatMul) -> Tensor:
    """The left operand, with any rounding to bytes done and undone."""
    if len(op.left) == 1:
        return op.left[0]
    assert isinstance(op.weights, BlockWeights)
    codes, scales, _ = op.left
    block = op.weights.block
    return b.compute(codes.shape, lambda i: codes[i].astype("float32") * scales[*i[:-1], i[-1] // block])
