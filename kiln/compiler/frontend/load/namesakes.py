"""Decide which of the input axes that share a name are one symbol.

A name is only a hint, so each axis starts as a symbol of its own, with the name's range. Those that an op
needs to be equal are then joined.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import replace
from typing import TypeAlias

from kiln.compiler.frontend.graph.scopes import unique_name
from kiln.compiler.frontend.load.usual import Equality
from kiln.compiler.ir import dims
from kiln.compiler.ir.dims import Atom, Dim, Shape, Symbol

Shapes: TypeAlias = "Mapping[str, Shape | None]"  # by input

_CACHE_NAME = re.compile(r"past|cache", re.IGNORECASE)
_MOST_OPERANDS = 4  # Attention takes so many tensors of one shape. More are the caches of several layers.


def separated(shapes: Shapes) -> Shapes:
    """The first axis with a name keeps its symbol, and each later one gets a namesake of that.

    The layers of a cache count as one input. With sizes of their own, no two could share a kernel.
    """
    taken = {symbol.name for shape in shapes.values() for symbol in dims.symbols(shape or ())}
    alike = Counter(shapes.values())
    seen: set[Symbol] = set()
    by_place: dict[Hashable, Dim] = {}

    def own(name: str, shape: Shape, axis: int) -> Dim:
        if not isinstance(symbol := dims.as_atom(shape[axis]), Symbol):
            return shape[axis]
        is_cache = len(shape) == 4 and (alike[shape] > _MOST_OPERANDS or _CACHE_NAME.search(name))
        place = shape if is_cache else name, axis
        if place not in by_place:
            if symbol in seen:
                symbol = replace(symbol, name=unique_name(f"{symbol.name} in {name}", taken), namesake=symbol)
            seen.add(symbol)
            by_place[place] = symbol.dim
        return by_place[place]

    return {
        name: None if shape is None else tuple(own(name, shape, axis) for axis in range(len(shape)))
        for name, shape in shapes.items()
    }


def joined(shapes: Shapes, required: Iterable[Equality]) -> Shapes:
    """With one symbol for the axes of a name that these equalities hold equal."""
    classes = dims.EqualSizes(left - right for left, right in required)
    first: dict[Hashable, Symbol] = {}
    chosen: dict[Atom, Dim] = {}
    for shape in shapes.values():
        for symbol in map(dims.as_atom, shape or ()):
            if isinstance(symbol, Symbol):
                chosen[symbol] = first.setdefault((symbol.leader, classes.find(symbol.dim)), symbol).dim
    return _substituted(shapes, chosen)


def unrelated(shapes: Shapes) -> Shapes:
    """For a model that cannot run with one size for each name. Each axis then has a usual size of its own."""
    found = dims.symbols(size for shape in shapes.values() for size in shape or ())
    return _substituted(shapes, {symbol: replace(symbol, namesake=None).dim for symbol in found})


def _substituted(shapes: Shapes, chosen: Mapping[Atom, Dim]) -> Shapes:
    return {
        name: None if shape is None else tuple(dims.substitute(size, chosen) for size in shape)
        for name, shape in shapes.items()
    }


def can_be_equal(required: Iterable[Equality]) -> bool:
    """Not if, with one size for each name, an op takes only empty tensors, as where it needs n = 2 * n."""
    for left, right in required:
        gap = dims.substitute(left - right, {s: s.dim + 1 for s in dims.symbols((left, right)) if s.low == 0})
        if dims.at_most(1, gap) or dims.at_most(gap, -1):
            return False
    return True
