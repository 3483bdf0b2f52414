"""A piece is the nodes that stand for one quantised node. Any choice of pieces is spliced into the model."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx import helper

from kiln.compiler.frontend.graph.model import Graph, Lineage, Node, Value
from kiln.compiler.frontend.graph.protos import names_read
from kiln.compiler.frontend.graph.scopes import unique_name
from kiln.compiler.frontend.partition import unchanged, write_model
from kiln.compiler.frontend.partition.model_file import Contents
from kiln.compiler.frontend.partition.replacement import unused_prefix

# Every name in a piece starts with one of these, which tells what the tensor derives from.
DATA, WEIGHTS, BIAS, RESULT = "data", "weights", "bias", "result"
# Its node takes the name of the original, as the last one does where there is none.
PRODUCT = "result_product"


@dataclass(frozen=True)
class Piece:
    nodes: list[onnx.NodeProto] = field(default_factory=list)
    constants: dict[str, np.ndarray] = field(default_factory=dict)

    def add(self, name: str, op: str, *inputs: str, **attributes: Any) -> str:
        """`op` may start with its domain."""
        domain, _, op_type = op.rpartition(".")
        self.nodes.append(helper.make_node(op_type, inputs, [name], domain=domain, **attributes))
        return name

    def constant(self, name: str, value: Any, dtype: Any = np.float32) -> str:
        self.constants[name] = np.asarray(value, dtype, order="C")
        return name

    def finished(self) -> "Piece":
        """The last node gives the result."""
        self.nodes[-1].output[0] = RESULT
        return self


def roles(node: Node) -> tuple[str, ...]:
    """What a piece calls each of the node's inputs."""
    return (WEIGHTS, DATA) if node.op_type == "Gather" else (DATA, WEIGHTS, BIAS)


def write_spliced(
    graph: Graph, pieces: Mapping[Node, Piece], denied: Collection[Node], directory: Path
) -> Lineage:
    splice = _Splice(unused_prefix(graph), {node.name for node in graph.nodes})
    for node in graph.outer_nodes:
        if node in pieces:
            splice.add_piece(node, pieces[node])
        else:
            splice.add_original(node, may_round=node not in denied)
    wanted = {value.name for value in (*graph.inputs, *graph.outputs)}
    live = []
    for proto, origin in reversed(splice.nodes):
        if not wanted.isdisjoint(proto.output):
            live.append((proto, origin))
            wanted.update(filter(None, names_read(proto)))
    live.reverse()
    constants = {**unchanged(graph).initializers, **splice.constants}
    kept = {name: tensor for name, tensor in constants.items() if name in wanted}
    write_model(graph, Contents(tuple(proto for proto, _ in live), kept, {}, ()), directory)
    return Lineage(graph, tuple(origin for _, origin in live))


@dataclass
class _Splice:
    prefix: str
    names: set[str]  # of nodes
    nodes: list[tuple[onnx.NodeProto, int]] = field(default_factory=list)  # each with its uploaded position
    constants: dict[str, ir.TensorProtocol] = field(default_factory=dict)
    made: set[str] = field(default_factory=set)
    # For a feature map that a convolution reads in 8 bits, the node that turns those back into floats.
    rounded: dict[Value, onnx.NodeProto] = field(default_factory=dict)

    def add_piece(self, node: Node, piece: Piece) -> None:
        edges = {role: value for role, value in zip(roles(node), node.inputs, strict=False) if value}
        result = str(node.source.outputs[0].name)
        # Nodes with the same input share its 8-bit copy, and so do those that read weights the same way.
        settings = node.attributes
        reading = settings.get("transB") or settings.get("axis") or ""
        owners = {
            DATA: edges[DATA].name + ("/T" if settings.get("transA") else ""),
            WEIGHTS: f"{edges[WEIGHTS].name}/{node.op_type}{reading}",
        }
        outer = {"": "", RESULT: result} | {role: value.name for role, value in edges.items()}

        def renamed(name: str) -> str:
            if name in outer:
                return outer[name]
            return f"{self.prefix}{owners.get(name.partition('_')[0], result)}/{name}"

        self.constants |= {renamed(name): ir.Tensor(array) for name, array in piece.constants.items()}
        product = next((step for step in piece.nodes if step.output[0] == PRODUCT), piece.nodes[-1])
        for step in piece.nodes:
            proto = onnx.NodeProto(op_type=step.op_type, domain=step.domain, attribute=step.attribute)
            proto.input.extend(map(renamed, step.input))
            proto.output.extend(map(renamed, step.output))
            proto.name = node.name if step is product else self._name(node, step)
            if proto.output[0] not in self.made:
                self.made.update(proto.output)
                self.nodes.append((proto, node.origin))
            restores_data = step.op_type == "DequantizeLinear" and step.input[0].startswith(DATA)
            if restores_data and node.op_type == "Conv":
                self.rounded[edges[DATA]] = proto

    def _name(self, node: Node, helper: onnx.NodeProto) -> str:
        return unique_name(f"{node.name}/{helper.op_type}", self.names)

    def add_original(self, node: Node, may_round: bool) -> None:
        """A residual sum reads the 8-bit copy too, so that the feature map is not also stored as floats."""
        proto = ir.serde.serialize_node(node.source)
        for position, value in enumerate(node.inputs):
            if may_round and node.op_type == "Add" and value in self.rounded:
                own = onnx.NodeProto()
                own.CopyFrom(self.rounded[value])
                own.name = self._name(node, own)
                own.output[0] = proto.input[position] = f"{self.prefix}{proto.output[0]}/term_{position}"
                self.nodes.append((own, node.origin))
        self.nodes.append((proto, node.origin))
