"""Walks over ONNX's own messages, for before a model is parsed and after it is serialised."""

from collections.abc import Iterable, Iterator

import onnx


def bodies_of(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    for attribute in node.attribute:
        if attribute.HasField("g"):
            yield attribute.g
        yield from attribute.graphs


def all_nodes(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    """These nodes, and those in their If, Loop and Scan bodies. Protobuf's parser bounds the depth."""
    for node in nodes:
        yield node
        for body in bodies_of(node):
            yield from all_nodes(body.node)


def names_read(node: onnx.NodeProto) -> Iterator[str]:
    """What the node and its bodies read, the bodies' own values included."""
    for inner in all_nodes([node]):
        yield from inner.input
        yield from (value.name for body in bodies_of(inner) for value in body.output)


def outer_names_read(node: onnx.NodeProto) -> list[str]:
    """What the node and its bodies read from the graphs around it."""
    bodies = [body for inner in all_nodes([node]) for body in bodies_of(inner)]
    own = {value.name for body in bodies for value in (*body.input, *body.initializer)}
    own.update(name for body in bodies for inner in body.node for name in inner.output)
    return [name for name in dict.fromkeys(names_read(node)) if name not in own]
