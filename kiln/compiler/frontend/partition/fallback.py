"""on_shape_miss "fallback": an If on the input shapes, which runs the original graph outside the hints.

Both branches keep the original's names and read one copy of its weights, from the graph around them.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx
import onnx_ir as ir

from kiln.compiler.frontend.graph.model import Graph, Node, Value
from kiln.compiler.frontend.graph.protos import all_nodes, names_read
from kiln.compiler.frontend.graph.tensors import ELEMENT_TYPES
from kiln.compiler.frontend.partition.dataflow import reads, writes
from kiln.compiler.frontend.partition.model_file import Contents
from kiln.compiler.ir import dims
from kiln.compiler.ir.dims import Symbol

_NO_AXIS = -1
_WITHIN_HINTS = "within_hints"  # The names of the model's own bodies hold a slash.
_PARTITION_DOMAIN = "ai.kiln."


@dataclass(frozen=True)
class _Bound:
    """low <= sizes[position] - sizes[base] <= high, in the list of all sizes, whose first entry is 0."""

    position: int
    base: int
    low: int
    high: int
    step: int = 1  # The difference is a multiple of this.


@dataclass
class _Nodes:
    """Makes nodes with unused names."""

    prefix: str
    made: list[onnx.NodeProto] = field(default_factory=list)

    def add(self, op_type: str, *inputs: str, **attributes: int | onnx.TensorProto) -> str:
        name = f"{self.prefix}miss_{len(self.made)}"
        self.made.append(onnx.helper.make_node(op_type, inputs, [name], name))
        self.made[-1].attribute.extend(onnx.helper.make_attribute(*pair) for pair in attributes.items())
        return name

    def constant(self, numbers: Sequence[int], dtype: str = "int64") -> str:
        return self.add("Constant", value=onnx.numpy_helper.from_array(np.array(numbers, dtype)))


def with_fallback(graph: Graph, compiled: Contents, original: Contents, prefix: str) -> Contents:
    nodes = _Nodes(prefix)
    misses = _misses(graph, nodes)
    if misses is None:
        return compiled
    tail = _container_makers(graph)
    outside = {*original.initializers, *(value.name for value in graph.inputs)}
    outside.update(value.name for node in tail for value in writes(node))
    wanted = dict.fromkeys([*graph.outputs, *(value for node in tail for value in reads(node))])
    results = [value for value in wanted if value.name not in outside]
    if not results:
        return original
    within = _branch(_WITHIN_HINTS, compiled.nodes, results)
    typed = set(_names(results))
    within.value_info.extend(info for info in compiled.value_info if info.name not in typed)
    branches = {"then_branch": _branch("original", original.nodes, results), "else_branch": within}
    choice = onnx.helper.make_node("If", [misses], _names(results), f"{prefix}on_shape_miss")
    choice.attribute.extend(onnx.helper.make_attribute(*pair) for pair in branches.items())
    folded = {
        name: tensor for name, tensor in compiled.initializers.items() if name not in original.initializers
    }
    return Contents(
        nodes=(*nodes.made, choice, *(ir.serde.serialize_node(node.source) for node in tail)),
        initializers=original.initializers,
        blobs=compiled.blobs,
        value_info=(),
        branch_initializers={choice.name: folded},
    )


def expose_partitions(graph: onnx.GraphProto) -> None:
    """For checking in parts, replace a written model's nodes by those of its compiled branch, if any."""
    for branch in [attribute.g for node in graph.node for attribute in node.attribute]:
        if branch.name == _WITHIN_HINTS and _holds_partition(branch.node):
            guards = [node for node in graph.node if node.domain.startswith(_PARTITION_DOMAIN)]
            inside = onnx.GraphProto(node=[*guards, *branch.node], initializer=branch.initializer)
            del graph.node[:]
            graph.MergeFrom(inside)
            return


def _holds_partition(nodes: Iterable[onnx.NodeProto]) -> bool:
    return any(node.domain.startswith(_PARTITION_DOMAIN) for node in all_nodes(nodes))


def _names(values: Iterable[Value]) -> list[str]:
    return [value.name for value in values]


def _misses(graph: Graph, nodes: _Nodes) -> str | None:
    """Add nodes that tell whether a call is outside the hints, and name their result; None if none is."""
    declared = {value.name: value.shape for value in graph.source.graph.inputs}
    pieces = [nodes.constant([0])]
    bounds: list[_Bound] = []
    first_seen: dict[Symbol, int] = {}
    start = 1
    for value in graph.inputs:
        if value.shape is None:
            continue
        sizes, original = list(value.shape), declared[value.name]
        pieces.append(nodes.add("Shape", value.name))
        if original is None:  # The hint gave the rank, so any other rank is a miss too.
            sizes.append(_NO_AXIS)
            padded = nodes.add("Concat", pieces[-1], nodes.constant([_NO_AXIS] * len(sizes)), axis=0)
            pieces[-1] = nodes.add("Gather", padded, nodes.constant(range(len(sizes))))
        for axis, size in enumerate(sizes):
            position, symbol = start + axis, dims.as_atom(size)
            if isinstance(size, int) and (original is None or original[axis] != size):
                bounds.append(_Bound(position, 0, size, size))
            elif isinstance(symbol, Symbol) and first_seen.setdefault(symbol, position) != position:
                bounds.append(_Bound(position, first_seen[symbol], 0, 0))
            elif isinstance(symbol, Symbol) and (
                symbol.low or symbol.step > 1 or symbol.high < dims.LARGEST_SIZE or original is None
            ):
                bounds.append(_Bound(position, 0, symbol.low, symbol.high, symbol.step))
        start += len(sizes)
    return _any_broken(bounds, nodes.add("Concat", *pieces, axis=0), nodes) if bounds else None


def _any_broken(bounds: Sequence[_Bound], sizes: str, nodes: _Nodes) -> str:
    """Sum by how much the bounds are passed. ONNX Runtime has no Sub, Less or Or in the oldest opsets."""
    sizes = nodes.add("Cast", sizes, to=onnx.TensorProto.DOUBLE)
    measured = nodes.add("Gather", sizes, nodes.constant([bound.position for bound in bounds]))
    base = nodes.add("Gather", sizes, nodes.constant([bound.base for bound in bounds]))
    gap = nodes.add("Sum", measured, nodes.add("Neg", base))
    below = nodes.add("Sum", nodes.add("Neg", gap), nodes.constant([each.low for each in bounds], "float64"))
    above = nodes.add("Sum", gap, nodes.constant([-each.high for each in bounds], "float64"))
    amounts = [below, above]
    if any(bound.step > 1 for bound in bounds):
        steps = nodes.constant([bound.step for bound in bounds], "float64")
        whole = nodes.add("Cast", nodes.add("Div", gap, steps), to=onnx.TensorProto.INT64)
        rounded = nodes.add("Mul", nodes.add("Cast", whole, to=onnx.TensorProto.DOUBLE), steps)
        amounts.append(nodes.add("Sum", gap, nodes.add("Neg", rounded)))
    excess = nodes.add("Cast", nodes.add("Concat", *amounts, axis=0), to=onnx.TensorProto.FLOAT)
    return nodes.add("Cast", nodes.add("ReduceSum", nodes.add("Relu", excess)), to=onnx.TensorProto.BOOL)


def _container_makers(graph: Graph) -> list[Node]:
    """The nodes behind the outputs that are no tensors. They follow the If, which cannot return a map."""
    wanted = set(graph.outputs)
    found = []
    for node in reversed(graph.outer_nodes):
        if any(value in wanted and value.dtype is None for value in writes(node)):
            found.append(node)
            wanted.update(reads(node))
    return found[::-1]


def _branch(name: str, nodes: Sequence[onnx.NodeProto], results: Sequence[Value]) -> onnx.GraphProto:
    wanted = set(_names(results))
    live = []
    for node in reversed(nodes):
        # Each partition stays, as it is checked and reported.
        if _holds_partition([node]) or not wanted.isdisjoint(node.output):
            live.append(node)
            wanted.update(names_read(node))
    outputs = [
        onnx.helper.make_tensor_value_info(value.name, ELEMENT_TYPES[str(value.dtype)], None)
        for value in results
    ]
    return onnx.helper.make_graph(live[::-1], name, [], outputs)
