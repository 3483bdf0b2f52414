"""A kernel: fused stages with their split into tasks, free of any one model's tensors."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import accumulate

import numpy as np

from kiln.compiler.backends.cpu.machine import Machine, machine_of
from kiln.compiler.backends.cpu.matmul.panels import PanelContraction
from kiln.compiler.backends.cpu.tasks import Split, split_work
from kiln.compiler.fusion.fused import Fused
from kiln.compiler.fusion.passes.row_groups import row_width
from kiln.compiler.fusion.tuning import Tuning
from kiln.compiler.ir import dims
from kiln.compiler.ir.dims import Dim, Shape
from kiln.compiler.ir.expr import Load, Tensor

CACHE_LINE = 64
# Fewer row tiles than this widen 16-bit weights as they load them: a copy would cost more than it saves.
FEWEST_TILES_TO_SHARE_WIDENING = 4


@dataclass(frozen=True)
class Kernel(Fused):
    """Called as `kernel(int64 *arguments, int64 task, char *scratch)`, once for each task.

    The arguments are the addresses of `parameters`, then the values of `sizes`. The scratch memory
    starts with the flags of `emitter.Fault`.
    """

    split: Split
    machine: Machine

    @property
    def private(self) -> list[Tensor]:
        """The results that are held in scratch, a block of rows at a time."""
        return [stage.output for stage in self.stages if stage.output not in self.parameters]

    @property
    def sizes(self) -> Shape:
        return tuple(atom.dim for atom in (*self.symbols, *self.split.chosen_by_host))

    @property
    def tasks(self) -> Dim:
        return dims.product(self.split.grid)

    @property
    def scratch_bytes(self) -> Dim:
        return self.scratch_offsets[-1]

    def traffic(self, tuning: Tuning) -> int:
        """Of a stack, no more matrices are read than there are rows."""
        stage = self.stages[0]
        if stage.bundles is None:
            return super().traffic(tuning)
        assert isinstance(stage.core, PanelContraction)
        stack = {load.tensor for load in stage.core.packed}
        share = min(tuning.expect(stage.bundles.rows) / stage.bundles.matrices, 1)
        sizes = {each: tuning.expect(each.size) * np.dtype(each.dtype).itemsize for each in self.parameters}
        return int(sum(size * share if each in stack else size for each, size in sizes.items()))

    def row_bytes(self, tensor: Tensor) -> Dim:
        width = row_width(tensor, self.split.rows)
        assert width is not None
        return width * np.dtype(tensor.dtype).itemsize

    def widened_bytes(self, core: PanelContraction) -> int:
        """The room for a narrow panel that is widened once for all row tiles, or 0 if none is."""
        split, size = self.split, 4 * dims.product(core.extents) * core.tile.columns
        is_shared = split.usual_tiles >= FEWEST_TILES_TO_SHARE_WIDENING
        if not (core.is_narrow and is_shared and isinstance(size, int)):
            return 0
        return size if split.depth_block or size <= self.machine.l2_bytes // 4 else 0

    @property
    def scratch_offsets(self) -> Shape:
        """Where each private tensor starts; then the partial sums, zeros, a widened panel, and the end."""
        split = self.split
        cores = [stage.core for stage in self.stages if isinstance(stage.core, PanelContraction)]
        sizes = [self.row_bytes(tensor) * split.block_rows for tensor in self.private]
        parked_columns = (split.block_panels or 0) * cores[0].tile.columns if split.depth_block else 0
        zeros = sum(core.extents[1] for core in cores if not isinstance(core.left, Load))
        widened = max(map(self.widened_bytes, cores), default=0)
        return offsets_in_scratch([*sizes, 4 * split.block_rows * parked_columns, 4 * zeros, widened])


def offsets_in_scratch(sizes: list[Dim]) -> Shape:
    """Where areas of these bytes start, in whole cache lines after that of the fault flags, and their end."""
    rounded = (dims.ceil_div(size, CACHE_LINE) * CACHE_LINE for size in sizes)
    return tuple(accumulate(rounded, initial=CACHE_LINE))


def cpu_kernel(fused: Fused, rows: Shape, tuning: Tuning) -> Kernel:
    split = split_work(fused.stages, rows, tuning)
    return Kernel(fused.stages, fused.parameters, fused.symbols, split, machine_of(tuning))
