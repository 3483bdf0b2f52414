"""Finds embedding bags: reductions over rows that are looked up by data, however they are spelled."""

from __future__ import annotations

from collections.abc import Iterable

from kiln.compiler import dims
from kiln.compiler.dims import Atom
from kiln.compiler.program import expr
from kiln.compiler.program.expr import Lookup, Tensor
from kiln.compiler.program.ops import Compute, Op, axes_of


def find_bags(ops: Iterable[Op]) -> set[Tensor]:
    """The results of reductions along an axis on which a lookup varies."""
    gathered: dict[Tensor, list[int]] = {}  # with the axes along which they were gathered
    bags = set()
    for op in ops:
        if not isinstance(op, Compute):
            continue
        varying: set[Atom] = set()
        for load in expr.loads(op.body):
            for axis, position in enumerate(load.index):
                looks_up = any(isinstance(atom, Lookup) for atom in dims.atoms_in(position))
                if looks_up or axis in gathered.get(load.tensor, ()):
                    varying |= dims.variables(position)
        if op.reducer is None:
            gathered[op.output] = [n for n, axis in enumerate(axes_of(op.output.shape)) if axis in varying]
        elif not varying.isdisjoint(axes_of(op.extents, "r")):
            bags.add(op.output)
    return bags
