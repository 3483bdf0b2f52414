"""Det by Gaussian elimination with partial pivoting, written out for small matrices."""

from __future__ import annotations

from kiln.compiler.frontend.lower.operation import Operation
from kiln.compiler.frontend.lower.registry import rule
from kiln.compiler.frontend.lower.rules.reductions import position_of_extreme
from kiln.compiler.ir.dims import Shape
from kiln.compiler.ir.expr import FLOATS, Expr, Tensor, call, equal, index_value, lookup, select
from kiln.compiler.ir.program_builder import ProgramBuilder, Unsupported

MOST_ROWS = 8


@rule("Det", since=11, dtypes=FLOATS)
def determinant(b: ProgramBuilder, op: Operation) -> Tensor:
    x = op.tensor(0)
    size = x.shape[-1] if x.rank > 1 else 0
    if not isinstance(size, int) or not 0 < size <= MOST_ROWS:
        raise Unsupported(f"Det is implemented for matrices of a fixed size, up to {MOST_ROWS} rows")
    b.require(x.shape[-2] - size, "the matrices must be square")
    return _determinant(b, x, size)


def _determinant(b: ProgramBuilder, x: Tensor, size: int) -> Tensor:
    lead = x.shape[:-2]
    if size == 1:
        return b.reshape(x, lead)
    best = position_of_extreme(b, "max", b.compute((*lead, size), lambda i: call("abs", x[*i, 0])), len(lead))

    def pivot_row(i: Shape, column: Shape) -> Expr:
        return x[*i, lookup(best[*i, 0], size), *column]

    def eliminated(i: Shape) -> Expr:
        matrix, row, column = i[:-2], i[-2] + 1, i[-1] + 1
        is_swapped = equal(best[*matrix, 0], index_value(row))
        first, element = (select(is_swapped, x[*matrix, 0, at], x[*matrix, row, at]) for at in (0, column))
        pivot = pivot_row(matrix, (0,))
        return element - first / select(equal(pivot, 0), 1, pivot) * pivot_row(matrix, (column,))

    rest = _determinant(b, b.compute((*lead, size - 1, size - 1), eliminated), size - 1)
    return b.compute(lead, lambda i: select(equal(best[*i, 0], 0), rest[i], -rest[i]) * pivot_row(i, (0,)))
