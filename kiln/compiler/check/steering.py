"""Change a case so that it enters a body: its sizes to what the body demands, its values to what opens it."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from itertools import islice

import numpy as np

from kiln.compiler.check.case_sizes import Sizes, input_symbols
from kiln.compiler.check.cases import Case, by_name
from kiln.compiler.check.entries import Tracer
from kiln.compiler.check.inputs import HARD_STYLES, STYLES, Feeds, InputGenerator
from kiln.compiler.frontend.graph.model import Body, Graph, Value
from kiln.compiler.frontend.load.usual import fitted_sizes
from kiln.compiler.frontend.partition.dataflow import reads
from kiln.compiler.ir.dims import symbols

_MOST_THRESHOLDS = 6
_MOST_VARIATIONS = 48
_LONGEST_GUESS = 520
_FILLED = 16  # For a size that the case left at 0, as it does for inputs that its own branch ignores.


class Steering:
    def __init__(self, graph: Graph, tracer: Tracer) -> None:
        self._graph, self._tracer = graph, tracer

    def cases(self, body: Body, like: Case) -> Iterator[Case]:
        """Cases to try in turn, each of which enters the body. `like` may have sizes and no feeds."""
        for case in self._resized(body, like):
            if (feeds := self._steered(body, case.feeds)) is not None:
                yield replace(case, feeds=feeds)

    @cached_property
    def _generator(self) -> InputGenerator:
        return InputGenerator(self._graph)

    def _resized(self, body: Body, like: Case) -> Iterator[Case]:
        graph = self._graph
        sizes = {each: like.dimensions.get(each.name, graph.usual[each]) for each in input_symbols(graph)}
        if like.label != "prefill":
            sizes = {symbol: size or min(_FILLED, symbol.high) for symbol, size in sizes.items()}
        demands = [*graph.equalities, *(pair for each in body.path for pair in each.equalities)]
        demands = [pair for pair in demands if set(symbols(pair)) <= set(sizes)]
        if like.feeds and by_name(fitted_sizes(sizes, demands)) == like.dimensions:
            yield replace(like, label=f"varied {like.label}") if like.is_sample else like
        label = "usual" if like.is_sample else like.label
        for wished in [sizes] if label == "smallest" else _lengthened(sizes):
            fitted = fitted_sizes(wished, demands)
            for style in [style for style in HARD_STYLES if style == label] or STYLES:
                yield Case(
                    label, by_name(fitted), self._generator.feeds(fitted, style), is_timed=like.is_timed
                )

    def _steered(self, body: Body, feeds: Feeds) -> Feeds | None:
        for each in body.path:
            trials = islice(_variations(each, feeds), _MOST_VARIATIONS)
            found = next((trial for trial in trials if self._tracer.entry(each, trial) is not None), None)
            if found is None:
                return None
            feeds = found
        return feeds


def _lengthened(sizes: Sizes) -> Iterator[Sizes]:
    """No equality tells that a body needs a longer input, as its convolutions may."""
    yield sizes
    if longest := max(sizes, key=sizes.__getitem__, default=None):
        longer = (factor * sizes[longest] + 1 for factor in (2, 4))
        yield from ({**sizes, longest: size} for size in longer if size <= min(longest.high, _LONGEST_GUESS))


def _variations(body: Body, feeds: Feeds) -> Iterator[Feeds]:
    """The feeds, and then with the inputs behind the condition at and beside the numbers that it holds."""
    yield feeds
    behind = _behind([] if body.owner.op_type == "Scan" else list(filter(None, body.owner.inputs[:2])))
    given = {value.name: feeds.get(value.name) for value in behind}
    inputs = {name: x for name, x in given.items() if isinstance(x, np.ndarray) and x.dtype.kind in "biuf"}
    constants = (value.constant for value in behind if value.constant is not None)
    numbers = [float(each.item()) for each in constants if each.size == 1 and each.dtype.kind in "iuf"]
    thresholds = [each for each in dict.fromkeys(numbers) if abs(each) < 2**31][:_MOST_THRESHOLDS]
    groups: list[Mapping[str, np.ndarray]] = [{name: array} for name, array in inputs.items()]
    groups += [inputs] if len(inputs) > 1 else []
    for threshold in dict.fromkeys([*thresholds, 1, 0]):
        for side in (0, 1, -1):
            for group in groups:
                yield {**feeds, **{name: _moved(array, threshold, side) for name, array in group.items()}}


def _moved(array: np.ndarray, threshold: float, side: int) -> np.ndarray:
    """Data keeps its variety, or the case would prove little."""
    if array.dtype.kind != "f":
        return np.full(array.shape, int(threshold) + side).astype(array.dtype)
    offsets = side * (abs(array) + 1) if side else array * (array.size > 1)
    return np.asarray(threshold + offsets).astype(array.dtype)


def _behind(starts: list[Value]) -> list[Value]:
    """The values whose data these follow from, the nearest first."""
    found, seen = list(starts), set(starts)
    for value in found:
        if value.producer and not value.is_known:
            earlier = [each for each in dict.fromkeys(reads(value.producer)) if each not in seen]
            found += earlier
            seen.update(earlier)
    return found
