"""Make the graph flat: inline functions and decided branches, choose the outputs, drop what is dead."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

import onnx_ir as ir

from kiln.base.errors import InvalidOptionsError, did_you_mean, quote
from kiln.compiler.frontend.graph.control_flow import taken_branch
from kiln.compiler.frontend.graph.model import Body, Node
from kiln.compiler.frontend.graph.scopes import captured, defined, subgraphs, unique_name
from kiln.compiler.frontend.load.functions import inline_functions

_ORIGIN = "kiln.origin"  # The inliner copies a call's metadata to the nodes that replace it.


def flatten(model: ir.Model, outputs: Sequence[str]) -> dict[ir.Node, int]:
    """Rewrite the model in place. Returns each remaining node's position in the uploaded graph."""
    graph = model.graph
    for position, node in enumerate(graph):
        node.metadata_props[_ORIGIN] = str(position)
    uploaded = {str(node.name) for node in graph}
    inline_functions(model)
    if outputs:
        _choose_outputs(graph, outputs)
    graph.sort()
    prune(model)
    origins = {node: int(node.metadata_props[_ORIGIN]) for node in graph}
    for node in graph.all_nodes():
        node.metadata_props.pop(_ORIGIN, None)
    _name_nodes(origins)
    _name_bodies(graph, uploaded)
    return origins


def _choose_outputs(graph: ir.Graph, names: Sequence[str]) -> None:
    values = [*graph.inputs, *graph.initializers.values(), *(out for node in graph for out in node.outputs)]
    by_name = {value.name: value for value in values if value.name}
    for name in names:
        if name not in by_name:
            shown = ", ".join(quote(value.name) for value in graph.outputs[:20])
            raise InvalidOptionsError(
                f"Option outputs names {quote(name)}, which is no tensor of the model."
                f"{did_you_mean(name, by_name)} Its own outputs are {shown}."
            )
    graph.outputs.clear()
    graph.outputs.extend(by_name[name] for name in dict.fromkeys(names))


def prune(model: ir.Model) -> None:
    """Inputs stay even if nothing reads them, so that the caller's feeds keep working."""
    graph = model.graph
    live: set[ir.Value | None] = set(graph.outputs)
    dead = []
    for node in reversed(graph):
        if live.isdisjoint(node.outputs):
            dead.append(node)
        else:
            live.update(node.inputs, captured(node))
    for node in dead:
        for position in range(len(node.inputs)):
            node.replace_input_with(position, None)
    graph.remove(dead)
    live.update(graph.inputs)
    for name in [name for name, value in graph.initializers.items() if value not in live]:
        del graph.initializers[name]


def _name_nodes(origins: dict[ir.Node, int]) -> None:
    taken: set[str] = set()
    # The caller's names are reserved before any is made up.
    for node in sorted(origins, key=lambda node: not node.name):
        node.name = unique_name(node.name or f"{node.op_type}_{origins[node]}", taken)


def _name_bodies(graph: ir.Graph, uploaded: set[str]) -> None:
    """Branches may repeat each other's names. Kiln tells tensors, nodes and bodies apart by name alone.

    In an option, an `uploaded` name means that node, even if it has since been inlined or pruned.
    """
    values = {str(value.name) for value in defined(graph)}
    nodes = uploaded | {str(node.name) for node in graph}
    bodies: set[str] = set()
    pending = list(graph)
    for owner in pending:
        for body in subgraphs(owner):
            attribute = next((name for name, each in owner.attributes.items() if each.value is body), "body")
            body.name = unique_name(f"{owner.name}/{attribute}", bodies)
            own = [value for value in dict.fromkeys(defined(body)) if value.name]
            repeated = [value for value in own if value.name in values]
            values.update(str(value.name) for value in own)
            for value in repeated:
                value.name = unique_name(f"{body.name}/{value.name}", values)
            for position, node in enumerate(body):
                is_new = node.name and node.name not in nodes
                wanted = node.name if is_new else f"{body.name}/{node.name or f'{node.op_type}_{position}'}"
                node.name = unique_name(str(wanted), nodes)
            pending += body


def decided_branches(nodes: Iterable[Node]) -> list[Body]:
    """Not those that return a sequence, which the Identity of older opsets does not take."""
    taken = filter(None, map(taken_branch, nodes))
    return [body for body in taken if all(value.dtype for value in body.outputs)]


def inline_branches(
    model: ir.Model, branches: Iterable[Body], origins: Mapping[ir.Node, int]
) -> dict[ir.Node, int]:
    """Replace each If by its branch, whose nodes take the If's position in the uploaded graph."""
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
