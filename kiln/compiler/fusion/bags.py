"""Finds embedding bags: reductions over rows that are looked up by data, however they are spelled."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from kiln.compiler.ir import dims, expr
from kiln.compiler.ir.dims import Atom
from kiln.compiler.ir.expr import Load, Lookup, Tensor
from kiln.compiler.ir.program import Compute, Op, axes_of


def find_bags(ops: Iterable[Op]) -> set[Tensor]:
    """The results of reductions along an axis on which a lookup varies."""
    gathered: dict[Tensor, list[int]] = {}  # with the axes along which they were gathered
    bags = set()
    for op in ops:
        if not isinstance(op, Compute):
            continue
        loops = [axis for axis in (*axes_of(op.output.shape), *axes_of(op.extents, "r")) if axis.extent != 1]
        # Masks and scales are broadcast. Any other operand that is not gathered, as attention's scores
        # are not, has to be stored anyway, and then the rows are no bag.
        rows = [load for load in expr.loads(op.body) if load.variables.issuperset(loops)]
        lookups = [_lookup_variables(load, gathered) for load in rows]
        varying = set().union(*lookups) if all(lookups) else set()
        if op.reducer is None:
            gathered[op.output] = [n for n, axis in enumerate(axes_of(op.output.shape)) if axis in varying]
        elif not varying.isdisjoint(axes_of(op.extents, "r")):
            bags.add(op.output)
    return bags


def _lookup_variables(load: Load, gathered: Mapping[Tensor, Sequence[int]]) -> set[Atom]:
    varying: set[Atom] = set()
    for axis, position in enumerate(load.index):
        looks_up = any(isinstance(atom, Lookup) for atom in dims.atoms_in(position))
        if looks_up or axis in gathered.get(load.tensor, ()):
            varying |= dims.variables(position)
    return varying
