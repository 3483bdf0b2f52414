"""The extremes of dims."""

from __future__ import annotations

from kiln.compiler.ir.dims.terms import Binary, Dim, Named, at_most, interval


def minimum(a: Dim, b: Dim) -> Dim:
    return a if at_most(a, b) else b if at_most(b, a) else Binary("min", *sorted((a, b), key=repr)).dim


def maximum(a: Dim, b: Dim) -> Dim:
    return b if at_most(a, b) else a if at_most(b, a) else Binary("max", *sorted((a, b), key=repr)).dim


def clamp(dim: Dim, low: Dim, high: Dim) -> Dim:
    return minimum(maximum(dim, low), high)


def named(dim: Dim) -> Dim:
    """`dim`, or 1 if that is less, as a single atom."""
    high = interval(dim)[1]
    return max(high, 1) if isinstance(dim, int) or high <= 1 else Named(maximum(dim, 1), high).dim
