"""Transposes a square of values that is held in vectors."""

from __future__ import annotations

from collections.abc import Sequence

from tvm import tirx

from kiln.compiler.backends.tir.builder import Tir, TirBuilder


def transposed(code: TirBuilder, vectors: Sequence[Tir]) -> list[Tir]:
    """There are as many vectors as lanes. Each round swaps one bit of the row with that bit of the lane."""
    lanes, rows = len(vectors), list(vectors)
    for bit in (1 << n for n in range(lanes.bit_length() - 1)):
        low = [lanes + lane - bit if lane & bit else lane for lane in range(lanes)]
        for row in (row for row in range(lanes) if not row & bit):
            pair = [rows[row], rows[row + bit]]
            rows[row] = code.bind(tirx.Shuffle(pair, low))
            rows[row + bit] = code.bind(tirx.Shuffle(pair, [lane + bit for lane in low]))
    return rows
