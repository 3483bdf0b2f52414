"""ONNX's tensors, types and attributes as plain Python and numpy values."""

from __future__ import annotations

import tempfile
from typing import Any, TypeAlias

import numpy as np
import onnx
import onnx_ir as ir

from kiln.compiler.frontend.graph.model import Node

Array: TypeAlias = np.ndarray[Any, Any]

DTYPE_NAMES: dict[int, str] = {
    int(dtype): "string" if dtype == ir.DataType.STRING else dtype.numpy().name
    for dtype in ir.DataType
    if dtype != ir.DataType.UNDEFINED
}
ELEMENT_TYPES: dict[str, int] = {name: number for number, name in DTYPE_NAMES.items()}

# Each mapping holds a file descriptor, so only tensors of this many bytes are worth one.
_LARGE_NIBBLES = 4 << 20


class TensorReader:
    """Maps each external-data file once. onnx-ir would hold a file descriptor for every tensor."""

    def __init__(self) -> None:
        self._files: dict[str, Array] = {}

    def array(self, tensor: ir.TensorProtocol) -> Array:
        if not isinstance(tensor, ir.ExternalTensor) or tensor.size == 0:
            return tensor.numpy()
        is_large_nibbles = tensor.dtype.bitwidth == 4 and tensor.nbytes >= _LARGE_NIBBLES
        if tensor.dtype.bitwidth < 8 and not is_large_nibbles:
            return tensor.numpy()
        if tensor.path not in self._files:
            self._files[tensor.path] = np.asarray(np.memmap(tensor.path, np.uint8, mode="r"))
        data = self._files[tensor.path][tensor.offset or 0 :][: tensor.nbytes]
        if is_large_nibbles:
            data = _unpacked_on_disk(data)[: tensor.size]
        return data.view(tensor.dtype.numpy()).reshape(tensor.shape.numpy())

    def attributes(self, node: ir.Node) -> dict[str, Any]:
        """All but the subgraphs, which `Node.source` has."""
        converted: dict[str, Any] = {}
        for name, attribute in node.attributes.items():
            if attribute.type == ir.AttributeType.TENSOR:
                converted[name] = self.array(attribute.value)
            elif attribute.type not in (ir.AttributeType.GRAPH, ir.AttributeType.GRAPHS):
                value = attribute.value
                converted[name] = tuple(value) if isinstance(value, list | tuple) else value
        return converted


def _unpacked_on_disk(packed: Array) -> Array:
    """A byte for each nibble, as numpy holds them. In memory that would be twice the weights."""
    with tempfile.TemporaryFile() as file:
        for start in range(0, len(packed), _LARGE_NIBBLES):
            part = packed[start : start + _LARGE_NIBBLES]
            file.write(np.stack([part & 15, part >> 4], axis=1).data)
        file.flush()
        return np.asarray(np.memmap(file, np.uint8, mode="r"))


def lone_node(node: Node) -> onnx.NodeProto:
    """The node with its edges named by position, so that nodes that do the same have the same bytes."""
    proto = onnx.NodeProto(op_type=node.op_type, domain=node.domain)
    proto.input.extend(f"kiln.in{index}" if value else "" for index, value in enumerate(node.inputs))
    proto.output.extend(f"kiln.out{index}" if value else "" for index, value in enumerate(node.outputs))
    for attribute in node.source.attributes.values():
        ir.serde.serialize_attribute_into(proto.attribute.add(), attribute)
    return proto
