"""Finds the convolutions whose exact zeros and integers matter to a comparison or a rounding.

An algorithm that adds and cancels neighbouring pixels, as Winograd's does, would turn them into noise of
either sign.
"""

from __future__ import annotations

from functools import lru_cache

from kiln.compiler.frontend.graph.model import Graph, Node, Value
from kiln.compiler.ir.expr import FLOATS

_STEPS = frozenset({
    "ArgMax", "ArgMin", "Ceil", "Equal", "Floor", "Greater", "GreaterOrEqual", "Hardmax", "Less",
    "LessOrEqual", "Mod", "NonZero", "Round", "Shrink", "Sign", "ThresholdedRelu", "TopK",
})  # fmt: skip


@lru_cache(maxsize=1)
def feeding_steps(graph: Graph) -> frozenset[Node]:
    """The nodes whose results reach such an op with no learnt offset or normalisation on the way."""
    found: set[Node] = set()
    watched: set[Value | None] = set()
    for node in reversed(graph.nodes):
        if not watched.isdisjoint(filter(None, node.outputs)):
            found.add(node)
        if _is_step(node) or (node in found and not _blurs(node)):
            watched.update(node.inputs, *(body.outputs for body in node.bodies))
        if node.scope and not watched.isdisjoint(node.scope.inputs):
            watched.update(node.scope.owner.inputs)
    return frozenset(found)


def _is_step(node: Node) -> bool:
    result = next(iter(node.outputs), None)
    if result is None or result.is_known:
        return False
    return node.op_type in _STEPS or (node.op_type in ("Cast", "CastLike") and result.dtype not in FLOATS)


def _blurs(node: Node) -> bool:
    if node.op_type in ("Conv", "ConvTranspose", "FusedConv", "Gemm"):
        bias = node.inputs[2] if len(node.inputs) > 2 else None
        return bias is not None and bias.constant is not None and bool((bias.constant % 1).any())
    return node.op_type in ("Shape", "Size") or node.op_type.endswith("Normalization")
