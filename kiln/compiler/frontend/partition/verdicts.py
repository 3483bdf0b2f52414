"""Judge each node alone: it can be compiled, or here is why it stays on ONNX Runtime."""

from collections.abc import Mapping
from dataclasses import dataclass

from kiln.base.errors import quote
from kiln.compiler.frontend import lower
from kiln.compiler.frontend.analysis.rounding import transforms_read_for_angle
from kiln.compiler.frontend.graph.model import Graph, Node, Value
from kiln.compiler.frontend.partition.dataflow import is_folded, reads
from kiln.compiler.frontend.partition.naming import named_nodes, of_op_types
from kiln.compiler.support.disposable import Failure, attempt_each
from kiln.spec.options import Options

TRIAL_SECONDS = 60.0
_SIZED_BY_DATA = ("Compress", "NonMaxSuppression", "NonZero", "Unique")


@dataclass(frozen=True)
class Reason:
    """Why a node stays on ONNX Runtime, and the hint or option that would change that."""

    code: str
    message: str
    remedy: str | None = None


CONTROL_FLOW = Reason("control_flow", "ONNX Runtime runs its bodies, which may hold partitions.")
NOT_ENTERED = Reason(
    "not_entered",
    "No check entered its body, so compiled code there could not be compared with the original.",
    "Send a sample that takes this branch or runs this loop.",
)
_PHASE_IS_READ = Reason(
    "phase_is_read", "The model takes the phase of its result, which ONNX Runtime's own rounding decides."
)


def judge(graph: Graph, blocked: Mapping[Node, Reason]) -> dict[Node, Reason]:
    """The reason for every node that cannot be compiled, those in `blocked` included."""
    reasons = {node: CONTROL_FLOW for node in graph.nodes if node.bodies and node.op_type == "If"}
    transforms = (node for node in transforms_read_for_angle(graph) if not is_folded(node))
    reasons |= dict.fromkeys(transforms, _PHASE_IS_READ)
    reasons |= blocked
    for source in graph.symbols.values():
        if (node := source.value.producer) is not None and not node.bodies:
            reasons.setdefault(node, _why_size_is_unknown(node, source.value))
    open_nodes = [node for node in graph.nodes if node not in reasons and not is_folded(node)]
    trials = attempt_each(lambda node: lower.refusal(graph, node), open_nodes, TRIAL_SECONDS)
    for node, trial in zip(open_nodes, trials, strict=True):
        if isinstance(trial, Failure):
            reasons[node] = Reason("build_failed", f"Lowering failed: {trial.message}.")
        elif trial is not None and node.bodies:
            reasons[node] = Reason(
                CONTROL_FLOW.code, f"{CONTROL_FLOW.message} It is not compiled whole, as {trial}."
            )
        elif trial is not None:
            reasons[node] = Reason("unsupported", trial)
    return {**reasons, **_unlockable(graph, reasons)}


def _why_size_is_unknown(node: Node, value: Value) -> Reason:
    """Of an op that has no rule, Kiln may only lack the formula of its size."""
    if (missing := lower.missing_rule(node)) and node.op_type not in _SIZED_BY_DATA:
        return Reason("unsupported", missing)
    return Reason(
        "data_dependent_size", f"The size of {quote(value.name)} is only known once the node has run."
    )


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
    by_type = of_op_types(graph, options.blocklist_ops, "blocklist_ops")
    by_name = named_nodes(graph, options.blocklist_nodes, "blocklist_nodes")
    reasons: dict[Node, Reason] = {}
    for node in reversed(graph.nodes):
        if node.scope and node.scope.owner in reasons:
            reasons[node] = reasons[node.scope.owner]
        elif node in by_type:
            remedy = f"Remove {quote(by_type[node])} from blocklist_ops."
            reasons[node] = Reason("blocklisted", "Its op type is in blocklist_ops.", remedy)
        elif node in by_name:
            remedy = "Remove it from blocklist_nodes."
            reasons[node] = Reason("blocklisted", "It is in blocklist_nodes.", remedy)
    return reasons
