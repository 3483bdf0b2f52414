"""The schedule of matmuls and implicit-GEMM convolutions: slabs piped into warps' accumulators."""

from __future__ import annotations

from kiln.compiler.backends.cuda.architecture import WARP
from kiln.compiler.backends.cuda.emitter import DeviceEmitter
from kiln.compiler.backends.cuda.instructions import FRAGMENT_COLUMNS, FRAGMENT_ROWS, ROW_BYTES, ROW_CHUNKS
from kiln.compiler.backends.cuda.matmul.epilogue import write_epilogue
from kiln.compiler.backends.cuda.matmul.slabs import (
    Fetch,
    copy_slab,
    fetch_ahead,
    pipeline,
    thread_chunk,
    thread_rows,
)
from kiln.compiler.backends.cuda.matmul.tiling import Gemm, sums_pitch
from kiln.compiler.backends.tir.results import Point
from kiln.compiler.ir import dims, expr
from kiln.compiler.ir.dims import Axis, Dim
from kiln.compiler.ir.expr import Expr
from kiln.compiler.ir.program import axes_of
from kiln.compiler.ir.stages import Stage


def gemm_grid(stage: Stage, core: Gemm) -> dict[Axis, Dim]:
    """The blocks along each axis, the fastest last."""
    row_axis, column_axis = stage.axes[core.row_axis], stage.axes[-1]
    tiled = [(row_axis, core.tile.rows), (column_axis, core.tile.columns)][:: -1 if core.rows_first else 1]
    grid = {axis: axis.extent for axis in (*stage.axes, core.split_axis) if axis not in dict(tiled)}
    return grid | {axis: dims.ceil_div(axis.extent, size) for axis, size in tiled}


def write_gemm(code: DeviceEmitter, stage: Stage, core: Gemm, point: Point) -> None:
    """`point` is the block's place in `gemm_grid`."""
    tile, row_axis, column_axis = core.tile, stage.axes[core.row_axis], stage.axes[-1]
    top, leftmost = point.pop(row_axis) * tile.rows, point.pop(column_axis) * tile.columns
    along, depth = axes_of(core.extents, "r"), dims.product(core.extents)

    def operand_rows(operand: Expr, axis: Axis, first: Dim, count: int) -> list[Expr]:
        # Rows past the end repeat the last one; their results are never stored.
        rows = (
            code.name(dims.minimum(first + row, axis.extent - 1), axis.extent)
            for row in thread_rows(code, count)
        )
        elements = [expr.substitute(operand, point | {axis: row}) for row in rows]
        code.hoist(elements, varying=along)
        return elements

    chunk = thread_chunk(code)

    def fetcher(operand: Expr, axis: Axis, first: Dim, count: int, slab: int) -> Fetch:
        rows = operand_rows(operand, axis, first, count)

        def fetch(step: Dim, slot: Dim) -> None:
            k = (
                point[core.split_axis] * core.steps + step
            ) * core.slab_depth + chunk * core.instruction.chunk
            at: Point = dict(zip(along, dims.unravel(k, core.extents), strict=True))
            chunks = [expr.if_less(k, depth, expr.substitute(row, at), 0) for row in rows]
            copy_slab(code, slot * tile.slot_bytes + slab, chunks)

        return fetch

    is_early = all(load.tensor in code.unchanging for load in expr.loads(core.right))
    if not is_early:
        code.call("kiln::await_previous_kernel")
    fetch_right = fetcher(core.right, column_axis, leftmost, tile.columns, tile.rows * ROW_BYTES)
    if is_early:
        fetch_ahead(code, core.steps, core.pipeline_depth, fetch_right)
        code.call("kiln::await_previous_kernel")
    fetch_left = fetcher(core.left, row_axis, top, tile.rows, 0)

    def fetch(step: Dim, slot: Dim) -> None:
        fetch_left(step, slot)
        fetch_right(step, slot)

    across = tile.columns // tile.warp_columns
    warp = code.name(code.thread // WARP, tile.threads // WARP)
    warp_top, warp_left = warp // across * tile.warp_rows, warp % across * tile.warp_columns
    fragments = f"{tile.warp_rows // FRAGMENT_ROWS}, {tile.warp_columns // FRAGMENT_COLUMNS}"
    accumulators = code.zeros(core.dtype, tile.warp_rows * tile.warp_columns // WARP)

    def multiply(_: Dim, slot: Dim) -> None:
        left, right = (slot * tile.slot_bytes + row * ROW_BYTES for row in (warp_top, tile.rows + warp_left))
        instruction = code.instance(core.instruction.name)
        name = f"kiln::multiply_slab<{fragments}, {ROW_CHUNKS}>"
        code.call(name, instruction, code.pointer(accumulators), code.int32(left), code.int32(right))

    pipeline(code, core.steps, core.pipeline_depth, fetch, multiply, fetch_left if is_early else None)
    pitch = sums_pitch(tile.columns)
    corner = code.int32(4 * (warp_top * pitch + warp_left))
    code.call(f"kiln::store_accumulators<{fragments}, {pitch}>", code.pointer(accumulators), corner)
    place = {row_axis: (top, tile.rows), column_axis: (leftmost, tile.columns)}
    write_epilogue(code, stage, point, place, core.dtype)
