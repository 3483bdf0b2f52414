"""The schedule of element-wise stages and of reductions."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from tvm import tirx

from kiln.compiler.backends.cpu.emitter import CpuEmitter
from kiln.compiler.backends.cpu.sliding_window import slide_window
from kiln.compiler.backends.cpu.sweeps import sweep, sweep_together
from kiln.compiler.backends.tir import operations
from kiln.compiler.backends.tir.builder import Span, Tir
from kiln.compiler.backends.tir.results import (
    Point,
    accumulate,
    each_step,
    finish,
    new_totals,
    reduce_each_lane,
)
from kiln.compiler.ir import dims, expr
from kiln.compiler.ir.expr import Expr
from kiln.compiler.ir.program import axes_of
from kiln.compiler.ir.stages import InOrder, Reduction, Stage, operation_count, reduces_along_memory

# Independent running totals, enough to hide the latency of an addition.
TOTALS_IN_FLIGHT = 4
# Operations: from about one exp on, see `widening`.
LONG_CHAIN = 16


def widening(stage: Stage) -> int:
    """A long chain of dependent operations, such as exp, runs faster as interleaved copies. LLVM
    interleaves the halves of an over-wide vector, but not the iterations of an unrolled loop."""
    return 2 if not stage.unrolled and operation_count(stage.value) >= LONG_CHAIN else 1


def write_loops(code: CpuEmitter, stage: Stage, spans: Sequence[Span]) -> None:
    """`spans` bound the leading axes; the others run whole."""
    spans = [*spans, *(Span(0, size) for size in stage.shape[len(spans) :])]
    axes, core = stage.axes, stage.core
    if isinstance(core, InOrder):
        return _write_in_order(code, stage, core, spans)
    assert core is None or isinstance(core, Reduction)
    slides = stage.window > 0 and spans[-2] == Span(0, stage.shape[-2])
    across = core is not None and not slides and reduces_along_memory(core, axes[-1])
    looped = len(axes) - (0 if across else 2 if slides else 1 + stage.unrolled)
    with code.loops(axes[:looped], spans) as point:
        if core is None or not core.extents:
            unrolled = axes[looped:-1]
            corners = itertools.product(*(range(dims.interval(axis.extent)[1]) for axis in unrolled))
            points = [point | dict(zip(unrolled, corner, strict=True)) for corner in corners]
            for position, width in sweep(code, spans[-1], widen=widening(stage)):
                for corner in points:
                    at, total = corner | {axes[-1]: position}, None
                    if core:  # outside the guards' branches, so that the corners share its parts
                        body = expr.substitute(core.body, at)
                        total = code.hold(code.value(body, width), body.dtype, width)
                    finish(code, stage, at, total, width)
        elif slides:
            slide_window(code, stage, core, point, spans[-1])
        elif across:
            finish(code, stage, point, reduce_across_lanes(code, core, point), 1)
        else:
            for positions, width in sweep_together(code, spans[-1], _together(core)):
                points = [point | {axes[-1]: position} for position in positions]
                for at, total in zip(points, reduce_each_lane(code, core, points, width), strict=True):
                    finish(code, stage, at, total, width)


def _write_in_order(code: CpuEmitter, stage: Stage, core: InOrder, spans: Sequence[Span]) -> None:
    """Each step writes a whole row if its elements lie side by side. Otherwise each element takes all
    steps."""
    last = stage.axes[-1]
    is_dense = dims.stride_of(stage.offset, last) == 1 and core.is_uniform_along(last)
    axes = stage.axes[:-1] if is_dense else stage.axes
    with code.loops(axes, spans) as point, each_step(code, stage, point) as step:
        if not is_dense:
            return finish(code, stage, step, None, 1)
        for position, width in sweep(code, spans[-1]):
            finish(code, stage, step | {last: position}, None, width)


def _together(core: Reduction) -> int:
    return TOTALS_IN_FLIGHT if operation_count(core.body) < 12 else 1


def reduce_across_lanes(code: CpuEmitter, core: Reduction, point: Point) -> Expr:
    lanes, dtype = code.machine.lanes, core.body.dtype
    *outer, last = axes_of(core.extents, "r")
    totals: dict[int, list[Tir]] = {}
    widths = (lanes, last.extent % lanes if isinstance(last.extent, int) else 1)
    for width in filter(None, widths):
        assert isinstance(width, int)
        totals[width] = new_totals(code, core, _together(core) if width == lanes else 1, width)
    with code.loops(outer) as step:
        for positions, width in sweep_together(code, Span(0, last.extent), _together(core)):
            terms = [expr.substitute(core.body, point | step | {last: position}) for position in positions]
            accumulate(code, core, totals[width], terms, width)
    scalars = [
        _fold(code, core, [code.get(total) for total in group], width) for width, group in totals.items()
    ]
    return code.hold(_fold(code, core, scalars, 1), dtype, 1)


def _fold(code: CpuEmitter, core: Reduction, values: list[Tir], lanes: int) -> Tir:
    """Combines vectors, then their lanes, pairwise."""
    while len(values) > 1:
        pair = [values.pop(0), values.pop(0)]
        values.append(code.bind(operations.operate(core.reducer, core.body.dtype, pair, lanes)))
    if lanes == 1:
        return values[0]
    width = 1 if lanes % 2 else lanes // 2
    pieces = [code.bind(tirx.Shuffle(values, list(range(at, at + width)))) for at in range(0, lanes, width)]
    return _fold(code, core, pieces, width)
