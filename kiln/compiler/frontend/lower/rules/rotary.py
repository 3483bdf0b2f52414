"""Rotary position embeddings."""

from __future__ import annotations

from kiln.compiler.frontend.lower.operation import Operation
from kiln.compiler.frontend.lower.registry import rule
from kiln.compiler.frontend.lower.rules.heads import merge_heads, split_heads
from kiln.compiler.ir.dims import Dim, Shape
from kiln.compiler.ir.expr import Expr, Tensor, if_less, lookup
from kiln.compiler.ir.program_builder import ProgramBuilder


@rule("RotaryEmbedding", since=23, dtypes=("float16", "float32"))
def rotary_embedding(
    b: ProgramBuilder,
    op: Operation,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Tensor:
    x, cosines, sines = split_heads(b, op.tensor(0), num_heads), op.tensor(1), op.tensor(2)
    batch, _, length, width = x.shape
    turned = rotary_embedding_dim or width
    half = turned // 2
    b.require(turned % 2, "the rotated width must be even")
    b.require_at_most(turned, width, "the rotated width must fit in a head")
    positions = op.tensor(3) if op.has(3) else None
    rows = (batch, length) if positions is None else cosines.shape[:1]
    for table in (cosines, sines):
        b.require_shape(table.shape, (*rows, half), "the tables must have one angle for each pair")
    if positions is not None:
        b.require_shape(positions.shape, (batch, length), "each token needs one position")
        b.require_if_empty(rows[0], x.size, "the tables must not be empty")

    def element(i: Shape) -> Expr:
        row = (i[0], i[2]) if positions is None else (lookup(positions[i[0], i[2]], rows[0]),)

        def rotated(pair: Dim, partner: Dim, sign: int) -> Expr:
            return x[i] * cosines[*row, pair] + x[*i[:3], partner] * sines[*row, pair] * sign

        at = i[3]
        if interleaved:
            result = if_less(at % 2, 1, rotated(at // 2, at + 1, -1), rotated(at // 2, at - 1, 1))
        else:
            result = if_less(at, half, rotated(at, at + half, -1), rotated(at - half, at - half, 1))
        return if_less(at, turned, result, x[i])

    y = b.compute(x.shape, element)
    return merge_heads(b, y) if len(op.shape) == 3 else y
