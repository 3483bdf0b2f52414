"""The sizes at which a decoder is checked and timed: calls that could occur while it generates."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace

from kiln.compiler.check.case_sizes import MOST_ARITHMETIC, Sizes, consistent, input_symbols
from kiln.compiler.check.decoders import Decoder
from kiln.compiler.frontend.graph.model import Graph
from kiln.compiler.frontend.partition.work import arithmetic
from kiln.compiler.ir import dims
from kiln.compiler.ir.dims import Dim, Symbol

PHASES = ("prefill", "decode")

_PROMPT, _SHORTEST_PROMPT = 128, 32
_AWKWARD_NEW, _AWKWARD_PAST = 11, 67
_LONG_PAST = 1 << 10  # Rotary tables seldom end sooner, and the original says if they do.


def call_sizes(graph: Graph, decoder: Decoder, batch: int, new: int, past: int, room: int = 0) -> Sizes:
    """As near as the hints allow. With `room`, the cache is a buffer of that length."""
    sizes = {symbol: graph.usual[symbol] for symbol in input_symbols(graph)}
    pinned: list[Symbol] = []

    def wish(dim: Dim | None, size: int) -> int:
        if dim is None:
            return size
        if isinstance(symbol := dims.as_atom(dim), Symbol) and symbol not in pinned:
            sizes[symbol] = symbol.nearest(size)
            pinned.append(symbol)
        return dims.evaluate(dim, sizes)

    wish(decoder.batch, batch)
    new = wish(decoder.new, new)
    held = dims.as_atom(decoder.rooms[0])
    most = held.high if isinstance(held, Symbol) else dims.evaluate(decoder.rooms[0], sizes)
    total = wish(decoder.total, min(past, most) + new)
    for dim in decoder.rooms:
        wish(dim, room or (total if decoder.layout == "buffer" else total - new))
    return related(graph, decoder, sizes, pinned)


def related(graph: Graph, decoder: Decoder, sizes: Sizes, pinned: Collection[Symbol] = ()) -> Sizes:
    """As `consistent`. A total that is not pinned is that of the past and the new tokens."""
    total = None if decoder.total is None else dims.as_atom(decoder.total)
    if isinstance(total, Symbol) and total not in pinned:
        batch, new, past = (dims.evaluate(d, sizes) for d in (decoder.batch, decoder.new, decoder.rooms[0]))
        # ONNX Runtime takes several new tokens in several sequences only as a prompt.
        sizes = {**sizes, total: total.nearest(new if min(batch, new) > 1 else past + new)}
    return consistent(replace(graph, equalities=(*graph.equalities, *decoder.equalities)), sizes, pinned)


def decoder_sizes(
    graph: Graph, decoder: Decoder, generic: Mapping[str, list[Sizes]], *, has_samples: bool
) -> dict[str, list[Sizes]]:
    """The generic sizes suit only a cache that grows, since nothing else bounds its lengths."""
    usual = generic["usual"][0]
    batch, new, room = (dims.evaluate(d, usual) for d in (decoder.batch, decoder.new, decoder.rooms[0]))

    def call(batch: int, new: int, past: int, room: int = 0) -> list[Sizes]:
        return [call_sizes(graph, decoder, batch, new, past, room)]

    def is_guess(dim: Dim | None) -> bool:
        return not has_samples and dim is not None and dims.as_atom(dim) in graph.free

    prompt = new if new > 1 and not is_guess(decoder.new) else affordable_prompt(graph, decoder, batch)
    context = room if room > 1 else prompt
    if decoder.layout == "growing":
        plans = {label: [related(graph, decoder, each) for each in generic[label]] for label in generic}
        return plans | {"prefill": call(batch, prompt, 0), "decode": call(batch, 1, context)}

    if is_guess(decoder.new):
        first = call(batch, prompt, 0, room if decoder.layout == "buffer" else 0)
    else:
        first = [related(graph, decoder, usual, () if is_guess(decoder.total) else list(usual))]
        first += call(batch, new, 0)  # The hinted lengths need not fit each other.
    longest = next((s.high for s in dims.symbols(decoder.rooms) if s.high < dims.LARGEST_SIZE), _LONG_PAST)
    return {
        "usual": first,
        "prefill": first if is_guess(decoder.new) else call(batch, prompt, 0),
        "decode": call(batch, 1, context - 1, context),
        "smallest": call(1, 1, 1),
        "largest": [*call(1, 3, min(longest, _LONG_PAST) - 3), *call(1, 3, context)],
        "awkward": call(1, _AWKWARD_NEW, _AWKWARD_PAST),
    }


def affordable_prompt(graph: Graph, decoder: Decoder, batch: int) -> int:
    prompt = _PROMPT
    while prompt > _SHORTEST_PROMPT:
        sizes = {**graph.usual, **call_sizes(graph, decoder, batch, prompt, 0)}
        if sum(arithmetic(node, sizes) for node in graph.nodes) <= MOST_ARITHMETIC:
            break
        prompt //= 2
    return prompt
