"""Choose the input sizes to check at: usual, smallest, largest, awkward, and a decoder's calls."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence

from kiln.compiler.frontend.analysis.decoders import Decoder
from kiln.compiler.frontend.analysis.sizes import consistent, related
from kiln.compiler.frontend.graph.model import Graph, Sizes
from kiln.compiler.frontend.partition.dataflow import writes
from kiln.compiler.frontend.partition.work import arithmetic, shape_at
from kiln.compiler.ir import dims
from kiln.compiler.ir.dims import Dim, Symbol

# Beyond the usual shape, a run may take about a second on two cores and hold tensors of 256 MB.
MOST_ARITHMETIC = 30_000_000_000
MOST_ELEMENTS = 64 << 20

_SEVERAL_VECTORS = 70  # A free size that is usually 1 must still reach the kernels' main loops.

# No vector width or tile size divides these, and no two dimensions get the same one.
_PRIMES = (3, 5, 7, 11, 13, 19, 23, 37, 41, 67, 71, 101, 103, 131, 197, 263, 389, 521, 1031)
PHASES = ("prefill", "decode")

_PROMPT, _SHORTEST_PROMPT = 128, 32
_AWKWARD_NEW, _AWKWARD_PAST, _AWKWARD_SLACK = 19, 67, 5
_LONG_PAST = 1 << 10  # Rotary tables seldom end sooner, and the original says if they do.


def generated_sizes(graph: Graph, sampled: Sequence[Mapping[str, int]] = ()) -> dict[str, list[Sizes]]:
    """For each label, sizes to try in turn until the original accepts one."""
    usual = graph.input_sizes({})
    smallest = {symbol: min(max(symbol.low, 1), symbol.high) for symbol in usual}
    seen = {symbol: [size, *(each.get(symbol.name, 0) for each in sampled)] for symbol, size in usual.items()}
    largest = {symbol: _largest(symbol, max(sizes)) for symbol, sizes in seen.items()}
    # Beside samples, a batch that none of them has is left to the awkward case, if anything else can grow.
    if sampled and any(max(sizes) > 1 for sizes in seen.values()):
        largest |= {symbol: 1 for symbol in graph.free.intersection(seen) if max(seen[symbol]) == 1}
    awkward = _affordable(graph, awkward_sizes(usual), usual)
    plans: dict[str, list[Sizes]] = {
        "usual": [usual],
        "smallest": _toward(smallest, usual),
        "largest": _toward(_affordable(graph, largest, usual), usual),
        "awkward": [awkward],
        "empty": [{symbol: 0 if symbol.low == 0 else size for symbol, size in smallest.items()}],
    }
    if all(symbol.low > 0 for symbol in usual) or _aborts_onnxruntime(graph, plans["empty"][0]):
        del plans["empty"]
    if growth := _growth(graph.tied or graph, usual):
        past, added = growth
        plans["prefill"] = [{**awkward, **{symbol: symbol.low for symbol in past}}]
        plans["decode"] = [{**usual, **{symbol: smallest[symbol] for symbol in added}}]
    return {label: [consistent(graph, sizes) for sizes in choices] for label, choices in plans.items()}


def _largest(symbol: Symbol, seen: int) -> int:
    return symbol.high if symbol.high < dims.LARGEST_SIZE else max(2 * seen, _SEVERAL_VECTORS)


def _aborts_onnxruntime(graph: Graph, sizes: Sizes) -> bool:
    """On an empty input these ops end the process with a message on stderr, or return unwritten memory."""
    recurrent = (node for node in graph.nodes if node.op_type in ("DynamicQuantizeLSTM", "GRU", "LSTM"))
    return any(0 in shape_at(node.inputs[0], {**graph.usual, **sizes}) for node in recurrent)


def _growth(graph: Graph, given: Collection[Symbol]) -> tuple[set[Symbol], set[Symbol]] | None:
    """Where an input is extended, as a cache is at each step: the sizes of the past, and of what is added."""
    past: set[Symbol] = set()
    added: set[Symbol] = set()
    for node in graph.nodes:
        first, joined = next(iter(node.inputs), None), next(iter(node.outputs), None)
        if node.op_type == "Concat" and first and first.shape and joined and joined.shape:
            axis = node.attributes.get("axis", 1)
            symbol = dims.as_atom(first.shape[axis])
            if first.producer is None and isinstance(symbol, Symbol) and symbol in given:
                past.add(symbol)
                added.update(dims.symbols((joined.shape[axis],)))
    return (past, added.intersection(given) - past) if past else None


def awkward_sizes(usual: Sizes) -> Sizes:
    unused = list(_PRIMES)
    sizes = {}
    for symbol, size in usual.items():
        fitting = [prime for prime in unused if symbol.low <= prime <= symbol.high and prime != size]
        if fitting:
            sizes[symbol] = min(fitting, key=lambda prime: abs(prime - 0.6 * size))
            unused.remove(sizes[symbol])
        else:
            sizes[symbol] = min((symbol.low + size) // 2 | 1, symbol.high)
    return sizes


def _toward(start: Sizes, usual: Sizes) -> list[Sizes]:
    return [start, _halfway(start, usual)]


def _halfway(start: Sizes, usual: Sizes) -> Sizes:
    return {symbol: math.isqrt(size * max(usual[symbol], 1)) for symbol, size in start.items()}


def _affordable(graph: Graph, wished: Sizes, usual: Sizes) -> Sizes:
    """Shrink toward the usual sizes, the one that is furthest out first, until a run fits the budget."""
    if wished == usual:
        return wished
    usual_work, usual_elements = _cost(graph, usual)
    sizes = dict(wished)
    while larger := [symbol for symbol in sizes if sizes[symbol] > max(usual[symbol], 1)]:
        work, elements = _cost(graph, sizes)
        excess = max(work / max(usual_work, MOST_ARITHMETIC), elements / max(usual_elements, MOST_ELEMENTS))
        if excess <= 1:
            break
        symbol = max(larger, key=lambda symbol: sizes[symbol] / max(usual[symbol], 1))
        sizes[symbol] = max(int(sizes[symbol] / max(2, excess**0.25)), usual[symbol], 1)
    return sizes


def _cost(graph: Graph, sizes: Sizes) -> tuple[int, int]:
    # A size that depends on data, such as a sound's length, is taken to grow as the longest input does.
    longest = max(sizes, key=lambda symbol: (graph.usual[symbol], sizes[symbol]), default=None)
    scale = sizes[longest] / max(graph.usual[longest], 1) if longest else 1
    sizes = {**{symbol: math.ceil(size * scale) for symbol, size in graph.usual.items()}, **sizes}
    values = [*graph.inputs, *(value for node in graph.nodes for value in writes(node) if not value.is_known)]
    counts = [math.prod(shape_at(value, sizes)) for value in values]
    # The tensors at partitions' edges are all held at once, and about one in sixteen lies at an edge.
    elements = max([sum(counts) // 16, *counts])
    return sum(arithmetic(node, sizes) for node in graph.nodes), elements


def call_sizes(
    graph: Graph, decoder: Decoder, batch: int, new: int, past: int, room: int = 0, slack: int = 0
) -> Sizes:
    """As near as the hints allow. With `room`, the cache is a buffer of that length. One of a window has
    `slack` rows beyond it."""
    sizes = graph.input_sizes({})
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
    held = dims.as_atom(decoder.past_length)
    most = held.high if isinstance(held, Symbol) else decoder.room(sizes)
    total = wish(decoder.total, min(past, most) + new)
    for dim in decoder.rooms:
        wish(dim, room or (total if decoder.layout == "buffer" else total - new))
    for dim, window in decoder.windows.items():
        wish(dim, window + slack)
    return related(graph, decoder, sizes, pinned)


def decoder_sizes(
    graph: Graph, decoder: Decoder, generic: Mapping[str, list[Sizes]], *, has_samples: bool
) -> dict[str, list[Sizes]]:
    """The generic sizes suit only a cache that grows, since nothing else bounds its lengths."""
    usual = generic["usual"][0]
    batch, new, room = (dims.evaluate(d, usual) for d in (decoder.batch, decoder.new, decoder.past_length))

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
        "awkward": [call_sizes(graph, decoder, 1, _AWKWARD_NEW, _AWKWARD_PAST, slack=_AWKWARD_SLACK)],
    }


def affordable_prompt(graph: Graph, decoder: Decoder, batch: int) -> int:
    prompt = _PROMPT
    while prompt > _SHORTEST_PROMPT:
        sizes = {**graph.usual, **call_sizes(graph, decoder, batch, prompt, 0)}
        if sum(arithmetic(node, sizes) for node in graph.nodes) <= MOST_ARITHMETIC:
            break
        prompt //= 2
    return prompt
