"""Attention one query at a time, as in decoding.

Vectors lie along the depth for the scores, along the keys for the softmax, and along the values for the
result, so no lane is idle. A query's scores are few, and wait in scratch memory.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from kiln.compiler.backends.cpu.attention.online_softmax import is_zero_row
from kiln.compiler.backends.cpu.attention.tiling import RowAttentionKernel
from kiln.compiler.backends.cpu.emitter import CpuEmitter
from kiln.compiler.backends.cpu.instructions import prefetch
from kiln.compiler.backends.cpu.kernel import CACHE_LINE
from kiln.compiler.backends.cpu.loops import reduce_across_lanes, write_loops
from kiln.compiler.backends.cpu.sweeps import sweep_together
from kiln.compiler.backends.tir.approximations import softmax_exp
from kiln.compiler.backends.tir.builder import Span, Tir
from kiln.compiler.backends.tir.results import Point, finish, reduce_each_lane, with_total
from kiln.compiler.backends.tir.visible_keys import visible_keys
from kiln.compiler.fusion.buffers import flat_buffer
from kiln.compiler.ir import dims, expr
from kiln.compiler.ir.dims import Dim
from kiln.compiler.ir.expr import Expr, select
from kiln.compiler.ir.program import axes_of, index_of
from kiln.compiler.ir.stages import AttentionCore, Reduction, Stage

KEYS_AHEAD = 16
# Enough accumulators to hide the latency of an addition on two pipes.
VECTORS_OF_VALUES = 4


def write_row_attention(
    code: CpuEmitter, kernel: RowAttentionKernel, outer: Sequence[Dim], rows: Span, room: Tir
) -> None:
    (stage,) = kernel.stages
    core = stage.core
    assert isinstance(core, AttentionCore)
    scores = flat_buffer(dims.LARGEST_SIZE)
    code.declare(scores, room)
    (key_axis, depth_axis), column_axis = axes_of(core.extents, "r"), stage.axes[-1]
    with code.loop(rows.count) as row:
        point: Point = dict(zip(stage.axes, (*outer, rows.start + row), strict=False))
        keys = visible_keys(code, stage, point, Span(rows.start + row, 1))

        def at(body: Expr, nth: Dim, depth: Dim = 0, column: Dim = 0) -> Expr:
            return expr.substitute(
                body, point | {key_axis: keys.start + nth, depth_axis: depth, column_axis: column}
            )

        with code.loop(keys.count) as nth:
            # The values are read next, and the hardware would only start on them then.
            for operand, ahead, width in (
                (core.key, KEYS_AHEAD, depth_axis.extent),
                (core.value, 0, column_axis.extent),
            ):
                (first,) = expr.loads(at(operand, nth + ahead))[:1]
                for line in range(
                    0, width if isinstance(width, int) else 1, CACHE_LINE // np.dtype(operand.dtype).itemsize
                ):
                    prefetch(code, code.arrays[first.tensor], first.index[0] + line)
            dot = Reduction(
                "add",
                core.extents[1:],
                at(core.query * core.key.astype("float32"), nth, *index_of(axes_of(core.extents[1:], "r"))),
            )
            code.store(scores, nth, code.value(reduce_across_lanes(code, dot, {}), 1), 1)

        each, term = axes_of([keys.count])[0].dim, axes_of([keys.count], "r")[0].dim
        write_loops(
            code, Stage(scores, (keys.count,), each, with_total(at(core.score, each), scores[each])), ()
        )
        peak = reduce_across_lanes(code, Reduction("max", (keys.count,), scores[term]), {})
        shift = _uniform(code, select(peak > -float("inf"), peak, 0))
        write_loops(code, Stage(scores, (keys.count,), each, softmax_exp(scores[each] - shift)), ())
        total = reduce_across_lanes(code, Reduction("add", (keys.count,), scores[term]), {})
        is_zero, scale = (
            _uniform(code, is_zero_row(core, peak, total)),
            _uniform(code, 1 / core.divisor(total, peak, point)),
        )
        blend = Reduction(
            "add",
            (keys.count,),
            scores[term] * at(core.value.astype("float32"), term, column=column_axis.dim),
        )
        for positions, lanes in sweep_together(code, Span(0, column_axis.extent), VECTORS_OF_VALUES):
            places: list[Point] = [{column_axis: position} for position in positions]
            for place, weighted in zip(places, reduce_each_lane(code, blend, places, lanes), strict=True):
                finish(code, stage, point | place, select(is_zero, 0, weighted * scale), lanes)


def _uniform(code: CpuEmitter, value: Expr) -> Expr:
    """A scalar that vectors of any width may read."""
    cell = flat_buffer(2, "float32")
    code.arrays[cell] = code.local("float32")
    code.store(cell, 0, code.value(value.astype("float32"), 1), 1)
    return cell[0].astype(value.dtype)
