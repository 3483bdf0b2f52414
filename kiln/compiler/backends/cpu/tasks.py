"""Divides a kernel's work into tasks for the thread pool, and into blocks for the caches.

Caches bound a block when it is compiled. Its size within those bounds is a formula in a call's sizes and
threads, which the host evaluates, so one kernel suits any number of cores.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from kiln.compiler.backends.cpu.machine import machine_of
from kiln.compiler.backends.cpu.matmul.panels import PanelContraction, panel_count
from kiln.compiler.fusion.tuning import Tuning
from kiln.compiler.ir import dims
from kiln.compiler.ir.dims import Dim, Shape, named
from kiln.compiler.ir.program import THREADS
from kiln.compiler.ir.stages import Bundles, Stage, work

# Several tasks for each thread let the others take over from one that the system has paused.
TASKS_FOR_A_THREAD = 8
# Vector instructions, about two microseconds' worth: claiming a smaller task costs too large a share.
LEAST_WORK_IN_A_TASK = 4096
# However wide a fused kernel's rows are, this many tiles share each reading of a panel.
FEWEST_TILES_IN_A_GROUP = 4
# Rows are cut along enough axes for this many tasks, if there is the work for them.
MOST_TASKS = 128 * TASKS_FOR_A_THREAD
# Their partial sums wait in L2.
MOST_PANELS_IN_RUNS = 8


@dataclass(frozen=True)
class Split:
    """A task is one index of rows[:-1], one block of rows[-1], and one block of a contraction's panels."""

    rows: Shape
    tile_rows: int  # rows are divided into whole tiles of at most this height
    block_tiles: Dim
    block_panels: Dim | None = None  # None: every panel
    panels: Dim = 1
    depth_block: int | None = None  # the sum proceeds in runs of about this length; None: in one
    usual_tiles: int = 1  # in a task, at the sizes and threads that are tuned for

    @property
    def tiles(self) -> Dim:
        return dims.ceil_div(self.rows[-1], self.tile_rows)

    @cached_property
    def grid(self) -> Shape:
        panel_blocks = _blocks(self.panels, self.block_panels) if self.block_panels else 1
        return (*self.rows[:-1], _blocks(self.tiles, self.block_tiles), panel_blocks)

    @property
    def block_rows(self) -> Dim:
        return self.block_tiles * self.tile_rows

    @property
    def chosen_by_host(self) -> list[dims.Named]:
        sizes = (self.block_tiles, self.block_panels or 1, *self.grid[-2:])
        atoms = (atom for size in sizes for atom in dims.atoms_in(size))
        return list(dict.fromkeys(atom for atom in atoms if isinstance(atom, dims.Named)))

    def tuned(self, tuning: Tuning) -> Split:
        block = dims.evaluate(self.block_tiles, {**tuning.usual, THREADS: tuning.threads})
        return replace(self, usual_tiles=min(block, tuning.expect(self.tiles)))


def tasks_for_all_threads(tuning: Tuning) -> Dim:
    return max(int(TASKS_FOR_A_THREAD * tuning.variant.task_scale), 1) * THREADS.dim


def split_work(stages: Sequence[Stage], rows: Shape, tuning: Tuning) -> Split:
    worthwhile = named(work(stages) // (machine_of(tuning).lanes * LEAST_WORK_IN_A_TASK))
    wanted = _least(worthwhile, tasks_for_all_threads(tuning))
    most = min(tuning.expect(worthwhile), MOST_TASKS)
    if stages[0].bundles:
        return _split_bundles(stages[0], stages[0].bundles, wanted, tuning)
    if len(stages) > 1:
        split = _split_group(stages, rows, wanted, most, tuning)
    elif isinstance(stages[0].core, PanelContraction):
        split = _split_contraction(stages[0], stages[0].core, wanted, tuning)
    else:
        split = _split_loops(stages[0], wanted, most, tuning)
    return split.tuned(tuning)


def even_block(count: Dim, largest: Dim, multiple: Dim = 1) -> Dim:
    """The block size, up to `largest`, that cuts `count` most evenly into a multiple of `multiple` blocks."""
    blocks = _over(count, named(largest))
    return _over(count, _over(blocks, multiple) * multiple)


def _over(count: Dim, parts: Dim) -> Dim:
    """Rounded up, and at least 1."""
    return named(dims.ceil_div(named(count), named(parts)))


def _least(first: Dim, second: Dim) -> Dim:
    return named(dims.minimum(first, second))


def _blocks(count: Dim, block: Dim) -> Dim:
    """There are none of an empty axis."""
    return (
        dims.ceil_div(count, block)
        if isinstance(block, int)
        else _over(count, block) * dims.minimum(count, 1)
    )


def _split_loops(stage: Stage, wanted: Dim, most: int, tuning: Tuning) -> Split:
    splittable = len(stage.shape) - (stage.unrolled + 1 if stage.unrolled else 0)
    if stage.window and len(stage.shape) > 2:
        splittable -= 2  # a whole row of pixels is one piece of code
    length = 1
    while length < splittable and tuning.expect(dims.product(stage.shape[:length])) < most:
        length += 1
    rows = stage.shape[:length]
    # Along the last axis, whole vectors and whole cache lines.
    step = 4 * machine_of(tuning).lanes if length == len(stage.shape) else 1
    return Split(rows, 1, step * _over(_over(rows[-1], step), _over(wanted, dims.product(rows[:-1]))))


def _split_group(stages: Sequence[Stage], rows: Shape, wanted: Dim, most: int, tuning: Tuning) -> Split:
    machine = machine_of(tuning)
    heights = [stage.core.tile.rows for stage in stages if isinstance(stage.core, PanelContraction)]
    height = min(heights, default=1)
    total_bytes = 4 * sum(tuning.expect(stage.output.size) for stage in stages)
    room = machine.l2_bytes // 4 if heights else machine.l1_bytes // 2
    while not heights and len(rows) > 1 and isinstance(rows[-1], int):
        if tuning.expect(dims.product(rows[:-1])) < max(most, total_bytes // room):
            break
        rows = rows[:-1]
    fitting = room // max(total_bytes // tuning.expect(dims.product(rows)) * height, 1)
    fitting = max(fitting, FEWEST_TILES_IN_A_GROUP if heights else 1)
    rows_are_lanes = not heights and any(stage.shape == rows and stage.core is None for stage in stages)
    step = machine.lanes if rows_are_lanes and fitting > machine.lanes else 1
    steps = _over(rows[-1], height * step)
    largest = _least(-(-fitting // step), _over(steps, _over(wanted, dims.product(rows[:-1]))))
    return Split(rows, height, step * even_block(steps, largest))


def _cache_block(core: PanelContraction, tiles: int, tuning: Tuning) -> tuple[int, int]:
    """The length of a run of the sum, and how many tiles of rows of that length fit in L2."""
    room, tile, depth = machine_of(tuning).l2_bytes, core.tile, tuning.expect(dims.product(core.extents))
    # Each run reloads the sums, so a panel of a few times L1's size is better streamed from L2.
    longest = int(room / 8 / (4 * tile.columns) * tuning.variant.run_scale)
    run = tuning.expect(even_block(depth, longest)) if tiles > 1 else depth
    return run, max(int(room * 3 / 4 / (4 * run * tile.rows) * tuning.variant.block_scale), 1)


def _split_bundles(stage: Stage, bundles: Bundles, wanted: Dim, tuning: Tuning) -> Split:
    """A task takes a whole bundle, a block of rows at a time. All threads share each, as it may be huge."""
    core, panels = stage.core, panel_count(stage)
    assert isinstance(core, PanelContraction)
    depth, height = tuning.expect(dims.product(core.extents)), core.tile.rows
    usual_tiles = tuning.expect(_over(_over(bundles.rows, bundles.count), height))
    run, fitting = _cache_block(core, usual_tiles, tuning)
    height, fitting = (1, 1) if bundles.are_single_rows else (height, fitting)
    chosen = _least(bundles.count, bundles.rows)
    block_panels = _over(panels, named(dims.maximum(_over(wanted, chosen), _least(THREADS.dim, wanted))))
    if run < depth:
        block_panels = even_block(panels, _least(block_panels, MOST_PANELS_IN_RUNS))
    rows, depth_block = (bundles.count, fitting * height), run if run < depth else None
    return Split(rows, height, fitting, block_panels, panels, depth_block, min(usual_tiles, fitting))


def _split_contraction(stage: Stage, core: PanelContraction, wanted: Dim, tuning: Tuning) -> Split:
    """A block of rows stays in L2 while runs of the panels stream past it."""
    tile = core.tile
    rows = stage.shape[: core.row_axis + 1]
    outer, tiles, panels = named(dims.product(rows[:-1])), _over(rows[-1], tile.rows), panel_count(stage)
    depth = tuning.expect(dims.product(core.extents))
    run, fitting = _cache_block(core, tuning.expect(tiles), tuning)
    threads, wanted = _least(THREADS.dim, wanted), _over(wanted, outer)
    if tuning.expect(tiles) * tile.rows > tuning.expect(panels) * tile.columns:
        # More rows than columns: the activations are the larger operand, so each task reads its own.
        # It also widens any narrow weights for itself, which more rows repay.
        block_tiles = even_block(
            tiles, _least(fitting // (2 if core.is_narrow else 4), _over(tiles, wanted)), threads
        )
    else:
        # Rows are cut only if the panels cannot give half of the tasks.
        block_tiles = even_block(tiles, _least(fitting, _over(tiles, _over(wanted, 2 * panels))))
    row_blocks = _over(tiles, block_tiles)
    block_panels = _over(panels, _over(wanted, row_blocks))
    if run < depth:
        block_panels = _least(block_panels, MOST_PANELS_IN_RUNS)
    if_only_panels_are_cut = named(threads * (2 - row_blocks * outer))
    block_panels = even_block(panels, block_panels, if_only_panels_are_cut)
    return Split(rows, tile.rows, block_tiles, block_panels, panels, run if run < depth else None)
