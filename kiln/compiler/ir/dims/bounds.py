"""Proves inequalities between dims, and takes their extremes."""

from __future__ import annotations

from collections.abc import Iterator
from functools import lru_cache

from kiln.compiler.ir.dims.terms import (
    Axis,
    Binary,
    Dim,
    Symbol,
    collect,
    interval,
    parts,
    without_atom,
)


def at_most(a: Dim, b: Dim) -> bool:
    """Whether a <= b is proved for every size and index."""
    return _nonnegative(b - a, 8)


@lru_cache(maxsize=1 << 16)
def _nonnegative(dim: Dim, depth: int) -> bool:
    low, high = interval(dim)
    if low >= 0 or high < 0 or depth == 0:
        return low >= 0
    return any(_nonnegative(bound, depth - 1) for bound in _lower_bounds(dim))


def _lower_bounds(dim: Dim) -> Iterator[Dim]:
    """Simpler dims that are negative whenever `dim` is, each with one atom replaced by its extreme."""
    candidates = [
        (atom, atoms, factor)
        for atoms, factor in parts(dim)
        for atom in atoms
        if not isinstance(atom, Symbol)
        and all(other.interval()[0] >= 0 for other in without_atom(atoms, atom))
    ]
    if not candidates:
        return
    # Compound atoms go first: the axes inside them may cancel against those outside.
    atom, atoms, factor = min(candidates, key=lambda candidate: isinstance(candidate[0], Axis))
    weight = collect([(without_atom(atoms, atom), factor)])
    rest = dim - weight * atom.dim
    if isinstance(atom, Axis) and factor < 0:
        yield rest + weight * (atom.extent - 1)
        return
    if isinstance(atom, Binary) and atom.op == ("min" if factor < 0 else "max"):
        yield rest + weight * atom.left
        yield rest + weight * atom.right
    if isinstance(atom, Binary) and atom.op == "div" and isinstance(atom.right, int):
        yield rest * atom.right + weight * (atom.left if factor < 0 else atom.left - atom.right + 1)
    yield rest + weight * atom.interval()[factor < 0]


def minimum(a: Dim, b: Dim) -> Dim:
    return a if at_most(a, b) else b if at_most(b, a) else Binary("min", *sorted((a, b), key=repr)).dim


def maximum(a: Dim, b: Dim) -> Dim:
    return b if at_most(a, b) else a if at_most(b, a) else Binary("max", *sorted((a, b), key=repr)).dim


def clamp(dim: Dim, low: Dim, high: Dim) -> Dim:
    return minimum(maximum(dim, low), high)
