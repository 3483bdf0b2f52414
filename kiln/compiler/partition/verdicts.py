"""Judge each node alone: it can be compiled, or here is why it stays on ONNX Runtime."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from kiln.compiler import lower
from kiln.compiler.disposable import Failure, attempt_each
from kiln.compiler.graph.model import Graph, Node
from kiln.compiler.partition.edges import is_folded, reads
from kiln.errors import InvalidOptionsError, did_you_mean, quote
from kiln.request import Options

TRIAL_SECONDS = 60.0

_POSITIONS = re.compile(r"\s*(\d{1,18})\s*(?:(?:-|\u2013|\.\.)\s*(\d{1,18})\s*)?")


@dataclass(frozen=True)
class Reason:
    """Why a node stays on ONNX Runtime, and the hint or option that would change that."""

    code: str
    message: str
    remedy: str | None = None


def judge(graph: Graph, blocked: Mapping[Node, Reason]) -> dict[Node, Reason]:
    """The reason for every node that cannot be compiled, those in `blocked` included."""
    reasons = dict(blocked)
    for source in graph.symbols.values():
        if (node := source.value.producer) is not None:
            message = f"The size of {quote(source.value.name)} is only known once the node has run."
            reasons.setdefault(node, Reason("data_dependent_size", message))
    open_nodes = [node for node in graph.nodes if node not in reasons and not is_folded(node)]
    trials = attempt_each(lambda node: lower.refusal(graph, node), open_nodes, TRIAL_SECONDS)
    for node, trial in zip(open_nodes, trials, strict=True):
        if isinstance(trial, Failure):
            reasons[node] = Reason("build_failed", f"Lowering failed: {trial.message}.")
        elif trial is not None:
            reasons[node] = Reason("unsupported", trial)
    return {**reasons, **_unlockable(graph, reasons)}


def _unlockable(graph: Graph, reasons: Mapping[Node, Reason]) -> dict[Node, Reason]:
    """The refused nodes that lack a shape because an input of the model has none."""
    culprits = {value: value.name for value in graph.inputs if value.shape is None and value.dtype}
    found = {}
    for node in graph.nodes:
        name = next((culprits[value] for value in reads(node) if value in culprits), None)
        if name is None:
            continue
        culprits.update({value: name for value in node.outputs if value is not None and value.shape is None})
        if node in reasons and reasons[node].code == "unsupported":
            remedy = f"Give the input {quote(name)} a shape in shape_hints."
            found[node] = Reason("unknown_shape", reasons[node].message, remedy)
    return found


def blocklisted(graph: Graph, options: Options) -> dict[Node, Reason]:
    """The nodes that the caller keeps on ONNX Runtime. An entry that names nothing is an error."""
    op_types = _blocked_op_types(graph, options.blocklist_ops)
    names, positions = _blocked_nodes(graph, options.blocklist_nodes)
    reasons = {}
    for node in graph.nodes:
        # A function's call is gone by now, but blocking it blocks its body.
        uploaded_type = graph.uploaded[node.origin].op_type
        if op_type := next((name for name in (node.op_type, uploaded_type) if name in op_types), None):
            remedy = f"Remove {quote(op_type)} from blocklist_ops."
            reasons[node] = Reason("blocklisted", "Its op type is in blocklist_ops.", remedy)
        elif node.name in names or node.origin in positions:
            remedy = "Remove it from blocklist_nodes."
            reasons[node] = Reason("blocklisted", "It is in blocklist_nodes.", remedy)
    return reasons


def _blocked_op_types(graph: Graph, entries: Collection[str]) -> set[str]:
    present = {node.op_type for node in graph.nodes} | {node.op_type for node in graph.uploaded}
    by_folded_name = {op_type.casefold(): op_type for op_type in sorted(present)}
    for entry in entries:
        if entry.casefold() not in by_folded_name:
            raise InvalidOptionsError(
                f"blocklist_ops names {quote(entry)}, but the model has no such op."
                f"{did_you_mean(entry, present)} It has {quote(', '.join(sorted(present)), 1000)}."
            )
    return {entry if entry in present else by_folded_name[entry.casefold()] for entry in entries}


def _blocked_nodes(graph: Graph, entries: Collection[str | int]) -> tuple[set[str], set[int]]:
    """Names of nodes in the loaded graph, and positions in the uploaded one. A name wins over a number."""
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
                    f"blocklist_nodes has {quote(entry)}, but the model's positions run from 0 to "
                    f"{len(graph.uploaded) - 1}. Stay within them, and put the lower position first."
                )
            positions.update(range(first, last + 1))
        else:
            raise InvalidOptionsError(
                f"blocklist_nodes names {quote(entry)}, but the model has no such node."
                f'{did_you_mean(str(entry), loaded)} Give a name, a position or a range such as "0-50".'
            )
    return names, positions
