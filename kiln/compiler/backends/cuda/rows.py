"""The schedules of element-wise stages and reductions: a thread for each vector, or a team for each row.

A team is a warp or a whole block. Each of its warps works out the row's statistics for itself, so warps
exchange only the results that they store.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from kiln.compiler.backends.cuda.architecture import WARP
from kiln.compiler.backends.cuda.emitter import DeviceEmitter
from kiln.compiler.backends.cuda.forests import walk_forest
from kiln.compiler.backends.cuda.vectors import lanes_along, lanes_for
from kiln.compiler.backends.tir.emitter import lanes_from
from kiln.compiler.backends.tir.results import (
    Point,
    accumulate,
    each_step,
    finish,
    new_totals,
    reduce_each_lane,
)
from kiln.compiler.fusion.buffers import flat_buffer
from kiln.compiler.fusion.passes.row_groups import row_width
from kiln.compiler.ir import dims, expr
from kiln.compiler.ir.dims import Axis, Dim, Shape
from kiln.compiler.ir.expr import Expr, Load, Tensor
from kiln.compiler.ir.program import axes_of, index_of
from kiln.compiler.ir.stages import ForestWalk, InOrder, Reduction, Stage

# With no more results than this in a row, the lanes share each reduction instead of the results.
MOST_SHARED_REDUCTIONS = WARP // 4


@dataclass(frozen=True)
class _Team:
    """The threads that take one row, and this thread's place among them and in its warp."""

    threads: int
    member: Dim
    lane: Dim


def vector_count(stage: Stage) -> Dim:
    return dims.product(stage.shape) // lanes_along(stage, stage.axes[-1])


def write_results(code: DeviceEmitter, stage: Stage, block: Dim) -> None:
    lanes = lanes_along(stage, stage.axes[-1])
    _if_within(
        code, block * code.threads + code.thread, stage.axes, lanes, partial(_result, code, stage, lanes)
    )


def write_rows(
    code: DeviceEmitter,
    stages: Sequence[Stage],
    rows: Shape,
    teams: int,
    private: Mapping[Tensor, int],
    block: Dim,
) -> None:
    """A block has so many `teams`. `private` has the bytes of a row of each result in shared memory."""
    threads = code.threads // teams
    team = _Team(threads, code.name(code.thread % threads, threads), code.name(code.thread % WARP, WARP))
    nth = code.name(code.thread // threads, teams)
    offset = nth * sum(private.values())
    for tensor, size in private.items():
        code.declare_shared(tensor, offset)
        offset = offset + size

    def row(point: Point) -> None:
        registers: dict[Tensor, Tensor] = {}
        for stage in stages:
            local = _within_row(stage, rows, private, registers)
            if is_statistic(stage, rows):
                register = registers[stage.output] = flat_buffer(1, stage.output.dtype)
                code.arrays[register] = code.local(register.dtype)
                code.emit(code.block(partial(_statistic, code, local, register, point, team)))
            else:
                code.emit(code.block(partial(_row_of, code, local, point, team)))
                code.call("__syncwarp" if threads == WARP else "__syncthreads")

    _if_within(code, block * teams + nth, axes_of(rows), 1, row)


def is_statistic(stage: Stage, rows: Shape) -> bool:
    """Whether it gives one value for each row, as a mean does. Every lane then holds that in a register."""
    is_single = dims.product(stage.shape[len(rows) :]) == 1 and row_width(stage.output, rows) == 1
    return is_single and not stage.guards


def _within_row(
    stage: Stage, rows: Shape, private: Mapping[Tensor, int], registers: Mapping[Tensor, Tensor]
) -> Stage:
    """Addresses private results from the start of their row, and reads statistics from their registers."""

    def shifted(tensor: Tensor, offset: Dim) -> Dim:
        width = row_width(tensor, rows) if tensor in private else None
        return offset - dims.ravel(index_of(axes_of(rows)), rows) * (width or 0)

    def local(load: Load) -> Expr:
        if load.tensor in registers:
            return Load(load.dtype, registers[load.tensor], (0,))
        return Load(load.dtype, load.tensor, (shifted(load.tensor, load.index[0]),))

    return replace(
        stage.map(lambda body: expr.rewrite(body, local)), offset=shifted(stage.output, stage.offset)
    )


def _statistic(code: DeviceEmitter, stage: Stage, register: Tensor, row: Point, team: _Team) -> None:
    point = row | dict.fromkeys(stage.axes[len(row) :], 0)
    core = stage.core
    total = _reduce_across_warp(code, core, point, team.lane) if isinstance(core, Reduction) else None
    finish(code, replace(stage, output=register, offset=0), point, total, 1)
    if stage.output in code.arrays:  # Another kernel reads it too.
        copy = replace(stage, value=Load(register.dtype, register, (0,)))
        code.branch(-team.member, lambda: finish(code, copy, point, None, 1))


def _row_of(code: DeviceEmitter, stage: Stage, row: Point, team: _Team) -> None:
    inner = stage.axes[len(row) :]
    results = dims.product(axis.extent for axis in inner)
    if not (stage.extents and dims.at_most(results, MOST_SHARED_REDUCTIONS)):
        lanes = lanes_along(stage, inner[-1]) if inner else 1
        _dealt_to(team, code, inner, lanes, lambda point: _result(code, stage, lanes, row | point))
        return
    core = stage.core
    assert isinstance(core, Reduction)
    with code.loop(results) as nth:
        point = row | dict(zip(inner, dims.unravel(nth, [axis.extent for axis in inner]), strict=True))
        total = _reduce_across_warp(code, core, point, team.lane)
        code.branch(-team.member, lambda: finish(code, stage, point, total, 1))


def _reduce_across_warp(code: DeviceEmitter, core: Reduction, point: Point, lane: Dim) -> Expr:
    axes, dtype = axes_of(core.extents, "r"), core.body.dtype
    lanes = lanes_for(expr.loads(core.body), axes[-1]) if axes else 1
    totals = new_totals(code, core, 1, lanes)

    def add(step: Point) -> None:
        accumulate(code, core, totals, [expr.substitute(core.body, point | step)], lanes)

    _dealt_to(_Team(WARP, lane, lane), code, axes, lanes, add)
    parts = list(code.get(totals[0])) if lanes > 1 else [code.get(totals[0])]
    while len(parts) > 1:
        parts.append(code.bind(code.operate(core.reducer, dtype, [parts.pop(0), parts.pop(0)], 1)))
    return code.hold(code.across_warp(core.reducer, parts[0], dtype), dtype, 1)


def _result(code: DeviceEmitter, stage: Stage, lanes: int, point: Point) -> None:
    core = stage.core
    if isinstance(core, InOrder):
        with each_step(code, stage, point) as step:
            return finish(code, stage, step, None, lanes)
    if isinstance(core, ForestWalk):
        return finish(code, stage, point, walk_forest(code, stage, core, point), 1)
    total = reduce_each_lane(code, core, [point], lanes)[0] if isinstance(core, Reduction) else None
    finish(code, stage, point, total, lanes)


def _dealt_to(
    team: _Team, code: DeviceEmitter, axes: Sequence[Axis], lanes: int, body: Callable[[Point], None]
) -> None:
    vectors = dims.product(axis.extent for axis in axes) // lanes
    with code.loop(dims.ceil_div(vectors, team.threads)) as iteration:
        _if_within(code, iteration * team.threads + team.member, axes, lanes, body)


def _if_within(
    code: DeviceEmitter, flat: Dim, axes: Sequence[Axis], lanes: int, body: Callable[[Point], None]
) -> None:
    """`flat` counts vectors of `lanes` along the last axis."""
    shape = [axis.extent // (lanes if axis is axes[-1] else 1) for axis in axes]
    count = dims.product(shape)

    def inside() -> None:
        index = [
            code.name(*each) for each in zip(dims.unravel(code.name(flat, count), shape), shape, strict=True)
        ]
        index[-1:] = [lanes_from(last * lanes, lanes) for last in index[-1:]]
        body(dict(zip(axes, index, strict=True)))

    code.branch(count - 1 - flat, inside)
