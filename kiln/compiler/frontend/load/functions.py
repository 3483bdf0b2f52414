"""Replace calls of local functions by their bodies.

onnx-ir's inliner takes quadratic time to name the copies, and refuses a function of another opset.
"""

from __future__ import annotations

import onnx
import onnx_ir as ir

from kiln.compiler.frontend.graph.scopes import defined, subgraphs, unique_name


def inline_functions(model: ir.Model) -> None:
    """Each new node takes its call's metadata. If inlining would change a meaning, ORT runs the calls."""
    versions = dict(model.opset_imports)
    for function in model.functions.values():
        versions = function.opset_imports | versions
    if not model.functions or not _can_inline(model, versions):
        return
    model.opset_imports.update(versions)
    taken = {str(node.name) for node in model.graph.all_nodes()}
    for graph in (model.graph, *model.graph.subgraphs()):
        taken.update(str(value.name) for value in defined(graph))
    pending = list(model.graph.all_nodes())
    while pending:
        call = pending.pop()
        if (callee := model.functions.get(call.op_identifier())) is not None:
            pending += _inline(call, callee, taken)
    model.functions.clear()


def _inline(call: ir.Node, function: ir.Function, taken: set[str]) -> list[ir.Node]:
    """Returns the new nodes, those in subgraphs included."""
    body = function.graph.clone()
    arguments = dict.fromkeys(body.inputs) | dict(zip(body.inputs, call.inputs, strict=False))
    results: dict[ir.Value, ir.Value] = {}
    for result, output in zip(list(body.outputs), call.outputs, strict=False):
        if not output.name:
            continue
        if result in arguments or result in results:
            body.append(identity := ir.node("Identity", [result]))
            result = identity.outputs[0]
        results[result] = output
    for graph in (body, *body.subgraphs()):
        for value in defined(graph):
            if value.name:
                value.name = unique_name(value.name, taken)
    created = list(body.all_nodes())
    for node in created:
        node.name = unique_name(f"{call.name or call.op_type}/{node.name or node.op_type}", taken)
        node.metadata_props.update(call.metadata_props)
        _bind_attributes(node, call, function)
        for position, operand in enumerate(node.inputs):
            if operand in arguments:
                node.replace_input_with(position, arguments[operand])
    nodes = list(body)
    body.outputs.clear()
    body.remove(nodes)
    assert call.graph is not None
    ir.convenience.replace_nodes_and_values(call.graph, call, [call], nodes, [*results.values()], [*results])
    return created


def _bind_attributes(node: ir.Node, call: ir.Node, function: ir.Function) -> None:
    for name, attribute in list(node.attributes.items()):
        if (parameter := attribute.ref_attr_name) is not None:
            given = call.attributes.get(parameter) or function.attributes.get(parameter)
            if given is None or given.value is None:
                del node.attributes[name]
            else:
                node.attributes[name] = ir.Attr(name, given.type, given.value)


def _can_inline(model: ir.Model, versions: dict[str, int]) -> bool:
    for body in [model.graph, *(function.graph for function in model.functions.values())]:
        for node in body.all_nodes():
            if node.op_identifier() in model.functions:
                if any(subgraphs(node)):
                    return False
            elif _revision(node, body.opset_imports) != _revision(node, versions):
                return False
    return True


def _revision(node: ir.Node, versions: dict[str, int]) -> int:
    version = versions.get(node.domain, 1)
    if onnx.defs.has(node.op_type, version, node.domain):
        return onnx.defs.get_schema(node.op_type, version, node.domain).since_version
    return version
