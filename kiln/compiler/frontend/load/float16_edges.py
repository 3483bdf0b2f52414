"""`low_precision_io`: float32 inputs and outputs become float16, with a Cast just inside each."""

from __future__ import annotations

from collections.abc import Mapping

import onnx_ir as ir

from kiln.compiler.frontend.graph.scopes import unique_name

_FLOAT32, _FLOAT16 = ir.TensorType(ir.DataType.FLOAT), ir.TensorType(ir.DataType.FLOAT16)
_CAST_OPSET = 13  # For a model that imports only other domains.


def with_float16_edges(model: ir.Model, origins: Mapping[ir.Node, int]) -> dict[ir.Node, int]:
    """Rewrite the model in place. Each Cast counts as part of the uploaded node next to it."""
    graph = model.graph
    if not origins:
        return {}
    found, first = dict(origins), next(iter(origins))
    taken = {str(node.name) for node in graph.all_nodes()}
    taken.update(str(value.name) for node in graph.all_nodes() for value in node.outputs)
    taken.update(name for scope in model.graphs() for name in scope.initializers)
    taken.update(str(value.name) for scope in model.graphs() for value in scope.inputs)

    def cast(value: ir.Value, to: ir.TensorType, neighbour: ir.Node | None) -> ir.Node:
        name = unique_name(f"{value.name}/Cast", taken)
        node = ir.node("Cast", [value], {"to": int(to.dtype)}, name=name)
        node.outputs[0].type = ir.TensorType(to.dtype)
        found[node] = origins.get(neighbour or first, origins[first])
        return node

    # An input with a default is a weight, which callers do not feed.
    for value in [each for each in graph.inputs if each.type == _FLOAT32 and not each.is_initializer()]:
        value.type = ir.TensorType(_FLOAT16.dtype)
        if uses := list(value.uses()):
            graph.insert_before(first, widen := cast(value, _FLOAT32, uses[0].node))
            widen.outputs[0].name = unique_name(f"{value.name}/float32", taken)
            for use in uses:
                use.node.replace_input_with(use.idx, widen.outputs[0])
    narrowed: dict[ir.Value, ir.Value] = {}
    for position, value in enumerate(list(graph.outputs)):
        if value.type != _FLOAT32 or value.is_graph_input():
            continue
        if value not in narrowed:
            graph.append(narrow := cast(value, _FLOAT16, value.producer()))
            result = narrowed[value] = narrow.outputs[0]
            name, value.name = value.name, unique_name(f"{value.name}/float32", taken)
            result.name, result.shape = name, value.shape
        graph.outputs[position] = narrowed[value]
    if not {"", "ai.onnx"} & set(model.opset_imports):
        model.opset_imports[""] = _CAST_OPSET
    return {node: found[node] for node in graph}
