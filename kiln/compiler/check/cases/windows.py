"""Sizes at which a sequence is longer than an attention's window, so that the window hides some keys."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

from kiln.compiler.check.cases.sizes import MOST_ARITHMETIC, MOST_ELEMENTS, call_sizes
from kiln.compiler.frontend.analysis.decoders import find_decoder
from kiln.compiler.frontend.analysis.sizes import consistent
from kiln.compiler.frontend.graph.model import Graph, Sizes
from kiln.compiler.frontend.partition.dataflow import writes
from kiln.compiler.frontend.partition.work import arithmetic, shape_at
from kiln.compiler.ir import dims
from kiln.compiler.ir.dims import Dim, Symbol

WINDOW_LABELS = ("longer than the window", "step past the window")

_WINDOW_ATTRIBUTES = ("local_window_size", "left_window_size", "right_window_size")
_PADDED_BATCH = 2
_OVERHANG = 13  # tokens beyond the window


@dataclass(frozen=True)
class _Window:
    size: int
    batch: Dim
    heads: Dim
    queries: Dim
    keys: Dim  # the new ones


def window_sizes(graph: Graph) -> dict[str, list[Sizes]]:
    """By label, for the widest window that the hints and the budget let a call pass."""
    decoder, plans = find_decoder(graph), dict[str, list[Sizes]]()
    for window in sorted(dict.fromkeys(_windows(graph)), key=lambda each: each.size):
        length = window.size + _OVERHANG
        if decoder is None:
            calls = [_whole_sequences(graph, window, length)]
        else:
            calls = [call_sizes(graph, decoder, _PADDED_BATCH, *call) for call in ((length, 0), (1, length))]
        for label, sizes in zip(WINDOW_LABELS, calls, strict=False):
            every = {**graph.usual, **sizes}
            reached = decoder.longest(every) if decoder else dims.evaluate(window.keys, every)
            scores = reached * dims.evaluate(window.batch * window.heads * window.queries, every)
            if reached > window.size and scores <= MOST_ELEMENTS and _is_affordable(graph, every):
                plans[label] = [sizes]
    return plans


def _windows(graph: Graph) -> Iterator[_Window]:
    for node in graph.outer_nodes:
        size = max(node.attributes.get(name, -1) for name in _WINDOW_ATTRIBUTES)
        if size < 0 or node.op_type not in ("Attention", "GroupQueryAttention"):
            continue
        query, key = (each.shape if each else None for each in node.inputs[:2])
        if query and len(query) >= 3:
            heads = node.attributes.get("num_heads") or node.attributes.get("q_num_heads") or query[1]
            yield _Window(size, query[0], heads, query[-2], (key or query)[-2])


def _whole_sequences(graph: Graph, window: _Window, length: int) -> Sizes:
    sizes, pinned = graph.input_sizes({}), list[Symbol]()
    for dim, wished in ((window.batch, _PADDED_BATCH), (window.queries, length), (window.keys, length)):
        if isinstance(symbol := dims.as_atom(dim), Symbol) and symbol in sizes:
            sizes[symbol] = symbol.nearest(wished)
            pinned.append(symbol)
    return consistent(graph, sizes, pinned)


def _is_affordable(graph: Graph, sizes: Sizes) -> bool:
    results = (value for node in graph.nodes for value in writes(node) if not value.is_known)
    counts = [math.prod(shape_at(value, sizes)) for value in (*graph.required_inputs, *results)]
    held = sum(math.prod(shape_at(value, sizes)) for value in (*graph.required_inputs, *graph.outputs))
    work = sum(arithmetic(node, sizes) for node in graph.nodes)
    return max([held, *counts]) <= MOST_ELEMENTS and work <= MOST_ARITHMETIC
