"""Which stages share a launch: those of one row, and products of one left operand."""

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
# Of element-wise and row kernels. Small blocks spread a small call over more multiprocessors.
THREADS = 128
WARPS = THREADS // WARP


def suits_a_warp(members: Sequence[Stage], rows: Shape, tuning: Tuning) -> bool:
    if not all(isinstance(member.core, Reduction | None) for member in members):
        return False
    has_a_block = warps_in_a_row(members, rows, tuning) > 1

    def steps(member: Stage) -> int:
        return tuning.expect(dims.product((*member.shape[len(rows) :], *member.extents)))

    def most_steps(member: Stage) -> int:
        is_shared = has_a_block and _fills_a_block(member, rows, tuning)
        return LONGEST_ROW if is_shared else _longest_row(rows, tuning)

    return max(map(steps, members)) >= WARP // 2 and all(steps(each) <= most_steps(each) for each in members)


def warps_in_a_row(members: Sequence[Stage], rows: Shape, tuning: Tuning) -> int:
    """A whole block takes each row where rows are few and each element is a sum, as after split-K."""
    are_few = tuning.expect(dims.product(rows)) < WARPS * architecture_of(tuning).multiprocessors
    has_sums = any(member.extents and _fills_a_block(member, rows, tuning) for member in members)
    return WARPS if are_few and has_sums else 1


def _fills_a_block(stage: Stage, rows: Shape, tuning: Tuning) -> bool:
    return tuning.expect(dims.product(stage.shape[len(rows) :])) >= THREADS


def in_rows_of_readers(stages: Sequence[Stage]) -> list[Stage]:
    """A matmul has its batch and its rows on one axis. The sum of its splits gets the axes of its reader."""
    readers = {load.tensor: stage for stage in reversed(stages) for load in stage.loads}

    def reshaped(stage: Stage) -> Stage:
        if not (isinstance(stage.core, Reduction) and len(stage.shape) == 2 and stage.output in readers):
            return stage
        wanted = readers[stage.output].shape
        for rows in (wanted[:length] for length in range(2, len(wanted) + 1)):
            if dims.product(rows) == stage.shape[0]:
                shape, (row, column) = (*rows, stage.shape[1]), stage.axes
                *outer, last = index_of(axes_of(shape))
                return replace(stage.substitute({row: dims.ravel(outer, rows), column: last}), shape=shape)
        return stage

    return list(map(reshaped, stages))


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
