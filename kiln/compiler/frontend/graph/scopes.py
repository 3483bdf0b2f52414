"""Nested graphs, and names that are unique across them."""

from __future__ import annotations

from collections.abc import Iterator

import onnx_ir as ir


def subgraphs(node: ir.Node) -> Iterator[ir.Graph]:
    for attribute in node.attributes.values():
        if attribute.type == ir.AttributeType.GRAPH:
            yield attribute.as_graph()
        elif attribute.type == ir.AttributeType.GRAPHS:
            yield from attribute.as_graphs()


def defined(graph: ir.Graph) -> list[ir.Value]:
    return [*graph.inputs, *graph.initializers.values(), *(value for node in graph for value in node.outputs)]


def captured(node: ir.Node) -> list[ir.Value]:
    """What the node's bodies, at any depth, read from the graph around it."""
    read: dict[ir.Value | None, None] = {}
    inner_values: set[ir.Value] = set()
    pending = list(subgraphs(node))
    while pending:
        body = pending.pop()
        inner_values.update(body.inputs, body.initializers.values())
        read.update(dict.fromkeys(body.outputs))
        for inner in body:
            inner_values.update(inner.outputs)
            read.update(dict.fromkeys(inner.inputs))
            pending.extend(subgraphs(inner))
    return [value for value in read if value is not None and value not in inner_values]


def unique_name(wanted: str, taken: set[str]) -> str:
    """Reserve `wanted`, or a longer name if that is in use."""
    name, suffix = wanted, len(taken)
    while name in taken:
        name, suffix = f"{wanted}_{suffix}", suffix + 1
    taken.add(name)
    return name
