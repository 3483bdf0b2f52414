"""Replaces the symbols and axes in dims, and simplifies what results."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import cast

from kiln.compiler.ir.dims.bounds import maximum, minimum, named
from kiln.compiler.ir.dims.broadcasting import stretch
from kiln.compiler.ir.dims.terms import (
    Atom,
    Binary,
    Counted,
    Dim,
    Monomial,
    Named,
    Substitution,
    Symbol,
    Term,
    collect,
    floor_div,
    parts,
    product,
    symbols,
)


def binary(op: str, left: Dim, right: Dim) -> Dim:
    """What a `Binary` with these operands simplifies to."""
    builders: dict[str, Callable[[Dim, Dim], Dim]]
    builders = {"div": floor_div, "min": minimum, "max": maximum, "stretch": stretch}
    return builders[op](left, right)


def _replaced(atom: Atom, values: Substitution) -> Dim:
    if atom.variables.isdisjoint(values):
        return atom.dim
    if isinstance(atom, Binary):
        return binary(atom.op, substitute(atom.left, values), substitute(atom.right, values))
    if isinstance(atom, Named):
        return named(substitute(atom.value, values))
    return atom.substitute(values)


def substitute(dim: Dim, values: Substitution) -> Dim:
    """Replace symbols or axes, all at once."""
    if not isinstance(dim, Term) or dim.variables.isdisjoint(values):
        return dim
    products: list[tuple[Monomial, int]] = []
    for atoms, factor in dim.parts:
        products += parts(product(_replaced(atom, values) for atom in atoms) * factor)
    return collect(products)


def with_leaders(dim: Dim) -> Dim:
    """What it is where all the axes that share a name are equal."""
    return substitute(dim, {symbol: symbol.namesake.dim for symbol in symbols([dim]) if symbol.namesake})


def evaluate(dim: Dim, sizes: Mapping[Symbol, int]) -> int:
    """A symbol that is given no size has that of its namesake, or if it is counted its most."""
    value = substitute(dim, cast("Substitution", sizes))
    if isinstance(value, Term):
        dim = substitute(dim, {s: s.most for s in symbols([value]) if isinstance(s, Counted)})
        leaders = {symbol: sizes[symbol.leader] for symbol in symbols([dim]) if symbol.leader in sizes}
        value = substitute(dim, cast("Substitution", {**leaders, **sizes}))
    if isinstance(value, Term):
        raise KeyError(f"no size is given for {value}")
    return value
