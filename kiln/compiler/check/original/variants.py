"""The original as Kiln loaded it, and models derived from it. Each lies beside it, and shares its data."""

import tempfile
from collections.abc import Iterable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx

from kiln.artifact import MODEL_FILE
from kiln.compiler.check.original.draws import draws_at_random, make_repeatable
from kiln.compiler.check.original.runner import Runner
from kiln.compiler.frontend.graph.model import Graph
from kiln.compiler.frontend.graph.protos import all_nodes, bodies_of, outer_names_read
from kiln.compiler.frontend.graph.trees import is_ensemble
from kiln.compiler.frontend.ort.sessions import saturates_bytes
from kiln.compiler.frontend.partition import unchanged, write_model
from kiln.compiler.frontend.partition.fallback import expose_partitions

_BYTE_PRODUCTS = frozenset({
    "DynamicQuantizeLSTM", "DynamicQuantizeMatMul", "MatMulInteger", "MatMulIntegerToFloat", "QAttention",
    "QGemm", "QLinearConv", "QLinearMatMul",
})  # fmt: skip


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
        self._inputs = {value.name: _without_dimension_names(value) for value in graph.input}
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


def _without_dimension_names(value: onnx.ValueInfoProto) -> onnx.ValueInfoProto:
    """ORT lets tensors share a buffer if their dimensions have the same names, though sizes may differ."""
    value = copy(value)
    for dim in value.type.tensor_type.shape.dim:
        dim.ClearField("dim_param")
    return value


def _of_any_shape(value: onnx.ValueInfoProto) -> onnx.ValueInfoProto:
    """ORT holds a model's inputs to their declared shapes, as it does not a body's."""
    value = copy(value)
    if value.type.HasField("tensor_type"):
        value.type.tensor_type.ClearField("shape")
    return value


def save_in(directory: Path, model: onnx.ModelProto) -> Path:
    with tempfile.NamedTemporaryFile(dir=directory, suffix=".onnx", delete=False) as file:
        file.write(model.SerializeToString())
    return Path(file.name)


@dataclass(frozen=True)
class Original:
    """Opens sessions on the loaded graph, with nothing compiled, or on parts of it."""

    graph: Graph
    destination: Path  # of `directory`
    threads: int
    reopens: bool = False  # whether it takes a new session to repeat the random draws

    @property
    def is_random(self) -> bool:
        return draws_at_random(self.graph)

    @property
    def answering_threads(self) -> int:
        """On more than one, ORT adds up trees in another order, which breaks ties between classes."""
        return 1 if any(map(is_ensemble, self.graph.nodes)) else self.threads

    @property
    def directory(self) -> Path:
        """Holds the graph as a model of its own. Many compiles never ask, so it is written on demand."""
        if not self.destination.exists():  # By rename, as the process that is first to ask may die halfway.
            unfinished = Path(tempfile.mkdtemp(dir=self.destination.parent))
            write_model(self.graph, unchanged(self.graph), unfinished)
            unfinished.rename(self.destination)
        return self.destination

    def slicer(self) -> Slicer:
        return Slicer(self.directory)

    def runner(self, model: onnx.ModelProto, *, optimize: bool = False) -> Runner:
        """For a model that derives from the original."""
        optimize = optimize or _needs_optimiser(model)
        path = save_in(self.directory, model)
        return Runner(path, self.answering_threads, optimize=optimize, reopens=self.reopens)

    def runner_of(self, names: Iterable[str]) -> Runner:
        """Computes these tensors from the inputs of the model, and of the loops around them."""
        return self.runner(self.slicer().cut(list(dict.fromkeys(names)), {}))


def _needs_optimiser(model: onnx.ModelProto) -> bool:
    """The setting that keeps 8-bit products exact works through it, as do int8 activations for blocks."""
    nodes = model.graph.node
    attributes = (each for node in nodes if node.op_type == "DequantizeLinear" for each in node.attribute)
    has_blocks = any(each.name == "block_size" and each.i > 0 for each in attributes)
    return has_blocks or (saturates_bytes() and any(node.op_type in _BYTE_PRODUCTS for node in nodes))
