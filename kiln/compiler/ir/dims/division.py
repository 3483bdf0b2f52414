"""Division of dims, simplified so that a split index cancels when it is flattened again."""

from __future__ import annotations

import math
from functools import lru_cache

from kiln.compiler.ir.dims.bounds import at_most
from kiln.compiler.ir.dims.terms import (
    Binary,
    Dim,
    Term,
    as_atom,
    collect,
    interval,
    parts,
    without_atom,
)


def _divide(dim: Dim, divisor: Dim) -> tuple[Dim, Dim]:
    """(q, r) with dim == q * divisor + r, where q takes the products that are whole multiples."""
    lead_atoms, lead_factor = max(parts(divisor), key=lambda part: len(part[0]))
    quotient: Dim = 0
    for _ in range(4 * len(parts(dim))):
        for atoms, factor in parts(dim):
            if factor % lead_factor == 0 and all(atoms.count(a) >= lead_atoms.count(a) for a in lead_atoms):
                for atom in lead_atoms:
                    atoms = without_atom(atoms, atom)
                step = collect([(atoms, factor // lead_factor)])
                quotient, dim = quotient + step, dim - step * divisor
                break
        else:
            break
    return quotient, dim


def exact_div(dim: Dim, divisor: Dim) -> Dim | None:
    """The quotient, where `divisor` divides `dim` as a polynomial."""
    if divisor == 0:
        return None
    quotient, rest = _divide(dim, divisor)
    return quotient if rest == 0 else None


@lru_cache(maxsize=1 << 16)
def floor_div(dim: Dim, divisor: Dim) -> Dim:
    """Rounds down. A symbolic divisor is taken not to be zero: `a * b // b` is `a`."""
    if isinstance(divisor, int):
        if isinstance(dim, int) or divisor == 0:
            return dim // divisor if divisor else 0
        if divisor < 0:
            return floor_div(-dim, -divisor)
    quotient, rest = _divide(dim, divisor)
    if rest == 0 or (at_most(0, rest) and at_most(rest, divisor - 1)):
        return quotient
    if isinstance(divisor, Term):
        return quotient + Binary("div", rest, divisor).dim
    low, high = interval(rest)
    if low // divisor == high // divisor:
        return quotient + low // divisor
    # (g*x + y) // (g*d) is x // d when 0 <= y < g: a vector's lanes never straddle a boundary.
    common_factors = {math.gcd(factor, divisor) for atoms, factor in parts(rest) if atoms} - {1}
    for common in sorted(common_factors, reverse=True):
        coarse, fine = _divide(rest, common)
        carry = interval(fine)[0] // common
        if carry == interval(fine)[1] // common:
            return quotient + floor_div(coarse + carry, divisor // common)
    inner = as_atom(rest)
    if isinstance(inner, Binary) and inner.op == "div" and isinstance(inner.right, int):
        return quotient + floor_div(inner.left, inner.right * divisor)
    return quotient + Binary("div", rest, divisor).dim


def ceil_div(dim: Dim, divisor: Dim) -> Dim:
    return floor_div(dim + divisor - 1, divisor)
