"""Walks a forest with no branch that depends on a comparison.

- A sweep takes a panel of rows, in vectors, past a tree's splits in order. The rows that stand at a split
  move on. It needs no gather, which is slow on most processors, and takes a small tree whole.
- Several walks in step take the rest, so that their loads overlap. They are neighbouring rows in one tree, or
  neighbouring trees where rows are few.

Votes are counted in the order of the trees, so a row's result does not depend on its batch.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial, reduce

import numpy as np
from tvm import tirx

from kiln.compiler.backends.cpu.emitter import CpuEmitter
from kiln.compiler.backends.cpu.forests.tiling import ForestKernel
from kiln.compiler.backends.cpu.instructions import prefetch
from kiln.compiler.backends.cpu.kernel import CACHE_LINE
from kiln.compiler.backends.cpu.sweeps import sweep
from kiln.compiler.backends.tir.builder import Span, Tir, int64, nth_block, run, splat, vector_type
from kiln.compiler.backends.tir.emitter import lane_axis
from kiln.compiler.backends.tir.forests import ForestTables, wide
from kiln.compiler.backends.tir.results import finish
from kiln.compiler.fusion.buffers import flat_buffer
from kiln.compiler.ir import dims, expr
from kiln.compiler.ir.dims import Dim
from kiln.compiler.ir.forest import SplitField, TreeField
from kiln.compiler.ir.program import axes_of, neutral

# Measured on a Zen 5: one step of a row's walk costs as much as sweeping a vector past this many splits.
SPLITS_FOR_A_STEP = 3
# Few rows go further down, however deep the tree.
MOST_LIKELY_STEPS = 16
# For each lane, the splits that are swept at the top of a large tree. Each further level costs twice as much.
SWEPT_AT_THE_TOP = 4
# Of a forest that overflows L2, so many cache lines of each tree are prefetched for each row of a task.
LINES_FOR_A_ROW = 4
# Fewer rows leave too much of a panel empty.
FEWEST_ROWS_TO_SWEEP = 10
# Their links fit x86's registers. The number of rows divides a panel.
TREES_IN_STEP, ROWS_IN_STEP = 10, 8


class ForestWriter:
    def __init__(self, code: CpuEmitter, kernel: ForestKernel, block: Dim, addresses: Sequence[Tir]) -> None:
        self.code, self.kernel, self.core, self.stage = code, kernel, kernel.core, kernel.stages[0]
        self.tables, self.dtype = ForestTables(code, self.core), self.core.splits.dtype
        self.height, (self.columns,), self.targets = (
            kernel.split.tile_rows,
            self.core.extents,
            self.stage.shape[1],
        )
        rows = nth_block(block, kernel.split.block_rows, self.stage.shape[0])
        self.rows = Span(rows.start, code.name(rows.count, kernel.split.block_rows + 1))
        self.keys = flat_buffer(dims.LARGEST_SIZE, self.dtype)
        self.totals = flat_buffer(dims.LARGEST_SIZE, self.core.votes.dtype)
        code.declare(self.keys, addresses[0])
        code.declare(self.totals, addresses[1])
        self.links = code.array_at(addresses[2], self.dtype)

    def write(self) -> None:
        code, nothing = self.code, neutral(self.core.reducer, self.totals.dtype)
        for position, lanes in sweep(code, Span(0, self.rows.count * self.targets)):
            code.store(self.totals, position, code.value(nothing, lanes), lanes)
        if dims.at_most(self.stage.shape[0], FEWEST_ROWS_TO_SWEEP - 1):
            self._row_by_row()
        else:
            code.branch(self.rows.count - FEWEST_ROWS_TO_SWEEP, self._tree_by_tree, self._row_by_row)
        with code.loop(self.rows.count) as row:
            for target, lanes in sweep(code, Span(0, self.targets)):
                point = dict(zip(self.stage.axes, (self.rows.start + row, target), strict=True))
                finish(code, self.stage, dict(point.items()), self.totals[row * self.targets + target], lanes)

    def _row_by_row(self) -> None:
        code, count = self.code, self.core.tree_count
        with code.loop(self.rows.count) as row:
            with code.loop(self.columns) as column:
                code.store(self.keys, column, self._key(row, column, 1), 1)
            with code.loop(count // TREES_IN_STEP) as group:
                self._walk_trees(row, [group * TREES_IN_STEP + nth for nth in range(TREES_IN_STEP)])
            if rest := count % TREES_IN_STEP:
                self._walk_trees(row, range(count - rest, count))

    def _walk_trees(self, row: Dim, trees: Sequence[Dim]) -> None:
        roots = [self.tables.of_tree(tree, TreeField.ROOT) for tree in trees]
        keys = self.code.arrays[self.keys]
        leaves = self.tables.leaves_from(roots, lambda _, column: tirx.BufferLoad(keys, [column]))
        for tree, leaf in zip(trees, leaves, strict=True):
            self._count_votes(row, self._first_target(tree), leaf)

    def _tree_by_tree(self) -> None:
        """Keys lie as [panel, column, row]. Whatever follows the last row takes some path, and is ignored."""
        code, height = self.code, self.height
        panels = dims.ceil_div(self.rows.count, height)
        with code.loop(panels) as panel, code.loop(self.columns) as column:
            for row, lanes in sweep(code, Span(0, nth_block(panel, height, self.rows.count).count)):
                at = (panel * self.columns + column) * height + row
                code.store(self.keys, at, self._key(panel * height + row, column, lanes), lanes)
        with code.loop(self.core.tree_count) as tree:
            if self.kernel.split.block_tiles != 1:
                self._prefetch(tree)
            with code.loop(panels) as panel:
                signs = reduce(tirx.BitwiseAnd, self._sweep(tree, panel))
                sign = tirx.call_llvm_pure_intrin(self.dtype, "llvm.vector.reduce.and", signs)
                rest = code.block(partial(self._walk_rows, panel))
                code.emit(tirx.IfThenElse(tirx.GE(wide(sign), int64(0)), rest, None))
            target = self._first_target(tree)
            with code.loop(self.rows.count) as row:
                self._count_votes(row, target, self._link(row))

    def _prefetch(self, tree: Dim) -> None:
        """Its upper levels, which these rows would else fetch one miss at a time."""
        code, splits = self.code, self.core.splits
        first, count = (
            code.index(wide(self.tables.of_tree(tree, field)), splits.tensor.size)
            for field in (TreeField.FIRST, TreeField.COUNT)
        )
        words = CACHE_LINE // np.dtype(self.dtype).itemsize
        with code.loop(
            dims.minimum(count * len(SplitField) // words, self.rows.count * LINES_FOR_A_ROW)
        ) as line:
            prefetch(code, code.arrays[splits.tensor], splits.index[0] + first + line * words)

    def _walk_rows(self, panel: Dim) -> None:
        """On from where a sweep has left them."""
        code, rows = self.code, nth_block(panel, self.height, self.rows.count)
        with code.loop(dims.ceil_div(rows.count, ROWS_IN_STEP)) as group:
            top = group * ROWS_IN_STEP
            first_key = code.integer(rows.start * self.columns + top)

            def key_in(nth: int, column: Tir) -> Tir:
                at = column * int64(self.height) + first_key + int64(nth)
                return tirx.BufferLoad(code.arrays[self.keys], [at])

            members = [rows.start + top + nth for nth in range(ROWS_IN_STEP)]
            leaves = self.tables.leaves_from(list(map(self._link, members)), key_in)
            for row, leaf in zip(members, leaves, strict=True):
                code.emit(tirx.BufferStore(self.links, tirx.Cast(self.dtype, leaf), [code.integer(row)]))

    def _sweep(self, tree: Dim, panel: Dim) -> list[Tir]:
        """Stores and returns the links at which the panel's rows then stand."""
        code, tables, lanes = self.code, self.tables, self.kernel.lanes
        root, first = (tables.of_tree(tree, field) for field in (TreeField.ROOT, TreeField.FIRST))
        vectors = {row: code.local(vector_type(self.dtype, lanes)) for row in range(0, self.height, lanes)}
        for links in vectors.values():
            code.set(links, splat(root, lanes))
        with code.loop(self._swept_count(tree)) as nth:
            split = code.bind(wide(first) + code.integer(nth * len(SplitField)))
            column, *fields = (tables.of_split(split, field) for field in SplitField)
            here, bound, below, above = (
                splat(each, lanes) for each in (tirx.Cast(self.dtype, split), *fields)
            )
            start = code.bind((wide(column) + code.integer(panel * self.columns)) * int64(self.height))
            for row, links in vectors.items():
                keys = tirx.BufferLoad(code.arrays[self.keys], run(start + int64(row), lanes))
                onward, before = code.bind(tirx.Select(tirx.GT(keys, bound), above, below)), code.get(links)
                code.set(links, tirx.Select(tirx.EQ(before, here), onward, before))
        for row, links in vectors.items():
            at = run(code.integer(panel * self.height + row), lanes)
            code.emit(tirx.BufferStore(self.links, code.get(links), at))
        return [code.get(links) for links in vectors.values()]

    def _swept_count(self, tree: Dim) -> Dim:
        """All of a tree's splits, unless walking below its top costs less."""
        code, lanes, most = self.code, self.kernel.lanes, self.core.splits.tensor.size
        count, depth = (wide(self.tables.of_tree(tree, each)) for each in (TreeField.COUNT, TreeField.DEPTH))
        top = SWEPT_AT_THE_TOP * lanes - 1
        # One more step stands for starting and ending the walks.
        steps = tirx.Min(depth - int64(top.bit_length() - 1), int64(MOST_LIKELY_STEPS))
        limit = int64(top) + tirx.Max(steps, int64(0)) * int64(SPLITS_FOR_A_STEP * lanes)
        return code.index(code.bind(tirx.Select(tirx.LE(count, limit), count, int64(top))), most)

    def _key(self, row: Dim, column: Dim, lanes: int) -> Tir:
        place = {self.stage.axes[0]: self.rows.start + row, axes_of(self.core.extents, "r")[0]: column}
        return self.code.value(expr.substitute(self.core.key, dict(place.items())), lanes)

    def _link(self, row: Dim) -> Tir:
        return self.code.bind(tirx.BufferLoad(self.links, [self.code.integer(row)]))

    def _first_target(self, tree: Dim) -> Dim:
        if self.core.width == self.targets:
            return 0
        return self.code.index(wide(self.tables.of_tree(tree, TreeField.TARGET)), self.targets)

    def _count_votes(self, row: Dim, target: Dim, leaf: Tir) -> None:
        code = self.code
        for vote, lanes in sweep(code, Span(0, self.core.width)):
            first = dims.substitute(vote, {lane_axis(lanes): 0})
            totals, at = (
                code.arrays[self.totals],
                run(code.integer(row * self.targets + target + first), lanes),
            )
            before = code.bind(tirx.BufferLoad(totals, at))
            code.emit(
                tirx.BufferStore(totals, self.tables.with_votes(before, leaf, code.integer(first), lanes), at)
            )
