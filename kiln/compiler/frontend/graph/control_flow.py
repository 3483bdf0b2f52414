"""What an If, Loop or Scan node says of its bodies: which runs, how often, and what it carries."""

from __future__ import annotations

from kiln.compiler.frontend.graph.model import Body, Node, Value
from kiln.compiler.ir.dims import Dim, at_most, maximum

BRANCHES = ("then_branch", "else_branch")


def taken_branch(node: Node) -> Body | None:
    """For an If whose condition is a constant."""
    condition = node.inputs[0] if node.op_type == "If" and node.bodies else None
    if condition is None or condition.constant is None or condition.constant.size != 1:
        return None
    return node.bodies[0 if condition.constant.item() else 1]


def state_count(node: Node) -> int:
    """How many values a Loop or a Scan carries, apart from a Loop's condition."""
    return len(node.inputs) - (2 if node.op_type == "Loop" else int(node.attributes["num_scan_inputs"]))


def first_stacked(node: Node) -> int:
    """Among the outputs of a Loop's or a Scan's body, the position of the first that is not carried."""
    return state_count(node) + (node.op_type == "Loop")


def may_be_idle(node: Node) -> bool:
    """Whether this is a Loop that may run zero times. ONNX Runtime refuses a Scan of no steps."""
    if node.op_type != "Loop":
        return False
    settings = (only_size(value) for value in node.inputs[:2] if value)
    return not all(each is not None and at_most(1, each) for each in settings)


def scan_setting(node: Node, attribute: str, nth: int) -> int:
    """An axis or a direction of a Scan's nth sequence."""
    return int(node.attributes[attribute][nth]) if attribute in node.attributes else 0


def trip_count(node: Node) -> Dim | None:
    """How often a Scan or a Loop runs its body, if the input sizes settle that."""
    if node.op_type == "Scan":
        first = node.inputs[state_count(node)]
        return first.shape[scan_setting(node, "scan_input_axes", 0)] if first and first.shape else None
    [body], (limit, starts) = node.bodies, node.inputs[:2]
    goes_on = body.outputs[0]
    while goes_on.producer and goes_on.producer.op_type == "Identity" and goes_on.producer.inputs[0]:
        goes_on = goes_on.producer.inputs[0]
    # Against the standard, ONNX Runtime heeds the body's condition even where the Loop is given none.
    if not (starts is None or only_size(starts) == 1) or not (
        goes_on is body.inputs[1] or only_size(goes_on) == 1
    ):
        return None
    count = None if limit is None else only_size(limit)
    return None if count is None else maximum(count, 0)


def only_size(value: Value) -> Dim | None:
    if value.constant is not None and value.constant.size == 1:
        return int(value.constant.item())
    return value.sizes.item() if value.sizes is not None and value.sizes.size == 1 else None
