"""Find the Fourier transforms whose phases the model reads.

A real signal's first and last bins are real. There Kiln's imaginary part is 0 and ORT's is rounding noise
that leans one way, so `atan2` gives -pi for one and pi for the other, frame after frame.
"""

from kiln.compiler.frontend.graph.model import Graph, Node, Value

_READS_SIGNS = frozenset({"Atan", "Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Sign"})
_CARRIES_SIGNS = frozenset({
    "Add", "Cast", "CastLike", "Concat", "Div", "Expand", "Flatten", "Gather", "Identity", "Mul", "Neg",
    "Pad", "Reshape", "Slice", "Split", "Squeeze", "Sub", "Tile", "Transpose", "Unsqueeze", "Where",
})  # fmt: skip


def transforms_read_for_phase(graph: Graph) -> list[Node]:
    signed: set[Value | None] = set()
    for node in reversed(graph.nodes):
        is_square = node.op_type == "Mul" and node.inputs[0] is node.inputs[1]
        carries = node.op_type in _CARRIES_SIGNS and not is_square and not signed.isdisjoint(node.outputs)
        if carries or node.op_type in _READS_SIGNS:
            signed.update(filter(None, node.inputs))
    return [node for node in graph.nodes if node.op_type in ("DFT", "STFT") and node.outputs[0] in signed]
