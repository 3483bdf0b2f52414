"""The schedule of matmuls and implicit-GEMM convolutions: slabs piped into accumulators."""

from __future__ import annotations

from collections.abc import Callable

from kiln.compiler.backends.cuda.architecture import WARP
from kiln.compiler.backends.cuda.emitter import DeviceEmitter
from kiln.compiler.backends.cuda.instructions import (
    FRAGMENT_COLUMNS,
    FRAGMENT_ROWS,
    ROW_BYTES,
    ROW_CHUNKS,
    TFLOAT32,
)
from kiln.compiler.backends.cuda.matmul.epilogue import write_epilogue
from kiln.compiler.backends.cuda.matmul.register_epilogue import RegisterEpilogue
from kiln.compiler.backends.cuda.matmul.slabs import (
    WGMMA_SLOTS_IN_USE,
    Fetch,
    copy_slab,
    fetch_ahead,
    pipeline,
    thread_chunk,
    thread_rows,
    wgmma_pipeline,
)
from kiln.compiler.backends.cuda.matmul.tiling import Gemm, Tile, sums_pitch
from kiln.compiler.backends.cuda.wgmma import WARPGROUP, WARPGROUP_ROWS, wgmma_type
from kiln.compiler.backends.tir.builder import Tir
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
    chunk = thread_chunk(code)

    def fetcher(operand: Expr, axis: Axis, rows: list[Dim], slab: int) -> Fetch:
        elements = []
        for row in rows:
            clamped = code.name(dims.minimum(row, axis.extent - 1), axis.extent)
            # Zeros past the end. If they repeated the last row, all blocks would queue for the same lines.
            elements.append(
                expr.if_less(row, axis.extent, expr.substitute(operand, point | {axis: clamped}), 0)
            )
        code.hoist(elements, varying=along)

        def fetch(step: Dim, slot: Dim) -> None:
            first = (point[core.split_axis] * core.steps + step) * core.slab_depth
            k = first + chunk * core.instruction.chunk
            at: Point = dict(zip(along, dims.unravel(k, core.extents), strict=True))
            chunks = [expr.if_less(k, depth, expr.substitute(each, at), 0) for each in elements]
            copy_slab(code, slot * tile.slot_bytes + slab, chunks)

        return fetch

    def start_fetching(in_use: int, column_of: Callable[[Dim], Dim]) -> tuple[Fetch, Fetch | None]:
        """A pipeline's `fetch` and `fetch_rest`. Weights set out before the previous kernel has ended."""
        is_early = all(load.tensor in code.unchanging for load in expr.loads(core.right))
        if not is_early:
            code.call("kiln::await_previous_kernel")
        columns = [code.name(column_of(row), tile.columns) for row in thread_rows(code, tile.columns)]
        right = fetcher(core.right, column_axis, [leftmost + each for each in columns], tile.rows * ROW_BYTES)
        if is_early:
            fetch_ahead(code, core.steps, core.pipeline_depth, right, in_use)
            code.call("kiln::await_previous_kernel")
        left = fetcher(core.left, row_axis, [top + row for row in thread_rows(code, tile.rows)], 0)

        def both(step: Dim, slot: Dim) -> None:
            left(step, slot)
            right(step, slot)

        return both, left if is_early else None

    if isinstance(tile, Tile):
        _multiply_by_warps(code, core, tile, *start_fetching(1, lambda row: row))
        place = {row_axis: (top, tile.rows), column_axis: (leftmost, tile.columns)}
        write_epilogue(code, stage, point, place, core.dtype)
    else:
        epilogue = RegisterEpilogue(stage, core)
        sums = _multiply_by_warpgroups(code, core, *start_fetching(WGMMA_SLOTS_IN_USE, epilogue.column_of))
        epilogue.write(code, sums, point, top, leftmost)


def _multiply_by_warps(
    code: DeviceEmitter, core: Gemm, tile: Tile, fetch: Fetch, fetch_rest: Fetch | None
) -> None:
    """Leaves the sums in shared memory."""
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

    pipeline(code, core.steps, core.pipeline_depth, fetch, multiply, fetch_rest)
    pitch = sums_pitch(tile.columns)
    corner = code.int32(4 * (warp_top * pitch + warp_left))
    code.call(f"kiln::store_accumulators<{fragments}, {pitch}>", code.pointer(accumulators), corner)


def _multiply_by_warpgroups(code: DeviceEmitter, core: Gemm, fetch: Fetch, fetch_rest: Fetch | None) -> Tir:
    """Returns the thread's accumulators."""
    tile, count = core.tile, core.tile.columns // 2
    own_rows = code.name(code.thread // WARPGROUP, tile.threads // WARPGROUP) * WARPGROUP_ROWS
    sums = code.zeros(core.dtype, count)
    code.call(f"kiln::pin<{count}>", code.pointer(sums))

    def start(_: Dim, slot: Dim) -> None:
        left, right = (code.int32(slot * tile.slot_bytes + row * ROW_BYTES) for row in (own_rows, tile.rows))
        if core.instruction == TFLOAT32:
            code.call(f"kiln::round_own_chunks<{tile.columns}, {tile.threads}>", right)
        code.call("kiln::publish_slabs")
        multiply = code.instance(wgmma_type(core.instruction, tile.columns))
        code.call("kiln::start_step", multiply, code.pointer(sums), left, right)

    wgmma_pipeline(code, core.steps, core.pipeline_depth, fetch, start, fetch_rest)
    code.call(f"kiln::pin<{count}>", code.pointer(sums))
    return sums
