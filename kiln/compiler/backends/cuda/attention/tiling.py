"""Gives attention its instruction and its blocks of keys, within the GPU's shared memory and registers."""

from __future__ import annotations

from dataclasses import dataclass, replace

from kiln.compiler.backends.cuda.architecture import WARP, architecture_of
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
from kiln.compiler.fusion.buffers import Buffers
from kiln.compiler.fusion.tuning import Tuning
from kiln.compiler.ir import dims
from kiln.compiler.ir.dims import Dim
from kiln.compiler.ir.expr import Load
from kiln.compiler.ir.program import Attention, axes_of
from kiln.compiler.ir.stages import AttentionCore, Stage

WARPS = 4
QUERIES = WARPS * FRAGMENT_ROWS  # in a block
# The next block of keys and values arrives while this one is in use.
PIPELINE_DEPTH = 2
# A thread holds half as many results in registers, beside its scores.
WIDEST_VALUE = 256


@dataclass(frozen=True)
class AttentionTile:
    """Shared memory holds the queries, and then a slot of keys and values for each step of the pipeline."""

    instruction: Instruction
    keys: int  # in a block
    depth: int  # of a head's queries and keys, rounded up to whole instructions
    width: int  # of its values, rounded up to pairs of fragments

    uses_wgmma = False

    @property
    def threads(self) -> int:
        return WARPS * WARP

    @property
    def registers(self) -> int:
        """Its scores, their masks and its results, and room for each thread's fragments and addresses."""
        return QUERIES * (2 * self.keys + self.width) + 72 * self.threads

    def slabs(self, elements: int) -> int:
        return -(-elements // (self.instruction.chunk * ROW_CHUNKS))

    @property
    def query_bytes(self) -> int:
        return self.slabs(self.depth) * QUERIES * ROW_BYTES

    @property
    def key_bytes(self) -> int:
        return self.slabs(self.depth) * self.keys * ROW_BYTES

    @property
    def slot_bytes(self) -> int:
        return self.key_bytes + self.slabs(self.width) * self.keys * ROW_BYTES

    @property
    def shared_bytes(self) -> int:
        return max(self.query_bytes + PIPELINE_DEPTH * self.slot_bytes, 4 * QUERIES * sums_pitch(self.width))


@dataclass(frozen=True)
class FlashAttention(AttentionCore):
    """Its operands load aligned chunks, in the instruction's type."""

    tile: AttentionTile


def suits_attention(op: Attention, tuning: Tuning) -> bool:
    return _choose_tile(op.query.shape[-1], op.value.shape[-1], op.precision, tuning) is not None


def with_flash_attention(stage: Stage, buffers: Buffers) -> list[Stage]:
    core = stage.core
    if not isinstance(core, AttentionCore):
        return [stage]
    tile = _choose_tile(core.extents[1], stage.shape[-1], core.precision, buffers.tuning)
    assert tile is not None
    key_axis, depth_axis = axes_of(core.extents, "r")
    rows, instruction = (*stage.axes[:-1], key_axis), tile.instruction
    (queries, query), (keys, key), (values, value) = (
        in_chunks(operand, rows, [along], instruction.left, instruction.chunk)
        for operand, along in ((core.query, depth_axis), (core.key, depth_axis), (core.value, stage.axes[-1]))
    )
    assert isinstance(query, Load) and isinstance(key, Load) and isinstance(value, Load)
    flash = FlashAttention(**vars(replace(core, query=query, key=key, value=value)), tile=tile)
    return [*queries, *keys, *values, replace(stage, core=flash)]


def _choose_tile(depth: Dim, width: Dim, precision: str, tuning: Tuning) -> AttentionTile | None:
    """None where a head is too large. Its size may vary between calls, up to a bound."""
    instruction = instruction_for("float32", precision, tuning)
    (_, deepest), (_, widest) = dims.interval(depth), dims.interval(width)
    if instruction is None or not (deepest > 0 and 0 < widest <= WIDEST_VALUE):
        return None
    deepest, widest = deepest + -deepest % (2 * instruction.chunk), widest + -widest % FRAGMENT_ROWS
    # Scores share the registers with the results, and fp32 multiply-adds are long code.
    most_keys = 16 if widest > 128 else 32 if instruction == FMA or widest > 64 else 64
    tiles = (AttentionTile(instruction, keys, deepest, widest) for keys in (64, 32, 16) if keys <= most_keys)
    return next((t for t in tiles if t.shared_bytes <= architecture_of(tuning).block_shared_bytes), None)
