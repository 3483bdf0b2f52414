"""Cuts a long reduction down the columns of a buffer into strips of whole rows.

Statistics over the pixels of a channels-last image are such reductions. In one piece, each task would own a
few channels and stride through the whole image. A strip is one run of memory, and its vectors are full.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from kiln.compiler.fusion.buffers import flat_buffer
from kiln.compiler.fusion.passes.layout import main_offset
from kiln.compiler.fusion.tuning import Tuning
from kiln.compiler.ir import dims, expr
from kiln.compiler.ir.dims import Atom, Axis, Dim
from kiln.compiler.ir.expr import Expr, Load, Total
from kiln.compiler.ir.program import axes_of, index_of, neutral
from kiln.compiler.ir.stages import Reduction, Stage

# Combining the strips then adds a sixty-fourth to the work, at most.
FEWEST_ROWS_IN_A_STRIP = 64
# Fewer rows or elements than these stay in cache however they are walked.
FEWEST_ROWS, FEWEST_ELEMENTS = 4 * FEWEST_ROWS_IN_A_STRIP, 1 << 15
# Terms that lie together in longer runs fill their own vectors.
LONGEST_RUN_OF_TERMS = 64


def in_strips(stage: Stage, tuning: Tuning) -> list[Stage]:
    """The stage itself, or one that reduces each strip and one that combines them."""
    core = stage.core
    if not isinstance(core, Reduction):
        return [stage]
    body, reduced = _unmerged(core, tuning)
    offset = main_offset(body, tuning)
    columns = _row_of_memory(offset, stage.axes, reduced)
    rows = [axis for axis in reduced if axis not in columns]
    within = [axis for axis in columns if axis in reduced]
    height, width, run = (tuning.expect(_size(axes)) for axes in (rows, columns, within))
    is_regular = all(dims.stride_of(offset, axis) is not None for axis in rows)
    is_large = height >= FEWEST_ROWS and height * width >= FEWEST_ELEMENTS
    if not (columns and is_regular and is_large and run <= LONGEST_RUN_OF_TERMS):
        return [stage]

    length = max(FEWEST_ROWS_IN_A_STRIP, 1 << (math.isqrt(height).bit_length() - 1))
    outer = [axis for axis in stage.axes if axis not in columns]
    shape = (*(axis.extent for axis in outer), dims.ceil_div(_size(rows), length), _size(columns))
    *outer_index, strip, column = index = index_of(axes_of(shape))
    row = strip * length + index_of(axes_of([length], "r"))[0]
    place: dict[Atom, Dim] = dict(zip(outer, outer_index, strict=True))
    term = expr.substitute(body, place | _unravelled(row, rows) | _unravelled(column, columns))
    term = expr.if_less(row, _size(rows), term, neutral(core.reducer, body.dtype))
    partial = flat_buffer(dims.product(shape), body.dtype)
    strips = Reduction(core.reducer, (length,), term)
    first = Stage(partial, shape, dims.ravel(index, shape), Total(body.dtype), strips)

    extents = (shape[-2], _size(within))
    strip, nth = index_of(axes_of(extents, "r"))
    column = dims.ravel(index_of(columns), [axis.extent for axis in columns])
    at = dims.ravel((*index_of(outer), strip, dims.substitute(column, _unravelled(nth, within))), shape)
    return [first, replace(stage, core=Reduction(core.reducer, extents, Load(body.dtype, partial, (at,))))]


def _size(axes: Sequence[Axis]) -> Dim:
    return dims.product(axis.extent for axis in axes)


def _unravelled(flat: Dim, axes: Sequence[Axis]) -> dict[Atom, Dim]:
    return dict(zip(axes, dims.unravel(flat, [axis.extent for axis in axes]), strict=True))


def _unmerged(core: Reduction, tuning: Tuning) -> tuple[Expr, list[Axis]]:
    """Parts again the axes that a reshape has merged, as exporters do to spell a group normalisation."""
    offset = main_offset(core.body, tuning)
    quotients = [atom for atom in dims.atoms_in(offset) if isinstance(atom, dims.Binary) and atom.op == "div"]
    body, axes = core.body, []
    for axis in axes_of(core.extents, "r"):
        divisor = next((atom.right for atom in quotients if atom.left == axis.dim), None)
        if divisor is None or (count := dims.exact_div(axis.extent, divisor)) is None:
            axes.append(axis)
        else:
            parts = axes_of((count, divisor), f"{axis.name}_")
            body = expr.substitute(body, {axis: dims.ravel(index_of(parts), (count, divisor))})
            axes += parts
    return body, axes


def _row_of_memory(offset: Dim, kept: Sequence[Axis], reduced: Sequence[Axis]) -> list[Axis]:
    """The axes that walk consecutive elements, outermost first: kept ones, and then any reduced ones."""
    row: list[Axis] = []
    for candidates in (reduced, kept):
        unused = [axis for axis in candidates if axis.extent != 1]
        while found := [axis for axis in unused if dims.stride_of(offset, axis) == _size(row)]:
            row.insert(0, found[0])
            unused.remove(found[0])
    return row if row and row[0] in kept else []
