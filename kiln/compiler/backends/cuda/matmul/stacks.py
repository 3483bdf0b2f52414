"""Products whose rows each choose a matrix. Each row is a GEMV that reads only its own."""

from __future__ import annotations

from dataclasses import replace

from kiln.compiler.backends.cuda.block_weights.products import in_words, sum_over_words
from kiln.compiler.fusion.contractions.block_matmul import float_activations
from kiln.compiler.ir.block_weights import BlockWeights
from kiln.compiler.ir.dims import Dim, Shape
from kiln.compiler.ir.expr import lookup
from kiln.compiler.ir.program import Op, StackedMatMul
from kiln.compiler.ir.program_builder import ProgramBuilder


def native_stacked_matmul(b: ProgramBuilder, op: StackedMatMul) -> Op:
    """The op that gives its result, after any that it adds to `b`."""
    weights, left, shape = op.weights, float_activations(b, op), op.output.shape

    def matrix(i: Shape) -> Dim:
        return lookup(op.choices[i[:-1]], op.matrices)

    if isinstance(weights, BlockWeights):
        sum_over_words(b, left, in_words(weights), shape, lambda i: matrix(i) * shape[-1] + i[-1])
    else:
        b.reduce(
            "add",
            shape,
            left.shape[-1:],
            lambda i, r: left[*i[:-1], *r] * weights[matrix(i), i[-1], *r].astype("float32"),
        )
    return replace(b.ops.pop(), output=op.output)
