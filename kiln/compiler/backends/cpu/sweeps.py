"""Loops that cover a span with vectors."""

from __future__ import annotations

from collections.abc import Iterator

from kiln.compiler.backends.cpu.emitter import CpuEmitter
from kiln.compiler.backends.tir.builder import Span
from kiln.compiler.backends.tir.emitter import lanes_from
from kiln.compiler.ir.dims import Dim


def sweep(code: CpuEmitter, span: Span, *, widen: int = 1) -> Iterator[tuple[Dim, int]]:
    """As `sweep_together`, a vector at a time."""
    for (position,), lanes in sweep_together(code, span, 1, widen):
        yield position, lanes


def sweep_together(
    code: CpuEmitter, span: Span, together: int, widen: int = 1
) -> Iterator[tuple[list[Dim], int]]:
    """Covers a span with loops, and in each yields (positions, lanes): long steps first, then what is left.

    A long step is `together` vectors, or one that is `widen` times as wide.
    """
    start, count, lanes = span.start, span.count, code.machine.lanes
    for vectors, width in dict.fromkeys([(together, lanes * widen), (1, lanes), (1, 1)]):
        if isinstance(count, int) and count < together * lanes and vectors == 1 and width <= lanes:
            # A known remainder needs no loop: LLVM splits a vector of any width.
            vectors, width = (count // lanes, lanes) if width > 1 and count >= lanes else (1, count)
        step = vectors * width
        if step == 0 or (trips := count // step) == 0:
            continue
        with code.loop(trips) as trip:
            yield [lanes_from(start + trip * step + v * width, width) for v in range(vectors)], width
        start, count = start + trips * step, count - trips * step
