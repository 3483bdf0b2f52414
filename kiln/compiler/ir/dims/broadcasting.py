"""The sizes that dims broadcast to."""

from __future__ import annotations

from collections.abc import Sequence

from kiln.compiler.ir.dims.terms import Binary, Dim, Shape, Term, as_atom, interval


def stretch(a: Dim, b: Dim) -> Dim:
    """The size that `a` and `b` broadcast to, given that they do."""
    if a == b or b == 1:
        return a
    if a == 1:
        return b
    a, b = sorted((a, b), key=lambda dim: (isinstance(dim, Term), repr(dim)))
    for this, other in ((a, b), (b, a)):
        low, high = interval(this)
        if low > 1 or high < 1 or other in _stretched(this) or is_capped(other, this):
            return this
    return Binary("stretch", a, b).dim


def _stretched(dim: Dim) -> list[Dim]:
    atom = as_atom(dim)
    if isinstance(atom, Binary) and atom.op == "stretch":
        return [atom.left, atom.right, *_stretched(atom.left), *_stretched(atom.right)]
    return []


def is_capped(dim: Dim, whole: Dim) -> bool:
    """Whether `dim` is min(c, whole) with c > 1, like a table's slice. Those broadcast only if equal."""
    atom = as_atom(dim)
    if not (isinstance(atom, Binary) and atom.op == "min"):
        return False
    return any(
        x == whole and interval(y)[0] > 1 for x, y in ((atom.left, atom.right), (atom.right, atom.left))
    )


def broadcast_shapes(*shapes: Sequence[Dim]) -> Shape:
    result: list[Dim] = [1] * max(map(len, shapes), default=0)
    for shape in shapes:
        for position in range(-len(shape), 0):
            result[position] = stretch(result[position], shape[position])
    return tuple(result)
