"""The run of keys that some queries of an attention can see, worked out in the kernel."""

from __future__ import annotations

from collections.abc import Callable

from tvm import tirx

from kiln.compiler.backends.tir.builder import Span, Tir, int64
from kiln.compiler.backends.tir.emitter import Emitter
from kiln.compiler.backends.tir.results import Point
from kiln.compiler.fusion.attention.key_window import key_window
from kiln.compiler.ir import expr
from kiln.compiler.ir.program import axes_of
from kiln.compiler.ir.stages import AttentionCore, Stage


def visible_keys(
    code: Emitter,
    stage: Stage,
    outer: Point,
    queries: Span,
    combine: Callable[[str, Tir], Tir] = lambda reducer, bound: bound,
) -> Span:
    """No other key may be read, as a cache's unused slots can hold NaN. `combine` joins threads' bounds."""
    assert isinstance(stage.core, AttentionCore)
    key = axes_of(stage.core.extents, "r")[0]
    window = key_window(stage.core.score, key, stage.core.hidden)
    if window is None:
        return Span(0, key.extent)
    seen_from, seen_until = window
    begin, end = code.local("int64"), code.local("int64")
    code.set(begin, code.integer(key.extent))
    code.set(end, int64(0))
    with code.loop(queries.count) as nth:
        at = outer | {stage.axes[-2]: queries.start + nth}
        code.set(begin, tirx.Min(code.get(begin), code.value(expr.substitute(seen_from, at), 1)))
        code.set(end, tirx.Max(code.get(end), code.value(expr.substitute(seen_until, at), 1)))
    first, last = combine("min", code.get(begin)), combine("max", code.get(end))
    count = code.bind(tirx.Max(tirx.Sub(last, first), int64(0)))
    return Span(code.index(first, key.extent + 1), code.index(count, key.extent + 1))
