"""The schedule of attention: each query block takes one block of keys at a time, with an online softmax.

The scores never leave registers. This follows FlashAttention-2 (Dao, 2023): warps divide the queries.
"""

from __future__ import annotations

import itertools
import math
from functools import partial, reduce

from tvm import tirx

from kiln.compiler.backends.cuda.architecture import WARP
from kiln.compiler.backends.cuda.attention.splits import PEAK, TOTAL
from kiln.compiler.backends.cuda.attention.tiling import FlashAttention
from kiln.compiler.backends.cuda.emitter import DeviceEmitter
from kiln.compiler.backends.cuda.instructions import FRAGMENT_COLUMNS, FRAGMENT_ROWS, ROW_BYTES, ROW_CHUNKS
from kiln.compiler.backends.cuda.matmul.epilogue import write_epilogue
from kiln.compiler.backends.cuda.matmul.slabs import copy_slab, pipeline, thread_chunk, thread_rows
from kiln.compiler.backends.cuda.matmul.tiling import sums_pitch
from kiln.compiler.backends.tir import operations
from kiln.compiler.backends.tir.builder import Span, Tir, int64
from kiln.compiler.backends.tir.results import Point, with_total
from kiln.compiler.backends.tir.visible_keys import visible_keys
from kiln.compiler.fusion.attention.key_window import key_window, within_window
from kiln.compiler.ir import dims, expr
from kiln.compiler.ir.dims import Axis, Dim
from kiln.compiler.ir.expr import Expr
from kiln.compiler.ir.program import axes_of
from kiln.compiler.ir.stages import Stage


def attention_grid(stage: Stage) -> dict[Axis, Dim]:
    core, (*outer, row_axis, _) = stage.core, stage.axes
    assert isinstance(core, FlashAttention)
    grid = {axis: axis.extent for axis in (*outer, core.split_axis)}
    return grid | {row_axis: dims.ceil_div(row_axis.extent, core.tile.queries)}


class AttentionWriter:
    def __init__(self, code: DeviceEmitter, stage: Stage, core: FlashAttention, point: Point) -> None:
        """`point` is the block's place in `attention_grid`."""
        self.code, self.stage, self.core, self.tile, self.point = code, stage, core, core.tile, point
        self.row_axis, self.column_axis = stage.axes[-2:]
        self.key_axis, self.depth_axis = axes_of(core.extents, "r")
        self.top = point.pop(self.row_axis) * self.tile.queries
        self.warp_top = code.name(code.thread // WARP, code.threads // WARP) * FRAGMENT_ROWS
        self.first_row = self.top + self.warp_top + code.name(code.thread % WARP // 4, 8)
        queries = self.row_axis.extent
        self.rows = [
            code.name(dims.minimum(self.first_row + below, queries - 1), queries) for below in (0, 8)
        ]
        self.chunk = thread_chunk(code)
        self.results = code.zeros("float32", FRAGMENT_ROWS * self.tile.width // WARP)
        self.peaks, self.totals = code.local("float32", 2), code.zeros("float32", 2)
        self.keys = self._own_share(self._visible_keys())
        self.unmasked = self._unmasked_keys()

    def _visible_keys(self) -> Span:
        """Those of the block's queries, of which each lane takes a few."""
        code, share = self.code, self.tile.queries // WARP
        first = self.top + code.name(code.thread % WARP, WARP) * share
        queries = Span(first, dims.clamp(self.row_axis.extent - first, 0, share))
        return visible_keys(code, self.stage, self.point, queries, partial(code.across_warp, dtype="int64"))

    def _own_share(self, keys: Span) -> Span:
        """This split's. It is whole steps, so that only the last visible key ends one early."""
        if self.core.splits == 1:
            return keys
        name, step = partial(self.code.name, extent=self.key_axis.extent + 1), self.tile.keys
        share = dims.ceil_div(dims.ceil_div(keys.count, step), self.core.splits) * step
        before = name(dims.minimum(self.point[self.core.split_axis] * share, keys.count))
        return Span(name(keys.start + before), name(dims.minimum(keys.count - before, share)))

    def _unmasked_keys(self) -> tuple[Dim, Dim]:
        """The begin and end of those that both of this thread's rows see."""
        code, window = self.code, key_window(self.core.score, self.key_axis, self.core.hidden)
        if window is None:
            return 0, self.key_axis.extent

        def tightest(reducer: str, bound: Expr) -> Dim:
            each = (expr.substitute(bound, self.point | {self.row_axis: row}) for row in self.rows)
            value = code.value(reduce(partial(expr.call, reducer), each), 1)
            return code.index(value, self.key_axis.extent + 1)

        return tightest("max", window[0]), tightest("min", window[1])

    def write(self) -> None:
        code, core, tile = self.code, self.core, self.tile
        for row in range(2):
            code.emit(tirx.BufferStore(self.peaks, operations.constant(-math.inf, "float32"), [int64(row)]))
        queries = Span(self.top, tile.queries)
        self._copy(0, core.query, self.row_axis, queries, self.row_axis.extent, self.depth_axis, tile.depth)
        self.write_steps(dims.ceil_div(self.keys.count, tile.keys))

        code.call("kiln::gather_totals", code.pointer(self.totals))
        if core.splits == 1:
            self._normalize()
        else:
            code.branch(-(code.thread % 4), self._store_statistics)
        fragments, pitch = tile.width // FRAGMENT_COLUMNS, sums_pitch(tile.width)
        corner = code.int32(4 * self.warp_top * pitch)
        code.call(f"kiln::store_accumulators<1, {fragments}, {pitch}>", code.pointer(self.results), corner)
        place = {self.row_axis: (self.top, tile.queries), self.column_axis: (0, tile.width)}
        write_epilogue(code, self.stage, self.point, place, "float32")

    def write_steps(self, steps: Dim) -> None:
        """After these, shared memory is free."""

        def attend(step: Dim, slot: Dim) -> None:
            """A warp with no query only fetches."""
            room = self.row_axis.extent - 1 - self.top - self.warp_top
            self.code.branch(room, partial(self._attend, step, slot))

        pipeline(self.code, steps, self.tile.slots, self.fetch, attend)

    def _normalize(self) -> None:
        code, core = self.code, self.core
        hidden = operations.constant(math.nan if core.hidden is None else core.hidden, "float32")
        zeroes_nan = tirx.Or(
            tirx.const(core.zeroes_nan, "bool"), tirx.EQ(code.integer(self.key_axis.extent), int64(0))
        )
        for nth, row in enumerate(self.rows if core.sink is not None else ()):
            at = [int64(nth)]
            total, peak = (code.hold(tirx.BufferLoad(x, at), "float32", 1) for x in (self.totals, self.peaks))
            divisor = core.divisor(total, peak, self.point | {self.row_axis: row})
            code.emit(tirx.BufferStore(self.totals, code.value(divisor, 1), at))
        state = map(code.pointer, (self.results, self.peaks, self.totals))
        code.call(f"kiln::normalize<{self.tile.width // FRAGMENT_COLUMNS}>", *state, hidden, zeroes_nan)

    def _store_statistics(self) -> None:
        def store(nth: int) -> None:
            for position, array in ((PEAK, self.peaks), (TOTAL, self.totals)):
                first = dims.substitute(self.stage.offset, {self.column_axis: 0})
                at = dims.substitute(first, self.point | {self.row_axis: self.rows[nth]})
                value = tirx.BufferLoad(array, [int64(nth)])
                self.code.store(self.stage.output, at + self.column_axis.extent + position, value, 1)

        for nth in range(2):
            self.code.branch(self.row_axis.extent - 1 - self.first_row - 8 * nth, partial(store, nth))

    def _copy(self, to: Dim, operand: Expr, axis: Axis, rows: Span, end: Dim, along: Axis, size: int) -> None:
        """These rows along `axis`, with zeros from `end` on and past the end of a row."""
        first, count = rows.start, dims.evaluate(rows.count, {})
        for slab in range(self.tile.slabs(size)):
            column = (slab * ROW_CHUNKS + self.chunk) * self.tile.instruction.chunk
            chunks = []
            for row in thread_rows(self.code, count):
                element = expr.substitute(operand, self.point | {axis: first + row, along: column})
                chunks.append(expr.if_inside((first + row, column), (end, along.extent), element, 0))
            copy_slab(self.code, to + slab * count * ROW_BYTES, chunks)

    def fetch(self, step: Dim, slot: Dim) -> None:
        core, tile = self.core, self.tile
        keys, first = tile.query_bytes + slot * tile.slot_bytes, self.keys.start
        rows = self.key_axis, Span(first + step * tile.keys, tile.keys), first + self.keys.count
        self._copy(keys, core.key, *rows, self.depth_axis, tile.depth)
        self._copy(keys + tile.key_bytes, core.value, *rows, self.column_axis, tile.width)

    def score_slabs(self, top: Dim, slot: Dim) -> list[tuple[int, Tir, Tir]]:
        """For each slab along the depth: its chunks, and where the queries from `top` and the keys lie."""
        code, tile = self.code, self.tile
        keys, chunks = tile.query_bytes + slot * tile.slot_bytes, tile.depth // tile.instruction.chunk
        return [
            (
                min(chunks - slab * ROW_CHUNKS, ROW_CHUNKS),
                code.int32((slab * tile.queries + top) * ROW_BYTES),
                code.int32(keys + slab * tile.keys * ROW_BYTES),
            )
            for slab in range(tile.slabs(tile.depth))
        ]

    def values_in(self, slot: Dim) -> Tir:
        return self.code.int32(self.tile.query_bytes + slot * self.tile.slot_bytes + self.tile.key_bytes)

    def _attend(self, step: Dim, slot: Dim) -> None:
        code, tile = self.code, self.tile
        instruction, fragments = code.instance(tile.instruction.name), tile.keys // FRAGMENT_COLUMNS
        scores = code.zeros("float32", FRAGMENT_ROWS * tile.keys // WARP)
        for chunks, left, right in self.score_slabs(self.warp_top, slot):
            name = f"kiln::multiply_slab<1, {fragments}, {chunks}>"
            code.call(name, instruction, code.pointer(scores), left, right)
        self.weigh(scores, step)
        name = f"kiln::blend<{fragments}, {tile.width // FRAGMENT_COLUMNS}>"
        code.call(name, instruction, code.pointer(self.results), code.pointer(scores), self.values_in(slot))

    def weigh(self, products: Tir, step: Dim) -> None:
        """Turns this step's dot products into weights. Only at a window's edge are keys tested against it."""
        code, tile, (begin, end) = self.code, self.tile, self.unmasked
        first = self.keys.start + step * tile.keys
        code.branch(
            dims.minimum(first - begin, end - first - tile.keys),
            partial(self._score, products, first, is_at_edge=False),
            partial(self._score, products, first, is_at_edge=True),
        )
        sizes = f"{tile.keys // FRAGMENT_COLUMNS}, {tile.width // FRAGMENT_COLUMNS}"
        state = map(code.pointer, (products, self.results, self.peaks, self.totals))
        code.call(f"kiln::online_softmax<{sizes}>", *state)

    def _score(self, scores: Tir, first_key: Dim, *, is_at_edge: bool) -> None:
        """Scales and masks each dot product. A key past the end scores minus infinity."""
        code, core, keys = self.code, self.core, self.key_axis.extent
        formula = core.score if is_at_edge else within_window(core.score, self.key_axis, core.hidden)
        first_key = first_key + 2 * code.name(code.thread % 4, 4)
        places = itertools.product(range(0, self.tile.keys, FRAGMENT_COLUMNS), self.rows, range(2))
        for position, (fragment, row, nth) in enumerate(places):
            key, at = first_key + fragment + nth, [int64(position)]
            # Clamped, not branched around, so that all the mask's loads can be in flight together.
            clamped = dims.minimum(key, keys - 1) if is_at_edge else key
            point = self.point | {self.row_axis: row, self.key_axis: clamped}
            product = code.hold(tirx.BufferLoad(scores, at), "float32", 1)
            score = with_total(expr.substitute(formula, point), product)
            if is_at_edge:
                score = expr.select(expr.index_value(keys - key) > 0, score, -math.inf)
            code.emit(tirx.BufferStore(scores, code.value(score, 1), at))
