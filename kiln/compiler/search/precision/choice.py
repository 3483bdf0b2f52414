"""Choose the nodes for a lower precision: those that gain by default, less the denied, plus the allowed."""

from collections.abc import Mapping

import numpy as np

from kiln.compiler.frontend.graph.model import Graph, Node, Value
from kiln.compiler.frontend.partition import Reason
from kiln.compiler.frontend.partition.dataflow import is_folded, reads, writes
from kiln.compiler.frontend.partition.naming import ops_or_nodes
from kiln.compiler.search.precision.selection import Selection
from kiln.compiler.search.state import Level, State
from kiln.spec.options import AUTO, Options
from kiln.target import CPU, Device

_PRODUCTS = frozenset({
    "Attention", "Conv", "ConvTranspose", "Einsum", "FusedConv", "FusedGemm", "FusedMatMul", "Gemm", "GRU",
    "GroupQueryAttention", "LSTM", "MatMul", "MoE", "MultiHeadAttention", "RNN",
})  # fmt: skip
_TABLE_READERS = frozenset({"EmbedLayerNormalization", "Gather"})
_FEWEST_CHANNELS = 8  # Below it, as in depthwise and first convolutions, there are few bytes to sum.
_SHORTEST_DEPTH = 32  # Below it, int4 pads a column to a whole block.
_IN_A_BODY = "Nodes in the body of an If, Loop or Scan are not quantised."
_FLOAT16_MAX = float(np.finfo(np.float16).max)


def choose(
    graph: Graph,
    options: Options,
    blocked: Mapping[Node, Reason],
    *,
    has_samples: bool = False,
    device: Device = CPU,
) -> Selection:
    """What "auto" will take is not known until it is measured, so it chooses no node."""
    options = options.model_copy(update={"precision": "fp32"}) if options.precision == AUTO else options
    precision = options.precision
    allowed = ops_or_nodes(graph, options.precision_allow, "precision_allow")
    denied = ops_or_nodes(graph, options.precision_deny, "precision_deny") - allowed
    is_static = precision == "int8" and has_samples
    if precision == "fp32":
        return Selection(graph, options, allowed, denied, is_static, State())
    narrow: list[Node] = []
    refused: dict[Node, Reason] = {}
    wide = ("float16", "float32") if precision == "int4" else ("float32",)
    for node in graph.nodes:
        if node in denied or node.bodies or not any(_works_in(node, dtype) for dtype in wide):
            continue
        if precision == "int4":
            gains = (matrix := matrix_of(node)) is not None and len(matrix) >= _SHORTEST_DEPTH
        elif precision == "int8":
            gains = _gains_in_int8(node, is_static, device)
        else:
            gains = _gains_as_floats(node, precision)
        if not gains and node not in allowed:
            continue
        if node in blocked:
            refused[node] = Reason("on_onnxruntime", blocked[node].message)
        elif (precision == "int8" and (why := _why_not_int8(node, is_static))) or (
            precision == "int4" and (why := _why_not_int4(node))
        ):
            refused[node] = Reason("unsupported", why)
        elif precision == "tf32" and node.op_type not in _PRODUCTS:
            refused[node] = Reason("unsupported", "Only products of matrices can work in tf32.")
        elif precision == "fp16" and node not in allowed and any(map(_overflows, reads(node))):
            refused[node] = Reason("overflow", "Its weights are beyond the range of float16.")
        else:
            narrow.append(node)
    start = State(tuple(narrow)).demoted(Level.FP32, refused)
    return Selection(graph, options, allowed, denied, is_static, start)


def _works_in(node: Node, dtype: str) -> bool:
    sides = (reads(node), writes(node))
    return not is_folded(node) and all(any(value.dtype == dtype for value in side) for side in sides)


def _gains_as_floats(node: Node, precision: str) -> bool:
    if node.op_type in _TABLE_READERS:
        return precision != "tf32" and any(map(_is_weights, node.inputs))
    return node.op_type in _PRODUCTS and not _is_quantised(node)


def _gains_in_int8(node: Node, is_static: bool, device: Device) -> bool:
    weights = weights_of(node)
    if weights is None or _is_quantised(node):
        return False
    if node.op_type == "Conv":
        takes_tensor_cores = device.has_tensor_cores and node.attributes.get("group", 1) == 1
        # Measuring each feature map's range in every call costs more than 8 bits save.
        return is_static and (takes_tensor_cores or weights.shape[1] >= _FEWEST_CHANNELS)
    return True


def weights_of(node: Node) -> np.ndarray | None:
    """The constant that int8 would quantise, if the node is of a kind that has one."""
    if node.domain or node.op_type not in ("Conv", "Gather", "Gemm", "MatMul"):
        return None
    value = node.inputs[0 if node.op_type == "Gather" else 1]
    if value is None or value.constant is None or not _is_weights(value):
        return None
    return None if node.op_type == "MatMul" and value.constant.ndim != 2 else value.constant


def matrix_of(node: Node) -> np.ndarray | None:
    """The [K, N] constant that int4 would quantise, if the node is a bare product with one."""
    if node.domain or node.op_type not in ("Gemm", "MatMul") or not (value := node.inputs[1]):
        return None
    data, settings = value.constant, node.attributes
    if data is None or data.ndim != 2 or not data.size or value.dtype not in ("float16", "float32"):
        return None
    if settings.get("transA") or settings.get("alpha", 1) != 1 or settings.get("beta", 1) != 1:
        return None
    return data.T if settings.get("transB") else data


def _why_not_int4(node: Node) -> str | None:
    if matrix_of(node) is None:
        return "Only a MatMul or a plain Gemm with a constant matrix can be quantised to int4."
    return _IN_A_BODY if node.scope else None


def _why_not_int8(node: Node, is_static: bool) -> str | None:
    if weights_of(node) is None:
        return "Only a MatMul, Gemm, Conv or Gather with constant weights can be quantised."
    if node.scope:
        return _IN_A_BODY
    if node.op_type == "Conv" and not is_static:
        return "A convolution needs samples to calibrate on."
    return None


def _is_weights(value: Value | None) -> bool:
    data = value.constant if value else None
    return data is not None and data.dtype == np.float32 and data.ndim > 1 and data.size > 0


def _is_quantised(node: Node) -> bool:
    """Rounding its operands again would only cost it the integer kernels."""
    makers = [value.producer if value else None for value in node.inputs[:2]]
    return all(maker is not None and maker.op_type == "DequantizeLinear" for maker in makers)


def _overflows(value: Value) -> bool:
    if value.constant is None or not _is_weights(value):
        return False
    return _FLOAT16_MAX < float(max(value.constant.max(), -value.constant.min())) < np.inf
