"""Running sums and products, taken in ORT's order."""

from __future__ import annotations

from kiln.compiler.frontend.lower.operation import Operation, axis_in
from kiln.compiler.frontend.lower.registry import NUMBERS, rule
from kiln.compiler.ir.dims import Dim, Shape
from kiln.compiler.ir.expr import Expr, Tensor, call, if_less
from kiln.compiler.ir.program import Reducer, neutral
from kiln.compiler.ir.program_builder import ProgramBuilder

_REDUCERS: dict[str, Reducer] = {"CumSum": "add", "CumProd": "mul"}


@rule("CumSum", since=11, dtypes=NUMBERS)
@rule("CumProd", since=26, dtypes=NUMBERS)
def accumulate(b: ProgramBuilder, op: Operation, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
    x, reducer = op.tensor(0), _REDUCERS[op.node.op_type]
    axis = axis_in(op.integers(1)[0], x.rank)
    length, totals = x.shape[axis], Tensor(x.shape, x.dtype)

    def write(i: Shape, r: Shape) -> tuple[Shape, Expr]:
        def at(step: Dim) -> Shape:
            return (*i[:axis], length - 1 - step if reverse else step, *i[axis:])

        here, before = at(r[0]), at(r[0] - 1)
        first = neutral(reducer, x.dtype) if exclusive else x[here]
        return here, if_less(0, r[0], call(reducer, totals[before], x[before if exclusive else here]), first)

    return b.scatter_in_order(totals, None, (*x.shape[:axis], *x.shape[axis + 1 :]), (length,), write)
