"""The schedules of element-wise stages and reductions: a thread for each result, or a warp for each row."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from kiln.compiler import dims
from kiln.compiler.cuda.emitter import DeviceEmitter
from kiln.compiler.cuda.kernel import THREADS, WARP
from kiln.compiler.dims import Axis, Dim, Shape
from kiln.compiler.fusion.stages import Reduction, Stage
from kiln.compiler.program import expr
from kiln.compiler.program.ops import axes_of
from kiln.compiler.tir.results import Point, accumulate, finish, new_totals, reduce_each_lane


def write_results(code: DeviceEmitter, stage: Stage, block: Dim, thread: Dim) -> None:
    _if_within(code, block * THREADS + thread, stage.axes, partial(_result, code, stage))


def write_rows(code: DeviceEmitter, stages: Sequence[Stage], rows: Shape, block: Dim, thread: Dim) -> None:
    lane = code.name(thread % WARP, WARP)

    def row(point: Point) -> None:
        for stage in stages:
            code.emit(code.block(partial(_row_of, code, stage, point, lane)))
            code.synchronize("warp")

    _if_within(code, block * (THREADS // WARP) + thread // WARP, axes_of(rows), row)


def _row_of(code: DeviceEmitter, stage: Stage, row: Point, lane: Dim) -> None:
    inner = stage.axes[len(row) :]
    results = dims.product(axis.extent for axis in inner)
    if not (stage.extents and dims.at_most(results, WARP // 4)):
        _dealt_to_lanes(code, inner, lane, lambda point: _result(code, stage, row | point))
        return
    core = stage.core
    assert isinstance(core, Reduction)
    with code.loop(results) as nth:
        point = row | dict(zip(inner, dims.unravel(nth, [axis.extent for axis in inner]), strict=True))
        totals, dtype = new_totals(code, core, 1, 1), core.body.dtype

        def add(step: Point) -> None:
            accumulate(code, core, totals, [expr.substitute(core.body, point | step)], 1)

        _dealt_to_lanes(code, axes_of(core.extents, "r"), lane, add)
        total = code.get(totals[0])
        for distance in (16, 8, 4, 2, 1):
            total = code.bind(
                code.operate(core.reducer, dtype, [total, code.from_other_lane(total, dtype, distance)], 1)
            )
        code.branch(-lane, lambda: finish(code, stage, point, code.hold(total, dtype, 1), 1))


def _result(code: DeviceEmitter, stage: Stage, point: Point) -> None:
    total = reduce_each_lane(code, stage.core, [point], 1)[0] if isinstance(stage.core, Reduction) else None
    finish(code, stage, point, total, 1)


def _dealt_to_lanes(
    code: DeviceEmitter, axes: Sequence[Axis], lane: Dim, body: Callable[[Point], None]
) -> None:
    with code.loop(dims.ceil_div(dims.product(axis.extent for axis in axes), WARP)) as turn:
        _if_within(code, turn * WARP + lane, axes, body)


def _if_within(code: DeviceEmitter, flat: Dim, axes: Sequence[Axis], body: Callable[[Point], None]) -> None:
    shape = [axis.extent for axis in axes]
    count = dims.product(shape)

    def inside() -> None:
        index = dims.unravel(code.name(flat, count), shape)
        body({axis: code.name(at, axis.extent) for axis, at in zip(axes, index, strict=True)})

    code.branch(count - 1 - flat, inside)
