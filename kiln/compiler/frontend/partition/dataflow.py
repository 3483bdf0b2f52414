"""What a node reads and writes, on ONNX Runtime and inside a partition."""

from collections.abc import Iterable

from kiln.compiler.frontend.graph.model import Graph, Node, Value
from kiln.compiler.ir import dims
from kiln.compiler.ir.dims import Dim


def reads(node: Node) -> list[Value]:
    return [value for value in (*node.inputs, *node.captured) if value is not None]


def ort_reads(node: Node) -> list[Value]:
    """What a node on ONNX Runtime reads itself. The steps in its bodies read for themselves."""
    if not node.bodies:
        return reads(node)
    return [*filter(None, node.inputs), *(value for body in node.bodies for value in body.outputs)]


def writes(node: Node) -> list[Value]:
    return [value for value in node.outputs if value is not None]


def is_folded(node: Node) -> bool:
    """Whether every output is known without running the node."""
    return all(value.is_known for value in writes(node))


def compiled_reads(graph: Graph, node: Node) -> list[Value]:
    """What must exist before a partition runs `node`: its data, and the tensors that its sizes come from."""
    operands = [] if is_folded(node) else reads(node)
    sources = [graph.symbols[symbol].value for symbol in dims.symbols(_sizes_in([*operands, *writes(node)]))]
    return [*(value for value in operands if not value.is_known), *sources]


def _sizes_in(values: Iterable[Value]) -> Iterable[Dim]:
    for value in values:
        yield from value.shape or ()
        if value.sizes is not None:
            yield from value.sizes.flat
