"""Change the last bits of a model's arithmetic, to learn how far the original is from itself."""

from collections.abc import Iterator, Mapping
from copy import copy
from itertools import count

import numpy as np
import onnx

from kiln.compiler.check.original.draws import make_repeatable
from kiln.compiler.frontend.graph.model import Graph
from kiln.compiler.frontend.graph.protos import bodies_of
from kiln.compiler.frontend.partition.dataflow import writes

# Ops that two correct implementations round differently. The rest are exact, or rounded by IEEE 754.
_ROUNDING_OPS = frozenset({
    "Acos", "Add", "Asin", "Atan", "Attention", "AveragePool", "BatchNormalization", "Conv", "ConvTranspose",
    "Cos", "Cosh", "CumSum", "Div", "Einsum", "Elu", "Erf", "Exp", "Gelu", "Gemm", "GlobalAveragePool",
    "GroupNormalization", "InstanceNormalization", "LayerNormalization", "Log", "LogSoftmax", "MatMul",
    "Mean", "Pow", "RMSNormalization", "ReduceL1", "ReduceL2", "ReduceLogSumExp", "ReduceMean", "ReduceProd",
    "ReduceSum", "ReduceSumSquare", "Resize", "Sigmoid", "Sin", "Sinh", "Softmax", "Softplus", "Sub", "Sum",
    "STFT", "DFT", "DeformConv", "Det", "Tan", "Tanh", "GroupQueryAttention", "MatMulNBits",
    "MultiHeadAttention", "RotaryEmbedding", "SimplifiedLayerNormalization", "SkipLayerNormalization",
    "SkipSimplifiedLayerNormalization", "MoE", "QMoE", "CausalConvWithState", "GatedRMSNorm",
    "LinearAttention", "LinearAttentionGate", "MRotaryEmbedding",
})  # fmt: skip
# Their error follows the size of their terms, however much of those cancels.
_SUMMING_OPS = frozenset({
    "Conv", "ConvTranspose", "DFT", "DeformConv", "Einsum", "Gemm", "MatMul", "ReduceMean", "ReduceSum",
    "STFT", "Attention", "GroupQueryAttention", "MatMulNBits", "MultiHeadAttention", "MoE", "QMoE",
    "LinearAttention",
})  # fmt: skip
# The Fourier transforms, with the positions of their float operands.
_SIGNALS = {"DFT": (0,), "STFT": (0, 2)}
# Ops that round between integers. Their input's scale is the only way to reach their last bits.
_QUANTIZED_ROUNDING_OPS = frozenset({"QLinearAveragePool", "QLinearSoftmax"})
_PERTURBATIONS = {"float32": 4 * 2.0**-23, "float16": 2.0**-10}  # the last bits of each type
# A row of K activations that changes by this much over K has about two of its int8 codes flip.
_FLIPPING_PERTURBATION = 0.1
_LAST_WITH_DRAWS = 21  # ORT has no RandomUniformLike for later opsets, so tables of draws stand in.


def perturbed(model: onnx.ModelProto, graph: Graph, trial: int) -> onnx.ModelProto:
    """The model with the last bits of its arithmetic changed at random, as another kernel's would be."""
    dtypes = {
        value.name: value.dtype
        for node in graph.nodes
        for value in writes(node)
        if node.op_type in _ROUNDING_OPS and value.dtype in _PERTURBATIONS and not value.is_known
    }
    result = onnx.ModelProto()
    result.CopyFrom(model)
    _perturb(result.graph, dtypes, count(trial + 1, 32))
    for opset in (each for each in result.opset_import if each.domain in ("", "ai.onnx")):
        if opset.version == _LAST_WITH_DRAWS + 1 and not result.functions:  # It only added bfloat16.
            opset.version = _LAST_WITH_DRAWS
        elif opset.version > _LAST_WITH_DRAWS:
            make_repeatable(result)
    return result


def _perturb(scope: onnx.GraphProto, dtypes: Mapping[str, str], seeds: Iterator[int]) -> None:
    originals = list(map(copy, scope.node))
    computed = {name for node in originals for name in node.output}
    del scope.node[:]
    for original in originals:
        node, seed = copy(original), float(next(seeds))
        for body in bodies_of(node):
            _perturb(body, dtypes, seeds)
        name = next(iter(node.output), "")
        if name in dtypes:
            if node.op_type in _SUMMING_OPS:
                node.input[0] = f"{name} (terms)"
                least = _flipping(node) if original.input[0] in computed else 0.0
                scope.node.extend(
                    _perturbation(original.input[0], node.input[0], dtypes[name], seed + 16, least)
                )
            node.output[0] = f"{name} (exact)"
            rounding = _perturbation(node.output[0], name, dtypes[name], seed)
            scope.node.extend(_in_double(node, dtypes[name]) if node.op_type in _SIGNALS else [node])
            scope.node.extend(rounding)
        elif node.op_type in _QUANTIZED_ROUNDING_OPS:
            node.input[1] = f"{name} (scale)"
            scope.node.extend([*_perturbation(original.input[1], node.input[1], "float32", seed), node])
        else:
            scope.node.append(node)


def _in_double(transform: onnx.NodeProto, dtype: str) -> list[onnx.NodeProto]:
    """Nodes that give a Fourier transform's true result, so that a trial shows the original's own error.

    Unless the length is a power of two, ORT uses Bluestein's algorithm, and rounds angles of up to pi times
    the length to float32. It then errs by up to 3e-7 of the peak for each point, the same in every run.
    """
    make_node, result = onnx.helper.make_node, transform.output[0]
    wide, casts = copy(transform), []
    for position, name in enumerate(transform.input):
        if name and position in _SIGNALS[transform.op_type]:
            wide.input[position] = f"{result} (operand {position})"
            casts.append(make_node("Cast", [name], [wide.input[position]], to=onnx.TensorProto.DOUBLE))
    wide.output[0] = f"{result} (double)"
    narrow = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    return [*casts, wide, make_node("Cast", wide.output, [result], to=narrow)]


def _flipping(node: onnx.NodeProto) -> float:
    """Last bits flip a code in one row of a hundred, and all of that row's results then move.

    A few trials would miss what the artifact may meet, so each of them flips codes in every row.
    """
    settings = {each.name: each.i for each in node.attribute}
    rounds = node.op_type in ("MatMulNBits", "QMoE") and settings.get("accuracy_level") == 4
    rounds |= settings.get("expert_weight_bits") == 8 and "block_size" in settings
    depth = settings.get("K", 1024)  # QMoE has no attribute for it.
    return _FLIPPING_PERTURBATION / max(depth, 256) if rounds else 0.0


def _perturbation(
    source: str, name: str, dtype: str, seed: float, least: float = 0.0
) -> list[onnx.NodeProto]:
    """Nodes that make `name`: each element of `source`, times a random factor close to 1."""
    make_node, draw, factor = onnx.helper.make_node, f"{name} (draw {seed})", f"{name} (factor)"
    change = max(_PERTURBATIONS[dtype], least)
    low, high = 1 - change, 1 + change
    return [
        make_node("RandomUniformLike", [source], [draw], dtype=1, low=low, high=high, seed=seed),
        make_node("Cast", [draw], [factor], to=onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))),
        make_node("Mul", [source, factor], [name]),
    ]
