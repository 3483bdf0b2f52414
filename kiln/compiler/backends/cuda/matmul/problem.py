"""A product at its usual sizes, as the cost models of both kinds of tile see it."""

from __future__ import annotations

from dataclasses import dataclass

from kiln.compiler.backends.cuda.architecture import Architecture
from kiln.compiler.backends.cuda.instructions import Instruction
from kiln.compiler.fusion.tuning import Variant

# Rough cycles, from published microbenchmarks of Ampere and Hopper. Tuning measures the runners-up.
LAUNCH_CYCLES = 3000  # of one more kernel in a graph
L2_BYTES_IN_A_CYCLE = 40  # for each multiprocessor
SPLITS = (1, 2, 3, 4, 6, 8, 16, 32)


@dataclass(frozen=True)
class GemmProblem:
    siblings: int  # the products that will share its launch
    matrices: int  # of them all
    rows: int
    columns: int
    slabs: int
    instruction: Instruction
    architecture: Architecture

    def blocks(self, tile_rows: int, tile_columns: int, splits: int) -> int:
        return self.matrices * -(-self.rows // tile_rows) * -(-self.columns // tile_columns) * splits

    def adding_cycles(self, splits: int) -> float:
        """What it takes to add up the splits."""
        if splits == 1:
            return 0
        partial_bytes = 2 * 4 * splits * self.matrices * self.rows * self.columns
        bandwidth = L2_BYTES_IN_A_CYCLE * self.architecture.multiprocessors
        return self.siblings * LAUNCH_CYCLES + partial_bytes / bandwidth

    def varied_splits(self, splits: int, variant: Variant) -> int:
        """None of them is left empty."""
        steps = -(-self.slabs // min(max(round(splits / variant.run_scale), 1), self.slabs))
        return -(-self.slabs // steps)
