"""Choose the size at which to check, tune and time each dimension that the caller left open."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice

from kiln.compiler.frontend.graph.model import SymbolSource
from kiln.compiler.ir.dims import Dim, Symbol, as_atom, evaluate, substitute, symbols

Equality = tuple[Dim, Dim]

_SEQUENCE = 128
_IMAGE_SIDE = 224
_SMALL = 16  # For volumes and wide features, where several sizes multiply.
_COLOURS = 3
# One row that is timed over and over teaches the processor its every branch, which no real load does.
_ROWS_FOR_TREES = 256
_SEQUENCE_NAME = re.compile(r"seq|len|time|frame|token|past", re.IGNORECASE)
_LARGEST_SEARCHED = 1024
_MOST_SEARCHES = 32


def usual_sizes(
    sources: Mapping[Symbol, SymbolSource],
    given: Mapping[Symbol, int],
    equalities: Sequence[Equality],
    *,
    has_trees: bool = False,
) -> dict[Symbol, int]:
    """Start from what such an axis usually is, then move to sizes that the model's operators accept."""
    settled = _demanded(equalities) | dict(given)
    batch = _ROWS_FOR_TREES if has_trees else 1
    sizes = {
        symbol: symbol.nearest(_guess(symbol, source, settled, batch)) for symbol, source in sources.items()
    } | settled
    return _fitted(sizes, equalities, set(sizes) - set(settled), nearest=False)


def fitted_sizes(wished: Mapping[Symbol, int], equalities: Sequence[Equality]) -> dict[Symbol, int]:
    """The wished sizes, each moved to the nearest that the operators accept."""
    return _fitted(dict(wished), equalities, set(wished), nearest=True)


def _fitted(
    sizes: dict[Symbol, int], equalities: Sequence[Equality], movable: set[Symbol], *, nearest: bool
) -> dict[Symbol, int]:
    unmet = (pair for pair in equalities if not _holds(pair, sizes))
    for pair in islice(unmet, _MOST_SEARCHES):
        related = [other for other in equalities if not set(symbols(pair)).isdisjoint(symbols(other))]
        met = [other for other in related if _holds(other, sizes)]
        sizes |= _solve(pair, met, sizes, movable, nearest)
    return sizes


def _holds(pair: Equality, sizes: Mapping[Symbol, int]) -> bool:
    return evaluate(pair[0] - pair[1], {symbol: sizes[symbol] for symbol in symbols(pair)}) == 0


def _demanded(equalities: Iterable[Equality]) -> dict[Symbol, int]:
    """Sizes that a weight dictates, as a convolution's do its input's channels."""
    demanded: dict[Symbol, int] = {}
    for pair in equalities:
        for dim, size in (pair, pair[::-1]):
            symbol = as_atom(dim)
            if isinstance(symbol, Symbol) and isinstance(size, int) and symbol.allows(size):
                demanded.setdefault(symbol, size)
    return demanded


def _guess(symbol: Symbol, source: SymbolSource, settled: Mapping[Symbol, int], batch: int) -> int:
    value, axis = source.value, source.axis
    shape = [substitute(dim, dict(settled.items())) for dim in value.shape or ()]
    if value.producer is not None:
        open_axes = sum(not isinstance(dim, int) for dim in shape)
        return _SEQUENCE if open_axes <= 2 else _SMALL
    if "batch" in symbol.name.lower():
        return batch
    if _SEQUENCE_NAME.search(symbol.name):
        return _SEQUENCE
    if axis == 0:
        return batch
    if len(shape) < 4:
        return _SEQUENCE
    channels_last = shape[-1] in (1, 3, 4)
    if axis == 1 and not channels_last:
        return _COLOURS
    if len(shape) > 4:
        return _SMALL
    is_image = channels_last or not any(isinstance(dim, int) for dim in shape[2:])
    return _IMAGE_SIDE if is_image else _SEQUENCE


def _solve(
    pair: Equality, keep: Sequence[Equality], sizes: Mapping[Symbol, int], movable: set[Symbol], nearest: bool
) -> dict[Symbol, int]:
    """Move the sizes that are alike together, as an image's sides are, or else one alone."""
    involved = [symbol for symbol in symbols(pair) if symbol in movable]
    sides = [evaluate(side, sizes) for side in pair]
    alone = [[symbol] for symbol in involved if symbol.dim in pair]
    if len(alone) == 2 and 1 in sides and not nearest:  # A batch stays 1.
        alone.sort(key=lambda group: sizes[group[0]] == 1)
    alike = [[other for other in involved if sizes[other] == size] for size in {sizes[s] for s in involved}]
    for group in (*alone, *alike, *([symbol] for symbol in involved)):
        choices = [*sides, *range(_LARGEST_SEARCHED, 0, -1)]
        for size in (
            sorted(choices, key=lambda size: abs(size - sizes[group[0]])) if nearest and group else choices
        ):
            if size > 0 and all(symbol.allows(size) for symbol in group):
                moved = dict.fromkeys(group, size)
                trial = {**sizes, **moved}
                if _holds(pair, trial) and all(_holds(other, trial) for other in keep):
                    return moved
    return {}
