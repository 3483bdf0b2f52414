"""Between an index and its offset in row-major memory."""

from __future__ import annotations

from collections.abc import Sequence

from kiln.compiler.ir.dims.terms import Atom, Dim, Shape, collect, floor_div, parts, product, without_atom


def ravel(index: Sequence[Dim], shape: Sequence[Dim]) -> Dim:
    flat: Dim = 0
    for position, size in zip(index, shape, strict=True):
        flat = flat * size + position
    return flat


def unravel(flat: Dim, shape: Sequence[Dim]) -> Shape:
    index: list[Dim] = []
    outer: Dim = 0
    for axis, size in enumerate(shape):
        if size == 1:
            index.append(0)
            continue
        inner = floor_div(flat, product(shape[axis + 1 :]))
        index.append(inner - outer * size)
        outer = inner
    return tuple(index)


def stride_of(dim: Dim, axis: Atom) -> Dim | None:
    """How much `dim` grows with each step of `axis`; None unless that is the same for every step."""
    steps = []
    for atoms, factor in parts(dim):
        users = [atom for atom in atoms if axis in atom.variables]
        if users and users != [axis]:
            return None
        if users:
            steps.append((without_atom(atoms, axis), factor))
    return collect(steps)
