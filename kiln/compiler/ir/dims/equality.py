"""Which sizes are equal, given some differences that are zero."""

from __future__ import annotations

from collections.abc import Iterable

from kiln.compiler.ir.dims.terms import Dim, Symbol, exact_div, parts, symbols


class EqualSizes:
    """A union-find over symbols and whatever a difference says that each of them equals."""

    def __init__(self, zeros: Iterable[Dim]) -> None:
        self._parents: dict[Dim, Dim] = {}
        for zero in zeros:
            for symbol in symbols([zero]):
                if (value := _solved(zero, symbol)) is not None and self.find(value) != self.find(symbol.dim):
                    self._parents[self.find(value)] = self.find(symbol.dim)

    def find(self, size: Dim) -> Dim:
        """The same dim for all sizes that are known to be equal."""
        while size in self._parents:
            size = self._parents[size]
        return size


def _solved(zero: Dim, symbol: Symbol) -> Dim | None:
    factor = dict(parts(zero)).get((symbol,), 0)
    return exact_div(symbol.dim * factor - zero, factor)
