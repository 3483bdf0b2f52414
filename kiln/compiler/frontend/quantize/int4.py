"""Quantise a matrix to blocks of 4 bits with ONNX Runtime's tools, as a model of its own."""

import logging

import numpy as np
from onnx import helper, numpy_helper

from kiln.compiler.frontend.graph.model import Node
from kiln.compiler.frontend.quantize.splicing import BIAS, DATA, PRODUCT, RESULT, WEIGHTS, Piece

_BLOCK, _INT8_ACTIVATIONS = 32, 4  # as GenAI's builder sets them


def quantise_in_blocks(node: Node, matrix: np.ndarray) -> Piece:
    """The tools take only MatMul, so a Gemm is given as one, with its bias added after."""
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    logging.disable(logging.WARNING)  # The tools advise on what is done here already.
    if not np.isfinite(matrix).all():
        raise ValueError("its weights are not finite")
    has_bias = any(node.inputs[2:])
    nodes = [helper.make_node("MatMul", [DATA, WEIGHTS], [PRODUCT if has_bias else RESULT])]
    nodes += [helper.make_node("Add", [PRODUCT, BIAS], [RESULT])] if has_bias else []
    graph = helper.make_graph(nodes, "piece", [], [], [numpy_helper.from_array(matrix, WEIGHTS)])
    quantizer = MatMulNBitsQuantizer(
        helper.make_model(graph), block_size=_BLOCK, is_symmetric=True, accuracy_level=_INT8_ACTIVATIONS
    )
    quantizer.process()
    graph = quantizer.model.model.graph
    read = {name for each in graph.node for name in each.input}
    constants = {each.name: numpy_helper.to_array(each) for each in graph.initializer if each.name in read}
    if not any(array.dtype.itemsize == 1 for array in constants.values()):
        raise ValueError("ONNX Runtime's tools left it as it was")
    return Piece(list(graph.node), constants)
