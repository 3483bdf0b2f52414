"""Kiln's known differences from ORT, each as the elements of results that it covers."""

from dataclasses import dataclass

import numpy as np

from kiln.compiler.check.original import differences as known
from tests.fuzz.rounding import LAST_BITS, SUMMING, is_exact


@dataclass(frozen=True)
class Declared:
    heading: str  # of its line in operators.md
    ops: frozenset
    covers: object  # from a node, its operands and its results, to a mask for all results or a list of masks
    instead: object  # draws what those elements may be


DECLARED = []
# The calls that Kiln refuses although ORT may return something, by their message.
REFUSALS = {each.refusal: each.heading for each in known.KNOWN_DIFFERENCES if each.refusal}


def anything(y, rng):
    if y.dtype.kind == "f":
        choices = np.array([np.nan, np.inf, -np.inf, 0, 1, -1, 100 * rng.standard_normal()], y.dtype)
    else:
        choices = np.array([np.iinfo(y.dtype).min, np.iinfo(y.dtype).max, 0, 1, rng.integers(100)], y.dtype)
    return rng.choice(choices, y.shape if rng.integers(2) else (), p=rng.dirichlet([0.2] * len(choices)))


def declared(difference, ops=None, instead=anything):
    """For the difference's own ops, or some of them."""
    ops = frozenset(ops.split() if isinstance(ops, str) else ops or difference.ops)
    assert ops and ops <= (difference.ops or ops), difference.heading

    def register(covers):
        DECLARED.append(Declared(difference.heading, ops, covers, instead))
        return covers

    return register


def differs(a, b):
    return (a != b) & ~((a != a) & (b != b))


def reached(node, operands, results, is_odd):
    """The elements of each result that an odd element of a floating-point operand has a part in."""
    odd = [is_odd(x) if x is not None and x.dtype.kind == "f" else np.False_ for x in operands]
    masks = [np.zeros(result.shape, bool) for result in results]
    if not any(mask.any() for mask in odd):
        return masks
    for other in (np.nan, 0.75, -50):
        changed = [
            np.where(m, other, x).astype(x.dtype) if m.any() else x
            for m, x in zip(odd, operands, strict=True)
        ]
        for mask, before, after in zip(masks, results, node.run(changed), strict=True):
            mask |= differs(before, after) | (after != after)
    return masks


@declared(known.NAN_IN_EXTREMES)
def _extreme_of_nan(node, operands, results):
    (x, *others) = operands
    if x.dtype.kind != "f" or len(results) > 1 or not np.isnan(x).any():
        return False
    if node.op == "Hardmax":
        axis = node.attributes["axis"] % x.ndim
        return np.isnan(x).any(axis if node.opset >= 13 else tuple(range(axis, x.ndim)), keepdims=True)
    sign = -1 if node.op == "ReduceMin" else 1
    return node.run([(sign * np.isnan(x)).astype(x.dtype), *others])[0] == sign


@declared(known.OUT_OF_RANGE, {*SUMMING, "com.microsoft.FastGelu"})
def _far_from_one(node, operands, results):
    def is_far(x):
        limit = 1e150 if x.dtype == np.float64 else 1e17
        size = abs(x.astype(float))
        return np.isfinite(x) & ((size > limit) | ((size < 1 / limit) & (size > 0)))

    return reached(node, operands, results, is_far)


def _is_not_finite(x):
    return ~np.isfinite(x)


def _not_finite(y, rng):
    return rng.choice(np.array([np.nan, np.inf, -np.inf], y.dtype)) if y.dtype.kind == "f" else y


_NORMALIZATIONS = {op for op in SUMMING if "Normalization" in op}


@declared(
    known.NAN_OR_INFINITY,
    {
        *_NORMALIZATIONS,
        "Einsum",
        "ReduceLogSumExp",
        "ReduceProd",
        "LogSoftmax",
        "SoftmaxCrossEntropyLoss",
        "com.microsoft.DynamicQuantizeMatMul",
    },
    instead=_not_finite,
)
def _kind_of_non_number(node, operands, results):
    masks = reached(node, operands, results, _is_not_finite)
    return [mask & _is_not_finite(y) for mask, y in zip(masks, results, strict=True)]


@declared(known.NAN_OR_INFINITY, "LogSoftmax SoftmaxCrossEntropyLoss")
def _double_log_softmax(node, operands, results):
    x = operands[0]
    return x.dtype == np.float64 and reached(node, operands, results, lambda x: ~(x < np.inf))


@declared(known.NAN_IN_GATES)
def _sequence_with_a_non_number(node, operands, results):
    odd = np.zeros(operands[0].shape[1], bool)
    for position, x in enumerate(operands):
        if x is not None:
            odd |= _is_not_finite(x).any((0, 2) if position in (0, 5, 6) else None)
    return odd[:, None]


@declared(
    known.NAN_OR_INFINITY,
    "DFT Det LinearAttention STFT com.microsoft.DynamicQuantizeLSTM com.microsoft.LinearAttention",
)
def _spread_of_a_non_number(node, operands, results):
    return any(x is not None and _is_not_finite(x).any() for x in operands)


@declared(known.FOURIER, instead=lambda y, _: np.zeros_like(y))
def _noise_in_place_of_zero(node, operands, results):
    sizes = abs(results[0].astype(float))
    return sizes < 2.0**-19 * np.max(sizes, initial=0, where=np.isfinite(sizes))


@declared(known.LRN)
def _after_a_large_channel(node, operands, results):
    return reached(node, operands, results, lambda x: ~(abs(x) < 100))


@declared(known.NAN_IN_IMAGES)
def _weight_of_zero(node, operands, results):
    return not is_exact(node) and _is_not_finite(operands[0]).any() and _is_not_finite(results[0])


@declared(known.NAN_IN_IMAGES, "Resize", instead=_not_finite)
def _rim_of_an_antialiasing_filter(node, operands, results):
    near = _is_not_finite(results[0]) & bool(node.attributes.get("antialias"))
    for axis in range(near.ndim):
        near = near | np.roll(near, 1, axis) | np.roll(near, -1, axis)
    return near


@declared(known.NAN_IN_IMAGES, "RoiAlign")
def _largest_of_non_numbers(node, operands, results):
    x, _, images = operands
    return node.attributes.get("mode") == "max" and _is_not_finite(x).any((2, 3), keepdims=True)[images]


@declared(known.NAN_IN_RANGES)
def _range_of_nan(node, operands, results):
    return np.isnan(operands[0]).any()


@declared(known.CONSTANT_ROW, "InstanceNormalization MeanVarianceNormalization")
def _no_variance(node, operands, results):
    x = operands[0]
    is_instance = node.op == "InstanceNormalization"
    axes = tuple(range(2, x.ndim) if is_instance else node.attributes.get("axes", (0, 2, 3)))
    return x.size > 0 and np.isclose(x.min(axes, keepdims=True), x.max(axes, keepdims=True), 1e-6, 0)


@declared(known.NAN_IN_ATTENTION, "Attention com.microsoft.GroupQueryAttention", instead=_not_finite)
def _hidden_non_number(node, operands, results):
    keys = [x for x in (*operands[:2], *operands[4:5]) if x is not None]
    is_odd = any(_is_not_finite(x).any() for x in keys)
    return [is_odd & ((y == 0) | np.isnan(y)).all(-1, keepdims=True) & (y == 0) for y in results]


@declared(known.EMPTY_PRODUCTS)
def _empty_depth(node, operands, results):
    return operands[0].shape[-1] == 0


@declared(known.FLOAT16, "Attention com.microsoft.GroupQueryAttention")
def _scores_past_float16(node, operands, results):
    return operands[0].dtype == np.float16 and reached(node, operands, results, lambda x: abs(x) > 1000)


@declared(known.NAN_IN_ATTENTION, "Attention", instead=lambda y, _: np.zeros_like(y))
def _value_of_a_hidden_key(node, operands, results):
    is_odd = any(_is_not_finite(x).any() for x in (operands[2], *operands[5:6]) if x is not None)
    return [is_odd & np.isnan(results[0]), *[False] * (len(results) - 1)]


@declared(known.NAN_IN_ATTENTION, "Attention", instead=lambda y, _: np.zeros_like(y))
def _score_of_a_query_that_sees_nothing(node, operands, results):
    factors = [x for x in (*operands[:2], *operands[4:5]) if x is not None]
    is_infinite = any(np.isinf(x).any() for x in factors)
    is_zeroed = node.run([*map(np.nan_to_num, operands[:2]), *operands[2:]])[0] == 0
    return [(is_zeroed | is_infinite) & np.isnan(results[0]), *[False] * (len(results) - 1)]


@declared(known.NAN_IN_ATTENTION, "Attention")
def _mask_of_a_hidden_key(node, operands, results):
    has_odd_mask = any(x is not None and not (x < np.inf).all() for x in operands[3:4])
    return [has_odd_mask & np.isnan(y) for y in results]


@declared(known.UNDEFINED_CASTS, "Pow")
def _unrepresentable_power(node, operands, results):
    power = np.power(*(x.astype(float) for x in operands))
    return results[0].dtype.kind != "f" and _unrepresentable(node, [power], results)


@declared(known.UNDEFINED_CASTS, "Cast CastLike")
def _unrepresentable(node, operands, results):
    (x, *_), (y,) = operands, results
    if x.dtype.kind != "f" or y.dtype.kind not in "iu":
        return False
    whole, info = np.trunc(x.astype(float)), np.iinfo(y.dtype)
    return ~((whole >= info.min) & (whole < info.max + 1))


@declared(
    known.MINUS_INFINITY,
    "MaxPool",
    instead=lambda y, rng: np.full_like(y, rng.choice([-np.inf, np.finfo(np.float32).min])),
)
def _lowest_or_infinity(node, operands, results):
    y = results[0]
    return len(results) == 1 and y.ndim == 4 and y.dtype.kind == "f" and y <= np.finfo(np.float32).min


@declared(known.MINUS_INFINITY, "ReduceLogSumExp")
def _unshifted_row(node, operands, results):
    is_unshifted = node.opset >= 28 or reached(node, operands, results, np.isneginf)[0]
    return is_unshifted & ~(abs(results[0]) < 80)  # where float32's exp leaves its range


@declared(known.SUMS, "Einsum ReduceL1 ReduceMean ReduceProd ReduceSum ReduceSumSquare")
def _integers_past_double(node, operands, results):
    factors = operands if node.op == "Einsum" else operands[:1]
    largest = np.prod([abs(x.astype(float)).max(initial=1) for x in factors])
    limit = 2.0**31 if results[0].dtype == np.int32 and node.op == "Einsum" else 2.0**53
    return results[0].dtype.kind != "f" and largest * max(x.size for x in factors) >= limit


@declared(known.NAN_IN_ATTENTION, "Attention com.microsoft.GroupQueryAttention")
def _value_that_is_not_read(node, operands, results):
    has_lengths = node.op != "Attention" or (len(operands) > 6 and operands[6] is not None)
    is_odd = any(x is not None and _is_not_finite(x).any() for x in operands[:5])
    return [has_lengths & is_odd & np.isnan(results[0]), *[False] * (len(results) - 1)]


@declared(
    known.SUBNORMAL_WEIGHTS,
    "Attention com.microsoft.Attention com.microsoft.MultiHeadAttention com.microsoft.GroupQueryAttention",
    instead=lambda y, _: np.zeros_like(y),
)
def _subnormal_weights(node, operands, results):
    return [abs(results[0]) < 1e-36, *[False] * (len(results) - 1)]


@declared(known.NAN_IN_ATTENTION, "com.microsoft.GroupQueryAttention", instead=_not_finite)
def _head_of_zeros(node, operands, results):
    if not any(x is not None and _is_not_finite(x).any() for x in operands[:5]):
        return False
    y = results[0]
    heads = y.reshape(*y.shape[:2], node.attributes["num_heads"], y.shape[2] // node.attributes["num_heads"])
    has_no_weights = ((heads == 0) | np.isnan(heads)).all(-1, keepdims=True)  # A value may be infinite too.
    return [(has_no_weights & (heads == 0)).reshape(y.shape), False, False]


@declared(
    known.SUMS,
    "com.microsoft.QLinearSoftmax",
    instead=lambda y, rng: (y.astype(int) + rng.choice([-1, 1], y.shape)).astype(y.dtype),
)
def _share_on_a_tie(node, operands, results):
    x, scale, _, result_scale, _ = operands
    axis = node.attributes.get("axis", -1) % x.ndim
    axes = axis if node.attributes["opset"] >= 13 else tuple(range(axis, x.ndim))
    powers = np.exp(
        (x.astype(float) - x.max(axes, keepdims=True, initial=-128 * (x.dtype == np.int8))) * scale
    )
    steps = powers / powers.sum(axes, keepdims=True) * np.floor(1 / result_scale)
    return abs(steps % 1 - 0.5) < LAST_BITS * steps


@declared(known.OUT_OF_RANGE, "ReduceProd")
def _long_product(node, operands, results):
    x, *others = operands
    if x.dtype.kind != "f" or not x.size:
        return False
    logs = np.nan_to_num(np.log(abs(x.astype(float))), posinf=0, neginf=0)
    return node.run([np.exp(abs(logs) / 64).astype(x.dtype), *others])[0] > np.exp(85 / 64)


@declared(known.SUMS, "ReduceLogSum", instead=_not_finite)
def _sum_that_cancels(node, operands, results):
    x, *others = operands
    return ~(results[0] > node.run([abs(x), *others])[0] + np.log(LAST_BITS))
