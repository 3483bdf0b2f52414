"""Which convolutions can afford an error that follows their neighbours' size, as Winograd's does.

Such an error turns an exact zero beside large values into noise. A walk from the outputs collects the
hazards that noise in each value would meet. An operand that is not listed here as harmless is a hazard.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import lru_cache
from typing import Any

import numpy as np

from kiln.compiler.frontend.analysis.normalizations import Axes, from_end, normalization_of, reduced_axes
from kiln.compiler.frontend.graph.model import Graph, Node, Value
from kiln.compiler.ir.expr import FLOATS


class Kind(Enum):
    UNBOUNDED = auto()  # a pole, as in Log, Sqrt or a divisor, or an op of which nothing is known
    STEP = auto()  # a comparison or a rounding, which noise decides where a value lay exactly on its edge
    TIE = auto()  # a ranking, which noise decides where values were exactly equal
    FLAT_ROW = auto()  # a normalisation, which scales up the noise in a row that holds nothing else
    SATURATION = auto()  # a bounded function, which is as good as a step behind a large gain


@dataclass(frozen=True)
class Hazard:
    kind: Kind
    axes: Axes = None  # along which values are ranked or normalised
    has_epsilon: bool = False


_UNBOUNDED = Hazard(Kind.UNBOUNDED)

# Winograd errs by about 1e-6 of the peak, so a gain of 100 leaves it a tenth of the tolerance.
_LARGEST_GAIN = 100
_LEAST_EPSILON = 9e-7  # 1e-6 passes, however it was rounded


def _ops(names: str) -> frozenset[str]:
    return frozenset(names.split())


_CONVOLUTIONS = _ops("Conv ConvTranspose FusedConv")
_SATURATING = _ops("Clip Cos Erf Exp HardSigmoid LogSoftmax Min Sigmoid Sin Softmax Softsign Tanh")
_SAME_AXES = _SATURATING | _ops(
    """Abs Add AveragePool BatchNormalization BiasGelu Cast CastLike Celu Concat DequantizeLinear Div Dropout
    DynamicQuantizeLinear Elu Expand FastGelu Gelu HardSwish Identity LeakyRelu Max MaxPool Mean Mish Mul Neg
    PRelu Pad Pow QuantizeLinear QuickGelu Relu Resize Selu Slice Softplus Split Sub Sum Swish Tile Upsample
    Where"""
)
_GLOBAL_POOLS = _ops("GlobalAveragePool GlobalLpPool GlobalMaxPool")
_MEANS = _ops("ReduceMean ReduceSum")
_LAYOUT = _ops(
    "DepthToSpace Flatten Gather GatherElements GatherND Reshape SpaceToDepth Squeeze Transpose Unsqueeze"
)
# The result moves no faster than any operand, given the size of the others.
_STEADY_IN_ALL = _CONVOLUTIONS | _ops(
    """Add Attention BiasGelu Clip Concat ConcatFromSequence Einsum FusedGemm FusedMatMul GRU Gemm GridSample
    LSTM MatMul Max Mean Min Mul MultiHeadAttention PRelu RNN ScatterElements ScatterND SequenceAt
    SequenceConstruct SequenceInsert Sub Sum Where"""
)
_STEADY_IN_FIRST = _SAME_AXES | _GLOBAL_POOLS | _MEANS | _LAYOUT | _ops(
    """Col2Im Compress ConvInteger CumSum DFT DynamicQuantizeLSTM DynamicQuantizeMatMul LRN LpPool
    MatMulInteger MatMulIntegerToFloat MatMulNBits QGemm QLinearAdd QLinearAveragePool QLinearConv
    QLinearGlobalAveragePool QLinearMatMul QLinearMul QLinearSigmoid QLinearSoftmax ReduceL1 ReduceL2
    ReduceLogSumExp ReduceMax ReduceMin ReduceSumSquare ReverseSequence RoiAlign STFT SplitToSequence Trilu"""
)  # fmt: skip
_RANKINGS = {"ArgMax": 0, "ArgMin": 0, "Hardmax": -1, "TopK": -1}  # with the default axis
_STEPS = _ops("Ceil Equal Floor Greater GreaterOrEqual Less LessOrEqual NonMaxSuppression Round Sign")
_READS_NO_VALUES = _ops("ConstantOfShape EyeLike RandomNormalLike RandomUniformLike Shape Size")


@lru_cache(maxsize=1)
def tolerating_noise(graph: Graph) -> frozenset[Node]:
    """The convolutions from which no path to an output magnifies noise."""
    hazards = _hazards(graph)
    return frozenset(
        node
        for node in graph.nodes
        if node.op_type in _CONVOLUTIONS and all(_tolerates(node, each) for each in hazards[node.outputs[0]])
    )


def _tolerates(convolution: Node, hazard: Hazard) -> bool:
    if hazard.kind is Kind.FLAT_ROW:
        return hazard.axes is not None and _removes(convolution, hazard)
    return hazard.kind is Kind.SATURATION


def _hazards(graph: Graph) -> defaultdict[Value | None, set[Hazard]]:
    """The walk repeats until nothing is added, since a loop carries hazards back to its own results."""
    hazards: defaultdict[Value | None, set[Hazard]] = defaultdict(set)
    quotients = _quotients(graph)
    # The square root in a normalisation is never reached, as the division answers for the whole of it.
    reached: set[Value | None] = {*graph.outputs, *(source.value for source in graph.symbols.values())}
    has_grown = True
    while has_grown:
        has_grown = False
        for node in reversed(graph.nodes):
            if reached.isdisjoint(node.outputs):
                continue
            if node.bodies:
                found = _through_bodies(node, hazards)
            else:
                ahead = {hazard for value in node.outputs if value for hazard in hazards[value]}
                found = _through(node, ahead, quotients)
            for value, met in found:
                if value and not value.is_known and not (value in reached and met <= hazards[value]):
                    reached.add(value)
                    hazards[value] |= met
                    has_grown = bool(graph.bodies)
    return hazards


def _through_bodies(
    node: Node, hazards: defaultdict[Value | None, set[Hazard]]
) -> Iterator[tuple[Value | None, set[Hazard]]]:
    """Whatever enters or leaves a body is taken to reach all of its inputs and all of the node's results."""
    reached = [*filter(None, node.outputs), *(value for body in node.bodies for value in body.inputs)]
    met = {replace(hazard, axes=None) for value in reached for hazard in hazards[value]}
    for value in (*node.inputs, *(value for body in node.bodies for value in body.outputs)):
        yield value, met


def _through(
    node: Node, ahead: set[Hazard], quotients: set[Value | None]
) -> Iterator[tuple[Value | None, set[Hazard]]]:
    """The hazards for a node's operands, given those `ahead` of its results."""
    if node.op_type in _READS_NO_VALUES:
        return
    if norm := normalization_of(node):
        # Subtracting a mean leaves no exact zeros and rounds on the scale of the row, in any implementation.
        # What lies ahead then magnifies that rounding as much as it does the noise.
        met = set() if norm.is_centred else set(ahead)
        met.add(Hazard(Kind.FLAT_ROW, norm.axes, norm.epsilon >= _LEAST_EPSILON))
        yield from ((value, met) for value in norm.sources)
        if node.op_type != "Div":
            yield from ((value, ahead) for value in node.inputs[len(norm.sources) :])
        return
    if jump := _jump_in(node):
        passed = {_before(node, hazard) for hazard in ahead if node.op_type == "TopK"}
        yield from ((value, {jump, *passed}) for value in node.inputs)
        return
    met = {_before(node, hazard) for hazard in ahead if not _removes(node, hazard)}
    if node.op_type in _SATURATING:
        met.add(Hazard(Kind.SATURATION))
    for position, value in enumerate(node.inputs):
        if _is_steady(node, position, quotients):
            yield value, met
        elif value and value.dtype in (*FLOATS, None):  # An index or a mask is made by a step.
            yield value, {_UNBOUNDED}
        else:
            yield value, {Hazard(Kind.STEP)}


def _jump_in(node: Node) -> Hazard | None:
    if node.op_type in _RANKINGS:
        axis = node.attributes.get("axis", _RANKINGS[node.op_type])
        return Hazard(Kind.TIE, from_end([axis], node.inputs[0]))
    result = next(iter(node.outputs), None)
    truncates = node.op_type in ("Cast", "CastLike") and result is not None and result.dtype not in FLOATS
    gives_indices = node.op_type == "MaxPool" and any(node.outputs[1:])
    if gives_indices:
        return _UNBOUNDED  # Neighbours tie whatever their channel's offset.
    return Hazard(Kind.STEP) if truncates or node.op_type in _STEPS else None


def _is_steady(node: Node, position: int, quotients: set[Value | None]) -> bool:
    if node.domain not in ("", "com.microsoft"):
        return False
    if node.op_type == "Pow":  # Noise below zero has no fractional power.
        exponent = _constant(node, 1)
        return position == 0 and exponent is not None and bool(((exponent >= 1) & (exponent % 1 == 0)).all())
    if node.op_type == "Mul":
        return node.inputs[1 - position] not in quotients
    if node.op_type == "Div":
        return position == 0 and not _divides_by_data(node)
    return node.op_type in _STEADY_IN_ALL or (position == 0 and node.op_type in _STEADY_IN_FIRST)


def _quotients(graph: Graph) -> set[Value | None]:
    """The factors that may be huge just where the input is zero, such as one over a count of valid pixels."""
    found: set[Value | None] = set()
    for node in graph.nodes:
        keeps_size = node.op_type in _LAYOUT or node.op_type in _SAME_AXES - _SATURATING
        if _divides_by_data(node) or (keeps_size and not found.isdisjoint(node.inputs)):
            found.update(filter(None, node.outputs))
    return found


def _divides_by_data(node: Node) -> bool:
    if node.op_type == "Pow":
        exponent = _constant(node, 1)
        return (exponent is None or bool((exponent < 0).any())) and _follows_data(node.inputs[0])
    is_division = node.op_type in ("Div", "Reciprocal") and not normalization_of(node)
    return is_division and _follows_data(node.inputs[-1])


def _follows_data(value: Value | None) -> bool:
    """Whether it depends on more than the weights and the sizes."""
    pending, seen = [value], set()
    while pending:
        if (value := pending.pop()) is None or value.is_known or value in seen:
            continue
        seen.add(value)
        if value.producer is None or value.producer.bodies:
            return True
        if value.producer.op_type not in ("ConstantOfShape", "Shape", "Size"):
            pending += value.producer.inputs
    return False


def _before(node: Node, hazard: Hazard) -> Hazard:
    """A hazard of a node's result, as its operands meet it."""
    if hazard.kind is Kind.SATURATION and _gain(node) > _LARGEST_GAIN:
        return _UNBOUNDED
    if hazard.axes is None or node.op_type in _SAME_AXES | _CONVOLUTIONS:
        return hazard
    order = node.attributes.get("perm", ())
    if node.op_type == "Transpose" and all(-axis <= len(order) for axis in hazard.axes):
        return replace(hazard, axes=frozenset(order[axis] - len(order) for axis in hazard.axes))
    return replace(hazard, axes=None)


def _gain(node: Node) -> float:
    if node.op_type == "Div" and (divisor := _constant(node, 1)) is not None:
        return 1 / max(float(abs(divisor).min(initial=1)), 1e-30)
    factors = [_constant(node, position) for position in (0, 1)] if node.op_type == "Mul" else []
    return max((float(abs(each).max(initial=0)) for each in factors if each is not None), default=1)


def _removes(node: Node, hazard: Hazard) -> bool:
    """Whether the node gives every row more to hold than noise, or leaves ties to chance."""
    if hazard.kind in (Kind.UNBOUNDED, Kind.SATURATION) or not (result := next(iter(node.outputs), None)):
        return False
    positions = from_end(range(2, len(result.shape or ())), result)
    if _pools_all_positions(node):  # The large values are then among the terms.
        return hazard.kind is not Kind.STEP
    spans_positions = positions and hazard.axes and positions <= hazard.axes
    if node.op_type in _CONVOLUTIONS and hazard.has_epsilon and spans_positions:
        return True  # The large values are in the same row as their noise.
    if (offset := _offset(node)) is None or not offset.size:
        return False
    axes = tuple(axis for axis in hazard.axes or range(-offset.ndim, 0) if -axis <= offset.ndim)
    spread = float(offset.std(axes, dtype=np.float64).min())
    if hazard.kind is not Kind.FLAT_ROW:  # Edges lie at round numbers, and learnt offsets do not.
        return spread > 0 and bool((abs(offset - np.round(4 * offset) / 4) > 1e-4).mean() > 0.95)
    return spread * _LARGEST_GAIN >= _scale_of_sums(node)


def _pools_all_positions(node: Node) -> bool:
    if node.op_type not in _MEANS:
        return node.op_type in _GLOBAL_POOLS
    image = node.inputs[0]
    return image is not None and len(image.shape or ()) == 4 and reduced_axes(node) == frozenset({-2, -1})


def _offset(node: Node) -> np.ndarray[Any, Any] | None:
    """The constant that the node adds, shaped to broadcast against its result."""
    if node.op_type == "Add":
        return next((each for each in (_constant(node, 0), _constant(node, 1)) if each is not None), None)
    bias, result = _constant(node, 2), node.outputs[0]
    if node.op_type == "Gemm":
        return bias
    is_by_channel = node.op_type in _CONVOLUTIONS or node.op_type == "BatchNormalization"
    if not is_by_channel or bias is None or result is None or result.shape is None:
        return None
    return bias.reshape(-1, *[1] * (len(result.shape) - 2))


def _scale_of_sums(node: Node) -> float:
    """For inputs of about 1, and no less than that."""
    weights = _constant(node, 1) if node.op_type == "Conv" else None
    return 1.0 if weights is None else max(float(np.linalg.norm(weights) / np.sqrt(len(weights))), 1.0)


def _constant(node: Node, position: int) -> np.ndarray[Any, Any] | None:
    value = node.inputs[position] if position < len(node.inputs) else None
    return value.constant if value else None
