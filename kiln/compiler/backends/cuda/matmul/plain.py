"""The plain schedule of contractions, for operands of any type and layout, with no special instruction.

It serves the types that tensor cores lack, and stands in for a tensor-core kernel that fails its check.
Each thread fetches its part of the next slab into registers before it works on the current one. At
batch 1 there are too few blocks for other warps to hide that latency.
"""

from __future__ import annotations

import itertools
from functools import partial

from tvm import tirx

from kiln.compiler.backends.cuda.architecture import WARP
from kiln.compiler.backends.cuda.emitter import DeviceEmitter
from kiln.compiler.backends.tir import operations
from kiln.compiler.backends.tir.results import Point, finish
from kiln.compiler.ir import dims, expr
from kiln.compiler.ir.dims import Axis, Dim
from kiln.compiler.ir.expr import Expr
from kiln.compiler.ir.program import axes_of
from kiln.compiler.ir.stages import Contraction, Stage

SLAB = WARP  # steps of the sum; a warp then reads one row of the left operand in one piece
SIDE = 16  # the threads form a square, and each holds every SIDE-th row and column of the tile
THREADS = SIDE * SIDE
TILE = 2 * SIDE


def plain_grid(stage: Stage, core: Contraction) -> dict[Axis, Dim]:
    tiled = stage.axes[core.row_axis], stage.axes[-1]
    return {axis: dims.ceil_div(axis.extent, TILE if axis in tiled else 1) for axis in stage.axes}


def write_plain(code: DeviceEmitter, stage: Stage, core: Contraction, point: Point) -> None:
    """`point` is the block's place in `plain_grid`."""
    height, width, dtype, thread = TILE, TILE, core.dtype, code.thread
    row_axis, column_axis = stage.axes[core.row_axis], stage.axes[-1]
    top, panel = point.pop(row_axis) * height, point.pop(column_axis)
    taps, depth = core.extents
    tap_axis, depth_axis = axes_of(core.extents, "r")
    slabs = dims.ceil_div(depth, SLAB)

    # One spare column keeps the threads that store a row of the left slab on different banks.
    lefts = code.local(dtype, SLAB * (height + 1), "shared")
    rights = code.local(dtype, SLAB * width, "shared")
    left_parts = [
        code.name(thread // SLAB + part * (THREADS // SLAB), height)
        for part in range(height * SLAB // THREADS)
    ]
    right_parts = [thread + part * THREADS for part in range(width * SLAB // THREADS)]
    homes = [(lefts, thread % SLAB * (height + 1) + row) for row in left_parts]
    homes += [(rights, at) for at in right_parts]
    fetched = [code.local(dtype) for _ in homes]

    def fetch(step: Dim) -> None:
        tap, slab = dims.unravel(step, (taps, slabs))

        def left(row: Dim) -> Expr:
            # Rows past the end repeat the last one; their results are never stored.
            at = {row_axis: dims.minimum(top + row, row_axis.extent - 1), tap_axis: tap, depth_axis: k}
            return expr.if_less(k, depth, expr.substitute(core.left, point | at).astype(dtype), 0)

        def right(at: Dim) -> Expr:
            column = dims.minimum(panel * width + at % width, column_axis.extent - 1)
            place = {column_axis: column, tap_axis: tap, depth_axis: slab * SLAB + at // width}
            weight = expr.substitute(core.right, point | place).astype(dtype)
            return expr.if_less(place[depth_axis], depth, weight, 0)

        k = slab * SLAB + thread % SLAB
        for register, value in zip(fetched, [*map(left, left_parts), *map(right, right_parts)], strict=True):
            code.set(register, code.value(value, 1))

    rows = [thread // SIDE + SIDE * nth for nth in range(height // SIDE)]
    columns = [thread % SIDE + SIDE * nth for nth in range(width // SIDE)]
    accumulators = {corner: code.local(dtype) for corner in itertools.product(rows, columns)}
    for total in accumulators.values():
        code.set(total, operations.constant(0, dtype))
    steps = taps * slabs
    code.branch(steps - 1, partial(fetch, 0))
    with code.loop(steps) as step:
        for register, (slab_array, at) in zip(fetched, homes, strict=True):
            code.emit(tirx.BufferStore(slab_array, code.get(register), [code.integer(at)]))
        code.call("__syncthreads")
        code.branch(steps - step - 2, lambda: fetch(code.name(step + 1, steps)))
        with code.loop(SLAB) as inner:
            a = {
                row: code.bind(tirx.BufferLoad(lefts, [code.integer(inner * (height + 1) + row)]))
                for row in rows
            }
            b = {at: code.bind(tirx.BufferLoad(rights, [code.integer(inner * width + at)])) for at in columns}
            for (row, column), total in accumulators.items():
                code.set(total, code.operate("fma", dtype, [a[row], b[column], code.get(total)], 1))
        code.call("__syncthreads")

    for (row, column), total in accumulators.items():
        corner: Point = {row_axis: top + row, column_axis: panel * width + column}
        room = dims.minimum(
            row_axis.extent - 1 - corner[row_axis], column_axis.extent - 1 - corner[column_axis]
        )
        code.branch(
            room, partial(finish, code, stage, point | corner, code.hold(code.get(total), dtype, 1), 1)
        )
