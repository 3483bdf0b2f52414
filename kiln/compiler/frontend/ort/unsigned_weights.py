"""Rewrites for ONNX Runtime's x64quantprecision, which makes int8 weights unsigned.

- It replaces a missing zero point with a scalar, which fails at run time beside a scale for each channel.
- It fails to load a weight that two nodes read.
"""

from pathlib import Path

import numpy as np
import onnx

from kiln.base.file_contents import contains

CONVERTED_TWICE = "Attempt to replace the existing tensor"
_DEQUANTISER = b"DequantizeLinear"


def parse(model: Path | bytes) -> onnx.ModelProto:
    return onnx.load_from_string(model if isinstance(model, bytes) else model.read_bytes())


def with_zero_points(model: Path | bytes) -> onnx.ModelProto | None:
    """The model with the zero points of its int8 weights spelled out, or None if none is missing."""
    if not (_DEQUANTISER in model if isinstance(model, bytes) else contains(model, _DEQUANTISER)):
        return None
    proto, changed = parse(model), False
    tensors = {each.name: each for each in proto.graph.initializer}
    for node in proto.graph.node:
        if node.op_type != "DequantizeLinear" or any(node.input[2:]):
            continue
        weights, scale = map(tensors.get, node.input[:2])
        if weights and scale and scale.dims and weights.data_type == onnx.TensorProto.INT8:
            name, changed = f"{node.output[0]} (zero point)", True
            proto.graph.initializer.append(onnx.numpy_helper.from_array(np.zeros(scale.dims, np.int8), name))
            node.input[2:] = [name]
    return proto if changed else None


def unshared(model: onnx.ModelProto) -> onnx.ModelProto:
    """Give each reader of an int8 initializer, or of its DequantizeLinear, a copy of its own."""
    graph = model.graph
    tensors = {each.name: each for each in graph.initializer if each.data_type == onnx.TensorProto.INT8}
    nodes = list(graph.node)
    makers = {n.output[0]: n for n in nodes if n.op_type == "DequantizeLinear" and n.input[0] in tensors}

    def give_copies(node: onnx.NodeProto) -> None:
        for position, name in enumerate(node.input):
            own = f"{name} (for {node.output[0]}, {position})"
            if name in tensors:
                graph.initializer.append(tensors[name])
                node.input[position] = graph.initializer[-1].name = own
            elif name in makers:
                graph.node.append(makers[name])  # ORT sorts the nodes itself.
                node.input[position] = graph.node[-1].output[0] = graph.node[-1].name = own
                give_copies(graph.node[-1])

    for node in nodes:
        if node.output[0] not in makers:
            give_copies(node)
    return model
