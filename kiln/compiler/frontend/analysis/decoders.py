"""Recognise a model with a cache or a recurrent state, and how its masks and lengths follow from a call."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import numpy as np

from kiln.compiler.frontend.graph.model import Graph, Node, Sizes, Value
from kiln.compiler.ir import dims
from kiln.compiler.ir.dims import Dim, Shape, Symbol

# A cache either grows by the new tokens, or is a buffer of a fixed size, or is whichever the caller passes.
Layout: TypeAlias = Literal["growing", "buffer", "either"]
Role: TypeAlias = Literal["mask", "positions", "start", "last", "length", "total"]

_PASTS = {"Attention": 4, "GroupQueryAttention": 3, "MultiHeadAttention": 6}  # the position of the keys
_STATES = {"CausalConvWithState": -1, "LinearAttention": 1}  # the axis of the new tokens
_STATE = 3  # its position among their inputs
_ROLES: dict[tuple[str, int], Role] = {
    ("Attention", 6): "length",
    ("GroupQueryAttention", 5): "last",
    ("GroupQueryAttention", 6): "total",
    ("TensorScatter", 2): "start",
}
_KEEP_VALUES = ("Cast", "Identity", "Reshape", "Squeeze", "Unsqueeze")


@dataclass(frozen=True)
class Decoder:
    layout: Layout
    caches: Mapping[str, str]  # for each present, its past; states are among them
    batch: Dim
    new: Dim
    rooms: tuple[Dim, ...]  # the lengths of the pasts that hold every token
    windows: Mapping[Dim, int]  # those of the pasts that hold only the latest, each with the least it may be
    states: frozenset[str]  # the pasts that sum up all tokens in a fixed size
    total: Dim | None  # the longest sequence after the call, where a shape says it
    roles: Mapping[str, Role]  # of the inputs that tell lengths
    equalities: tuple[tuple[Dim, Dim], ...]  # beyond the graph's

    @property
    def past_length(self) -> Dim:
        """That of the first past that holds every token, or 0."""
        return self.rooms[0] if self.rooms else 0

    def room(self, sizes: Sizes) -> int:
        """The tokens that the pasts can hold. Windows and states set no limit."""
        return dims.evaluate(self.rooms[0], sizes) if self.rooms else dims.LARGEST_SIZE

    def longest(self, sizes: Sizes) -> int:
        """The length after a call. Where the sizes leave it open, a buffer takes a prompt or its last
        token."""
        new, room = dims.evaluate(self.new, sizes), dims.evaluate(self.past_length, sizes)
        if self.total is not None:
            return dims.evaluate(self.total, sizes)
        if self.layout == "buffer":
            return room if new == 1 else new
        return room + new

    def padded_lengths(self, sizes: Sizes, longest: int) -> np.ndarray:
        """The first sequence is the longest. Only a prompt is padded among its new tokens, if the
        caches allow that."""
        new, shortest = dims.evaluate(self.new, sizes), (longest + 1) // 2
        if longest > new or self.layout == "buffer" or self.windows:
            shortest = max(shortest, new)
        return np.linspace(longest, shortest, dims.evaluate(self.batch, sizes)).astype(np.int64)

    def with_lengths(self, feeds: Mapping[str, Any], sizes: Sizes, lengths: np.ndarray) -> dict[str, Any]:
        """The feeds, saying that the sequences have these lengths after the call."""
        new = dims.evaluate(self.new, sizes)
        starts, told = np.maximum(lengths - new, 0), dict(feeds)
        for name, role in self.roles.items():
            shape = feeds[name].shape
            values = {
                "mask": np.arange(shape[-1] if shape else 0) < lengths[:, None],
                "positions": starts[:, None] + np.arange(new),
                "start": starts,
                "last": lengths - 1,
                "length": lengths,
                "total": np.array(lengths.max(initial=0)),
            }[role]
            if role == "positions" and shape[1:] == values.shape:
                # A time, a height and a width, which differ.
                values = values // np.arange(1, shape[0] + 1)[:, None, None]
            if values.size == feeds[name].size:
                told[name] = values.reshape(shape).astype(feeds[name].dtype)
        return told


@dataclass(frozen=True)
class _Cache:
    layout: Layout
    past: Value | None
    present: Value | None
    batch: Dim
    new: Dim
    room: Dim | None  # a state has none
    window: int = 0


def find_decoder(graph: Graph) -> Decoder | None:
    graph = graph.tied or graph
    fed = set(graph.required_inputs)
    given = {symbol for symbol, source in graph.symbols.items() if source.value in fed}
    outputs = set(graph.outputs)
    found = [
        cache
        for node in graph.outer_nodes
        for cache in _caches(node)
        if cache.layout == "either" or (cache.past in fed and cache.present in outputs)
        if given.issuperset(dims.symbols((cache.batch, cache.new, cache.room or 0)))
        if cache.room is not None or (cache.past in fed and cache.present in outputs)
    ]
    if not found:
        return None
    first = min(found, key=lambda cache: (cache.room is None, cache.layout == "growing"))
    found = [cache for cache in found if cache.layout == first.layout or cache.room is None]
    carried = {
        each.present.name: each.past.name
        for each in found
        if each.past and each.present and each.past in fed and each.present in outputs
    }
    windowed = sorted((each for each in found if each.window), key=lambda each: each.window)
    return Decoder(
        first.layout,
        carried,
        first.batch,
        first.new,
        tuple(dict.fromkeys(each.room for each in found if each.room is not None and not each.window)),
        {each.room: each.window for each in windowed if each.room is not None},
        frozenset(each.past.name for each in found if each.past and each.room is None),
        next((total for total in _totals(graph) if given.issuperset(dims.symbols((total,)))), None),
        {} if first.layout == "growing" else _roles(graph, fed),
        (*_mask_lengths(graph), *_named_sums(graph)),
    )


def new_tokens(graph: Graph, inputs: Iterable[Shape], rows: Iterable[Dim]) -> Symbol | None:
    """For a partition that reads a cache, the size among the `rows` of its products that counts new tokens.

    A cache is an input of [batch, heads, length, width]. Its shape is enough where no call could be
    generated for it, as when it is only read or lies in a body. The decoder settles the other cases.
    """
    caches = [shape for shape in inputs if len(shape) == 4 and isinstance(shape[1], int)]
    sizes = [size for size in set(map(dims.as_atom, rows)) if isinstance(size, Symbol)]
    sizes = [size for size in sizes if size.low <= 1 < size.high]
    found = [size for size in sizes if caches and all(size.dim not in shape for shape in caches)]
    if sizes and len(found) != 1 and (decoder := find_decoder(graph)) and (caches or decoder.states):
        found = [size for size in found or sizes if size.leader.dim == decoder.new]
    return found[0] if len(found) == 1 else None


def _operand(node: Node, position: int) -> Value | None:
    return node.inputs[position] if position < len(node.inputs) else None


def _caches(node: Node) -> Iterator[_Cache]:
    first, result = _operand(node, 0), next(iter(node.outputs), None)
    if not (first and first.shape and len(first.shape) >= 3):
        return
    batch = first.shape[0]
    if node.op_type == "Concat" and result and result.shape:
        room = first.shape[axis := node.attributes.get("axis", 1)]
        if not isinstance(room, int) and axis % len(first.shape):
            yield _Cache("growing", first, result, batch, result.shape[axis] - room, room)
    elif node.op_type == "TensorScatter" and (rows := node.inputs[1]) and rows.shape:
        axis = node.attributes.get("axis", -2)
        yield _Cache("buffer", first, result, batch, rows.shape[axis], first.shape[axis])
    elif node.op_type in _PASTS:
        layout: Layout = "either" if node.op_type == "GroupQueryAttention" else "growing"
        for side, present in enumerate((*node.outputs[1:3], None, None)[:2]):
            past = _operand(node, _PASTS[node.op_type] + side)
            room = past.shape[2] if past and past.shape and len(past.shape) == 4 else 0
            slides = node.attributes.get("sliding_window_cache")
            window = node.attributes.get("local_window_size", 0) if slides else 0
            yield _Cache(layout, past, present, batch, first.shape[-2], room, window)
    elif node.op_type in _STATES and len(node.outputs) > 1 and not node.attributes.get("channels_last"):
        new = first.shape[_STATES[node.op_type]]
        yield _Cache("either", _operand(node, _STATE), node.outputs[1], batch, new, None)


def _totals(graph: Graph) -> Iterator[Dim]:
    for node in graph.outer_nodes:
        if node.op_type == "GroupQueryAttention" and (total := _operand(node, 6)):
            if total.sizes is not None:
                yield from total.sizes.flat
            elif total.constant is not None:
                yield from map(int, total.constant.flat)


def _mask_lengths(graph: Graph) -> Iterator[tuple[Dim, Dim]]:
    """Attention's mask may be shorter than its keys, so the graph does not hold them equal."""
    for node in graph.outer_nodes:
        key, mask, past = (_operand(node, position) for position in (1, 3, 4))
        if (node.op_type, node.domain) == ("Attention", "") and key and key.shape and mask and mask.shape:
            yield mask.shape[-1], key.shape[-2] + (past.shape[2] if past and past.shape else 0)


def _named_sums(graph: Graph) -> Iterator[tuple[Dim, Dim]]:
    """Optimum calls a mask's length "past_sequence_length + sequence_length". No op need hold it to that."""
    named = {symbol.name: symbol.dim for symbol in graph.input_symbols}
    for name, total in named.items():
        first, _, second = map(str.strip, name.partition("+"))
        if first in named and second in named:
            yield total, named[first] + named[second]


def _roles(graph: Graph, fed: set[Value]) -> dict[str, Role]:
    roles: dict[str, Role] = {}
    for value in fed:
        if "position" in value.name.lower() and "int" in (value.dtype or ""):
            roles[value.name] = "positions"
    for node in graph.outer_nodes:
        for position, operand in enumerate(node.inputs):
            if operand and (role := _ROLES.get((node.op_type, position))):
                if (source := _origin(operand)) in fed:
                    roles[source.name] = role
                else:
                    roles |= {mask.name: "mask" for mask in _summed(operand) if mask in fed}
    return roles


def _origin(value: Value) -> Value:
    while (node := value.producer) and node.op_type in _KEEP_VALUES and node.inputs[0]:
        value = node.inputs[0]
    return value


def _summed(value: Value) -> Iterator[Value]:
    """The tensors whose sums a count comes from."""
    node = _origin(value).producer
    if node and node.op_type == "ReduceSum" and node.inputs[0]:
        yield _origin(node.inputs[0])
    elif node and node.op_type in ("Add", "Sub") and node.inputs[0]:
        yield from _summed(node.inputs[0])
