"""Where ONNX Runtime rounds a float16 model's tensors, so that Kiln rounds and overflows there too.

On x86 it runs most ops in float32, between casts that cancel where two such ops meet. An op that has a
float16 kernel is run that way too if none of its neighbours has one. The model's own casts cancel against the
inserted ones, but not against each other.
"""

from __future__ import annotations

from kiln.compiler.frontend.graph.model import Graph, Node, Value

_ALWAYS = {
    "Attention", "BitCast", "Cast", "CastLike", "Compress", "Concat", "ConstantOfShape", "DequantizeLinear",
    "Dropout", "Expand", "Flatten", "Gather", "GatherBlockQuantized", "GatherElements", "GatherND",
    "GroupQueryAttention", "Identity", "If", "IsNaN", "LayerNormalization", "Loop", "MatMulNBits", "Mod",
    "QMoE", "QuantizeLinear", "RMSNormalization", "Reshape", "ReverseSequence", "RotaryEmbedding", "Round",
    "Scan", "Scatter", "ScatterElements", "ScatterND", "Shape", "Shrink", "Sign",
    "SimplifiedLayerNormalization",
    "SkipLayerNormalization", "SkipSimplifiedLayerNormalization", "Slice", "Split", "Squeeze",
    "TensorScatter", "Transpose", "Unsqueeze", "GatedAdd", "GatedRMSNorm", "LinearAttentionGate",
    "MRotaryEmbedding",
}  # fmt: skip
_ONLY_AS_STANDARD = ("Attention", "DequantizeLinear", "QuantizeLinear")  # and not as ORT's own ops
# For each op with a float16 kernel, the opset that it has had one since.
FLOAT16_KERNELS = dict.fromkeys(_ALWAYS, 1) | {"Celu": 28, "Clip": 12, "IsInf": 20, "Max": 12, "Min": 12}


def reads_unrounded(graph: Graph, node: Node, value: Value) -> bool:
    """Whether `node` gets this float16 input as its producer computed it in float32."""
    if (node.domain, node.op_type) == ("", "CausalConvWithState") and value is node.inputs[0]:
        return False  # ORT expands its function, which starts with a Concat.
    ends = (value.producer, node)
    in_float32 = [end is not None and _runs_in_float32(graph, end) for end in ends]
    casts = [end is not None and end.op_type in ("Cast", "CastLike") for end in ends]
    return (in_float32[0] and (in_float32[1] or casts[1])) or (casts[0] and in_float32[1])


def runs_in_float16(graph: Graph, node: Node) -> bool:
    """Whether ORT runs the node in a float16 kernel, some of which differ from their float32 twins."""
    result = node.outputs[0]
    return result is not None and result.dtype == "float16" and not _runs_in_float32(graph, node)


def _runs_in_float32(graph: Graph, node: Node) -> bool:
    if (node.domain, node.op_type) == ("", "LinearAttention"):
        return False  # ORT expands its function, which starts and ends with a Reshape.
    if not _has_kernel(node):
        return True
    made = [value for value in node.inputs if value and value.producer and value.constant is None]
    results = [value for value in node.outputs if value]
    neighbours = [value.producer for value in made if value.dtype == "float16"]
    neighbours += [reader for value in results if value.dtype == "float16" for reader in graph.readers[value]]
    is_inner = bool(made) and not any(value in graph.outputs for value in results)
    return is_inner and node.op_type not in ("Cast", "CastLike") and not any(map(_has_kernel, neighbours))


def _has_kernel(node: Node | None) -> bool:
    if node is None or (node.domain and node.op_type in _ONLY_AS_STANDARD):
        return False
    return node.opset >= FLOAT16_KERNELS.get(node.op_type, node.opset + 1)
