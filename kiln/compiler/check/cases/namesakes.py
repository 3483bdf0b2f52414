"""Sizes at which the axes that share a name differ, as far as the graph's ops allow that."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from kiln.compiler.frontend.graph.model import Graph, Sizes
from kiln.compiler.ir import dims
from kiln.compiler.ir.dims import Symbol

UNEQUAL, BROADCAST, FIRST_BROADCAST = NAMESAKE_LABELS = ("unequal", "broadcast", "first broadcast")

_MOST_CHOICES = 4


def namesake_sizes(graph: Graph, equal: Sizes) -> dict[str, list[Sizes]]:
    """For each label, departures from these equal sizes, to try in turn."""
    start = {**{symbol: equal[symbol.leader] for symbol in graph.namesakes}, **equal}
    leaders = list(dict.fromkeys(symbol.leader for symbol in graph.namesakes))

    def another(symbol: Symbol) -> int:
        size, distance = start[symbol], symbol.step * (1 + graph.namesakes.index(symbol) % 3)
        return symbol.nearest(size + distance if size < symbol.high else size - distance)

    plans = {
        UNEQUAL: _departures(graph, start, graph.namesakes, another),
        BROADCAST: _departures(graph, start, graph.namesakes, lambda _: 1),
        FIRST_BROADCAST: _departures(graph, start, leaders, lambda _: 1),
    }
    return {label: choices for label, choices in plans.items() if choices}


def _departures(
    graph: Graph, start: Sizes, symbols: Sequence[Symbol], wish: Callable[[Symbol], int]
) -> list[Sizes]:
    """With as many of these symbols moved as can be, and then with each alone."""
    wishes = {s: wish(s) for s in symbols if wish(s) != start[s] and s.allows(wish(s))}
    together = start
    for symbol, size in wishes.items():
        if _fits(graph, trial := {**together, symbol: size}):
            together = trial
    choices: list[Sizes] = []
    for sizes in (together, *({**start, symbol: size} for symbol, size in wishes.items())):
        if sizes != start and sizes not in choices and _fits(graph, sizes):
            choices.append(sizes)
    return choices[:_MOST_CHOICES]


def _fits(graph: Graph, sizes: Sizes) -> bool:
    for pair, may_broadcast in graph.demands.items():
        left, right = (dims.evaluate(side, sizes) for side in pair)
        if left != right and not (may_broadcast and 1 in (left, right)):
            return False
    return True
