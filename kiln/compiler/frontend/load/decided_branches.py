"""Replace each If whose condition is a constant by the branch that it takes."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import onnx_ir as ir

from kiln.compiler.frontend.graph.control_flow import taken_branch
from kiln.compiler.frontend.graph.model import Body, Node
from kiln.compiler.frontend.graph.scopes import unique_name
from kiln.compiler.frontend.load.flattening import prune


def decided_branches(nodes: Iterable[Node]) -> list[Body]:
    """Not those that return a sequence, which the Identity of older opsets does not take."""
    taken = filter(None, map(taken_branch, nodes))
    return [body for body in taken if all(value.dtype for value in body.outputs)]


def inline_branches(
    model: ir.Model, branches: Iterable[Body], origins: Mapping[ir.Node, int]
) -> dict[ir.Node, int]:
    """Rewrite the model in place. A branch's nodes take the position of their If in the uploaded graph."""
    found = dict(origins)
    names = {str(node.name) for node in model.graph.all_nodes()}
    for branch in branches:
        found |= dict.fromkeys(_inline(branch.owner.source, branch.source, names), branch.owner.origin)
    prune(model)
    return {node: found[node] for node in model.graph}


def _inline(choice: ir.Node, branch: ir.Graph, names: set[str]) -> list[ir.Node]:
    graph, nodes, results = choice.graph, list(branch), list(branch.outputs)
    assert graph is not None
    branch.outputs.clear()
    branch.inputs.clear()
    branch.remove(nodes)
    for name in list(branch.initializers):
        graph.register_initializer(branch.initializers.pop(name))
    copies = {
        output: ir.node("Identity", [result], name=unique_name(f"{choice.name}/Identity", names))
        for output, result in zip(choice.outputs, results, strict=False)
        if output.name
    }
    nodes += copies.values()
    made = [node.outputs[0] for node in copies.values()]
    ir.convenience.replace_nodes_and_values(graph, choice, [choice], nodes, list(copies), made)
    return nodes
