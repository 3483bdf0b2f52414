"""Gives a contraction its instruction, tile, pipeline depth and split-K, by a model of the GPU's cycles."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, replace
from functools import partial

from kiln.compiler.backends.cuda.architecture import WARP, architecture_of
from kiln.compiler.backends.cuda.instructions import (
    FMA,
    FRAGMENT_COLUMNS,
    ROW_BYTES,
    ROW_CHUNKS,
    TFLOAT32,
    TFLOAT32_ROUNDED_RIGHT,
    Instruction,
    instruction_for,
)
from kiln.compiler.backends.cuda.matmul.packing import in_chunks, packed_weights
from kiln.compiler.backends.cuda.matmul.problem import L2_BYTES_IN_A_CYCLE, SPLITS, GemmProblem
from kiln.compiler.backends.cuda.matmul.warpgroup_tiles import (
    MOST_ROWS_FOR_WARPS,
    WarpgroupProblem,
    WarpgroupTile,
)
from kiln.compiler.backends.cuda.wgmma import has_wgmma
from kiln.compiler.fusion.buffers import Buffers, flat_buffer
from kiln.compiler.fusion.contractions.block_matmul import BlockContraction
from kiln.compiler.fusion.contractions.right_operand import constant_matrices
from kiln.compiler.fusion.staging import Staged
from kiln.compiler.fusion.tuning import Variant
from kiln.compiler.ir import dims
from kiln.compiler.ir.dims import Axis, Dim
from kiln.compiler.ir.expr import Expr, Load, Total
from kiln.compiler.ir.program import axes_of, index_of
from kiln.compiler.ir.stages import Contraction, Reduction, Stage

MEMORY_LATENCY = 900  # in cycles, to device memory, where the weights are
DEEPEST_PIPELINE = 6


def sums_pitch(columns: int) -> int:
    """Of the tile that an epilogue reads. One more fragment puts four rows' stores on different banks."""
    return columns + FRAGMENT_COLUMNS


@dataclass(frozen=True)
class Tile:
    """A block's results, divided among a grid of warps."""

    rows: int
    columns: int
    warp_rows: int
    warp_columns: int

    uses_wgmma = False

    @property
    def threads(self) -> int:
        return self.rows // self.warp_rows * (self.columns // self.warp_columns) * WARP

    @property
    def registers(self) -> int:
        """Its accumulators, and room for each thread's fragments and addresses."""
        return self.rows * self.columns + 104 * self.threads

    @property
    def slot_bytes(self) -> int:
        return (self.rows + self.columns) * ROW_BYTES

    def shared_bytes(self, slots: int) -> int:
        return max(slots * self.slot_bytes, 4 * self.rows * sums_pitch(self.columns))


# A warp's 64 x 64 accumulators take half its threads' registers, and read the least from shared memory.
_TILES = (
    Tile(128, 128, 64, 64),
    Tile(128, 128, 64, 32),
    Tile(128, 64, 64, 32),
    Tile(64, 128, 32, 64),
    Tile(128, 32, 32, 32),
    Tile(64, 64, 32, 32),
    Tile(64, 32, 32, 16),
    Tile(32, 64, 16, 32),
    Tile(32, 32, 16, 16),
    Tile(16, 64, 16, 16),
)


@dataclass(frozen=True)
class Gemm(Contraction):
    """Both operands load aligned chunks along the depth, and the right one has the columns as its rows.

    With split-K, the stage's offset depends on `split_axis`, and each split stores its own sums.
    """

    instruction: Instruction
    tile: Tile | WarpgroupTile
    pipeline_depth: int
    splits: int
    rows_first: bool  # neighbouring blocks share the right operand, not the left

    @property
    def split_axis(self) -> Axis:
        return Axis("split", self.splits)

    @property
    def slab_depth(self) -> int:
        return self.instruction.chunk * ROW_CHUNKS

    @property
    def steps(self) -> Dim:
        """The slabs in one split. With wgmma, an empty sum takes one of zeros."""
        steps = dims.ceil_div(dims.product(self.extents), self.slab_depth * self.splits)
        return dims.maximum(steps, 1) if self.tile.uses_wgmma else steps

    @property
    def shared_bytes(self) -> int:
        return self.tile.shared_bytes(min(self.pipeline_depth, dims.interval(self.steps)[1]))


def with_gemms(staged: Staged) -> Staged:
    cores = [stage.core for block in staged.blocks for stage in block.stages]
    readers = Counter(core.left for core in cores if isinstance(core, Contraction))
    return staged.rewrite(partial(_gemm_stages, readers))


def _gemm_stages(readers: Counter[Expr], stage: Stage, buffers: Buffers) -> list[Stage]:
    """`readers` counts the products of each left operand."""
    core = stage.core
    if not isinstance(core, Contraction) or isinstance(core, BlockContraction):
        return [stage]
    siblings = readers[core.left]
    tuning = buffers.tuning.at(stage.site)
    instruction = instruction_for(core.left.dtype, core.precision, tuning)
    if instruction is None:
        return [stage]
    along = axes_of(core.extents, "r")
    copies, left = in_chunks(core.left, stage.axes, along, instruction.left, instruction.chunk)
    right: Expr
    if weights := constant_matrices(stage, core, buffers):
        instruction = TFLOAT32_ROUNDED_RIGHT if instruction == TFLOAT32 else instruction
        column, k = index_of(stage.axes)[-1], dims.ravel(index_of(along), core.extents)
        right = packed_weights(weights, instruction, buffers, column, k)
    else:
        packing, right = in_chunks(core.right, stage.axes, along, instruction.right, instruction.chunk)
        copies += packing

    rows, columns = tuning.expect(stage.shape[core.row_axis]), tuning.expect(stage.shape[-1])
    matrices = tuning.expect(dims.product(stage.shape)) // (rows * columns)
    slabs = tuning.expect(dims.ceil_div(dims.product(core.extents), instruction.chunk * ROW_CHUNKS))
    suits_wgmma = has_wgmma(instruction, tuning) and rows > MOST_ROWS_FOR_WARPS and 0 not in core.extents
    kind: type[WarpgroupProblem | _WarpProblem] = WarpgroupProblem if suits_wgmma else _WarpProblem
    problem = kind(
        siblings, max(matrices, 1) * siblings, rows, columns, slabs, instruction, architecture_of(tuning)
    )
    tile, slots, splits = problem.best(tuning.variant)
    gemm = Gemm(
        core.extents,
        left,
        right,
        core.row_axis,
        core.precision,
        instruction,
        tile,
        slots,
        splits,
        columns > rows,
    )
    return [*copies, *(_split_k(stage, gemm) if gemm.splits > 1 else [replace(stage, core=gemm)])]


def _split_k(stage: Stage, gemm: Gemm) -> list[Stage]:
    """A second stage adds the splits, in a fixed order, and has the epilogue. It may join a normalisation."""
    size, at = dims.product(stage.shape), dims.ravel(index_of(stage.axes), stage.shape)
    sums = flat_buffer(gemm.splits * size, gemm.dtype)
    (split,) = index_of(axes_of([gemm.splits], "r"))
    total = Reduction("add", (gemm.splits,), Load(gemm.dtype, sums, (split * size + at,)))
    first = Stage(sums, stage.shape, gemm.split_axis.dim * size + at, Total(gemm.dtype), gemm)
    return [first, replace(stage, core=total)]


class _WarpProblem(GemmProblem):
    def best(self, variant: Variant) -> tuple[Tile, int, int]:
        """The tile, the pipeline's depth and the splits."""
        room = self.architecture.block_shared_bytes
        tiles = [tile for tile in _TILES if tile.shared_bytes(2) <= room and self._fits_registers(tile)]
        splits_of = {tile: min(SPLITS, key=lambda splits: self._cycles(tile, splits)) for tile in tiles}
        ranked = sorted(tiles, key=lambda tile: self._cycles(tile, splits_of[tile]))
        tile = ranked[variant.tile % len(ranked)]
        depth = round(self._depth(tile) * variant.block_scale)
        return tile, max(min(depth, room // tile.slot_bytes), 2), self.varied_splits(splits_of[tile], variant)

    def _fits_registers(self, tile: Tile) -> bool:
        """Without tensor cores, or without cp.async, the operands pass through many more registers."""
        is_lean = self.instruction != FMA and self.architecture.is_ampere_or_later
        return is_lean or tile.warp_rows * tile.warp_columns <= 64 * 32

    def _depth(self, tile: Tile) -> int:
        """Deep enough to hide the latency, while a multiprocessor still holds two blocks if it can."""
        if not self.architecture.is_ampere_or_later:
            return 2
        needed = 2 + MEMORY_LATENCY // self._slab_cycles(tile)
        fitting = self.architecture.shared_bytes // 2 // tile.slot_bytes
        return max(min(needed, fitting, DEEPEST_PIPELINE), 2 if self.instruction == FMA else 3)

    def _slab_cycles(self, tile: Tile) -> int:
        products = tile.rows * tile.columns * self.instruction.chunk * ROW_CHUNKS
        # Shared memory delivers a row in a cycle. A thread's own loads take about twice as many.
        rows_read = (
            tile.threads // WARP * (tile.warp_rows + tile.warp_columns) * (1 + (self.instruction == FMA))
        )
        busiest = max(
            products // self.instruction.rate(self.architecture), tile.slot_bytes // L2_BYTES_IN_A_CYCLE
        )
        return max(busiest, rows_read) + min(busiest, rows_read) // 4

    def _cycles(self, tile: Tile, splits: int) -> float:
        architecture, depth, steps = self.architecture, self._depth(tile), -(-self.slabs // splits)
        waves = -(-self.blocks(tile.rows, tile.columns, splits) // architecture.multiprocessors)
        resident = architecture.resident_blocks(tile.shared_bytes(min(depth, steps)), tile.registers)
        busy = steps * self._slab_cycles(tile) + 2 * tile.rows * tile.columns // L2_BYTES_IN_A_CYCLE
        # One block waits for its first slab and for its epilogue's loads; others fill those gaps.
        alone = max(busy, steps * MEMORY_LATENCY / (depth - 1)) + 3 * MEMORY_LATENCY
        return max(waves * busy, -(-waves // resident) * alone) + self.adding_cycles(splits)
