"""Which ops amplify rounding, and which nodes' results reach them."""

from collections.abc import Callable
from enum import Flag, auto

from kiln.compiler.frontend.graph.model import Graph, Node, Value


class Amplifies(Flag):
    """The errors in an operand that an op can turn into a whole step."""

    LAST_BITS = auto()  # of an ordinary value, which now and then lies on the edge of a step
    SIGN_OF_ZERO = auto()  # the side to which the noise in an exact zero leans


_AMPLIFIERS = {
    Amplifies.LAST_BITS | Amplifies.SIGN_OF_ZERO: (
        "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Sign",
    ),
    Amplifies.LAST_BITS: (
        "ArgMax", "ArgMin", "Cast", "Ceil", "DynamicQuantizeLinear", "Floor", "Hardmax", "MatMulNBits",
        "MoE", "NonMaxSuppression", "QLinearAveragePool", "QLinearSoftmax", "QMoE", "QuantizeLinear", "Round",
        "TopK",
    ),
    Amplifies.SIGN_OF_ZERO: ("Atan", "Equal"),
}  # fmt: skip
_CARRIES_SIGNS = frozenset({
    "Add", "Cast", "CastLike", "Concat", "Div", "Expand", "Flatten", "Gather", "Identity", "Mul", "Neg",
    "Pad", "Reshape", "Slice", "Split", "Squeeze", "Sub", "Tile", "Transpose", "Unsqueeze", "Where",
})  # fmt: skip


def amplifies(op_type: str, error: Amplifies) -> bool:
    return any(error in errors and op_type in op_types for errors, op_types in _AMPLIFIERS.items())


def transforms_read_for_angle(graph: Graph) -> list[Node]:
    """The Fourier transforms of whose bins the model takes the angle.

    A real signal's first and last bins are real. There Kiln's imaginary part is 0 and ORT's is rounding noise
    that leans one way, so `atan2` gives -pi for one and pi for the other, frame after frame.
    """
    signed = _nodes_behind(
        graph, lambda node: amplifies(node.op_type, Amplifies.SIGN_OF_ZERO), _carries_signs
    )
    return [node for node in graph.nodes if node.op_type in ("DFT", "STFT") and node in signed]


def _nodes_behind(
    graph: Graph, is_amplifier: Callable[[Node], bool], passes_on: Callable[[Node], bool]
) -> frozenset[Node]:
    """Those whose results reach an amplifier through nodes that pass an error on, in and out of bodies."""
    found: set[Node] = set()
    watched: set[Value | None] = set()
    for node in reversed(graph.nodes):
        if not watched.isdisjoint(filter(None, node.outputs)):
            found.add(node)
            watched.update(*(body.outputs for body in node.bodies))
        if is_amplifier(node) or (node in found and passes_on(node)):
            watched.update(node.inputs)
        if node.scope and not watched.isdisjoint(node.scope.inputs):
            watched.update(node.scope.owner.inputs)
    return frozenset(found)


def _carries_signs(node: Node) -> bool:
    is_square = node.op_type == "Mul" and node.inputs[0] is node.inputs[1]
    return node.op_type in _CARRIES_SIGNS and not is_square
