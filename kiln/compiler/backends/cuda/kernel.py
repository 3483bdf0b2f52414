"""A device kernel: fused stages, and how they are mapped to blocks and warps."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from kiln.compiler.backends.cuda.architecture import KIB, WARP, Architecture, architecture_of
from kiln.compiler.backends.cuda.attention.flash import attention_grid
from kiln.compiler.backends.cuda.attention.tiling import FlashAttention
from kiln.compiler.backends.cuda.block_weights.gemv import BlockGemv, gemv_grid
from kiln.compiler.backends.cuda.instructions import CHUNK_BYTES
from kiln.compiler.backends.cuda.launches import THREADS, WARPS, warps_in_a_row
from kiln.compiler.backends.cuda.matmul import plain
from kiln.compiler.backends.cuda.matmul.gemm import gemm_grid
from kiln.compiler.backends.cuda.matmul.tiling import Gemm
from kiln.compiler.backends.cuda.rows import is_statistic, vector_count
from kiln.compiler.fusion.fused import Fused
from kiln.compiler.fusion.passes.row_groups import StageGroup, row_width
from kiln.compiler.fusion.tuning import Tuning
from kiln.compiler.ir import dims
from kiln.compiler.ir.dims import Axis, Dim, Shape
from kiln.compiler.ir.expr import Tensor
from kiln.compiler.ir.stages import Contraction, Reduction, Stage, reduces_along_memory

# For the results that stay within one warp's row. More would leave a multiprocessor too few warps.
MOST_BYTES_IN_A_ROW = 10 * KIB


@dataclass(frozen=True)
class DeviceKernel(Fused):
    """Called with the address of the fault flags, those of `parameters`, and the values of `symbols`.

    It is tiled stages, whose blocks follow one another; or row stages; or one element-wise stage.
    """

    rows: Shape | None  # a warp or a block takes each index of these
    rows_in_a_block: int
    architecture: Architecture
    read_only: tuple[Tensor, ...]  # the parameters whose memory nothing writes while the kernel runs

    @property
    def threads(self) -> int:
        core = self.stages[0].core
        if isinstance(core, Gemm | FlashAttention):
            return core.tile.threads
        if isinstance(core, BlockGemv):
            return core.threads
        return plain.THREADS if isinstance(core, Contraction) else THREADS

    @property
    def tasks(self) -> Dim:
        """The number of blocks."""
        if grids := self.grids:
            return sum(dims.product(grid.values()) for grid in grids)
        if self.rows is None:
            return dims.ceil_div(vector_count(self.stages[0]), THREADS)
        return dims.ceil_div(dims.product(self.rows), self.rows_in_a_block)

    @property
    def needs_its_level(self) -> bool:
        cores = (stage.core for stage in self.stages)
        return any(core.tile.uses_wgmma for core in cores if isinstance(core, Gemm | FlashAttention))

    @property
    def grids(self) -> list[dict[Axis, Dim]]:
        """For each tiled stage, its blocks along each axis."""
        return [grid for stage in self.stages if (grid := _grid(stage))]

    @property
    def private(self) -> dict[Tensor, int]:
        """The results that stay in shared memory, with the bytes of a row."""
        private = (stage for stage in self.stages if stage.output not in self.parameters)
        return {stage.output: size for stage in private if (size := _shared_bytes(stage, self.rows or ()))}

    @property
    def scratch_bytes(self) -> int:
        cores = [stage.core for stage in self.stages]
        if isinstance(cores[0], FlashAttention):
            return cores[0].tile.shared_bytes
        rows = sum(self.private.values()) * self.rows_in_a_block
        return max((core.shared_bytes for core in cores if isinstance(core, Gemm | BlockGemv)), default=rows)

    @property
    def resident_blocks(self) -> int | None:
        """For a tiled kernel's launch bounds. Left to guess, ptxas spills to make room for more blocks."""
        core = self.stages[0].core
        if not isinstance(core, Gemm | FlashAttention):
            return None
        return self.architecture.resident_blocks(self.scratch_bytes, core.tile.registers)


def _grid(stage: Stage) -> dict[Axis, Dim] | None:
    if isinstance(stage.core, Gemm):
        return gemm_grid(stage, stage.core)
    if isinstance(stage.core, BlockGemv):
        return gemv_grid(stage)
    if isinstance(stage.core, Contraction):
        return plain.plain_grid(stage, stage.core)
    return attention_grid(stage) if isinstance(stage.core, FlashAttention) else None


def _shared_bytes(stage: Stage, rows: Shape) -> int:
    """For one row of its results."""
    if is_statistic(stage, rows):
        return 0
    width = row_width(stage.output, rows)
    assert width is not None
    size = max(dims.interval(width)[1], 1) * np.dtype(stage.output.dtype).itemsize
    return size + -size % CHUNK_BYTES


def on_chip(group: StageGroup, private: Collection[Tensor]) -> Sequence[Tensor]:
    """Of the results that nothing outside the group reads, those that fit in registers or shared memory."""
    sizes = {s.output: _shared_bytes(s, group.rows) for s in group.stages if s.output in private}
    kept = sorted(sizes, key=sizes.__getitem__)
    while sum(sizes[tensor] for tensor in kept) > MOST_BYTES_IN_A_ROW:
        kept.pop()
    return kept


def device_kernel(fused: Fused, rows: Shape, read_only: Sequence[Tensor], tuning: Tuning) -> DeviceKernel:
    first, architecture = fused.stages[0], architecture_of(tuning)
    if len(fused.stages) == 1 and isinstance(first.core, Reduction):
        length, results = tuning.expect(dims.product(first.extents)), tuning.expect(dims.product(first.shape))
        # A thread for each result reads memory in order only if the results lie side by side.
        too_few = results < architecture.multiprocessors * WARP
        if length >= WARP and (too_few or reduces_along_memory(first.core, first.axes[-1])):
            rows = first.shape
    in_a_block = WARPS // warps_in_a_row(fused.stages, rows, tuning) if rows else 0
    return DeviceKernel(
        fused.stages,
        fused.parameters,
        fused.symbols,
        rows or None,
        in_a_block,
        architecture,
        tuple(read_only),
    )
