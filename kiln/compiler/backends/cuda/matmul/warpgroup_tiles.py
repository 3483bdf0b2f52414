"""Picks the tile, the slots and split-K of a product by wgmma, with a model that is fitted to an H100."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import product

from kiln.compiler.backends.cuda.instructions import ROW_BYTES
from kiln.compiler.backends.cuda.matmul.problem import SPLITS, GemmProblem
from kiln.compiler.backends.cuda.matmul.slabs import WGMMA_SLOTS_IN_USE
from kiln.compiler.backends.cuda.wgmma import WARPGROUP, WARPGROUP_ROWS
from kiln.compiler.fusion.tuning import Variant

# Up to here, half or more of a warpgroup's rows would be padding, and mma.sync's short tiles fetch less.
MOST_ROWS_FOR_WARPS = WARPGROUP_ROWS // 2

# In cycles at 1.755 GHz, fitted to every tile's time at 40 shapes in fp16. A slab takes as long in any type.
RESULTS_IN_A_CYCLE = 32  # that a multiprocessor takes one slab further
L2_BYTES_IN_A_CYCLE = 5800  # for the whole GPU
MEMORY_LATENCY = 1450
SHORTEST_STEP = 238
START_CYCLES = 2000  # of a block, until its first slab has come
STORE_CYCLES = 0.21  # for each result
INTERFERENCE = 1 / 8  # the part of the shorter of two overlapping jobs that is not hidden


@dataclass(frozen=True)
class WarpgroupTile:
    """A block's results. Each warpgroup takes 64 whole rows."""

    rows: int
    columns: int

    uses_wgmma = True

    @property
    def threads(self) -> int:
        return self.rows // WARPGROUP_ROWS * WARPGROUP

    @property
    def registers(self) -> int:
        """Its accumulators, and room for each thread's addresses and its epilogue."""
        return self.rows * self.columns + 64 * self.threads

    @property
    def slot_bytes(self) -> int:
        return (self.rows + self.columns) * ROW_BYTES

    def shared_bytes(self, slots: int) -> int:
        return slots * self.slot_bytes


# With their numbers of slots: as many as fit, or few enough for a multiprocessor to hold more blocks.
SLOTS = {
    WarpgroupTile(128, 192): (5,),
    WarpgroupTile(192, 192): (4,),
    WarpgroupTile(256, 128): (4,),
    WarpgroupTile(128, 256): (4,),
    WarpgroupTile(128, 128): (3, 6),
    WarpgroupTile(64, 128): (4,),
    WarpgroupTile(128, 64): (4,),
    WarpgroupTile(64, 64): (4, 6),
    WarpgroupTile(64, 32): (6, 14),
    WarpgroupTile(64, 16): (8, 14),
}


class WarpgroupProblem(GemmProblem):
    def best(self, variant: Variant) -> tuple[WarpgroupTile, int, int]:
        """The tile, the pipeline's depth and the splits."""
        plans = (
            min(product([tile], slots, SPLITS), key=lambda plan: self.cycles(*plan))
            for tile, slots in SLOTS.items()
        )
        tile, slots, splits = sorted(plans, key=lambda plan: self.cycles(*plan))[variant.tile % len(SLOTS)]
        fitting = self.architecture.own_block_shared_bytes // tile.slot_bytes
        slots = max(min(round(slots * variant.block_scale), fitting), WGMMA_SLOTS_IN_USE + 1)
        return tile, slots, self.varied_splits(splits, variant)

    def cycles(self, tile: WarpgroupTile, slots: int, splits: int) -> float:
        multiprocessors, results = self.architecture.multiprocessors, tile.rows * tile.columns
        blocks, steps = self.blocks(tile.rows, tile.columns, splits), -(-self.slabs // splits)
        fetching = tile.slot_bytes * min(blocks, multiprocessors) / L2_BYTES_IN_A_CYCLE
        shorter, longer = sorted((fetching, results / RESULTS_IN_A_CYCLE))
        step = longer + INTERFERENCE * shorter
        busy = steps * step + results * STORE_CYCLES
        lone_step = max(step, SHORTEST_STEP, MEMORY_LATENCY / (slots - WGMMA_SLOTS_IN_USE))
        alone = START_CYCLES + steps * lone_step + results * STORE_CYCLES

        def together(count: int) -> float:
            """Blocks that share a multiprocessor fill each other's gaps."""
            return max(count * busy, alone + (count - 1) * INTERFERENCE * busy) if count else 0

        resident = self.architecture.resident_blocks(tile.shared_bytes(min(slots, steps)), tile.registers)
        rounds, rest = divmod(-(-blocks // multiprocessors), resident)
        return rounds * together(resident) + together(rest) + self.adding_cycles(splits)
