"""The schedule of attention: each query block takes one block of keys at a time, with an online softmax.

The scores never leave registers. This follows FlashAttention-2 (Dao, 2023): warps divide the queries.
"""

from __future__ import annotations

import itertools
import math
from functools import partial

from tvm import tirx

from kiln.compiler.backends.cuda.architecture import WARP
from kiln.compiler.backends.cuda.attention.tiling import PIPELINE_DEPTH, QUERIES, WARPS, FlashAttention
from kiln.compiler.backends.cuda.emitter import DeviceEmitter
from kiln.compiler.backends.cuda.instructions import FRAGMENT_COLUMNS, FRAGMENT_ROWS, ROW_BYTES, ROW_CHUNKS
from kiln.compiler.backends.cuda.matmul.epilogue import write_epilogue
from kiln.compiler.backends.cuda.matmul.slabs import copy_slab, pipeline, thread_chunk, thread_rows
from kiln.compiler.backends.cuda.matmul.tiling import sums_pitch
from kiln.compiler.backends.tir import operations
from kiln.compiler.backends.tir.builder import Span, Tir, int64
from kiln.compiler.backends.tir.results import Point, with_total
from kiln.compiler.backends.tir.visible_keys import visible_keys
from kiln.compiler.ir import dims, expr
from kiln.compiler.ir.dims import Axis, Dim
from kiln.compiler.ir.expr import Expr
from kiln.compiler.ir.program import axes_of
from kiln.compiler.ir.stages import Stage


def attention_grid(stage: Stage) -> dict[Axis, Dim]:
    *outer, row_axis, _ = stage.axes
    return {axis: axis.extent for axis in outer} | {row_axis: dims.ceil_div(row_axis.extent, QUERIES)}


class AttentionWriter:
    def __init__(self, code: DeviceEmitter, stage: Stage, core: FlashAttention, point: Point) -> None:
        """`point` is the block's place in `attention_grid`."""
        self.code, self.stage, self.core, self.tile, self.point = code, stage, core, core.tile, point
        self.row_axis, self.column_axis = stage.axes[-2:]
        self.key_axis, self.depth_axis = axes_of(core.extents, "r")
        self.top = point.pop(self.row_axis) * QUERIES
        self.warp_top = code.name(code.thread // WARP, WARPS) * FRAGMENT_ROWS
        self.chunk = thread_chunk(code)
        self.results = code.zeros("float32", FRAGMENT_ROWS * self.tile.width // WARP)
        self.peaks, self.totals = code.local("float32", 2), code.zeros("float32", 2)
        self.keys = self._visible_keys()

    def _visible_keys(self) -> Span:
        """Those of the block's queries, of which each lane takes a few."""
        code, share = self.code, QUERIES // WARP
        first = self.top + code.name(code.thread % WARP, WARP) * share
        queries = Span(first, dims.clamp(self.row_axis.extent - first, 0, share))
        return visible_keys(code, self.stage, self.point, queries, partial(code.across_warp, dtype="int64"))

    def write(self) -> None:
        code, core, tile, keys = self.code, self.core, self.tile, self.keys.count
        for row in range(2):
            code.emit(tirx.BufferStore(self.peaks, operations.constant(-math.inf, "float32"), [int64(row)]))
        self._copy(
            0,
            core.query,
            self.row_axis,
            Span(self.top, QUERIES),
            self.row_axis.extent,
            self.depth_axis,
            tile.depth,
        )
        pipeline(code, dims.ceil_div(keys, tile.keys), PIPELINE_DEPTH, self._fetch, self._attend)

        fragments, pitch = tile.width // FRAGMENT_COLUMNS, sums_pitch(tile.width)
        results, peaks, totals = map(code.pointer, (self.results, self.peaks, self.totals))
        hidden = operations.constant(math.nan if core.hidden is None else core.hidden, "float32")
        zeroes_nan = tirx.Or(
            tirx.const(core.zeroes_nan, "bool"), tirx.EQ(code.integer(self.key_axis.extent), int64(0))
        )
        code.call(f"kiln::normalize<{fragments}>", results, peaks, totals, hidden, zeroes_nan)
        code.call(
            f"kiln::store_accumulators<1, {fragments}, {pitch}>",
            results,
            code.int32(4 * self.warp_top * pitch),
        )
        place = {self.row_axis: (self.top, QUERIES), self.column_axis: (0, tile.width)}
        write_epilogue(code, self.stage, self.point, place, "float32")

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

    def _fetch(self, step: Dim, slot: Dim) -> None:
        core, tile = self.core, self.tile
        keys, first = tile.query_bytes + slot * tile.slot_bytes, self.keys.start
        rows = self.key_axis, Span(first + step * tile.keys, tile.keys), first + self.keys.count
        self._copy(keys, core.key, *rows, self.depth_axis, tile.depth)
        self._copy(keys + tile.key_bytes, core.value, *rows, self.column_axis, tile.width)

    def _attend(self, step: Dim, slot: Dim) -> None:
        code, tile = self.code, self.tile
        keys, instruction = tile.query_bytes + slot * tile.slot_bytes, code.instance(tile.instruction.name)
        scores = code.zeros("float32", FRAGMENT_ROWS * tile.keys // WARP)
        fragments, chunks = tile.keys // FRAGMENT_COLUMNS, tile.depth // tile.instruction.chunk
        for slab in range(tile.slabs(tile.depth)):
            name = f"kiln::multiply_slab<1, {fragments}, {min(chunks - slab * ROW_CHUNKS, ROW_CHUNKS)}>"
            left, right = (slab * QUERIES + self.warp_top) * ROW_BYTES, keys + slab * tile.keys * ROW_BYTES
            code.call(name, instruction, code.pointer(scores), code.int32(left), code.int32(right))
        self._score(scores, self.keys.start + step * tile.keys)
        sizes = f"{fragments}, {tile.width // FRAGMENT_COLUMNS}"
        weights, results, peaks, totals = map(code.pointer, (scores, self.results, self.peaks, self.totals))
        code.call(f"kiln::online_softmax<{sizes}>", weights, results, peaks, totals)
        code.call(f"kiln::blend<{sizes}>", instruction, results, weights, code.int32(keys + tile.key_bytes))

    def _score(self, scores: Tir, first_key: Dim) -> None:
        """Scales and masks each dot product. A key past the end scores minus infinity."""
        code, queries, keys = self.code, self.row_axis.extent, self.key_axis.extent
        row = self.top + self.warp_top + code.name(code.thread % WARP // 4, 8)
        rows = [code.name(dims.minimum(row + below, queries - 1), queries) for below in (0, 8)]
        first_key = first_key + 2 * code.name(code.thread % 4, 4)
        places = itertools.product(range(0, self.tile.keys, FRAGMENT_COLUMNS), rows, range(2))
        for position, (fragment, row, nth) in enumerate(places):
            key, at = first_key + fragment + nth, [int64(position)]
            # Clamped, not branched around, so that all the mask's loads can be in flight together.
            point = self.point | {self.row_axis: row, self.key_axis: dims.minimum(key, keys - 1)}
            product = code.hold(tirx.BufferLoad(scores, at), "float32", 1)
            score = with_total(expr.substitute(self.core.score, point), product)
            if not dims.at_most(key, keys - 1):
                score = expr.select(expr.index_value(keys - key) > 0, score, -math.inf)
            code.emit(tirx.BufferStore(scores, code.value(score, 1), at))
