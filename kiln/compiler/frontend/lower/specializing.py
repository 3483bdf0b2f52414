"""Lowers a partition a second time, for the calls in which the sizes that share a name are equal.

Those are the usual calls. Without broadcasts between such sizes, their indices are simpler and more fuses.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from kiln.compiler.frontend.graph.model import Graph, Node, Value
from kiln.compiler.frontend.lower.lowering import lower_nodes
from kiln.compiler.ir import dims
from kiln.compiler.ir.dims import Dim, Symbol
from kiln.compiler.ir.expr import Tensor
from kiln.compiler.ir.program import Program, Requirement
from kiln.compiler.ir.program_builder import Unsupported
from kiln.compiler.ir.specialized import Specialized


def lower_partition(
    graph: Graph, nodes: Sequence[Node], outputs: Sequence[Value], narrow: Mapping[Node, str]
) -> Program:
    general = lower_nodes(graph, nodes, outputs, narrow)
    used = _symbols(general.inputs)
    if graph.tied is None or len({symbol.leader for symbol in used}) == len(used):
        return general
    try:
        tied = _lower_tied(replace(graph.tied, usual=graph.usual), nodes, outputs, narrow)
    except Unsupported:
        return general
    inputs = dict(general.inputs)
    sources = {graph.symbols[each].value for symbol in graph.namesakes for each in (symbol, symbol.leader)}
    for value in graph.inputs:
        if value in sources or value.name in tied.inputs:
            inputs.setdefault(value.name, Tensor(value.shape or (), str(value.dtype)))
    if not (tied.inputs.keys() <= inputs.keys() and _symbols(tied.inputs) <= _symbols(inputs)):
        return general  # It reads a tensor that need not exist by the time that the partition runs.
    is_tied = _are_equal(graph.namesakes, general.requirements)
    own = (each for each in tied.requirements if each not in general.requirements)
    return Specialized(
        inputs,
        general.outputs,
        general.ops,
        (*general.requirements, *(replace(each, zero=each.zero * is_tied) for each in own)),
        general.origins,
        tied=replace(tied, inputs={name: tied.inputs.get(name, x) for name, x in inputs.items()}),
        is_tied=is_tied,
    )


def _lower_tied(
    tied: Graph, nodes: Sequence[Node], outputs: Sequence[Value], narrow: Mapping[Node, str]
) -> Program:
    twins = {node.source: node for node in tied.nodes}
    values = {value.name: value for node in nodes for value in twins[node.source].outputs if value}
    return lower_nodes(
        tied,
        [twins[node.source] for node in nodes],
        [values[value.name] for value in outputs],
        {twins[node.source]: dtype for node, dtype in narrow.items()},
    )


def _symbols(inputs: Mapping[str, Tensor]) -> set[Symbol]:
    return set(dims.symbols(size for tensor in inputs.values() for size in tensor.shape))


def _are_equal(namesakes: Sequence[Symbol], requirements: Sequence[Requirement]) -> Dim:
    """1 or 0. It is the constant 1 where any other call would fail."""
    known = dims.EqualSizes(each.zero for each in requirements)
    gaps = [s.dim - s.leader.dim for s in namesakes if known.find(s.dim) != known.find(s.leader.dim)]
    return 1 - dims.minimum(sum(dims.maximum(gap, -gap) for gap in gaps), 1)
