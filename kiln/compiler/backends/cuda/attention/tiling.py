"""Gives attention its instruction, its tile and its splits, within the GPU's shared memory and registers."""

from __future__ import annotations

from dataclasses import dataclass, replace

from kiln.compiler.backends.cuda.architecture import WARP, architecture_of
from kiln.compiler.backends.cuda.attention.splits import MOST_SPLITS, in_splits
from kiln.compiler.backends.cuda.instructions import (
    FMA,
    FRAGMENT_ROWS,
    ROW_BYTES,
    ROW_CHUNKS,
    Instruction,
    instruction_for,
)
from kiln.compiler.backends.cuda.matmul.packing import in_chunks
from kiln.compiler.backends.cuda.matmul.tiling import sums_pitch
from kiln.compiler.backends.cuda.wgmma import has_wgmma
from kiln.compiler.fusion.buffers import Buffers
from kiln.compiler.fusion.tuning import Tuning
from kiln.compiler.ir import dims
from kiln.compiler.ir.dims import Axis, Dim
from kiln.compiler.ir.expr import HALVES, Load
from kiln.compiler.ir.program import Attention, axes_of
from kiln.compiler.ir.stages import AttentionCore, Stage

# A thread holds half as many results in registers, beside its scores.
WIDEST_VALUE = 256
# From here, twice the queries in a block save more loads of keys than smaller blocks gain by overlapping.
LONG_SEQUENCE = 512
# A split must save more than the launch that joins them costs. A decoder's step is planned for a full cache.
FEWEST_KEYS_IN_A_SPLIT, FEWEST_CACHED_KEYS_IN_A_SPLIT = 256, 64


@dataclass(frozen=True)
class AttentionTile:
    """Shared memory holds the queries, and then a slot of keys and values for each step of the pipeline."""

    instruction: Instruction
    queries: int  # in a block; a warp takes 16
    keys: int  # in a step
    depth: int  # of a head's queries and keys, rounded up to whole instructions
    width: int  # of its values, rounded up to pairs of fragments, or for wgmma to slabs
    uses_wgmma: bool = False
    slots: int = 2  # The next keys and values arrive while these are in use.

    @property
    def threads(self) -> int:
        return self.queries // FRAGMENT_ROWS * WARP

    @property
    def registers(self) -> int:
        """Its scores, their masks and its results, and room for each thread's fragments and addresses."""
        return self.queries * (2 * self.keys + self.width) + 72 * self.threads

    def slabs(self, elements: int) -> int:
        return -(-elements // (self.instruction.chunk * ROW_CHUNKS))

    @property
    def query_bytes(self) -> int:
        return self.slabs(self.depth) * self.queries * ROW_BYTES

    @property
    def key_bytes(self) -> int:
        return self.slabs(self.depth) * self.keys * ROW_BYTES

    @property
    def slot_bytes(self) -> int:
        return self.key_bytes + self.slabs(self.width) * self.keys * ROW_BYTES

    @property
    def shared_bytes(self) -> int:
        return max(self.query_bytes + self.slots * self.slot_bytes, 4 * self.queries * sums_pitch(self.width))


@dataclass(frozen=True)
class FlashAttention(AttentionCore):
    """Its operands load aligned chunks, in the instruction's type. For `splits`, see splits.py."""

    tile: AttentionTile
    splits: Dim

    @property
    def split_axis(self) -> Axis:
        return Axis("split", self.splits)


def has_tile(op: Attention, precision: str, tuning: Tuning) -> bool:
    return bool(_warp_tiles(op.query.shape[-1], op.value.shape[-1], precision, tuning))


def with_flash_attention(stage: Stage, buffers: Buffers) -> list[Stage]:
    core = stage.core
    if not isinstance(core, AttentionCore):
        return [stage]
    tuning = buffers.tuning.at(stage.site)
    tile = _choose_tile(stage, core, tuning)
    key_axis, depth_axis = axes_of(core.extents, "r")
    rows, instruction = (*stage.axes[:-1], key_axis), tile.instruction
    (queries, query), (keys, key), (values, value) = (
        in_chunks(operand, rows, [along], instruction.left, instruction.chunk)
        for operand, along in ((core.query, depth_axis), (core.key, depth_axis), (core.value, stage.axes[-1]))
    )
    assert isinstance(query, Load) and isinstance(key, Load) and isinstance(value, Load)
    core = replace(core, query=query, key=key, value=value)
    flash = FlashAttention(**vars(core), tile=tile, splits=_splits(stage, tile, tuning))
    stage = replace(stage, core=flash)
    return [*queries, *keys, *values, *([stage] if flash.splits == 1 else in_splits(stage, flash.split_axis))]


def _choose_tile(stage: Stage, core: AttentionCore, tuning: Tuning) -> AttentionTile:
    ranked = _warp_tiles(core.extents[1], stage.shape[-1], core.precision, tuning)
    first, architecture = ranked[0], architecture_of(tuning)
    if tuning.expect(stage.shape[-2]) <= FRAGMENT_ROWS:
        # One warp has them all, and waits for memory: short steps, and more of them under way.
        tiles = sorted((t for t in ranked if t.queries == first.queries), key=lambda t: abs(t.keys - 32))
        ranked = [replace(tile, slots=3) for tile in tiles]
    else:
        # wgmma transposes only 16-bit values, and would truncate tf32 operands.
        if has_wgmma(first.instruction, tuning) and first.instruction.left in HALVES:
            ranked = _warpgroup_tiles(first, tuning)
        if tuning.expect(core.extents[0]) >= LONG_SEQUENCE:
            ranked.sort(
                key=lambda t: (tuning.expect(_blocks(stage, t)) < architecture.multiprocessors, -t.queries)
            )
    tile = ranked[tuning.variant.tile % len(ranked)]
    slots = range(max(round(tile.slots * tuning.variant.block_scale), 2), 1, -1)
    return next(deep for count in slots if _fits(deep := replace(tile, slots=count), tuning))


def _warp_tiles(depth: Dim, width: Dim, precision: str, tuning: Tuning) -> list[AttentionTile]:
    """The likeliest first. None where a head, whose size may vary up to a bound, is too large."""
    instruction = instruction_for("float32", precision, tuning)
    (_, deepest), (_, widest) = dims.interval(depth), dims.interval(width)
    if instruction is None or not (deepest > 0 and 0 < widest <= WIDEST_VALUE):
        return []
    deepest, widest = deepest + -deepest % (2 * instruction.chunk), widest + -widest % FRAGMENT_ROWS
    # Scores share the registers with the results, and fp32 multiply-adds are long code.
    most_keys = 16 if widest > 128 else 32 if instruction == FMA or widest > 64 else 64
    shapes = ((64, 64), (128, 64), (64, 32), (128, 32), (64, 16))
    tiles = (AttentionTile(instruction, queries, keys, deepest, widest) for queries, keys in shapes)
    return [tile for tile in tiles if tile.keys <= most_keys and _fits(tile, tuning)]


def _warpgroup_tiles(warps: AttentionTile, tuning: Tuning) -> list[AttentionTile]:
    width = warps.width + -warps.width % (warps.instruction.chunk * ROW_CHUNKS)
    most_keys = 32 if width > 128 else 64 if width > 64 else 128
    shapes = ((64, 64), (128, 128), (128, 64), (64, 128), (64, 32), (128, 32))
    tiles = (replace(warps, queries=rows, keys=keys, width=width, uses_wgmma=True) for rows, keys in shapes)
    return [tile for tile in tiles if tile.keys <= most_keys and _fits(tile, tuning)] or [warps]


def _fits(tile: AttentionTile, tuning: Tuning) -> bool:
    gpu = architecture_of(tuning)
    return tile.shared_bytes <= (gpu.own_block_shared_bytes if tile.uses_wgmma else gpu.block_shared_bytes)


def _blocks(stage: Stage, tile: AttentionTile) -> Dim:
    return dims.product(stage.shape[:-2]) * dims.ceil_div(stage.shape[-2], tile.queries)


def _splits(stage: Stage, tile: AttentionTile, tuning: Tuning) -> Dim:
    """Enough for two blocks on each multiprocessor. They follow a call's queries, never its cache's size."""
    keys, blocks = stage.extents[0], _blocks(stage, tile)
    most = tuning.expect(keys) // FEWEST_KEYS_IN_A_SPLIT
    if tuning.is_decoding:
        most = dims.interval(keys)[1] // FEWEST_CACHED_KEYS_IN_A_SPLIT
    most = round(min(most, MOST_SPLITS) / max(tuning.variant.run_scale, 1))
    wanted = round(2 * architecture_of(tuning).multiprocessors / tuning.variant.run_scale)
    splits = dims.clamp(wanted // blocks, 1, max(most, 1))
    return splits if tuning.expect(splits) > 1 else 1
