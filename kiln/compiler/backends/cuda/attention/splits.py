"""Flash decoding (Dao et al., 2023): where queries are few, blocks divide the keys, and a sum joins them.

For each row, a split stores its results before they are normalised, and then its peak and its total.
"""

from __future__ import annotations

import math
from dataclasses import replace

from kiln.compiler.backends.cuda.architecture import WARP
from kiln.compiler.backends.tir.results import with_total
from kiln.compiler.fusion.buffers import flat_buffer
from kiln.compiler.ir import dims, expr
from kiln.compiler.ir.dims import Axis, Dim
from kiln.compiler.ir.expr import Expr, Load, Total
from kiln.compiler.ir.program import Reducer, axes_of, index_of, neutral
from kiln.compiler.ir.stages import AttentionCore, Reduction, Stage

# A warp joins a row, with a lane for each split.
MOST_SPLITS = WARP
# After the results. With two spare floats, every split's start stays aligned.
PEAK, TOTAL, STATISTICS = 0, 1, 4


def in_splits(stage: Stage, split_axis: Axis) -> list[Stage]:
    """The attention, which writes for each split, and the stages that join them and have the epilogue."""
    core, splits = stage.core, split_axis.extent
    assert isinstance(core, AttentionCore)
    rows, width = stage.shape[:-1], stage.shape[-1]
    *place, column = index_of(stage.axes)
    row, pitch = dims.ravel(place, rows), width + STATISTICS
    parts = flat_buffer(dims.product(rows) * splits * pitch)

    def part(split: Dim, at: Dim) -> Load:
        return Load("float32", parts, ((row * splits + split) * pitch + at,))

    (lane,), (split,) = (index_of(axes_of([count], "r")) for count in (MOST_SPLITS, splits))

    def statistic(reducer: Reducer, term: Expr) -> tuple[Stage, Expr]:
        body = expr.if_less(lane, splits, term, neutral(reducer, "float32"))
        output = flat_buffer(dims.product(rows))
        made = Stage(output, rows, row, Total("float32"), Reduction(reducer, (MOST_SPLITS,), body))
        return made, Load("float32", output, (row,))

    peaks, peak = statistic("max", part(lane, width + PEAK))

    def rescaled(nth: Dim, at: Dim) -> Expr:
        shift = expr.select(peak > -math.inf, peak, 0)
        return expr.call("exp", part(nth, width + PEAK) - shift) * part(nth, at)

    totals, total = statistic("add", rescaled(lane, width + TOTAL))
    result = expr.select(_is_blank(core, peak, total), 0, Total("float32") / core.divisor(total, peak, {}))
    joined = Reduction("add", (splits,), rescaled(split, column))
    return [
        Stage(parts, stage.shape, part(split_axis.dim, column).index[0], Total("float32"), core),
        peaks,
        totals,
        replace(stage, value=with_total(stage.value, result), core=joined),
    ]


def _is_blank(core: AttentionCore, peak: Expr, total: Expr) -> Expr:
    """As `normalize` in attention.cuh has it."""
    is_blank = ~(total > 0) if core.zeroes_nan else expr.index_value(core.extents[0]) <= 0
    if core.hidden is None:
        return is_blank
    return is_blank | ((peak <= core.hidden) & ~expr.call("isnan", total))
