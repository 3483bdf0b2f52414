"""The schedule of contractions: depth blocks, panels and row tiles, and each tile's epilogue."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from tvm import tirx

from kiln.compiler.backends.cpu.emitter import CpuEmitter
from kiln.compiler.backends.cpu.loops import widening
from kiln.compiler.backends.cpu.matmul.matrix_tile import MatrixTile
from kiln.compiler.backends.cpu.matmul.panels import UNROLL, PanelContraction, panel_count
from kiln.compiler.backends.cpu.matmul.register_tile import RegisterTile, Stream, stream_from
from kiln.compiler.backends.cpu.sweeps import sweep
from kiln.compiler.backends.cpu.tasks import Split
from kiln.compiler.backends.tir import operations
from kiln.compiler.backends.tir.builder import Span, Tir, nth_block
from kiln.compiler.backends.tir.emitter import lanes_from
from kiln.compiler.backends.tir.results import Point, finish
from kiln.compiler.ir import dims, expr
from kiln.compiler.ir.dims import Dim
from kiln.compiler.ir.expr import Load
from kiln.compiler.ir.program import axes_of
from kiln.compiler.ir.stages import Stage, operation_count

# A longer epilogue runs as a loop over the stored tile: written out for each register it would spill.
LONGEST_EPILOGUE_IN_REGISTERS = 8
# So does any after this many steps. The loop then costs under 1%, and the kernel builds sooner.
DEEPEST_WITH_EPILOGUE_IN_REGISTERS = 511


@dataclass(frozen=True)
class RowTiles:
    """Rows divided into tiles whose heights differ by one at most, so that no tile is nearly empty."""

    short: Dim
    tall_count: Dim
    heights: tuple[int, ...]  # those that have code, tallest first; any other runs in the next taller
    exact: tuple[int, ...]

    def start(self, tile: Dim) -> Dim:
        return tile * self.short + dims.minimum(tile, self.tall_count)


def divide_rows(code: CpuEmitter, split: Split) -> RowTiles:
    rows, tallest = split.rows[-1], split.tile_rows
    if tallest == 1:
        return RowTiles(1, 0, (1,), (1,))
    if isinstance(rows, int) and isinstance(split.tiles, int):
        short, tall_count = divmod(rows, split.tiles)
        exact = (short + 1, short) if tall_count else (short,)
        return RowTiles(short, tall_count, exact, exact)
    least = code.name(rows // split.tiles, tallest + 1)
    exact = (tallest, tallest - 1)
    # Exact code writes all of its rows, so the height just below it must have code of its own.
    heights = {*exact, *(height for height in (1, 2, 4, 8, tallest - 2) if 0 < height < tallest)}
    return RowTiles(
        least, code.name(rows - least * split.tiles, rows), tuple(sorted(heights, reverse=True)), exact
    )


@dataclass(frozen=True)
class TaskShare:
    """One task's share of a contraction, and the scratch memory that it may use."""

    outer: Sequence[Dim]
    tiles: Span
    panels: Span | None  # None: all of them
    partial_sums: Tir
    zeros: Tir
    widened: Tir | None  # None: each tile reads the packed panel itself
    row_at: Callable[[Dim], Dim] = lambda position: position  # the row at each position among the tiles


@dataclass(frozen=True)
class DepthBlock:
    """One block of the contracted depth, over one panel."""

    point: Point  # every axis but the rows and the columns
    column: Dim
    taps: Span
    depth: Span
    weights: Stream
    prefetch: Dim  # where the next depth block's packed weights start
    is_first: Dim  # margins: not negative when true
    is_last: Dim


class ContractionWriter:
    def __init__(
        self, code: CpuEmitter, stage: Stage, split: Split, rows: RowTiles, block: TaskShare
    ) -> None:
        assert isinstance(stage.core, PanelContraction)
        self.code, self.stage, self.core, self.tile = code, stage, stage.core, stage.core.tile
        self.split, self.rows, self.block = split, rows, block
        self.total = stage.core.product.total
        self.row_axis, self.column_axis = stage.axes[self.core.row_axis], stage.axes[-1]

    def write(self) -> None:
        code, core, width = self.code, self.core, self.tile.columns
        taps, depth = core.extents
        if not isinstance(core.left, Load):
            zeros = code.array_at(self.block.zeros, "float32")
            with code.loop(depth) as k:
                code.emit(tirx.BufferStore(zeros, operations.constant(0.0, "float32"), [code.integer(k)]))
        panels = self.block.panels or Span(0, panel_count(self.stage))
        partial_sums = code.array_at(self.block.partial_sums, self.total)
        k_blocks, cut = self._depth_blocks()
        inner = self.stage.axes[core.row_axis + 1 : -1]
        across = dims.ceil_div(self.column_axis.extent, width)
        with code.loop(k_blocks) as nth_depth, code.loop(panels.count) as nth:
            panel = code.name(panels.start + nth, panel_count(self.stage))
            *inner_index, within = dims.unravel(panel, (*(axis.extent for axis in inner), across))
            point: Point = dict(zip(self.stage.axes, self.block.outer, strict=False))
            point |= zip(inner, inner_index, strict=True)
            tap_span, depth_span = cut(nth_depth)
            size, done = taps * depth * width, (tap_span.start * depth + depth_span.start) * width
            weights = dims.substitute(core.right.index[0], point) + within * size + done
            # After the task's last panel comes the next depth block of its first, or else the next task's.
            is_last_panel = dims.clamp(nth + 2 - panels.count, 0, 1)
            blocks_remain = dims.clamp(k_blocks - 1 - nth_depth, 0, 1)
            next_block = tap_span.count * depth_span.count * width - panels.count * size
            prefetch = weights + size + is_last_panel * (blocks_remain * (next_block + done) - done)
            source = self._weights(weights, tap_span.count * depth_span.count)
            k_block = DepthBlock(
                point,
                within * width,
                tap_span,
                depth_span,
                source,
                prefetch,
                -nth_depth,
                nth_depth + 1 - k_blocks,
            )
            with code.loop(self.block.tiles.count) as nth_tile:
                slot = (nth * self.split.block_tiles + nth_tile) * self.tile.rows * width
                self._tile(k_block, nth_tile, Stream(partial_sums, slot))

    def _weights(self, start: Dim, steps: Dim) -> Stream:
        """A depth block's weights: in the packed panel, or in a float32 copy that this writes."""
        code, tile, panels = self.code, self.tile, self.code.arrays[self.core.right.tensor]
        if self.block.widened is None:
            return Stream(panels, start)
        copy, first = code.array_at(self.block.widened, "float32"), code.name(start, dims.LARGEST_SIZE)
        with code.loop(steps) as step:
            for nth in range(tile.vectors):
                at = lanes_from(step * tile.columns + nth * tile.lanes, tile.lanes)
                narrow = tirx.BufferLoad(panels, code.vector_index(first + at, tile.lanes))
                wide = operations.convert(narrow, self.core.product.right, "float32", tile.lanes)
                code.emit(tirx.BufferStore(copy, wide, code.vector_index(at, tile.lanes)))
        return Stream(copy, dtype="float32")

    def _depth_blocks(self) -> tuple[Dim, Callable[[Dim], tuple[Span, Span]]]:
        taps, depth = self.core.extents
        length = self.split.depth_block
        if length is None or not (isinstance(taps, int) and isinstance(depth, int)):
            return 1, lambda _: (Span(0, taps), Span(0, depth))
        if taps == 1:
            size = length + -length % self.core.depth_multiple
            return -(-depth // size), lambda nth: (Span(0, 1), nth_block(nth, size, depth))
        size = max(length // depth, 1)
        return -(-taps // size), lambda nth: (nth_block(nth, size, taps), Span(0, depth))

    def _tile(self, k_block: DepthBlock, nth: Dim, partial_sums: Stream) -> None:
        code, rows = self.code, self.rows
        tile = self.block.tiles.start + nth
        top = code.name(rows.start(tile), self.row_axis.extent)
        height = rows.short
        if rows.tall_count != 0:
            height = code.name(rows.start(tile + 1) - rows.start(tile), self.tile.rows + 1)
        spilled = code.array_at(code.aligned_room(self.tile.rows * self.tile.vectors), self.total)
        is_spilled = code.local("bool")
        code.set(is_spilled, operations.constant(False, "bool"))

        def at_height(size: int) -> None:
            positions = (i if size in rows.exact else dims.minimum(i, height - 1) for i in range(size))
            row_list = [self.block.row_at(top + position) for position in positions]
            kind = MatrixTile if self.core.product.steps_at_once == 2 else RegisterTile
            registers = kind(code, self.tile, self.core.product, size)
            code.branch(k_block.is_first, registers.clear, partial(registers.load, partial_sums))
            self._sum(registers, k_block, row_list, nth)

            def spill() -> None:
                registers.save(Stream(spilled))
                code.set(is_spilled, operations.constant(True, "bool"))

            is_short = operation_count(self.stage.value) <= LONGEST_EPILOGUE_IN_REGISTERS
            is_short &= not dims.at_most(
                DEEPEST_WITH_EPILOGUE_IN_REGISTERS + 1, dims.product(self.core.extents)
            )
            room = self.column_axis.extent - k_block.column - self.tile.columns
            in_place = partial(self._finish_in_registers, k_block, row_list, registers.accumulators)
            end = partial(code.branch, room if is_short and size in rows.exact else -1, in_place, spill)
            code.branch(k_block.is_last, end, partial(registers.save, partial_sums))

        code.dispatch(height, rows.heights, at_height)
        from_memory = code.block(lambda: self._finish_from_memory(k_block, top, height, spilled))
        code.emit(tirx.IfThenElse(code.get(is_spilled), from_memory, None))

    def _sum(self, registers: RegisterTile, k_block: DepthBlock, rows: Sequence[Dim], nth_tile: Dim) -> None:
        code, width, panels = self.code, self.tile.columns, self.code.arrays[self.core.right.tensor]
        tap_axis, depth_axis = axes_of(self.core.extents, "r")
        # The tiles divide the prefetching of the next depth block's weights, so that none waits for memory.
        sharers = self.split.usual_tiles
        pace = -(-UNROLL * width // sharers) if sharers > 1 else 0
        with code.loop(k_block.taps.count) as tap:
            at = k_block.point | {tap_axis: k_block.taps.start + tap, depth_axis: k_block.depth.start}
            firsts = (expr.substitute(self.core.left, at | {self.row_axis: row}) for row in rows)
            share = dims.minimum(nth_tile, sharers - 1) * k_block.taps.count + tap
            start = k_block.weights.start + tap * depth_axis.extent * width
            prefetch = k_block.prefetch + share * (k_block.depth.count // UNROLL) * pace
            lefts = [stream_from(code, first, self.core.product, self.block.zeros) for first in firsts]
            weights = replace(k_block.weights, start=code.name(start, dims.LARGEST_SIZE))
            ahead = Stream(panels, code.name(prefetch, dims.LARGEST_SIZE))
            registers.accumulate(lefts, weights, k_block.depth.count, ahead, pace)

    def _finish_in_registers(
        self, k_block: DepthBlock, rows: Sequence[Dim], accumulators: Sequence[Tir]
    ) -> None:
        code, lanes = self.code, self.tile.lanes
        for position, total in enumerate(accumulators):
            row, vector = divmod(position, self.tile.vectors)
            at: Point = {
                self.row_axis: rows[row],
                self.column_axis: lanes_from(k_block.column + vector * lanes, lanes),
            }
            finish(code, self.stage, k_block.point | at, code.hold(code.get(total), self.total, lanes), lanes)

    def _finish_from_memory(self, k_block: DepthBlock, top: Dim, height: Dim, spilled: Tir) -> None:
        code, width, columns = self.code, self.tile.columns, self.column_axis.extent

        def over(count: Dim) -> None:
            with code.loop(height) as row:
                point = k_block.point | {self.row_axis: self.block.row_at(top + row)}
                # LLVM cannot hoist these past the stores, which for all it knows may overwrite them.
                for load in self._loads_of_a_row():
                    code.value(expr.substitute(load, point), 1)
                for position, lanes in sweep(code, Span(0, count), widen=widening(self.stage)):
                    stored = tirx.BufferLoad(spilled, code.vector_index(row * width + position, lanes))
                    total = code.hold(stored, self.total, lanes)
                    finish(
                        code, self.stage, point | {self.column_axis: k_block.column + position}, total, lanes
                    )

        code.branch(columns - k_block.column - width, lambda: over(width), lambda: over(columns % width))

    def _loads_of_a_row(self) -> list[Load]:
        """Those of the epilogue that every column repeats. One under a condition may be out of bounds."""
        if any(isinstance(node, expr.When) for node in expr.walk(self.stage.value)):
            return []
        return [load for load in expr.loads(self.stage.value) if self.column_axis not in load.variables]
