"""Infer the insides of If, Loop and Scan. Sizes flow in from the graph around a body, and out again."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Protocol

import onnx_ir as ir

from kiln.compiler.frontend.graph.control_flow import (
    BRANCHES,
    first_stacked,
    may_be_idle,
    only_size,
    scan_setting,
    state_count,
    taken_branch,
    trip_count,
)
from kiln.compiler.frontend.graph.model import Body, Node, SymbolSource, Value
from kiln.compiler.frontend.infer.idle_shapes import declare_as_resolved
from kiln.compiler.frontend.infer.node_view import Facts, NodeView, PartialShape
from kiln.compiler.frontend.infer.shapes import shape_rule
from kiln.compiler.ir.dims import Dim, Symbol, minimum, symbols

_FIRST_SCAN_WITHOUT_BATCH = 9
_MOST_PASSES = 4  # over a Loop's body, as loops within loops multiply them


class Inference(Protocol):
    """What a body needs of the pass that has reached its owner."""

    scope: Body | None
    facts: Facts
    contradictions: list[str]
    symbols: dict[Symbol, SymbolSource]
    values: dict[ir.Value, Value]

    def add_body_input(self, source: ir.Value, dtype: str | None, shape: PartialShape) -> Value: ...
    def add_initializer(self, source: ir.Value) -> None: ...
    def add_node(self, source: ir.Node, origin: int) -> Node: ...
    def forget(self, symbols: Iterable[Symbol]) -> None: ...


def infer_bodies(inference: Inference, node: Node) -> list[Body]:
    """Empty for any other op. Its subgraphs, if it has some, are left as they are."""
    if node.domain:
        return []
    if node.op_type == "If":
        return [_branch(inference, node, attribute) for attribute in BRANCHES]
    if node.op_type == "Loop" and len(_formals(node, "body")) == len(node.inputs) >= 2:
        return [_loop_body(inference, node)]
    is_scan = node.op_type == "Scan" and node.opset >= _FIRST_SCAN_WITHOUT_BATCH
    if is_scan and len(_formals(node, "body")) == len(node.inputs):
        return [_scan_body(inference, node)]
    return []


def _formals(node: Node, attribute: str) -> list[ir.Value]:
    graph = node.source.attributes[attribute].as_graph()
    return [value for value in graph.inputs if not value.is_initializer()]


def _branch(inference: Inference, node: Node, attribute: str) -> Body:
    body = _infer(inference, node, attribute, [])
    if (
        node.inputs[0]
        and node.inputs[0].sizes is not None
        and (flag := only_size(node.inputs[0])) is not None
    ):
        body.equalities = ((flag, int(attribute == BRANCHES[0])), *body.equalities)
    return body


def _scan_body(inference: Inference, node: Node) -> Body:
    given: list[tuple[str | None, PartialShape]] = []
    for position, value in enumerate(filter(None, node.inputs)):
        shape, nth = value.shape, position - state_count(node)
        if shape and nth >= 0:
            axis = scan_setting(node, "scan_input_axes", nth) % len(shape)
            shape = (*shape[:axis], *shape[axis + 1 :])
        given.append((value.dtype, shape))
    return _infer(inference, node, "body", given)


def _loop_body(inference: Inference, node: Node) -> Body:
    """Suppose that the carried values keep their shapes, and give up each size that an iteration changes."""
    # ONNX Runtime gives the counter and the condition one axis if the body declares any.
    counter, condition = ([1] if value.shape else [] for value in _formals(node, "body")[:2])
    carried = [value or Value("") for value in node.inputs[2:]]
    dtypes = ["int64", "bool", *(value.dtype for value in carried)]
    shapes: list[PartialShape] = [condition, *(value.shape for value in carried)]
    passes = 0
    while True:
        body = _infer(inference, node, "body", list(zip(dtypes, [counter, *shapes], strict=True)))
        kept = [_common(shape, value.shape) for shape, value in zip(shapes, body.outputs, strict=False)]
        if kept == [None if shape is None else list(shape) for shape in shapes]:
            return body
        inference.forget(body.symbols)
        passes += 1
        shapes = [shape if passes < _MOST_PASSES else None for shape in kept]


def _common(a: PartialShape, b: PartialShape) -> list[Dim | None] | None:
    if a is None or b is None or len(a) != len(b):
        return None
    return [size if size == other else None for size, other in zip(a, b, strict=True)]


def _infer(
    inference: Inference, owner: Node, attribute: str, given: Sequence[tuple[str | None, PartialShape]]
) -> Body:
    source = owner.source.attributes[attribute].as_graph()
    body = Body(str(source.name), attribute, owner, source)
    # A body need not run, so what it demands of sizes, or cannot do with them, says nothing outside it.
    outside = inference.scope, inference.facts, inference.contradictions
    inference.scope, inference.facts, inference.contradictions = body, Facts(sizes={*outside[1].sizes}), []
    known = set(inference.symbols)
    body.inputs = tuple(
        inference.add_body_input(formal, dtype, shape)
        for formal, (dtype, shape) in zip(_formals(owner, attribute), given, strict=True)
    )
    for initializer in source.initializers.values():
        inference.add_initializer(initializer)
    body.nodes = tuple(inference.add_node(node, owner.origin) for node in source)
    body.outputs = tuple(inference.values[value] for value in source.outputs)
    body.symbols = frozenset(inference.symbols) - known
    body.equalities = tuple(inference.facts.equalities)
    inference.scope, inference.facts, inference.contradictions = outside
    return body


def _from_outside(body: Body, value: Value) -> list[Dim | None] | None:
    if value.shape is None:
        return None
    return [size if body.symbols.isdisjoint(symbols([size])) else None for size in value.shape]


@shape_rule("If")
def _if_shapes(op: NodeView) -> list[PartialShape]:
    first, second = [taken] * 2 if (taken := taken_branch(op.node)) else op.node.bodies
    pairs = zip(first.outputs, second.outputs, strict=True)
    return [_common(_from_outside(first, a), _from_outside(second, b)) for a, b in pairs]


@shape_rule("Loop Scan")
def _loop_shapes(op: NodeView) -> list[PartialShape]:
    if not op.node.bodies:
        return []
    node, [body] = op.node, op.node.bodies
    states, trips, is_loop = state_count(node), trip_count(node), node.op_type == "Loop"
    shapes: list[PartialShape] = [_from_outside(body, each) for each in body.inputs[2 * is_loop :][:states]]
    first, root = first_stacked(node), body.path[0].owner.source.graph
    if may_be_idle(node) and body.outputs[first:] and root is not None:
        declare_as_resolved(root, body.source, first)
    for nth, value in enumerate(body.outputs[first:]):
        shape = _from_outside(body, value)
        if shape is not None and may_be_idle(node):
            shape = _unless_idle(shape, body.source.outputs[first + nth].shape, trips)
        if shape is not None:
            shape.insert(scan_setting(node, "scan_output_axes", nth) % (len(shape) + 1), trips)
        shapes.append(shape)
    return shapes


def _unless_idle(
    shape: list[Dim | None], declared: ir.Shape | None, trips: Dim | None
) -> list[Dim | None] | None:
    """With no iteration, ONNX Runtime takes the sizes that it knows of the body, and 0 for the rest.

    If it does not even know the rank, it takes that of a scalar.
    """
    if len(declared or ()) != len(shape):
        return None
    if trips is None or declared is None:
        return [None] * len(shape)

    def settled(size: Dim | None, stated: int | ir.SymbolicDim) -> Dim | None:
        if size is None or isinstance(size, int) or isinstance(stated, int):
            return size if isinstance(stated, int) and size == stated else None
        return size * minimum(trips, 1)

    return list(map(settled, shape, declared))
