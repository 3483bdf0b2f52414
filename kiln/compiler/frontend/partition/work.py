"""Estimate how much work a node is: multiply-adds for contractions, and elements for the rest."""

import math
from collections.abc import Mapping

from kiln.compiler.frontend.graph.model import Graph, Node, Value
from kiln.compiler.frontend.graph.trees import is_ensemble, tree_count
from kiln.compiler.frontend.partition.dataflow import is_folded, reads, writes
from kiln.compiler.ir import dims
from kiln.compiler.ir.dims import Symbol

_MATMULS = frozenset({
    "DynamicQuantizeMatMul", "FusedMatMul", "MatMul", "MatMulBnb4", "MatMulInteger", "MatMulIntegerToFloat",
    "MatMulNBits", "QLinearMatMul",
})  # fmt: skip
_BYTE_PRODUCTS = frozenset({
    "ConvInteger", "DynamicQuantizeMatMul", "MatMulInteger", "MatMulIntegerToFloat", "MatMulNBits", "QGemm",
    "QLinearConv", "QLinearMatMul", "QMoE",
})  # fmt: skip
_CONV_WEIGHTS = {"Conv": 1, "ConvInteger": 1, "FusedConv": 1, "QLinearConv": 3}
_MIXTURES = {"MoE": (2, 4), "QMoE": (2, 5)}  # with the positions of their experts' weights
# The shapes of their tensors say nothing of their work.
_OPAQUE_OPS = frozenset({
    "Attention", "DeformConv", "If", "Loop", "SVMClassifier", "SVMRegressor", "Scan", "SequenceMap",
    "TreeEnsemble", "TreeEnsembleClassifier", "TreeEnsembleRegressor",
})  # fmt: skip
_USUAL_TREE_DEPTH = 6
_STANDARD_DOMAINS = ("", "ai.onnx.ml")


def shape_at(value: Value | None, sizes: Mapping[Symbol, int]) -> tuple[int, ...]:
    """The value's shape at these sizes; a scalar's where it is unknown."""
    if value is None or value.shape is None:
        return ()
    return tuple(max(dims.evaluate(dim, sizes), 0) for dim in value.shape)


def has_byte_products(graph: Graph) -> bool:
    """Whether the model multiplies quantised matrices, in one op or between DequantizeLinear nodes."""

    def is_dequantized(value: Value | None) -> bool:
        return bool(value and value.producer and value.producer.op_type == "DequantizeLinear")

    return any(
        node.op_type in _BYTE_PRODUCTS
        or (node.op_type in ("Conv", "Gemm", "MatMul") and all(map(is_dequantized, node.inputs[:2])))
        or (node.op_type == "DequantizeLinear" and node.attributes.get("block_size"))
        for node in graph.nodes
    )


def has_known_work(node: Node) -> bool:
    """Whether `arithmetic` is about right. If not, it is a guess or a lower bound."""
    if is_folded(node):
        return True
    if any(value.dtype and value.shape is None for value in (*reads(node), *writes(node))):
        return False
    is_counted = node.op_type in (*_MATMULS, *_CONV_WEIGHTS, *_MIXTURES, "QGemm")
    return is_counted or (node.domain in _STANDARD_DOMAINS and node.op_type not in _OPAQUE_OPS)


def arithmetic(node: Node, sizes: Mapping[Symbol, int]) -> int:
    if is_folded(node) or node.bodies:  # The nodes in a body count for themselves.
        return 0

    def operand(position: int) -> tuple[int, ...]:
        return shape_at(node.inputs[position], sizes) if position < len(node.inputs) else ()

    results = sum(math.prod(shape_at(value, sizes)) for value in writes(node))
    if node.op_type in _MATMULS:
        return results * math.prod(operand(0)[-1:])
    if node.op_type in ("Gemm", "QGemm"):
        return results * math.prod(operand(0)[:1] if node.attributes.get("transA") else operand(0)[1:])
    if node.op_type in _CONV_WEIGHTS:
        return results * math.prod(operand(_CONV_WEIGHTS[node.op_type])[1:])
    if node.op_type in _MIXTURES:
        in_an_element = 8 // node.attributes.get("expert_weight_bits", 4) if node.op_type == "QMoE" else 1
        weights = in_an_element * sum(math.prod(operand(each)[1:]) for each in _MIXTURES[node.op_type])
        return math.prod(operand(0)[:-1]) * int(node.attributes.get("k", 1) * weights)
    if node.op_type == "ConvTranspose":
        return math.prod(operand(0)) * math.prod(operand(1)[1:])
    if node.op_type in ("GRU", "LSTM", "RNN"):
        return math.prod(operand(0)[:2]) * (math.prod(operand(1)) + math.prod(operand(2)))
    if node.op_type == "LinearAttention":  # Each token recalls from the state, adds to it and asks it.
        return 3 * math.prod(operand(2)) * math.prod(operand(0)[-1:]) // int(node.attributes["q_num_heads"])
    if is_ensemble(node):
        return math.prod(operand(0)[:-1]) * tree_count(node) * _USUAL_TREE_DEPTH
    if node.op_type == "Einsum":
        terms = node.attributes["equation"].replace(" ", "").partition("->")[0].split(",")
        extents: dict[str, int] = {}
        for position, term in enumerate(terms):
            extents.update(zip(reversed(term.replace("...", "")), reversed(operand(position)), strict=False))
        return max(results, math.prod(extents.values()))
    if node.op_type.startswith(("Gather", "Slice")):
        return results
    return max([results, *(math.prod(shape_at(value, sizes)) for value in reads(node))])
