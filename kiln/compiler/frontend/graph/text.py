"""Text that is not UTF-8, as in Latin-1 names. ONNX forbids it, but ONNX Runtime runs such models.

protobuf hands it out as bytes, and does not take it back.
"""

from __future__ import annotations

import onnx
from google.protobuf.message import Message

from kiln.base.errors import InvalidModelError, quote

SAVED_METADATA = "kiln.saved_metadata"  # in a model's `meta`

_TENSOR_TEXT = ("name", "doc_string", "external_data", "metadata_props")


def saved_metadata(model: onnx.ModelProto) -> bytes:
    """A model that has only this one's metadata. Callers read that, so it ships byte for byte."""
    saved: bytes = onnx.ModelProto(metadata_props=model.metadata_props).SerializeToString()
    return saved


def escape_foreign_text(model: onnx.ModelProto) -> None:
    """Spells such bytes as \\xe9, except in the names that a caller or a file must match."""
    weights = {tensor.name for tensor in model.graph.initializer}
    for value in (*model.graph.input, *model.graph.output):
        if value.name not in weights:
            _require_text(value.name, "the name of an input or output")
    _escape(model)


def _require_text(text: str | bytes, role: str) -> None:
    if isinstance(text, bytes):
        raise InvalidModelError(
            f"The model has {quote(text)} as {role}, which is not UTF-8. Rename it, or export it again."
        )


def _escape(message: Message) -> None:
    if isinstance(message, onnx.TensorProto):  # Listing its fields would copy its data.
        for entry in message.external_data:
            _require_text(entry.value, "the location of its data")
        fields = [(message.DESCRIPTOR.fields_by_name[name], getattr(message, name)) for name in _TENSOR_TEXT]
    else:
        fields = message.ListFields()
    for field, value in fields:
        if field.type == field.TYPE_MESSAGE:
            for inner in value if field.is_repeated else [value]:
                _escape(inner)
        elif field.type == field.TYPE_STRING and field.is_repeated:
            value[:] = map(_escaped, list(value))
        elif field.type == field.TYPE_STRING and isinstance(value, bytes):
            setattr(message, field.name, _escaped(value))


def _escaped(text: str | bytes) -> str:
    return text.decode(errors="backslashreplace") if isinstance(text, bytes) else text
