"""Recognise a normalisation, whether it is one op or is spelt out as a division by a root mean square."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TypeAlias

from kiln.compiler.frontend.graph.model import Node, Value

Axes: TypeAlias = frozenset[int] | None  # counted from the end, as broadcasting aligns them; None if unknown


@dataclass(frozen=True)
class Normalization:
    sources: tuple[Value | None, ...]
    axes: Axes
    epsilon: float
    is_centred: bool


def from_end(axes: Iterable[int], value: Value | None) -> Axes:
    if value is None or value.shape is None:
        return None
    return frozenset(axis if axis < 0 else axis - len(value.shape) for axis in axes)


def normalization_of(node: Node) -> Normalization | None:
    if node.op_type == "Div":
        return _spelt_out(*node.inputs)
    if not node.inputs or (x := node.inputs[0]) is None or x.shape is None:
        return None
    rank, epsilon = len(x.shape), node.attributes.get("epsilon", 1e-5)
    trailing = from_end(range(node.attributes.get("axis", -1) % max(rank, 1), rank), x)
    match node.op_type:
        case "LayerNormalization":
            return Normalization((x,), trailing, epsilon, is_centred=True)
        case "RMSNormalization" | "SimplifiedLayerNormalization":
            return Normalization((x,), trailing, epsilon, is_centred=False)
        case "SkipLayerNormalization" if not any(node.outputs[1:]):
            return Normalization(node.inputs[:2], trailing, epsilon, is_centred=True)
        case "InstanceNormalization" | "GroupNormalization":
            return Normalization((x,), from_end(range(2, rank), x), epsilon, is_centred=True)
        case "LpNormalization":
            return Normalization((x,), from_end([node.attributes.get("axis", -1)], x), 0.0, is_centred=False)
    return None


def reduced_axes(node: Node) -> Axes:
    listed = node.inputs[1] if len(node.inputs) > 1 else None
    axes = node.attributes.get("axes") if listed is None else listed.constant
    return None if axes is None else from_end(map(int, axes), node.inputs[0])


def _spelt_out(numerator: Value | None, divisor: Value | None) -> Normalization | None:
    while spread := _made_by(divisor, "Expand"):
        divisor = spread.inputs[0]
    divisor, _ = _without_epsilon(divisor)
    if (norm := _made_by(divisor, "ReduceL2")) and norm.inputs[0] is numerator:
        return Normalization((numerator,), reduced_axes(norm), 0.0, is_centred=False)
    if not (root := _made_by(divisor, "Sqrt")):
        return None
    variance, epsilon = _without_epsilon(root.inputs[0])
    if not (mean := _made_by(variance, "ReduceMean", "ReduceSum")):
        return None
    if (source := _squared(mean.inputs[0])) is None or not _are_same(source, numerator):
        return None
    difference = _made_by(source, "Sub")
    centre = _made_by(difference.inputs[1], "ReduceMean") if difference else None
    if difference and centre and centre.inputs[0] is difference.inputs[0]:
        return Normalization(difference.inputs[:1], reduced_axes(mean), epsilon, is_centred=True)
    return Normalization((source,), reduced_axes(mean), epsilon, is_centred=False)


def _made_by(value: Value | None, *op_types: str) -> Node | None:
    node = value.producer if value else None
    return node if node and node.op_type in op_types else None


def _without_epsilon(value: Value | None) -> tuple[Value | None, float]:
    if (node := _made_by(value, "Add", "Clip", "Max")) and len(node.inputs) > 1:
        for rest, term in (node.inputs[:2], node.inputs[1::-1]):
            if term and term.constant is not None and term.constant.size == 1 and term.constant.item() >= 0:
                return rest, float(term.constant.item())
    return value, 0.0


def _squared(value: Value | None) -> Value | None:
    if not (node := _made_by(value, "Mul", "Pow")):
        return None
    base, other = node.inputs
    if node.op_type == "Mul":
        return base if base is other else None
    return base if other and other.constant is not None and (other.constant == 2).all() else None


def _are_same(a: Value | None, b: Value | None) -> bool:
    """Exporters subtract the mean once for the variance and again for the result."""
    if a is b:
        return True
    first, second = _made_by(a, "Sub", "ReduceMean"), _made_by(b, "Sub", "ReduceMean")
    if not first or not second or (first.op_type, len(first.inputs)) != (second.op_type, len(second.inputs)):
        return False
    if first.op_type == "ReduceMean":
        return first.inputs[0] is second.inputs[0] and reduced_axes(first) == reduced_axes(second)
    return all(map(_are_same, first.inputs, second.inputs))
