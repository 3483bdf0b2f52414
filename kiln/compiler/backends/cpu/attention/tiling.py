"""Which attentions the CPU fuses, and their tiles, blocks and scratch memory.

Queries are packed into panels, and so lie along the lanes. Both products then read keys and values where they
are, and the softmax never sums across lanes. With keys along the lanes, every head's would be packed first.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from kiln.compiler.backends.cpu.kernel import CACHE_LINE, Kernel, offsets_in_scratch
from kiln.compiler.backends.cpu.machine import machine_of
from kiln.compiler.backends.cpu.matmul.panels import TALLEST_TILE, step_cycles, tile_of
from kiln.compiler.backends.cpu.matmul.products import Product
from kiln.compiler.backends.cpu.tasks import Split, even_block, tasks_for_all_threads
from kiln.compiler.fusion.attention.key_window import key_window, with_one_window_test
from kiln.compiler.fusion.fused import Fused
from kiln.compiler.fusion.tuning import Tuning
from kiln.compiler.ir import dims, expr
from kiln.compiler.ir.dims import Axis, Dim, Shape
from kiln.compiler.ir.expr import Call, Expr, Index, Total
from kiln.compiler.ir.program import Attention, axes_of
from kiln.compiler.ir.stages import AttentionCore, Stage

SHARED_AREAS = 4  # of a kernel's `scratch_offsets`, those that serve all of a task's panels
WIDEST_PANEL = 4  # in vectors
# Every tile's height divides this, or nearly.
KEYS_IN_A_STEP = 24
# Their scores stay in L1, and the sums that each block reloads are 2% of its work.
KEYS_IN_A_BLOCK = 96


def accepts_attention(op: Attention, tuning: Tuning) -> bool:
    """Queries that cannot fill half a vector have few scores, and are faster as separate products,
    unless those would visit keys that they cannot see."""
    has_window = key_window(op.score, axes_of(op.score_shape)[-1], op.hidden) is not None
    return has_window or _fills_vectors(dims.interval(op.output.shape[-2])[1], tuning)


def _fills_vectors(queries: int, tuning: Tuning) -> bool:
    return 2 * queries > machine_of(tuning).lanes


def packed_terms(score: Expr, query: Axis, key: Axis) -> list[Expr]:
    """The parts of a score, such as a bias, that must be transposed to have queries along their lanes."""

    def is_direct(node: Expr) -> bool:
        """Whether it can be computed for a vector of queries, even for some past the last."""
        if query not in node.variables:
            return True
        if isinstance(node, Index):
            return dims.stride_of(node.dim, query) is not None
        return isinstance(node, Call) and (node.op not in ("div", "rem") or node.dtype in expr.FLOATS)

    def has_total(node: Expr) -> bool:
        return Total("float32") in expr.walk(node)

    def parts(term: Expr) -> list[Expr]:
        """What is the same for every key is transposed once, and not for each block of them."""
        if all(map(is_direct, expr.walk(term))):
            return []
        if key in term.variables and isinstance(term, Call) and is_direct(term):
            inner = [part for each in term.operands for part in parts(each)]
            return [term] if any(key in part.variables for part in inner) else inner
        return [term]

    operands = (each for node in expr.walk(score) if has_total(node) for each in node.operands)
    return list(dict.fromkeys(part for each in operands if not has_total(each) for part in parts(each)))


def packed_dtype(term: Expr) -> str:
    return "float32" if term.dtype == "bool" else term.dtype


@dataclass(frozen=True)
class AttentionKernel(Kernel):
    widths: tuple[int, ...]  # of the panels that have code, in vectors, widest first
    key_block: int
    few_queries: int  # a panel with no more than this takes the schedule of `few_queries.py`

    @property
    def stage(self) -> Stage:
        return self.stages[0]

    @property
    def core(self) -> AttentionCore:
        assert isinstance(self.stage.core, AttentionCore)
        return self.stage.core

    @property
    def panel_width(self) -> int:
        return self.split.tile_rows

    @property
    def copy_pitches(self) -> tuple[Dim, Dim]:
        """For a block of keys and one of values: the length of a row in its float32 copy, or 0 if it has
        none.

        The sum walks down the values' rows, which collide in L1 where they lie far apart, so several panels
        repay a copy. A row is an odd number of cache lines, so that the rows spread over every set.
        """
        line, core = CACHE_LINE // 4, self.core
        is_copied = core.key.dtype != "float32", core.value.dtype != "float32" or self.split.usual_tiles > 1
        keys, values = (
            (dims.ceil_div(width, line) // 2 * 2 + 1) * line
            for width in (core.extents[1], self.stage.shape[-1])
        )
        return keys * is_copied[0], values * is_copied[1]

    @cached_property
    def score(self) -> Expr:
        return with_one_window_test(self.core.score, self._key_axis, self.core.hidden)

    @cached_property
    def terms(self) -> list[Expr]:
        return packed_terms(self.score, self.stage.axes[-2], self._key_axis)

    @property
    def _key_axis(self) -> Axis:
        return axes_of(self.core.extents, "r")[0]

    @property
    def scratch_offsets(self) -> Shape:
        """Where these start: copied keys and values, a square to transpose and the scores; then the first
        panel's queries, sums, peaks, totals and terms; and their end. Tiles and squares overrun their last
        rows."""
        lanes, spare = self.machine.lanes, max(self.machine.lanes, TALLEST_TILE)
        heights = (self.key_block + spare, self.core.extents[1] + spare, self.stage.shape[-1] + spare, 1, 1)
        row_bytes = [4 * height for height in heights]
        row_bytes += [np.dtype(packed_dtype(term)).itemsize * (self.key_block + spare) for term in self.terms]
        copies = (4 * self.key_block * pitch for pitch in self.copy_pitches)
        panels = (each * self.panel_width for each in row_bytes)
        return offsets_in_scratch([*copies, 8 * lanes * lanes, *panels])

    @property
    def panel_bytes(self) -> Dim:
        """The scratch memory that each of a task's panels has to itself."""
        return self.scratch_offsets[-1] - self.scratch_offsets[SHARED_AREAS]

    @property
    def scratch_bytes(self) -> Dim:
        return self.scratch_offsets[SHARED_AREAS] + self.split.block_tiles * self.panel_bytes


@dataclass(frozen=True)
class RowAttentionKernel(Kernel):
    @property
    def scratch_offsets(self) -> Shape:
        """Where one query's scores start, and their end."""
        return CACHE_LINE, CACHE_LINE + 4 * self.stages[0].extents[0]


def attention_kernel(fused: Fused, tuning: Tuning) -> Kernel:
    (stage,), machine = fused.stages, machine_of(tuning)
    queries = stage.shape[-2]
    if not _fills_vectors(
        tuning.expect(queries) if tuning.is_decoding else dims.interval(queries)[1], tuning
    ):
        split = Split(stage.shape[:-1], 1, 1)
        return RowAttentionKernel(fused.stages, fused.parameters, fused.symbols, split, machine)
    widest = _panel_vectors(stage, tuning)
    width = widest * machine.lanes
    few = max(machine.lanes // 5, 1)  # measured: from here on, idle lanes cost less than summing across them
    if isinstance(queries, int):
        few *= 0 < queries % width <= few
        widths = {widest, -(-queries // machine.lanes) % widest or widest}
    else:
        widths = set(range(1, widest + 1))
    steps = max(round(KEYS_IN_A_BLOCK * tuning.variant.run_scale / KEYS_IN_A_STEP), 1)
    return AttentionKernel(
        fused.stages,
        fused.parameters,
        fused.symbols,
        Split(stage.shape[:-1], width, _panels_in_a_task(stage, width, tuning)).tuned(tuning),
        machine,
        tuple(sorted(widths, reverse=True)),
        steps * KEYS_IN_A_STEP,
        few,
    )


def _panels_in_a_task(stage: Stage, width: int, tuning: Tuning) -> Dim:
    heads, panels = dims.product(stage.shape[:-2]), dims.named(dims.ceil_div(stage.shape[-2], width))
    # They share each reading of a block of keys, while their queries and sums wait in L2.
    state = 4 * width * tuning.expect(stage.extents[1] + stage.shape[-1] + KEYS_IN_A_STEP)
    most = int(machine_of(tuning).l2_bytes / 2 * tuning.variant.block_scale) // state
    return even_block(panels, dims.minimum(most, dims.named(heads * panels // tasks_for_all_threads(tuning))))


def _panel_vectors(stage: Stage, tuning: Tuning) -> int:
    """The width with which the threads finish soonest."""
    machine, queries = machine_of(tuning), stage.shape[-2]
    heads = tuning.expect(dims.product(stage.shape[:-2]))
    most = min(-(-dims.interval(queries)[1] // machine.lanes), WIDEST_PANEL)
    vectors = max(-(-tuning.expect(queries) // machine.lanes), most)  # longer calls must be served too

    def cycles(width: int) -> float:
        """For one key and one step of a product."""
        rows = tile_of(width, machine, Product()).rows
        return step_cycles(rows, width) / rows

    def cost(width: int) -> float:
        whole, rest = divmod(vectors, width)
        total = heads * (whole * cycles(width) + (cycles(rest) if rest else 0))
        return max(total / tuning.threads, cycles(width))

    ranked = sorted(range(most, 0, -1), key=cost)
    return ranked[tuning.variant.tile % len(ranked)]
