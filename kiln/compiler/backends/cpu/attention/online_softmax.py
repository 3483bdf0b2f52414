"""The schedule of attention: a panel of queries against one block of keys after another.

Each query keeps the largest score so far, and its total of weights and sums of values relative to that.
A block that raises the peak scales down what came before.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache, partial

from tvm import tirx

from kiln.compiler.backends.cpu.attention.few_queries import FewQueries
from kiln.compiler.backends.cpu.attention.tiling import SHARED_AREAS, AttentionKernel, packed_dtype
from kiln.compiler.backends.cpu.emitter import CpuEmitter
from kiln.compiler.backends.cpu.loops import write_loops
from kiln.compiler.backends.cpu.matmul.panels import Tile, tile_of
from kiln.compiler.backends.cpu.matmul.products import Product
from kiln.compiler.backends.cpu.matmul.register_tile import RegisterTile, Stream
from kiln.compiler.backends.cpu.sweeps import sweep
from kiln.compiler.backends.tir import operations
from kiln.compiler.backends.tir.approximations import softmax_exp
from kiln.compiler.backends.tir.builder import Span, Tir, vector_type
from kiln.compiler.backends.tir.emitter import lanes_from
from kiln.compiler.backends.tir.results import Point, finish
from kiln.compiler.backends.tir.visible_keys import visible_keys
from kiln.compiler.fusion.buffers import flat_buffer
from kiln.compiler.ir import dims, expr
from kiln.compiler.ir.dims import Axis, Dim
from kiln.compiler.ir.expr import Expr, Total, const, select
from kiln.compiler.ir.program import axes_of, index_of
from kiln.compiler.ir.stages import AttentionCore, Stage


@dataclass(frozen=True)
class _Panel:
    """Rows in scratch memory, with a column for each query of one panel."""

    code: CpuEmitter
    array: Tir
    dtype: str
    width: int

    def load(self, row: Dim, vector: Dim) -> Tir:
        return self.code.bind(tirx.BufferLoad(self.array, self._index(row, vector)))

    def read(self, row: Dim, vector: Dim) -> Expr:
        return self.code.hold(self.load(row, vector), self.dtype, self.code.machine.lanes)

    def store(self, row: Dim, vector: Dim, value: Tir) -> None:
        self.code.emit(tirx.BufferStore(self.array, value, self._index(row, vector)))

    def write(self, row: Dim, vector: Dim, value: Expr) -> None:
        self.store(row, vector, self.code.value(value, self.code.machine.lanes))

    @property
    def stream(self) -> Stream:
        return Stream(self.array, stride=self.width)

    def _index(self, row: Dim, vector: Dim) -> Tir:
        lanes = self.code.machine.lanes
        return self.code.vector_index(lanes_from(row * self.width + vector * lanes, lanes), lanes)


def write_attention(
    code: CpuEmitter, kernel: AttentionKernel, outer: Sequence[Dim], panels: Span, scratch: Sequence[Tir]
) -> None:
    """One task: these `panels` at index `outer`. `scratch` has the addresses of `scratch_offsets`."""

    @contextmanager
    def each_panel() -> Iterator[_PanelWriter]:
        with code.loop(panels.count) as nth:
            own = [
                tirx.Add(address, code.integer(nth * kernel.panel_bytes))
                for address in scratch[SHARED_AREAS:]
            ]
            position = code.name(panels.start + nth, kernel.split.tiles)
            yield _PanelWriter(code, kernel, outer, position, [*scratch[2:SHARED_AREAS], *own])

    stage, width = kernel.stage, kernel.panel_width
    queries = Span(
        panels.start * width, dims.minimum(panels.count * width, stage.shape[-2] - panels.start * width)
    )
    head: Point = dict(zip(stage.axes, outer, strict=False))
    keys = visible_keys(code, stage, head, queries)
    # Blocks end at the same keys however the queries are divided, so that threads do not change the rounding.
    origin = visible_keys(code, stage, head, Span(0, 1)).start
    early = code.name((keys.start - origin) % kernel.key_block, kernel.key_block)
    with each_panel() as panel:
        panel.start()
    with code.loop(dims.ceil_div(early + keys.count, kernel.key_block)) as nth:
        first = dims.maximum(nth * kernel.key_block - early, 0)
        count = dims.minimum((nth + 1) * kernel.key_block - early, keys.count) - first
        block = Span(keys.start + first, code.name(count, kernel.key_block + 1))
        operands = [_block_of(code, kernel, side, outer, block, scratch[side]) for side in (0, 1)]
        with each_panel() as panel:
            panel.attend(block, operands)
    with each_panel() as panel:
        panel.finish()


def _block_of(
    code: CpuEmitter, kernel: AttentionKernel, side: int, outer: Sequence[Dim], block: Span, room: Tir
) -> Stream:
    """The first column of a block's keys (side 0) or values: where they are, or in a copy that this
    writes."""
    key_axis, depth_axis = axes_of(kernel.core.extents, "r")
    operand, column_axis = [(kernel.core.key, depth_axis), (kernel.core.value, kernel.stage.axes[-1])][side]
    stride, pitch = dims.stride_of(operand.index[0], key_axis), kernel.copy_pitches[side]
    assert stride is not None
    first: Point = dict(zip(kernel.stage.axes, outer, strict=False))
    first |= {key_axis: block.start, column_axis: 0}
    start, stride = (dims.substitute(dim, first) for dim in (operand.index[0], stride))
    if pitch == 0:
        return Stream(code.arrays[operand.tensor], start, stride=stride)
    copy, shape = flat_buffer(dims.LARGEST_SIZE), (block.count, column_axis.extent)
    code.declare(copy, room)
    key, column = index_of(axes_of(shape))
    element = operand.tensor[start + key * stride + column].astype("float32")
    write_loops(code, Stage(copy, shape, key * pitch + column, element), ())
    return Stream(code.arrays[copy], stride=pitch)


def _block(code: CpuEmitter, nth: Dim, size: int, whole: Dim) -> Span:
    return Span(nth * size, code.name(dims.minimum(size, whole - nth * size), size + 1))


class _PanelWriter:
    def __init__(
        self,
        code: CpuEmitter,
        kernel: AttentionKernel,
        outer: Sequence[Dim],
        nth: Dim,
        scratch: Sequence[Tir],
    ) -> None:
        self.code, self.kernel, self.stage, self.core = code, kernel, kernel.stage, kernel.core
        self.lanes, width = code.machine.lanes, kernel.panel_width
        self.query_axis, self.column_axis = self.stage.axes[-2:]
        self.key_axis, self.depth_axis = axes_of(self.core.extents, "r")
        self.point: Point = dict(zip(self.stage.axes, outer, strict=False))
        self.rows = _block(code, nth, width, self.query_axis.extent)
        self.vectors = dims.ceil_div(self.rows.count, self.lanes)

        def panel(address: Tir, dtype: str = "float32") -> _Panel:
            return _Panel(code, code.array_at(address, dtype), dtype, width)

        self.square = scratch[0]
        self.scores, self.queries, self.sums, self.peaks, self.totals = map(panel, scratch[1:6])
        self.terms = {
            term: panel(address, packed_dtype(term))
            for term, address in zip(kernel.terms, scratch[6:], strict=False)
        }

    def start(self) -> None:
        self._pack(self.core.query, self.depth_axis, Span(0, self.depth_axis.extent), self.queries)
        for term, panel in self.terms.items():
            if self.key_axis not in term.variables:
                self._pack(term, self.key_axis, Span(0, 1), panel)
        zero = const(0, "float32")
        with self.code.loop(self.vectors) as vector:
            self.peaks.write(0, vector, const(-math.inf, "float32"))
            self.totals.write(0, vector, zero)
            with self.code.loop(self.column_axis.extent) as column:
                self.sums.write(column, vector, zero)

    def attend(self, block: Span, operands: Sequence[Stream]) -> None:
        """Leaves out the end of the block that these queries cannot see, as under a causal mask."""
        keys = visible_keys(self.code, self.stage, self.point, self.rows)
        if keys.count == self.key_axis.extent:
            return self._attend(block, operands)
        count = dims.clamp(keys.start + keys.count - block.start, 0, block.count)
        seen = Span(block.start, self.code.name(count, self.kernel.key_block + 1))
        return self.code.branch(seen.count - 1, partial(self._attend, seen, operands))

    def _attend(self, block: Span, operands: Sequence[Stream]) -> None:
        for term, panel in self.terms.items():
            if self.key_axis in term.variables:
                self._pack(term, self.key_axis, block, panel)
        few, in_tiles = self.kernel.few_queries, partial(self._attend_in_tiles, block, operands)
        self.code.branch(few - self.rows.count if few else -1, partial(self._attend_few, block), in_tiles)

    def _square(self, dtype: str) -> _Panel:
        return _Panel(self.code, self.code.array_at(self.square, dtype), dtype, self.lanes)

    def _pack(self, element: Expr, axis: Axis, span: Span, target: _Panel) -> None:
        """Gives `target` a row for each index of `axis` in `span`. Queries past the last repeat it."""
        code, lanes, square = self.code, self.lanes, self._square(target.dtype)
        with code.loop(self.vectors) as vector, code.loop(dims.ceil_div(span.count, lanes)) as nth:
            part = _block(code, nth, lanes, span.count)
            with code.loop(lanes) as lane:
                row = dims.minimum(self.rows.start + vector * lanes + lane, self.query_axis.extent - 1)
                at = self.point | {self.query_axis: code.name(row, self.query_axis.extent)}
                for position, width in sweep(code, Span(0, part.count)):
                    value = expr.substitute(element, at | {axis: span.start + part.start + position})
                    index = code.vector_index(lane * lanes + position, width)
                    code.emit(
                        tirx.BufferStore(square.array, code.value(value.astype(target.dtype), width), index)
                    )
            for step, column in enumerate(code.transposed([square.load(n, 0) for n in range(lanes)])):
                target.store(part.start + step, vector, column)

    def _attend_few(self, block: Span) -> None:
        code, scores, sums = self.code, flat_buffer(dims.LARGEST_SIZE), flat_buffer(dims.LARGEST_SIZE)
        code.arrays[scores], code.arrays[sums] = self.scores.array, self.sums.array
        products = FewQueries(self.kernel, self.point, self.rows, block, scores, sums)
        with code.loop(block.count) as nth:  # What was left in the idle lanes might be slow to compute on.
            self.scores.write(nth, 0, const(0, "float32"))
        write_loops(code, products.scores_stage(), ())
        (factor,) = self._weigh(block, range(1))
        with code.loop(self.column_axis.extent) as column:
            self.sums.write(column, 0, self.sums.read(column, 0) * factor)
        write_loops(code, products.sums_stage(), ())

    def _attend_in_tiles(self, block: Span, operands: Sequence[Stream]) -> None:
        def attend(vectors: int) -> None:
            tile = tile_of(vectors, self.code.machine, Product())
            self._multiply_keys(block, operands[0], tile)
            self._add_values(block, operands[1], tile, self._weigh(block, range(tile.vectors)))

        self.code.dispatch(self.vectors, self.kernel.widths, attend)

    def _in_tiles(self, count: Dim, tallest: int) -> Iterator[tuple[Dim, list[Dim]]]:
        """Covers `count` rows with loops, and in each yields the first row and those to read, in range."""
        code = self.code
        if isinstance(count, int):
            tiles = -(-count // tallest)
            short, tall_count = divmod(count, tiles)
            groups = [(0, tall_count, short + 1), (tall_count * (short + 1), tiles - tall_count, short)]
            for start, trips, height in (group for group in groups if group[1]):
                with code.loop(trips) as trip:
                    yield start + trip * height, [start + trip * height + n for n in range(height)]
            return
        with code.loop(dims.ceil_div(count, tallest)) as trip:
            top = trip * tallest
            yield top, [top, *(code.name(dims.minimum(top + n, count - 1), count) for n in range(1, tallest))]

    def _multiply_keys(self, block: Span, first: Stream, tile: Tile) -> None:
        for top, rows in self._in_tiles(block.count, tile.rows):
            assert first.stride is not None
            keys = [Stream(first.array, first.start + row * first.stride) for row in rows]
            registers = RegisterTile(self.code, tile, Product(), len(rows))
            registers.clear()
            registers.accumulate(keys, self.queries.stream, self.depth_axis.extent)
            self._save(registers, self.scores, top)

    def _weigh(self, block: Span, vectors: range) -> list[Expr]:
        """Turns the block's products into weights. Returns the factors for the earlier blocks' sums."""
        code, lanes = self.code, self.lanes

        def variable(value: Tir) -> Tir:
            made = code.local(vector_type("float32", lanes))
            code.set(made, value)
            return made

        def held(source: Tir) -> Expr:
            return code.hold(code.get(source), "float32", lanes)

        peaks = [variable(self.peaks.load(0, vector)) for vector in vectors]
        with code.loop(block.count) as nth:
            for vector, peak in zip(vectors, peaks, strict=True):
                score = code.value(self._score(block, nth, vector), lanes)
                self.scores.store(nth, vector, score)
                code.set(peak, tirx.Max(score, code.get(peak)))  # A NaN reaches the total all the same.
        # While a row has only -inf, its weights are 0.
        shifts = [select(peak > -math.inf, peak, 0) for peak in map(held, peaks)]
        shifts = [code.hold(code.value(shift, lanes), "float32", lanes) for shift in shifts]
        totals = [variable(operations.constant(0.0, "float32", lanes)) for _ in vectors]
        with code.loop(block.count) as nth:
            for vector, shift, total in zip(vectors, shifts, totals, strict=True):
                weight = softmax_exp(self.scores.read(nth, vector) - shift)
                self.scores.write(nth, vector, weight)
                code.set(total, code.value(held(total) + weight, lanes))
        factors = []
        for vector, shift, peak, total in zip(vectors, shifts, peaks, totals, strict=True):
            factors.append(softmax_exp(self.peaks.read(0, vector) - shift))
            self.totals.write(0, vector, expr.fma(self.totals.read(0, vector), factors[-1], held(total)))
            self.peaks.store(0, vector, code.get(peak))
        return factors

    def _score(self, block: Span, nth: Dim, vector: int) -> Expr:
        known: dict[Expr, Expr] = {Total("float32"): self.scores.read(nth, vector)}
        for term, panel in self.terms.items():
            known[term] = panel.read(nth if self.key_axis in term.variables else 0, vector).astype(term.dtype)
        row = lanes_from(self.rows.start + vector * self.lanes, self.lanes)
        at = self.point | {self.query_axis: row, self.key_axis: block.start + nth}
        return expr.substitute(_replaced(self.kernel.score, known), at)

    def _add_values(self, block: Span, values: Stream, tile: Tile, factors: Sequence[Expr]) -> None:
        code = self.code
        for top, columns in self._in_tiles(self.column_axis.extent, tile.rows):
            streams = [replace(values, start=values.start + column) for column in columns]
            registers = RegisterTile(code, tile, Product(), len(columns))
            for position, total in enumerate(registers.accumulators):
                row, vector = divmod(position, tile.vectors)
                code.set(total, code.value(self.sums.read(top + row, vector) * factors[vector], self.lanes))
            registers.accumulate(streams, self.scores.stream, block.count)
            self._save(registers, self.sums, top)

    def _save(self, registers: RegisterTile, target: _Panel, top: Dim) -> None:
        for position, total in enumerate(registers.accumulators):
            row, vector = divmod(position, registers.tile.vectors)
            target.store(top + row, vector, self.code.get(total))

    def finish(self) -> None:
        """Divides by the totals, and transposes back for the epilogue."""
        code, lanes, width, square = self.code, self.lanes, self.column_axis.extent, self._square("float32")
        with code.loop(self.vectors) as vector:
            total, peak = self.totals.read(0, vector), self.peaks.read(0, vector)
            query = dims.minimum(
                lanes_from(self.rows.start + vector * lanes, lanes), self.query_axis.extent - 1
            )
            divisor = self.core.divisor(total, peak, self.point | {self.query_axis: query})
            is_zero = is_zero_row(self.core, peak, total)
            scale = code.hold(code.value(1 / divisor, lanes), "float32", lanes)
            rows = _block(code, vector, lanes, self.rows.count)
            with code.loop(dims.ceil_div(width, lanes)) as nth:
                part = _block(code, nth, lanes, width)
                results = (
                    select(is_zero, 0, self.sums.read(part.start + n, vector) * scale) for n in range(lanes)
                )
                for n, results_of_row in enumerate(code.transposed([code.value(x, lanes) for x in results])):
                    square.store(n, 0, results_of_row)
                with code.loop(rows.count) as row:
                    at = self.point | {self.query_axis: self.rows.start + rows.start + row}
                    for position, count in sweep(code, Span(0, part.count)):
                        stored = tirx.BufferLoad(
                            square.array, code.vector_index(row * lanes + position, count)
                        )
                        place = at | {self.column_axis: part.start + position}
                        finish(code, self.stage, place, code.hold(stored, "float32", count), count)


def is_zero_row(core: AttentionCore, peak: Expr, total: Expr) -> Expr:
    """The total is NaN if any score was NaN or +inf, 0 if all were -inf, and otherwise 1 or more."""
    is_zero = expr.if_less(0, core.extents[0], const(False, "bool"), const(True, "bool"))
    if core.hidden is not None:
        is_zero = is_zero | ((peak <= core.hidden) & (total >= 0))
    return is_zero | ~(total > 0) if core.zeroes_nan else is_zero


def _replaced(root: Expr, replacements: Mapping[Expr, Expr]) -> Expr:
    """From the root down, since one term may be part of another."""

    @cache
    def visit(node: Expr) -> Expr:
        if node in replacements:
            return replacements[node]
        return (
            node.rebuild([visit(each) for each in node.operands], node.indices)
            if isinstance(node, expr.Call)
            else node
        )

    return visit(root)
