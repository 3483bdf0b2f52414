"""Divides a kernel's work into tasks for the thread pool, and into blocks for the caches."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from kiln.compiler.backends.cpu.machine import machine_of
from kiln.compiler.backends.cpu.matmul.panels import PanelContraction, panel_count
from kiln.compiler.fusion.tuning import Tuning
from kiln.compiler.ir import dims
from kiln.compiler.ir.dims import Dim, Shape
from kiln.compiler.ir.stages import Stage, work

# Several tasks for each thread let the others take over from one that the system has paused.
TASKS_FOR_A_THREAD = 8
# Vector instructions, about two microseconds' worth: claiming a smaller task costs too large a share.
LEAST_WORK_IN_A_TASK = 4096
# However wide a fused kernel's rows are, this many tiles share each reading of a panel.
FEWEST_TILES_IN_A_GROUP = 4


@dataclass(frozen=True)
class Split:
    """A task is one index of rows[:-1], one block of rows[-1], and one block of a contraction's panels."""

    rows: Shape
    tile_rows: int  # rows are divided into whole tiles of at most this height
    block_tiles: int
    block_panels: int | None = None  # None: every panel
    panels: Dim = 1
    depth_block: int | None = None  # the sum proceeds in runs of about this length; None: in one
    usual_tiles: int = 1

    @property
    def tiles(self) -> Dim:
        return dims.ceil_div(self.rows[-1], self.tile_rows)

    @property
    def grid(self) -> Shape:
        panel_blocks = dims.ceil_div(self.panels, self.block_panels) if self.block_panels else 1
        return (*self.rows[:-1], dims.ceil_div(self.tiles, self.block_tiles), panel_blocks)

    @property
    def block_rows(self) -> int:
        return self.block_tiles * self.tile_rows


def split_work(stages: Sequence[Stage], rows: Shape, tuning: Tuning) -> Split:
    wanted = tuning.expect(work(stages)) // (machine_of(tuning).lanes * LEAST_WORK_IN_A_TASK)
    wanted = max(min(wanted, int(TASKS_FOR_A_THREAD * tuning.threads * tuning.variant.task_scale)), 1)
    if len(stages) > 1:
        split = _split_group(stages, rows, wanted, tuning)
    elif isinstance(stages[0].core, PanelContraction):
        split = _split_contraction(stages[0], stages[0].core, wanted, tuning)
    else:
        split = _split_loops(stages[0], wanted, tuning)
    return replace(split, usual_tiles=tuning.expect(split.tiles))


def even_block(count: int, largest: int, multiple: int = 1) -> int:
    """The block size, up to `largest`, that cuts `count` most evenly into a multiple of `multiple` blocks."""
    blocks = -(-count // max(largest, 1))
    return -(-count // (-(-blocks // multiple) * multiple))


def _split_loops(stage: Stage, wanted: int, tuning: Tuning) -> Split:
    splittable = len(stage.shape) - (stage.unrolled + 1 if stage.unrolled else 0)
    if stage.window and len(stage.shape) > 2:
        splittable -= 2  # a whole row of pixels is one piece of code
    length = 1
    while length < splittable and tuning.expect(dims.product(stage.shape[:length])) < wanted:
        length += 1
    rows = stage.shape[:length]
    outer, count = tuning.expect(dims.product(rows[:-1])), tuning.expect(rows[-1])
    block = -(-count // -(-wanted // outer))
    if isinstance(rows[-1], dims.Term):
        # A usual size of 1 must not leave a large call with a task for every element.
        row_work = tuning.expect(work([stage])) // (outer * count)
        block = max(block, machine_of(tuning).lanes * LEAST_WORK_IN_A_TASK // max(row_work, 1))
    if length == len(stage.shape):
        step = 4 * machine_of(tuning).lanes  # whole vectors and whole cache lines
        block = -(-block // step) * step
    return Split(rows, 1, block)


def _split_group(stages: Sequence[Stage], rows: Shape, wanted: int, tuning: Tuning) -> Split:
    heights = [stage.core.tile.rows for stage in stages if isinstance(stage.core, PanelContraction)]
    height = min(heights, default=1)
    total_bytes = 4 * sum(tuning.expect(stage.output.size) for stage in stages)
    room = machine_of(tuning).l2_bytes // 4 if heights else machine_of(tuning).l1_bytes // 2
    while not heights and len(rows) > 1 and isinstance(rows[-1], int):
        if tuning.expect(dims.product(rows[:-1])) < max(wanted, total_bytes // room):
            break
        rows = rows[:-1]
    outer, tiles = tuning.expect(dims.product(rows[:-1])), -(-tuning.expect(rows[-1]) // height)
    fitting = room // max(total_bytes // tuning.expect(dims.product(rows)) * height, 1)
    fitting = max(fitting, FEWEST_TILES_IN_A_GROUP if heights else 1)
    if isinstance(rows[-1], dims.Term) and tiles < 4:
        return Split(rows, height, min(fitting, 4))
    block = even_block(tiles, min(fitting, -(-tiles // -(-wanted // outer))))
    rows_are_lanes = not heights and any(stage.shape == rows and stage.core is None for stage in stages)
    if rows_are_lanes and block > machine_of(tuning).lanes:
        block += -block % machine_of(tuning).lanes  # up to whole vectors
    return Split(rows, height, block)


def _split_contraction(stage: Stage, core: PanelContraction, wanted: int, tuning: Tuning) -> Split:
    """A block of rows stays in L2 while runs of the panels stream past it."""
    machine, tile = machine_of(tuning), core.tile
    rows = stage.shape[: core.row_axis + 1]
    outer, tiles = tuning.expect(dims.product(rows[:-1])), -(-tuning.expect(rows[-1]) // tile.rows)
    panels, depth = tuning.expect(panel_count(stage)), tuning.expect(dims.product(core.extents))
    # Each run reloads the sums, so a panel of a few times L1's size is better streamed from L2.
    longest = int(machine.l2_bytes / 8 / (4 * tile.columns) * tuning.variant.run_scale)
    run = even_block(depth, longest) if tiles > 1 else depth
    fitting = max(int(machine.l2_bytes * 3 / 4 / (4 * run * tile.rows) * tuning.variant.block_scale), 1)
    wanted = -(-wanted // outer)
    if tiles * tile.rows > panels * tile.columns:
        # More rows than columns: the activations are the larger operand, so each task reads its own.
        block_tiles = even_block(tiles, min(fitting // 4, -(-tiles // wanted)), tuning.threads)
    else:
        block_tiles = even_block(tiles, fitting)
    row_blocks = -(-tiles // block_tiles)
    block_panels = -(-panels // -(-wanted // row_blocks))
    if run < depth:
        block_panels = min(block_panels, 8)  # their partial sums wait in L2
    block_panels = even_block(panels, block_panels, tuning.threads if row_blocks * outer == 1 else 1)
    if isinstance(rows[-1], dims.Term) and block_tiles == tiles:
        block_tiles = max(fitting, tiles)
    return Split(rows, tile.rows, block_tiles, block_panels, panel_count(stage), run if run < depth else None)
