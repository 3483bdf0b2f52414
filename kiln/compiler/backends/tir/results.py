"""What every schedule does at one point of a stage: reduce, compute the value, and store it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from kiln.compiler.backends.tir.builder import Span, Tir, vector_type
from kiln.compiler.backends.tir.emitter import Emitter
from kiln.compiler.ir import dims, expr
from kiln.compiler.ir.dims import Atom, Dim, Substitution
from kiln.compiler.ir.expr import Call, Expr, Total, When, fma
from kiln.compiler.ir.program import axes_of, neutral
from kiln.compiler.ir.stages import InOrder, Reduction, Stage

Point = dict[Atom, Dim]


def finish(code: Emitter, stage: Stage, point: Substitution, total: Expr | None, lanes: int) -> None:
    """Computes and stores the stage's value at one point, given its core's result there."""
    value = expr.substitute(stage.value, point)
    if total is not None:
        value = with_total(value, total)

    def store() -> None:
        code.store(stage.output, dims.substitute(stage.offset, point), code.value(value, lanes), lanes)

    margin: Dim = 0
    for guard in stage.guards:
        margin = dims.minimum(margin, dims.substitute(guard, point))
    code.branch(margin, store)


@contextmanager
def each_step(code: Emitter, stage: Stage, point: Point) -> Iterator[Point]:
    assert isinstance(stage.core, InOrder)
    counts = list(stage.extents)
    if stage.core.count is not None:
        counts[-1] = expr.lookup(expr.substitute(stage.core.count, point), counts[-1] + 1)
    with code.loops(axes_of(stage.extents, "r"), [Span(0, count) for count in counts]) as step:
        yield point | step


def with_total(value: Expr, total: Expr) -> Expr:
    return expr.transform(value, lambda node: total if isinstance(node, Total) else node)


def new_totals(code: Emitter, core: Reduction, count: int, lanes: int) -> list[Tir]:
    totals = [code.local(vector_type(core.body.dtype, lanes)) for _ in range(count)]
    for total in totals:
        code.set(total, code.value(neutral(core.reducer, core.body.dtype), lanes))
    return totals


def accumulate(
    code: Emitter, core: Reduction, totals: Sequence[Tir], terms: Sequence[Expr], lanes: int
) -> None:
    first = terms[0]
    whens = [term for term in terms if isinstance(term, When)]
    if (
        isinstance(first, When)
        and first.otherwise == neutral(core.reducer, first.dtype)
        and [when.margin for when in whens] == [first.margin] * len(terms)
        and not any(atom.key.startswith("lane<") for atom in first.margin.variables)
    ):
        # Padding adds nothing, so one test skips it for every total.
        code.branch(
            first.margin, lambda: accumulate(code, core, totals, [when.then for when in whens], lanes)
        )
        return
    for total, term in zip(totals, terms, strict=False):
        if term == neutral(core.reducer, term.dtype):
            continue
        before = code.hold(code.get(total), term.dtype, lanes)
        sums_floats = core.reducer == "add" and term.dtype in expr.FLOATS
        if sums_floats and isinstance(term, Call) and term.op == "mul":
            after = fma(term.args[0], term.args[1], before)
        else:
            after = expr.call(core.reducer, term, before)
        code.set(total, code.value(after, lanes))


def reduce_each_lane(code: Emitter, core: Reduction, points: Sequence[Point], lanes: int) -> list[Expr]:
    totals = new_totals(code, core, len(points), lanes)
    with code.loops(axes_of(core.extents, "r")) as step:
        accumulate(code, core, totals, [expr.substitute(core.body, point | step) for point in points], lanes)
    return [code.hold(code.get(total), core.body.dtype, lanes) for total in totals]
