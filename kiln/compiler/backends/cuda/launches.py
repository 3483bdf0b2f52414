"""Which stages share a launch: those of one row, which a warp takes, and products of one left operand."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import replace

from kiln.compiler.backends.cuda.architecture import WARP, architecture_of
from kiln.compiler.backends.cuda.matmul.tiling import Gemm
from kiln.compiler.fusion.buffers import Buffers, flat_buffer
from kiln.compiler.fusion.passes.row_groups import StageGroup
from kiln.compiler.fusion.tuning import Tuning
from kiln.compiler.ir import dims, expr
from kiln.compiler.ir.dims import Atom, Dim, Shape
from kiln.compiler.ir.expr import Load, Tensor, Total
from kiln.compiler.ir.program import axes_of, index_of, neutral
from kiln.compiler.ir.stages import Reduction, Stage

# Past these, one warp for a row is slower than more launches. The first is for rows too few to fill the GPU.
LONGEST_LONE_ROW, LONGEST_ROW = 1 << 12, 1 << 15
PART_LENGTH = 1 << 10


def suits_a_warp(members: Sequence[Stage], rows: Shape, tuning: Tuning) -> bool:
    if not all(isinstance(member.core, Reduction | None) for member in members):
        return False
    steps = (dims.product((*member.shape[len(rows) :], *member.extents)) for member in members)
    return WARP // 2 <= max(map(tuning.expect, steps)) <= _longest_row(rows, tuning)


def _longest_row(rows: Shape, tuning: Tuning) -> int:
    are_few = tuning.expect(dims.product(rows)) < architecture_of(tuning).multiprocessors
    return LONGEST_LONE_ROW if are_few else LONGEST_ROW


def in_parts(stage: Stage, buffers: Buffers) -> list[Stage]:
    """Cuts a reduction that is too long for a warp into parts, which a later stage combines."""
    core, tuning, length = stage.core, buffers.tuning, dims.product(stage.extents)
    if not isinstance(core, Reduction) or tuning.expect(length) <= _longest_row(stage.shape, tuning):
        return [stage]
    dtype, parts = core.body.dtype, dims.ceil_div(length, PART_LENGTH)
    shape = (*stage.shape, parts)
    index = index_of(axes_of(shape))
    nth = index[-1] * PART_LENGTH + index_of(axes_of([PART_LENGTH], "r"))[0]
    place: dict[Atom, Dim] = dict(
        zip(axes_of(core.extents, "r"), dims.unravel(nth, core.extents), strict=True)
    )
    term = expr.if_less(nth, length, expr.substitute(core.body, place), neutral(core.reducer, dtype))
    partial = flat_buffer(dims.product(shape), dtype)
    first = Stage(
        partial, shape, dims.ravel(index, shape), Total(dtype), Reduction(core.reducer, (PART_LENGTH,), term)
    )
    at = dims.ravel((*index[:-1], *index_of(axes_of([parts], "r"))), shape)
    combined = replace(stage, core=Reduction(core.reducer, (parts,), Load(dtype, partial, (at,))))
    return [first, *in_parts(combined, buffers)]


def with_siblings_merged(groups: Sequence[StageGroup]) -> list[StageGroup]:
    """Products such as attention's three projections each fill little of the GPU at a small batch."""
    merged: list[StageGroup] = []
    positions: dict[Tensor, int] = {}
    homes: dict[Hashable, int] = {}
    for group in groups:
        stage, position = group.stages[0], len(merged)
        if isinstance(stage.core, Gemm):
            key = stage.core.left, stage.core.tile
            ready = max(positions.get(load.tensor, -1) for load in stage.loads)
            position = homes[key] = homes[key] if homes.get(key, -1) > ready else position
        if position == len(merged):
            merged.append(StageGroup([], group.rows))
        merged[position].stages += group.stages
        positions.update(dict.fromkeys((member.output for member in group.stages), position))
    return merged
