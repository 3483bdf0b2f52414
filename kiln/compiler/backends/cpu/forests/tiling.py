"""How a forest's rows are cut into panels and tasks, and the scratch memory of a task."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from kiln.compiler.backends.cpu.kernel import Kernel, offsets_in_scratch
from kiln.compiler.backends.cpu.machine import Machine, machine_of
from kiln.compiler.backends.cpu.tasks import Split, tasks_for_all_threads
from kiln.compiler.fusion.fused import Fused
from kiln.compiler.fusion.tuning import Tuning
from kiln.compiler.ir import dims
from kiln.compiler.ir.dims import Dim, Shape, named
from kiln.compiler.ir.stages import ForestWalk

# A panel's links stay in registers, and 64 rows of a hundred columns stay in L1.
MOST_VECTORS_IN_A_PANEL, MOST_ROWS_IN_A_PANEL = 8, 64
# Where the trees overflow L2, so many panels share each reading of one.
MOST_PANELS_IN_A_TASK = 16


@dataclass(frozen=True)
class ForestKernel(Kernel):
    @property
    def core(self) -> ForestWalk:
        assert isinstance(self.stages[0].core, ForestWalk)
        return self.stages[0].core

    @property
    def lanes(self) -> int:
        return _lanes(self.core, self.machine)

    @property
    def scratch_offsets(self) -> Shape:
        """Where these start: the rows' keys, their totals, and their links in the current tree."""
        widths = self.core.extents[0], self.stages[0].shape[1], 1
        return offsets_in_scratch(
            [self.split.block_rows * width * _word_bytes(self.core) for width in widths]
        )


def forest_kernel(fused: Fused, tuning: Tuning) -> ForestKernel:
    (stage,), machine = fused.stages, machine_of(tuning)
    core, rows = stage.core, stage.shape[0]
    assert isinstance(core, ForestWalk)
    height = min(MOST_VECTORS_IN_A_PANEL * _lanes(core, machine), MOST_ROWS_IN_A_PANEL)
    panels: Dim = 1
    if tuning.expect(core.splits.tensor.size) * _word_bytes(core) > machine.l2_bytes // 2:
        panel_bytes = height * tuning.expect(core.extents[0] + stage.shape[1]) * _word_bytes(core)
        fitting = min(max(machine.l2_bytes // 4 // panel_bytes, 1), MOST_PANELS_IN_A_TASK)
        share = named(dims.ceil_div(named(dims.ceil_div(rows, height)), named(tasks_for_all_threads(tuning))))
        panels = named(dims.minimum(share, fitting))
    split = Split((rows,), height, panels).tuned(tuning)
    return ForestKernel(fused.stages, fused.parameters, fused.symbols, split, machine)


def _word_bytes(core: ForestWalk) -> int:
    return np.dtype(core.splits.dtype).itemsize


def _lanes(core: ForestWalk, machine: Machine) -> int:
    return 4 * machine.lanes // _word_bytes(core)
