"""The tables that lead from a token's place in the padded batch to its place among the kept, and back."""

from __future__ import annotations

from kiln.compiler.ir import dims, expr
from kiln.compiler.ir.dims import Dim, Shape
from kiln.compiler.ir.expr import Expr, Tensor, index_value, lookup, select
from kiln.compiler.ir.padding import Padding
from kiln.compiler.ir.program_builder import ProgramBuilder


class Tables:
    """Kept tokens lie in their order, row after row. Each has a slot, from 0 to `kept`.

    Attention takes `longest` slots for each row, from its `base`, so that none is past the last.
    """

    def __init__(self, b: ProgramBuilder, padding: Padding, mask: Tensor) -> None:
        self.batch = rows, length = padding.rows, padding.length
        self.kept, self.longest = padding.kept.dim, padding.longest.dim
        is_kept = _kept_tokens(b, padding, mask)
        ranks = _running_sums(b, is_kept)
        self._counts = b.compute((rows,), lambda i: ranks[i[0], length - 1])
        ends = _running_sums(b, self._counts)
        self._starts = b.compute((rows,), lambda i: ends[i] - self._counts[i])
        last_base = index_value(self.kept - self.longest)
        self._bases = b.compute((rows,), lambda i: expr.call("min", self._starts[i], last_base))
        # A dropped token gets a kept one of its row, so that what the mask cancels is finite.
        self._slots = b.compute(self.batch, lambda i: self._starts[i[0]] + expr.call("max", ranks[i] - 1, 0))
        room = self.kept + rows * length

        def place_token(i: Shape, _: Shape) -> tuple[Shape, Expr]:
            flat = dims.ravel(i, self.batch)
            slot = select(is_kept[i] > 0, self._slots[i], index_value(self.kept + flat))
            return (lookup(slot, room),), index_value(flat)

        flats = b.scatter_in_order(Tensor((room,), "int64"), None, self.batch, (), place_token)
        self._rows = b.compute((self.kept,), lambda i: flats[i] / index_value(length))
        self._positions = b.compute((self.kept,), lambda i: flats[i] - self._rows[i] * index_value(length))

    def token(self, slot: Dim) -> tuple[Dim, Dim]:
        rows, length = self.batch
        return 0 if rows == 1 else lookup(self._rows[slot], rows), lookup(self._positions[slot], length)

    def slot(self, row: Dim, position: Dim) -> Dim:
        return lookup(self._slots[row, position], self.kept)

    def base(self, row: Dim) -> Dim:
        return lookup(self._bases[row], self.kept - self.longest + 1)

    def window(self, row: Dim) -> tuple[Expr, Expr]:
        """Where the row's own tokens begin and end, counted from its base."""
        begin = self._starts[row] - self._bases[row]
        return begin, begin + self._counts[row]

    def from_base(self, slot: Dim, row: Dim) -> Dim:
        return lookup(index_value(slot) - self._bases[row], self.longest)


def _kept_tokens(b: ProgramBuilder, padding: Padding, mask: Tensor) -> Tensor:
    """1 or 0, by the rule of `Padding`."""
    batch = rows, length = padding.rows, padding.length

    def equals(row: Dim, position: Dim, value: float) -> Expr:
        element = mask[dims.unravel(row * length + position, mask.shape)]
        return expr.equal(element.astype("float64"), value)

    def count(condition: Expr) -> Expr:
        return condition.astype("int64")

    is_pad = b.compute(batch, lambda i: equals(i[0], i[1], padding.pad))
    pads = b.reduce("add", (rows,), (length,), lambda i, r: count(is_pad[i[0], r[0]]))
    reasons = [b.compute((rows,), lambda i: expr.equal(pads[i], index_value(length)))]
    if (live := padding.live) is not None:
        lives = b.reduce("add", (rows,), (length,), lambda i, r: count(equals(i[0], r[0], live)))
        reasons.append(b.compute((rows,), lambda i: pads[i] + lives[i] < index_value(length)))
    if (anchor := padding.anchor) is not None:
        reasons.append(b.compute((rows,), lambda i: is_pad[i[0], lookup(index_value(anchor), length)]))

    def is_kept(i: Shape) -> Expr:
        kept = ~is_pad[i]
        for keeps_all in reasons:
            kept = kept | keeps_all[i[0]]
        return count(kept)

    return b.compute(batch, is_kept)


def _running_sums(b: ProgramBuilder, x: Tensor) -> Tensor:
    """Along the last axis, each with its own term."""
    sums = Tensor(x.shape, x.dtype)

    def add(i: Shape, r: Shape) -> tuple[Shape, Expr]:
        before = expr.if_less(0, r[0], sums[*i, r[0] - 1], 0)
        return (*i, r[0]), before + x[*i, r[0]]

    return x if x.shape[-1] == 1 else b.scatter_in_order(sums, None, x.shape[:-1], x.shape[-1:], add)
