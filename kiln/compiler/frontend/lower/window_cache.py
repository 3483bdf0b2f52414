"""A cache that holds only a window of the latest keys or values, from row 0 on and in order.

When it is full, it drops as many of the oldest rows as it has beyond the window, and one more.
"""

from __future__ import annotations

from kiln.compiler.ir import dims
from kiln.compiler.ir.dims import Dim, Shape
from kiln.compiler.ir.expr import Expr, Tensor, call, if_less, index_value, lookup, select
from kiln.compiler.ir.program_builder import ProgramBuilder, replaced


class WindowCache:
    """`starts` has each sequence's count of earlier tokens, and the `dropped` ones count from its first."""

    def __init__(self, b: ProgramBuilder, room: Dim, window: int, starts: Tensor, new: Dim) -> None:
        self.b, self.room, self.starts, self.new = b, room, starts, new
        b.require_at_most(window, room, "the cache must hold the window")
        at_once = index_value(dims.maximum(room - window, 0) + 1)

        def dropped(tokens: Expr) -> Expr:
            return (call("max", tokens - index_value(room), 0) + at_once - 1) / at_once * at_once

        self.dropped_before = b.map(dropped, starts)
        self.dropped_after = b.map(lambda start: dropped(start + index_value(new)), starts)

    def joined(self, past: Tensor, rows: Tensor) -> Tensor:
        """The rows that it held, then the new ones, then zeros."""

        def element(i: Shape) -> Expr:
            row = self._row(past, rows, i)
            return if_less(i[2], self._held(i[0]) + self.new, row.astype("float32"), 0)

        return self.b.compute(replaced(rows.shape, 2, self.room + self.new), element)

    def updated(self, past: Tensor, rows: Tensor) -> Tensor:
        """Its rows move up where they lie. Those past the last keep what they had."""
        b, present = self.b, Tensor(replaced(rows.shape, 2, self.room), past.dtype)
        shifts = b.map(lambda after, before: after - before, self.dropped_after, self.dropped_before)
        firsts = b.compute(shifts.shape, lambda i: select(shifts[i] > 0, 0, index_value(self._held(*i))))

        def write(i: Shape, r: Shape) -> tuple[Shape, Expr]:
            row = lookup(firsts[i[0]], self.room + 1) + r[0]
            source = row + lookup(shifts[i[0]], dims.LARGEST_SIZE)
            return (*i[:2], row, i[2]), self._row(present, rows, (*i[:2], source, i[2]))

        def count(i: Shape) -> Expr:
            return index_value(self._held(i[0]) + self.new) - shifts[i[0]] - firsts[i[0]]

        lanes = (*rows.shape[:2], rows.shape[3])
        return b.scatter_in_order(
            present, b.compute(present.shape, past.__getitem__), lanes, [self.room], write, count, past
        )

    def _held(self, sample: Dim) -> Dim:
        return lookup(self.starts[sample] - self.dropped_before[sample], self.room + 1)

    def _row(self, old: Tensor, rows: Tensor, i: Shape) -> Expr:
        held = self._held(i[0])
        return if_less(i[2], held, old[i], rows[replaced(i, 2, i[2] - held)].astype(old.dtype))
