"""Walks over ONNX's own messages, for before a model is parsed and after it is serialised."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import onnx
import onnx_ir as ir

# onnx-ir has no map type, so a value that holds maps passes through it untyped, with its type as a note.
_NOTE = "kiln.type"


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


def hide_map_types(values: Iterable[onnx.ValueInfoProto]) -> None:
    for value in values:
        if _holds_maps(value.type):
            value.metadata_props.add(key=_NOTE, value=value.type.SerializeToString().hex())
            value.ClearField("type")


def restore_map_types(values: Iterable[onnx.ValueInfoProto]) -> None:
    for value in values:
        for note in [note for note in value.metadata_props if note.key == _NOTE]:
            value.type.ParseFromString(bytes.fromhex(note.value))
            value.metadata_props.remove(note)


def declared_type(value: ir.Value) -> onnx.TypeProto:
    """Empty where the model declares none."""
    proto = ir.serde.serialize_value(value)
    restore_map_types([proto])
    return proto.type


def declarations(graphs: Iterable[onnx.GraphProto]) -> list[onnx.ValueInfoProto]:
    return [value for graph in graphs for value in (*graph.input, *graph.output, *graph.value_info)]


def _holds_maps(declared: onnx.TypeProto) -> bool:
    while (kind := declared.WhichOneof("value")) in ("sequence_type", "optional_type"):
        declared = getattr(declared, kind).elem_type
    return bool(kind == "map_type")
