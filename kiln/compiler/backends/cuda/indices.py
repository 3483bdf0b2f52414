"""Index arithmetic in 32 bits wherever the sizes' bounds allow it. A GPU has to emulate 64."""

from __future__ import annotations

from functools import reduce

from tvm import tirx

from kiln.compiler.backends.tir.builder import Tir, TirBuilder
from kiln.compiler.ir import dims
from kiln.compiler.ir.dims import Atom, Dim


class IndexBuilder(TirBuilder):
    """Indices still have the type int64. nvcc drops the conversions between one operation and the next."""

    def int32(self, dim: Dim) -> Tir:
        """For a value that is known to fit."""
        return tirx.Cast("int32", self.integer(dim))

    def integer(self, dim: Dim) -> Tir:
        if isinstance(dim, dims.Term) and dim not in self.known and not dims.as_atom(dim) and _fits(dim):
            terms = [
                reduce(tirx.Mul, [self.int32(atom.dim) for atom in atoms], tirx.IntImm("int32", factor))
                for atoms, factor in reversed(dim.parts)
            ]
            self.known[dim] = tirx.Cast("int64", self.bind(reduce(tirx.Add, terms)))
        return super().integer(dim)

    def counter_type(self, extent: Dim) -> str:
        return "int32" if _fits(extent) else "int64"

    def _compute_atom(self, atom: Atom) -> Tir:
        if not (isinstance(atom, dims.Binary) and _fits(atom.left) and _fits(atom.right)):
            return super()._compute_atom(atom)
        left, right = self.int32(atom.left), self.int32(atom.right)
        if atom.op in ("min", "max"):
            return tirx.Cast("int64", (tirx.Min if atom.op == "min" else tirx.Max)(left, right))
        if atom.op == "div" and dims.at_most(0, atom.left) and dims.at_most(1, atom.right):
            quotient = tirx.Div(tirx.Cast("uint32", left), tirx.Cast("uint32", right))
            return tirx.Cast("int64", tirx.Cast("int32", quotient))
        return super()._compute_atom(atom)


def _fits(dim: Dim) -> bool:
    """Whether every product and partial sum does."""
    bound = 0
    for atoms, factor in dims.parts(dim):
        for atom in atoms:
            factor *= max(1, *map(abs, atom.interval()))
        bound += abs(factor)
    return bound < 2**31
