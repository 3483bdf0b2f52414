"""Writes out a shallow product that is added to a deeper one, so that it joins that one's epilogue.

Such are a low-rank adapter, and the outlier channels that int8 keeps in float32.
"""

from __future__ import annotations

from collections.abc import Sequence

from kiln.compiler.ir import dims
from kiln.compiler.ir.expr import Tensor, fma
from kiln.compiler.ir.program import Compute, MatMul, Op, axes_of, index_of

DEEPEST_WRITTEN_OUT = 8


def with_low_rank_terms(ops: Sequence[Op]) -> list[Op]:
    shallow = {op.output: op for op in ops if isinstance(op, MatMul) and _is_shallow(op)}
    behind_deep: set[Tensor] = set()  # a deep product's result, and what follows from it element by element
    terms: dict[Tensor, Op] = {}
    for op in ops if shallow else ():
        if isinstance(op, MatMul) and op.output not in shallow:
            behind_deep.add(op.output)
        elif isinstance(op, Compute) and op.reducer is None:
            alike = [x for x in op.inputs if x.shape == op.output.shape]
            if not behind_deep.isdisjoint(alike):
                behind_deep.add(op.output)
                terms |= {x: _written_out(shallow[x]) for x in alike if x in shallow}
    return [terms.get(op.output, op) for op in ops]


def _is_shallow(op: MatMul) -> bool:
    is_matrix = op.right.data is not None and op.right.rank == 2 and not op.zeros
    return is_matrix and op.precision == "float32" and dims.at_most(op.right.shape[0], DEEPEST_WRITTEN_OUT)


def _written_out(op: MatMul) -> Compute:
    *row, column = index_of(axes_of(op.output.shape))
    total = op.left[*row, 0] * op.right[0, column]
    for k in range(1, dims.evaluate(op.right.shape[0], {})):
        total = fma(op.left[*row, k], op.right[k, column], total)
    return Compute(op.output, total)
