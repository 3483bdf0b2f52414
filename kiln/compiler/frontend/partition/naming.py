"""Find the nodes that an option names. An entry that names nothing is an error."""

import re
from collections.abc import Collection

from kiln.base.errors import InvalidOptionsError, did_you_mean, quote
from kiln.compiler.frontend.graph.model import Graph, Node

_POSITIONS = re.compile(r"\s*(\d{1,18})\s*(?:(?:-|\u2013|\.\.)\s*(\d{1,18})\s*)?")


def of_op_types(graph: Graph, entries: Collection[str], option: str) -> dict[Node, str]:
    """Each node of one of these op types, with that type."""
    present = _op_types(graph)
    by_folded_name = {op_type.casefold(): op_type for op_type in sorted(present)}
    for entry in entries:
        if entry.casefold() not in by_folded_name:
            raise InvalidOptionsError(
                f"{option} names {quote(entry)}, but the model has no such op."
                f"{did_you_mean(entry, present)} It has {quote(', '.join(sorted(present)), 1000)}."
            )
    wanted = {entry if entry in present else by_folded_name[entry.casefold()] for entry in entries}
    # A function's call is gone by now, but naming it names its body.
    return {
        node: op_type
        for node in graph.nodes
        for op_type in (graph.uploaded[node.origin].op_type, node.op_type)
        if op_type in wanted
    }


def named_nodes(graph: Graph, entries: Collection[str | int], option: str) -> set[Node]:
    """By names in the uploaded or the loaded graph, and by uploaded positions. A name wins over a number."""
    uploaded: dict[str, list[int]] = {}
    for position, node in enumerate(graph.uploaded):
        uploaded.setdefault(node.name, []).append(position)
    loaded = {node.name for node in graph.nodes}
    names: set[str] = set()
    positions: set[int] = set()
    for entry in entries:
        if isinstance(entry, str) and entry in uploaded:
            positions.update(uploaded[entry])
        elif isinstance(entry, str) and entry in loaded:
            names.add(entry)
        elif span := _POSITIONS.fullmatch(str(entry)):
            first, last = int(span[1]), int(span[2] or span[1])
            if not first <= last < len(graph.uploaded):
                raise InvalidOptionsError(
                    f"{option} has {quote(entry)}, but the model's positions run from 0 to "
                    f"{len(graph.uploaded) - 1}. Stay within them, and put the lower position first."
                )
            positions.update(range(first, last + 1))
        else:
            raise InvalidOptionsError(
                f"{option} names {quote(entry)}, but the model has no such node."
                f'{did_you_mean(str(entry), loaded)} Give a name, a position or a range such as "0-50".'
            )
    return {node for node in graph.nodes if node.name in names or node.origin in positions}


def ops_or_nodes(graph: Graph, entries: Collection[str | int], option: str) -> set[Node]:
    """For an option that takes both. An entry is split at commas unless it is a node's name."""
    op_types = _op_types(graph)
    names = {node.name for node in graph.nodes} | {node.name for node in graph.uploaded if node.name}
    folded_types = {op_type.casefold() for op_type in op_types}
    words: list[str] = []
    for entry in entries:
        if isinstance(entry, str):
            words += [entry] if entry in names else filter(None, map(str.strip, entry.split(",")))
    types = [
        word for word in words if word in op_types or (word not in names and word.casefold() in folded_types)
    ]
    nodes = [word for word in words if word not in types]
    for word in nodes:
        if word not in names and not _POSITIONS.fullmatch(word):
            raise InvalidOptionsError(
                f"{option} names {quote(word)}, but the model has no such op or node."
                f"{did_you_mean(word, op_types | names)} Give an op type, or a node's name, its position or "
                'a range such as "0-50".'
            )
    positions = [entry for entry in entries if isinstance(entry, int)]
    return {*of_op_types(graph, types, option), *named_nodes(graph, [*nodes, *positions], option)}


def _op_types(graph: Graph) -> set[str]:
    return {node.op_type for node in graph.nodes} | {node.op_type for node in graph.uploaded}
