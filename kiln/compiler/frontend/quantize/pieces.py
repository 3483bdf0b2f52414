"""Quantise one node with ONNX Runtime's tools, as a model of its own.

Given a whole model, the tools would rewrite nodes that are to stay as they are, feed them rounded tensors,
and hold every weight in memory. And with a piece for each node, any choice of nodes is only a splice.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from kiln.compiler.frontend.graph.model import Node
from kiln.compiler.frontend.graph.tensors import ELEMENT_TYPES, lone_node

# The tools name all that they add after these, so a name's start tells what the tensor derives from.
DATA, WEIGHTS, BIAS, RESULT = "data", "weights", "bias", "result"
_OPSET = 13  # The first with a scale for each channel. The four ops mean the same in every other.
_BLOCK, _INT8_ACTIVATIONS = 32, 4  # as GenAI's builder sets them


@dataclass(frozen=True)
class Piece:
    nodes: tuple[onnx.NodeProto, ...]
    constants: dict[str, np.ndarray]


def roles(node: Node) -> tuple[str, ...]:
    """What a piece calls each of the node's inputs."""
    return (WEIGHTS, DATA) if node.op_type == "Gather" else (DATA, WEIGHTS, BIAS)


def quantise_dynamically(node: Node, weights: np.ndarray, reduce_range: bool, scratch: Path) -> Piece:
    from onnxruntime.quantization import quantize_dynamic

    path = scratch / "piece.onnx"
    quantize_dynamic(_alone(node, weights), path, per_channel=True, reduce_range=reduce_range)
    return _piece(onnx.load(path))


def quantise_statically(node: Node, weights: np.ndarray, reduce_range: bool, data_range: Any) -> Piece:
    """Only the operands are rounded. The sums stay in float32 until another node needs them in 8 bits."""
    from onnxruntime import quantization as tools

    if not np.isfinite(data_range).all():
        raise ValueError("on the samples, its input is not finite")
    model = _alone(node, weights)
    del model.graph.node[0].input[2:]
    quantizer = tools.QDQQuantizer(
        model,
        per_channel=True,
        reduce_range=reduce_range,
        weight_qType=tools.QuantType.QInt8,
        activation_qType=tools.QuantType.QUInt8,
        tensors_range=tools.TensorsData(tools.CalibrationMethod.MinMax, {DATA: data_range}),
        nodes_to_quantize=[],
        nodes_to_exclude=[],
        op_types_to_quantize=[node.op_type],
        extra_options={
            "OpTypesToExcludeOutputQuantization": [node.op_type],
            "UseQDQContribOps": node.opset < _OPSET,  # so that the artifact keeps the original's opset
        },
    )
    model = quantizer.quantize_model()
    quantizer.model.topological_sort()
    product = next(each for each in model.graph.node if each.op_type == node.op_type)
    product.input.extend(BIAS for value in node.inputs[2:] if value)
    return _piece(model)


def quantise_in_blocks(node: Node, matrix: np.ndarray) -> Piece:
    """To 4 bits. The tools take only MatMul, so a Gemm is given as one, with its bias added after."""
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    if not np.isfinite(matrix).all():
        raise ValueError("its weights are not finite")
    has_bias = any(node.inputs[2:])
    nodes = [helper.make_node("MatMul", [DATA, WEIGHTS], ["product" if has_bias else RESULT])]
    nodes += [helper.make_node("Add", ["product", BIAS], [RESULT])] if has_bias else []
    graph = helper.make_graph(nodes, "piece", [], [], [numpy_helper.from_array(matrix, WEIGHTS)])
    quantizer = MatMulNBitsQuantizer(
        helper.make_model(graph), block_size=_BLOCK, is_symmetric=True, accuracy_level=_INT8_ACTIVATIONS
    )
    quantizer.process()
    return _piece(quantizer.model.model)


def _alone(node: Node, weights: np.ndarray) -> onnx.ModelProto:
    operands = {role: value for role, value in zip(roles(node), node.inputs, strict=False) if value}
    proto = lone_node(node)
    proto.name, proto.input[:], proto.output[:] = RESULT, operands, [RESULT]
    inputs = [
        helper.make_tensor_value_info(role, ELEMENT_TYPES[str(value.dtype)], None)
        for role, value in operands.items()
        if role != WEIGHTS
    ]
    output = helper.make_tensor_value_info(RESULT, onnx.TensorProto.FLOAT, None)
    graph = helper.make_graph([proto], "piece", inputs, [output], [numpy_helper.from_array(weights, WEIGHTS)])
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", _OPSET)], ir_version=7)


def _piece(model: onnx.ModelProto) -> Piece:
    read = {name for node in model.graph.node for name in node.input}
    constants = {
        each.name: numpy_helper.to_array(each) for each in model.graph.initializer if each.name in read
    }
    if not any(array.dtype.itemsize == 1 for array in constants.values()):
        raise ValueError("they do not handle its attributes")
    return Piece(tuple(model.graph.node), constants)
