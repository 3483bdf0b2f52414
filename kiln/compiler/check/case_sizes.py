"""Choose the input sizes to check at: usual, smallest, largest and awkward."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import TypeAlias

from kiln.compiler.frontend.graph.model import Graph
from kiln.compiler.frontend.partition.dataflow import writes
from kiln.compiler.frontend.partition.work import arithmetic, shape_at
from kiln.compiler.ir import dims
from kiln.compiler.ir.dims import Symbol

Sizes: TypeAlias = Mapping[Symbol, int]

# Beyond the usual shape, a run may take about a second on two cores and hold tensors of 256 MB.
MOST_ARITHMETIC = 30_000_000_000
MOST_ELEMENTS = 64 << 20

_SEVERAL_VECTORS = 70  # A free size that is usually 1 must still reach the kernels' main loops.

# No vector width or tile size divides these, and no two dimensions get the same one.
_PRIMES = (3, 5, 7, 11, 13, 19, 23, 37, 41, 67, 71, 101, 103, 131, 197, 263, 389, 521, 1031)


def input_symbols(graph: Graph) -> list[Symbol]:
    inputs = set(graph.inputs)
    return [symbol for symbol, source in graph.symbols.items() if source.value in inputs]


def generated_sizes(graph: Graph, sampled: Sequence[Mapping[str, int]] = ()) -> dict[str, list[Sizes]]:
    """For each label, sizes to try in turn until the original accepts one."""
    usual = {symbol: graph.usual[symbol] for symbol in input_symbols(graph)}
    smallest = {symbol: min(max(symbol.low, 1), symbol.high) for symbol in usual}
    seen = {symbol: [size, *(each.get(symbol.name, 0) for each in sampled)] for symbol, size in usual.items()}
    largest = {symbol: _largest(symbol, max(sizes)) for symbol, sizes in seen.items()}
    # Beside samples, a batch that none of them has is left to the awkward case, if anything else can grow.
    if sampled and any(max(sizes) > 1 for sizes in seen.values()):
        largest |= {symbol: 1 for symbol in graph.free.intersection(seen) if max(seen[symbol]) == 1}
    awkward = _affordable(graph, awkward_sizes(usual), usual)
    wishes: dict[str, list[Sizes]] = {
        "usual": [usual],
        "smallest": _toward(smallest, usual),
        "largest": _toward(_affordable(graph, largest, usual), usual),
        "awkward": [awkward],
        "empty": [{symbol: 0 if symbol.low == 0 else size for symbol, size in smallest.items()}],
    }
    if all(symbol.low > 0 for symbol in usual) or _aborts_onnxruntime(graph, wishes["empty"][0]):
        del wishes["empty"]
    if growth := _growth(graph, usual):
        past, added = growth
        wishes["prefill"] = [{**awkward, **{symbol: symbol.low for symbol in past}}]
        wishes["decode"] = [{**usual, **{symbol: smallest[symbol] for symbol in added}}]
    return {label: [consistent(graph, sizes) for sizes in choices] for label, choices in wishes.items()}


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


def consistent(graph: Graph, wished: Sizes, pinned: Collection[Symbol] = ()) -> Sizes:
    """Change the sizes that are not pinned until those that the graph expects to be equal are."""
    sizes = {symbol: symbol.nearest(size) if symbol.step > 1 else size for symbol, size in wished.items()}
    settled = set(pinned)
    equalities = [pair for pair in dict.fromkeys(graph.equalities) if set(dims.symbols(pair)) <= set(sizes)]
    for _ in sizes:
        for left, right in equalities:
            gap = dims.evaluate(left - right, sizes)
            # A lone symbol gives way to a sum, as a mask's length does to past plus present.
            lone = {dims.as_atom(left), dims.as_atom(right)}
            candidates = sorted(dims.symbols((left, right)), key=lone.__contains__, reverse=True)
            for symbol in candidates if gap else ():
                step = dims.stride_of(left - right, symbol)
                if symbol in settled or not isinstance(step, int) or step == 0 or gap % step:
                    continue
                if symbol.allows(sizes[symbol] - gap // step):
                    sizes[symbol] -= gap // step
                    settled.add(symbol)
                    break
    return sizes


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
