"""Products with block-quantised weights: as stages for a backend that unpacks them, or else as other ops."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from kiln.compiler.fusion.buffers import Buffers, fill_stage
from kiln.compiler.fusion.contractions.matmul import runs_along
from kiln.compiler.ir import dims, expr
from kiln.compiler.ir.block_weights import BlockWeights
from kiln.compiler.ir.dims import Shape
from kiln.compiler.ir.expr import Expr, Load, Tensor, Total
from kiln.compiler.ir.program import BlockMatMul, axes_of, index_of
from kiln.compiler.ir.program_builder import ProgramBuilder, constant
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


def block_matmul_stages(op: BlockMatMul, buffers: Buffers) -> list[Stage]:
    *lead, columns = op.output.shape
    shape, extents = (dims.product(lead), columns), (1, op.weights.depth)
    row, column = index_of(axes_of(shape))
    place, depth_axis = dims.unravel(row, lead), axes_of(extents, "r")[1]
    stages = []

    def along_memory(x: Tensor, position: dims.Dim) -> Expr:
        if runs_along(buffers.flatten(x[*place, depth_axis.dim]), depth_axis) or x.shape[-1] == 1:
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


def as_matmul(b: ProgramBuilder, op: BlockMatMul) -> Tensor:
    """The weights are unpacked at each call, which many rows repay."""
    left, columns = float_activations(b, op), op.output.shape[-1]
    right = b.compute((op.weights.depth, columns), lambda i: op.weights.element(*i))
    product = b.matmul(b.reshape(left, (dims.product(left.shape[:-1]), left.shape[-1])), right)
    return b.compute(op.output.shape, lambda i: product[dims.ravel(i[:-1], left.shape[:-1]), i[-1]])


def as_gemv(b: ProgramBuilder, op: BlockMatMul) -> Tensor:
    """Each result is a sum over the 32-bit words of its column, so that a row reads each weight once."""
    left, weights = float_activations(b, op), op.weights
    assert weights.codes.data is not None
    words, in_a_word = constant(np.ascontiguousarray(weights.codes.data).view(np.int32)), 32 // weights.bits

    def term(i: Shape, r: Shape) -> Expr:
        block = i[-1], r[0] * in_a_word // weights.block
        zero = weights.middle if weights.zeros is None else weights.zeros[block]
        total = expr.const(0, "float32")
        for nth in range(in_a_word):
            code = expr.call("shr", words[i[-1], r[0]], nth * weights.bits) & ((1 << weights.bits) - 1)
            total = expr.fma(code.astype("float32") - zero, left[*i[:-1], r[0] * in_a_word + nth], total)
        return total * weights.scales[block]

    return b.reduce("add", op.output.shape, words.shape[1:], term)
