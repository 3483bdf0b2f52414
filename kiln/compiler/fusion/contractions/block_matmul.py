"""Products with block-quantised weights, as stages for a backend that unpacks them."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Self

from kiln.compiler.fusion.buffers import Buffers, fill_stage
from kiln.compiler.fusion.contractions.matmul import runs_along
from kiln.compiler.ir import dims, expr
from kiln.compiler.ir.block_weights import BlockWeights
from kiln.compiler.ir.expr import Expr, Load, Tensor, Total
from kiln.compiler.ir.program import BlockMatMul, axes_of, index_of
from kiln.compiler.ir.program_builder import ProgramBuilder
from kiln.compiler.ir.stages import Contraction, Rewriter, Stage


@dataclass(frozen=True)
class BlockContraction(Contraction):
    """`weights` stand for `right`. With int8 activations, `row_factors` are the first of the row's scales and
    the first of its sums, which the others follow in memory."""

    weights: BlockWeights
    row_factors: tuple[Expr, ...]

    @property
    def dtype(self) -> str:
        return "float32"

    @property
    def exprs(self) -> tuple[Expr, ...]:
        return self.left, *self.row_factors

    def map(self, rewrite: Rewriter) -> Self:
        return replace(self, left=rewrite(self.left), row_factors=tuple(map(rewrite, self.row_factors)))


def block_matmul_stages(op: BlockMatMul, buffers: Buffers, *, gathers: bool) -> list[Stage]:
    """A kernel that `gathers` reads its left operand through any view."""
    *lead, columns = op.output.shape
    shape, extents = (dims.product(lead), columns), (1, op.weights.depth)
    row, column = index_of(axes_of(shape))
    place, depth_axis = dims.unravel(row, lead), axes_of(extents, "r")[1]
    stages = []

    def along_memory(x: Tensor, position: dims.Dim) -> Expr:
        if gathers or runs_along(buffers.flatten(x[*place, depth_axis.dim]), depth_axis) or x.shape[-1] == 1:
            return buffers.flatten(x[*place, position])
        stages.append(fill_stage(x.shape, lambda index: buffers.flatten(x[index])))
        return Load(x.dtype, stages[-1].output, (row * x.shape[-1] + position,))

    left, factors = along_memory(op.left[0], depth_axis.dim), tuple(along_memory(x, 0) for x in op.left[1:])
    core = BlockContraction(extents, left, expr.const(0, "float32"), 0, "float32", op.weights, factors)
    buffers.place(op.output)
    output, offset = buffers.locate(op.output, (*place, column))
    return [*stages, Stage(output, shape, offset, Total("float32"), core)]


def float_activations(b: ProgramBuilder, op: BlockMatMul) -> Tensor:
    """The left operand, with any rounding to bytes done and undone."""
    if len(op.left) == 1:
        return op.left[0]
    codes, scales, _ = op.left
    block = op.weights.block
    return b.compute(codes.shape, lambda i: codes[i].astype("float32") * scales[*i[:-1], i[-1] // block])
