"""onnx-ir has no map type, so a value that holds maps passes through it untyped, with its type as a note."""

from __future__ import annotations

from collections.abc import Iterable

import onnx
import onnx_ir as ir

_NOTE = "kiln.type"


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
