"""Make the uploaded graph flat: inline functions, choose the outputs, drop what is dead, name each node."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import onnx
import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from kiln.errors import InvalidOptionsError, did_you_mean, quote

_ORIGIN = "kiln.origin"  # The inliner copies a call's metadata to the nodes that replace it.


def flatten(model: ir.Model, outputs: Sequence[str]) -> dict[ir.Node, int]:
    """Rewrite the model in place. Returns each remaining node's position in the uploaded graph."""
    graph = model.graph
    for position, node in enumerate(graph):
        node.metadata_props[_ORIGIN] = str(position)
    if model.functions and _can_inline(model):
        InlinePass()(model)
    if outputs:
        _choose_outputs(graph, outputs)
    graph.sort()
    _prune(model)
    origins = {node: int(node.metadata_props[_ORIGIN]) for node in graph}
    for node in graph.all_nodes():
        node.metadata_props.pop(_ORIGIN, None)
    _name_nodes(origins)
    return origins


def subgraphs(node: ir.Node) -> Iterator[ir.Graph]:
    for attribute in node.attributes.values():
        if attribute.type == ir.AttributeType.GRAPH:
            yield attribute.as_graph()
        elif attribute.type == ir.AttributeType.GRAPHS:
            yield from attribute.as_graphs()


def captured(node: ir.Node) -> list[ir.Value]:
    """What the node's bodies, at any depth, read from the graph around it."""
    read: dict[ir.Value | None, None] = {}
    defined: set[ir.Value] = set()
    pending = list(subgraphs(node))
    while pending:
        body = pending.pop()
        defined.update(body.inputs, body.initializers.values())
        read.update(dict.fromkeys(body.outputs))
        for inner in body:
            defined.update(inner.outputs)
            read.update(dict.fromkeys(inner.inputs))
            pending.extend(subgraphs(inner))
    return [value for value in read if value is not None and value not in defined]


def unique_name(wanted: str, taken: set[str]) -> str:
    """Reserve `wanted`, or a longer name if that is in use."""
    name, suffix = wanted, len(taken)
    while name in taken:
        name, suffix = f"{wanted}_{suffix}", suffix + 1
    taken.add(name)
    return name


def _can_inline(model: ir.Model) -> bool:
    """Give the functions the model's opsets, if no operator changes by it. Otherwise ORT runs the calls."""
    versions = dict(model.opset_imports)
    for function in model.functions.values():
        versions = function.opset_imports | versions
    for body in [model.graph, *(function.graph for function in model.functions.values())]:
        for node in body.all_nodes():
            if node.op_identifier() in model.functions:
                if any(subgraphs(node)):
                    return False
            elif _revision(node, body.opset_imports) != _revision(node, versions):
                return False
    for function in model.functions.values():
        function.opset_imports.update({domain: versions[domain] for domain in function.opset_imports})
    return True


def _revision(node: ir.Node, versions: dict[str, int]) -> int:
    version = versions.get(node.domain, 1)
    if onnx.defs.has(node.op_type, version, node.domain):
        return onnx.defs.get_schema(node.op_type, version, node.domain).since_version
    return version


def _choose_outputs(graph: ir.Graph, names: Sequence[str]) -> None:
    values = [*graph.inputs, *graph.initializers.values(), *(out for node in graph for out in node.outputs)]
    by_name = {value.name: value for value in values if value.name}
    for name in names:
        if name not in by_name:
            shown = ", ".join(quote(value.name) for value in graph.outputs[:20])
            raise InvalidOptionsError(
                f"Option outputs names {quote(name)}, which is no tensor of the model."
                f"{did_you_mean(name, by_name)} Its own outputs are {shown}."
            )
    graph.outputs.clear()
    graph.outputs.extend(by_name[name] for name in dict.fromkeys(names))


def _prune(model: ir.Model) -> None:
    """Inputs stay even if nothing reads them, so that the caller's feeds keep working."""
    graph = model.graph
    live: set[ir.Value | None] = set(graph.outputs)
    dead = []
    for node in reversed(graph):
        if live.isdisjoint(node.outputs):
            dead.append(node)
        else:
            live.update(node.inputs, captured(node))
    for node in dead:
        for position in range(len(node.inputs)):
            node.replace_input_with(position, None)
    graph.remove(dead)
    live.update(graph.inputs)
    for name in [name for name, value in graph.initializers.items() if value not in live]:
        del graph.initializers[name]


def _name_nodes(origins: dict[ir.Node, int]) -> None:
    taken: set[str] = set()
    # The caller's names are reserved before any is made up.
    for node in sorted(origins, key=lambda node: not node.name):
        node.name = unique_name(node.name or f"{node.op_type}_{origins[node]}", taken)
