"""Models derived from a written one for checking. Each lies beside it, and shares its data file."""

import tempfile
from collections.abc import Iterator, Mapping, Sequence
from copy import copy
from itertools import count
from pathlib import Path

import numpy as np
import onnx

from kiln.artifact import MODEL_FILE
from kiln.compiler.check.draws import make_repeatable
from kiln.compiler.frontend.graph.model import Graph
from kiln.compiler.frontend.graph.protos import all_nodes, bodies_of, outer_names_read
from kiln.compiler.frontend.partition.dataflow import writes
from kiln.compiler.frontend.partition.fallback import expose_partitions

# Ops that two correct implementations round differently. The rest are exact, or rounded by IEEE 754.
_ROUNDING_OPS = frozenset({
    "Acos", "Add", "Asin", "Atan", "Attention", "AveragePool", "BatchNormalization", "Conv", "ConvTranspose",
    "Cos", "Cosh", "CumSum", "Div", "Einsum", "Elu", "Erf", "Exp", "Gelu", "Gemm", "GlobalAveragePool",
    "GroupNormalization", "InstanceNormalization", "LayerNormalization", "Log", "LogSoftmax", "MatMul",
    "Mean", "Pow", "RMSNormalization", "ReduceL1", "ReduceL2", "ReduceLogSumExp", "ReduceMean", "ReduceProd",
    "ReduceSum", "ReduceSumSquare", "Resize", "Sigmoid", "Sin", "Sinh", "Softmax", "Softplus", "Sub", "Sum",
    "STFT", "DFT", "DeformConv", "Det", "Tan", "Tanh", "GroupQueryAttention", "MatMulNBits",
    "MultiHeadAttention", "RotaryEmbedding", "SimplifiedLayerNormalization", "SkipLayerNormalization",
    "SkipSimplifiedLayerNormalization",
})  # fmt: skip
# Their error follows the size of their terms, however much of those cancels.
_SUMMING_OPS = frozenset({
    "Conv", "ConvTranspose", "DFT", "DeformConv", "Einsum", "Gemm", "MatMul", "ReduceMean", "ReduceSum",
    "STFT", "Attention", "GroupQueryAttention", "MatMulNBits", "MultiHeadAttention",
})  # fmt: skip
# Ops that turn a change in the last bits into a whole step.
_STEP_OPS = frozenset({
    "ArgMax", "ArgMin", "Cast", "Ceil", "DynamicQuantizeLinear", "Floor", "Greater", "GreaterOrEqual",
    "Hardmax", "Less", "LessOrEqual", "NonMaxSuppression", "QuantizeLinear", "Round", "Sign", "TopK",
    "MatMulNBits",
})  # fmt: skip
# Ops that do both between integers. Their input's scale is the only way to reach their last bits.
_QUANTIZED_ROUNDING_OPS = frozenset({"QLinearAveragePool", "QLinearSoftmax"})
_PERTURBATIONS = {"float32": 4 * 2.0**-23, "float16": 2.0**-10}  # the last bits of each type
# A row of K activations that changes by this much over K has about two of its int8 codes flip.
_FLIPPING_PERTURBATION = 0.1
_LAST_WITH_DRAWS = 21  # ORT has no RandomUniformLike for later opsets, so tables of draws stand in.


def load(directory: Path, name: str = MODEL_FILE) -> onnx.ModelProto:
    """The model in `directory`, with random ops that repeat."""
    model = onnx.load(directory / name, format="protobuf", load_external_data=False)
    make_repeatable(model)
    return model


class Slicer:
    """Cuts models out of a written one, each in time that follows its own size."""

    def __init__(self, directory: Path) -> None:
        self._model = load(directory)
        graph = self._model.graph
        expose_partitions(graph)
        # Names are unique across bodies, so a slice of a body is cut as if the body stood in its owner's
        # place.
        self._nodes = list(all_nodes(graph.node))
        bodies = [body for node in self._nodes for body in bodies_of(node)]
        self._makers = {name: index for index, node in enumerate(self._nodes) for name in node.output if name}
        self._initializers = {each.name: each for scope in (graph, *bodies) for each in scope.initializer}
        self._inputs = {value.name: value for value in graph.input}
        self._inputs |= {value.name: _of_any_shape(value) for body in bodies for value in body.input}

    def cut(self, outputs: Sequence[str], given: Mapping[str, np.ndarray]) -> onnx.ModelProto:
        """What computes `outputs` from tensors like those `given`, and from the model's inputs if need be."""
        source = self._model
        model = onnx.ModelProto(
            ir_version=max(source.ir_version, 4), opset_import=source.opset_import, functions=source.functions
        )
        graph = model.graph
        graph.name = "slice"
        graph.output.extend(onnx.ValueInfoProto(name=name) for name in outputs)
        kept: set[int] = set()
        pending = list(outputs)
        seen = set(pending)
        while pending:
            name = pending.pop()
            if name in given:
                element = onnx.helper.np_dtype_to_tensor_dtype(given[name].dtype)
                graph.input.append(
                    onnx.helper.make_tensor_value_info(name, element, [None] * given[name].ndim)
                )
            elif name in self._makers:
                kept.add(self._makers[name])
                node = self._nodes[self._makers[name]]
                names = [name for name in outer_names_read(node) if name not in seen]
                pending += names
                seen.update(names)
            else:
                if name in self._initializers:
                    graph.initializer.append(self._initializers[name])
                if name in self._inputs and (name not in self._initializers or source.ir_version >= 4):
                    graph.input.append(self._inputs[name])
        graph.node.extend(self._nodes[index] for index in sorted(kept))
        for node in graph.node:
            node.output[:] = [f"{name} (replaced)" if name in given else name for name in node.output]
        return model


def _of_any_shape(value: onnx.ValueInfoProto) -> onnx.ValueInfoProto:
    """ORT holds a model's inputs to their declared shapes, as it does not a body's."""
    value = copy(value)
    if value.type.HasField("tensor_type"):
        value.type.tensor_type.ClearField("shape")
    return value


def has_steps(model: onnx.ModelProto) -> bool:
    steps = _STEP_OPS | _QUANTIZED_ROUNDING_OPS
    return any(node.op_type in steps for node in all_nodes(model.graph.node))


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
            scope.node.extend([node, *_perturbation(node.output[0], name, dtypes[name], seed)])
        elif node.op_type in _QUANTIZED_ROUNDING_OPS:
            node.input[1] = f"{name} (scale)"
            scope.node.extend([*_perturbation(original.input[1], node.input[1], "float32", seed), node])
        else:
            scope.node.append(node)


def _flipping(node: onnx.NodeProto) -> float:
    """Last bits flip a code in one row of a hundred, and all of that row's results then move.

    A few trials would miss what the artifact may meet, so each of them flips codes in every row.
    """
    settings = {each.name: each.i for each in node.attribute}
    rounds = node.op_type == "MatMulNBits" and settings.get("accuracy_level") == 4
    return _FLIPPING_PERTURBATION / max(settings["K"], 256) if rounds else 0.0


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


def save_in(directory: Path, model: onnx.ModelProto) -> Path:
    with tempfile.NamedTemporaryFile(dir=directory, suffix=".onnx", delete=False) as file:
        file.write(model.SerializeToString())
    return Path(file.name)
