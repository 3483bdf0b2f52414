"""The nodes that stand for one quantised node. With a piece for each, any choice of nodes is a splice."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx
from onnx import helper

from kiln.compiler.frontend.graph.model import Node

# Every name in a piece starts with one of these, which tells what the tensor derives from.
DATA, WEIGHTS, BIAS, RESULT = "data", "weights", "bias", "result"
PRODUCT = (
    "result_product"  # Its node takes the name of the original, as the last one does where there is none.
)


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
