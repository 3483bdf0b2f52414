"""Where a kernel's result may differ from ONNX Runtime's.

docs/operators.md is written from this list, and the checker and the fuzzer excuse nothing else. An entry
needs values that are not finite or not ordinary, a result that ORT does not repeat, or only last bits.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

_NEARLY_CONSTANT = 1e-2  # a spread, as a share of the magnitude


@dataclass(frozen=True)
class KnownDifference:
    heading: str
    text: str
    ops: frozenset[str] = frozenset()  # Without any, it is not tied to particular ops.
    is_met_by: Callable[[np.ndarray], bool] | None = None  # an operand, if a compile's hard cases can meet it
    refusal: str = ""  # part of the message, if Kiln fails the call


def _ops(standard: str, microsoft: str = "") -> frozenset[str]:
    return frozenset([*standard.split(), *(f"com.microsoft.{op}" for op in microsoft.split())])


def _has_nan(x: np.ndarray) -> bool:
    return x.dtype.kind == "f" and bool(np.isnan(x).any())


def _has_constant_row(x: np.ndarray) -> bool:
    """There ONNX Runtime divides the rounding error of its mean by the root of epsilon."""
    if x.ndim < 2 or not x.size:
        return False
    return bool((np.ptp(x, axis=-1) < _NEARLY_CONSTANT * abs(x).max(axis=-1)).any())


SUMS = KnownDifference(
    "Sums",
    "Their order differs, and their products are not rounded first. Among integers, that shows in int64 "
    "sums past 2^53, in an Einsum that overflows, and as one step where QLinearSoftmax is all but on a tie.",
)
TIED_CLASSES = KnownDifference(
    "Tied classes in a tree ensemble",
    "Kiln adds up the trees in order, as ORT does on one thread. On more, ORT's rounding may pick the other "
    "class.",
)
OUT_OF_RANGE = KnownDifference(
    "Overflow and underflow on the way",
    "The order of a sum decides it, for float32 values above 1e17 or below 1e-17, or in a long ReduceProd.",
)
WINOGRAD = KnownDifference(
    "Winograd convolution",
    "A CPU may use it for 3x3 and 1-D convolutions, where every path to an output is known not to magnify "
    "its error. That error follows the largest values within 6x6 pixels or 8 steps, so zeros and integers "
    'become inexact, and NaN spreads. `disable_passes: ["winograd"]` turns it off.',
    _ops("Conv", microsoft="FusedConv"),
    is_met_by=_has_nan,
)
CONSTANT_ROW = KnownDifference(
    "Normalising a constant row",
    "Kiln gives exactly the bias, or NaN in MeanVarianceNormalization. So does ORT, unless its mean is "
    "inexact: it then magnifies that rounding.",
    _ops(
        "GroupNormalization InstanceNormalization MeanVarianceNormalization",
        microsoft="SkipLayerNormalization",
    ),
    is_met_by=_has_constant_row,
)
LRN = KnownDifference(
    "LRN",
    "ORT keeps a running sum, so the rounding of a huge value, or a NaN, spoils channels past its window.",
    _ops("LRN"),
)
FOURIER = KnownDifference(
    "Fourier transforms",
    "Unless the length is a power of two, ORT errs by up to 3e-7 of the peak for each point, and Kiln by "
    "less. Kiln's imaginary part is exactly 0 at frequency 0, and up to 128 points at the highest too. ORT's "
    "is noise, so a phase may differ by 2π. A transform therefore stays on ORT if an Atan, Sign or "
    "comparison reads it, unless through a body's inputs or results.",
    _ops("DFT STFT"),
)
FLOAT16 = KnownDifference(
    "float16",
    "Kiln rounds where ORT does on x86, and at a partition's edges. Only on a GPU does it round the "
    "operands and weights of fused attention, and weights in blocks. ORT rounds more on Arm, and inside "
    "Attention and GroupQueryAttention, so it overflows sooner.",
)
SUBNORMAL_WEIGHTS = KnownDifference(
    "Softmax that only matmuls read",
    "A weight below 1.7e-38 of its row's largest may count as 0, because subnormals are slow.",
)
SKIPPED_PADDING = KnownDifference(
    "Padding and rows that nothing reads",
    "They are not computed, so a NaN or a bad index there has no effect. A mask of -10000 is taken to hide "
    "its key, which holds while the dot products of queries and keys stay within 4,000.",
)
SIGNED_ZERO = KnownDifference(
    "The sign of a zero",
    "From Relu, Clip, Where, a minimum, a maximum or a sum it may be either. ORT's changes with the shapes.",
    _ops("Clip GlobalMaxPool Max MaxPool Min ReduceMax ReduceMin Relu Where"),
)
QUANTISED_BATCH = KnownDifference(
    "DynamicQuantizeLSTM on a batch",
    "Kiln quantises states by the whole batch's range, as ORT does on one thread. On more, ORT splits it.",
    _ops("", microsoft="DynamicQuantizeLSTM"),
)
NAN_IN_EXTREMES = KnownDifference(
    "NaN in a maximum or minimum",
    "In ReduceMax, ReduceMin and Hardmax only a leading NaN counts, and ORT may also skip numbers after a "
    "later one. GlobalMaxPool, and MaxPool without indices, return a NaN that ORT may drop.",
    _ops("GlobalMaxPool Hardmax MaxPool ReduceMax ReduceMin"),
    is_met_by=_has_nan,
)
NAN_OR_INFINITY = KnownDifference(
    "NaN or infinity",
    "From an infinity in a normalisation, Einsum, ReduceProd, ReduceLogSumExp, LogSoftmax or "
    "DynamicQuantizeMatMul, one runtime may give NaN and the other an infinity. ORT's float64 LogSoftmax "
    "drops NaN. In DFT, STFT, Det, LinearAttention and DynamicQuantizeLSTM, both may spread further in one "
    "runtime.",
)
NAN_IN_GATES = KnownDifference(
    "NaN and infinity in LSTM, GRU and RNN",
    "Kiln passes NaN on. ORT's gates may clamp it.",
    _ops("GRU LSTM RNN"),
)
NAN_IN_ROUTING = KnownDifference(
    "NaN among a router's scores",
    "QMoE gives that token zeros. ORT does too, or passes over that expert.",
    _ops("", microsoft="QMoE"),
    _has_nan,
)
NAN_IN_RANGES = KnownDifference(
    "NaN in dynamic quantisation",
    "Kiln takes the range of the other values. ORT may skip some.",
    _ops("DynamicQuantizeLinear", microsoft="DynamicQuantizeMatMul"),
)
NAN_IN_IMAGES = KnownDifference(
    "Interpolating beside NaN or infinity",
    "In Resize, GridSample, RoiAlign and DeformConv, ORT gets NaN from pixels of weight 0, which Kiln "
    "skips. With `antialias`, rounding decides whether the outermost weight is 0. ORT's `max` RoiAlign may "
    "drop a NaN.",
    _ops("DeformConv GridSample Resize RoiAlign Upsample"),
)
NAN_IN_ATTENTION = KnownDifference(
    "NaN and infinity in attention",
    "Kiln skips keys past the valid length, and may skip those that causality or a window hides, where ORT "
    "passes on their NaN. A query whose weights the graph zeroes, or whose scores are all -inf, gets 0. "
    "Where Kiln gives NaN, ORT may give zeros for a query with no visible key, or in "
    "GroupQueryAttention.",
    _ops("Attention MatMul", microsoft="GroupQueryAttention"),
    is_met_by=_has_nan,
)
MINUS_INFINITY = KnownDifference(
    "Rows of -inf",
    "A 2-D MaxPool of them is -inf or the lowest float, which in ORT depends on the layout. With a -inf, "
    "and at opset 28, ORT's ReduceLogSumExp may overflow where Kiln's does not.",
    _ops("MaxPool ReduceLogSumExp"),
)
UNDEFINED_CASTS = KnownDifference(
    "Casts to an integer that cannot hold the number",
    "These, and an integer Pow that overflows, are undefined in both.",
    _ops("Cast CastLike Pow"),
)
EMPTY_PRODUCTS = KnownDifference(
    "Products over an empty axis",
    "In quantised and recurrent ops, Kiln's sums are 0. ORT leaves them unwritten.",
    _ops(
        "GRU LSTM MatMulInteger QLinearMatMul RNN",
        microsoft="DynamicQuantizeMatMul MatMulIntegerToFloat QGemm",
    ),
)
EMPTY_IMAGE = KnownDifference(
    "Sampling an empty image",
    "GridSample, RoiAlign and DeformConv fail the call. ORT reads out of bounds.",
    refusal="an empty image cannot be sampled",
)
EMPTY_PART = KnownDifference(
    "Concat with a part that is empty on another axis",
    "The call fails. ORT leaves a gap of unwritten memory.",
)
COMPUTED_ZERO = KnownDifference(
    "Reshape of an empty tensor to a computed size of 0",
    "The call fails if that 0 would copy a nonzero size. ORT fails too, or returns another empty shape.",
    refusal="a size of 0 in the shape",
)

KNOWN_DIFFERENCES = tuple(each for each in list(globals().values()) if isinstance(each, KnownDifference))
