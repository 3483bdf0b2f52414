"""How far ORT's own result moves when the last bits move, in the ops whose rounding is not fixed."""

import numpy as np

from kiln.compiler.check.original.differences import SIGNED_ZERO
from tests.fuzz.cases import ops

LAST_BITS = 2.0**-21  # four units in the last place of a float32

# Their result is within a few units in its last place.
_APPROXIMATE = ops(
    "Acos Acosh Asin Asinh Atan Atanh Cos Cosh Exp Log Pow Range Reciprocal Sin Sinh Softsign Tan"
)
# ORT's result is within a few units in the last place of 1.
_NEAR_ONE = ops(
    """AffineGrid CausalConvWithState Celu Elu Erf GRU HardSigmoid LSTM LogSoftmax RNN ReduceLogSumExp Selu
    Sigmoid SoftmaxCrossEntropyLoss Softplus Tanh ai.onnx.ml.LinearClassifier
    ai.onnx.ml.TreeEnsemble ai.onnx.ml.TreeEnsembleClassifier ai.onnx.ml.TreeEnsembleRegressor""",
    microsoft="CausalConvWithState DynamicQuantizeLSTM FusedConv GatedRMSNorm LinearAttentionGate",
)
# They multiply their input by such a result.
_GATED = ops("Gelu HardSwish Mish Swish", microsoft="BiasGelu FastGelu Gelu QuickGelu")
# They combine terms in an order of their own, which moves the result as the inputs' last bits do.
SUMMING = ops(
    """AffineGrid Attention AveragePool BatchNormalization Conv ConvTranspose Einsum GRU Gemm
    GlobalAveragePool GlobalLpPool GridSample GroupNormalization InstanceNormalization LRN LSTM
    LayerNormalization LogSoftmax LpNormalization LpPool MatMul Mean MeanVarianceNormalization
    NegativeLogLikelihoodLoss QLinearConv QLinearMatMul RMSNormalization RNN ReduceL1 ReduceL2 ReduceLogSum
    ReduceLogSumExp ReduceMean ReduceProd ReduceSum ReduceSumSquare Resize RoiAlign RotaryEmbedding
    CausalConvWithState Col2Im DFT DeformConv Det LinearAttention STFT ai.onnx.ml.LinearClassifier
    ai.onnx.ml.LinearRegressor ai.onnx.ml.Normalizer
    SimplifiedLayerNormalization Softmax SoftmaxCrossEntropyLoss Sum Upsample""",
    microsoft="""Attention DynamicQuantizeLSTM DynamicQuantizeMatMul MoE QMoE
    EmbedLayerNormalization FusedConv FusedMatMul
    MatMulIntegerToFloat MultiHeadAttention QGemm QLinearAdd QLinearAveragePool QLinearGlobalAveragePool
    QLinearMul QLinearSigmoid QLinearSoftmax SkipLayerNormalization SkipSimplifiedLayerNormalization
    TransposeMatMul GroupQueryAttention MatMulNBits RotaryEmbedding
    CausalConvWithState GatedAdd GatedRMSNorm LinearAttention LinearAttentionGate MRotaryEmbedding""",
)
_KEY_MASKS = {"com.microsoft.Attention": 3, "com.microsoft.MultiHeadAttention": 4}  # that input's position
_RESIZES = ("Resize", "Upsample")
INTERPOLATING = (*_RESIZES, "GridSample", "RoiAlign")


def is_exact(node):
    """Whether Kiln must give the very bits that ORT gives."""
    if node.op in _RESIZES:
        return node.attributes.get("mode", "nearest") == "nearest"
    return not any(node.op in kind for kind in (_APPROXIMATE, _NEAR_ONE, _GATED, SUMMING))


def run_shaken(node, operands, rng):
    if is_exact(node) and node.op not in SIGNED_ZERO.ops:
        return node.run(operands)
    results = node.run(operands) if is_exact(node) else _run_inexact(node, operands, rng)
    return [
        np.where((y == 0) & (rng.random(y.shape) < 0.5), -y, y) if y.dtype.kind == "f" else y for y in results
    ]


def _run_inexact(node, operands, rng):
    if node.op in SUMMING:
        count = 1 if node.op in _RESIZES else len(operands)  # Scales set the shape.
        operands = [shaken(array, rng) for array in operands[:count]] + operands[count:]
    floor = 1.0 if node.op in _NEAR_ONE else 0.0
    if node.op in _GATED:
        floor = np.nan_to_num(abs(sum(operands).astype(float)), posinf=0)
    results = node.run(operands)
    if "Normalization" in node.op and node.op != "BatchNormalization":
        floor = _peak(results[0])
    elif node.op in ("DFT", "STFT"):  # ORT's sines, and its chirps for odd lengths, are rounded in float32.
        floor = 4 * max(_peak(results[0]), _peak(operands[0]))
    elif node.op in INTERPOLATING:  # Their weights are rounded on the scale of 1.
        floor = _peak(operands[0])
    elif node.op == "Attention" and results[0].dtype == np.float16:  # ORT rounds the weights to float16.
        floor = _peak(operands[2]) * 2.0**-12 / LAST_BITS
    elif node.op in ("GRU", "LSTM"):  # A gate's error is multiplied by the state.
        floor = max([1.0, *(_peak(state) for state in operands[5:7] if state is not None)])
    elif _may_hide_every_key(node, operands):  # The scores are then rounded beside a penalty of 10,000.
        floor = _peak(results[0]) * 2.0**-11 / LAST_BITS
    # The errors of a long sum of like terms all lean one way.
    sums = operands[0].shape[1] if node.op == "MeanVarianceNormalization" else results[0].size
    terms = operands[0].size / max(sums, 1)
    return [shaken(array, rng, floor, max(terms / 32, 1)) for array in results]


def _may_hide_every_key(node, operands):
    masks = operands[_KEY_MASKS[node.op] :][:1] if node.op in _KEY_MASKS else []
    return any(mask is not None and not (mask if mask.ndim == 1 else mask[:, :1]).all() for mask in masks)


def _peak(array):
    return float(np.max(abs(array), initial=0, where=np.isfinite(array)))


def shaken(array, rng, floor=0.0, times=1):
    if array is None or array.dtype.kind != "f":
        return array
    info = np.finfo(array.dtype)
    # A float16 is rounded from a float32, whose last bits can tip it by one unit.
    share = max(times * LAST_BITS, float(info.eps))
    reach = (
        abs(array.astype(float)) * share + floor * LAST_BITS + float(info.smallest_subnormal) * (array != 0)
    )
    moved = np.clip(array + reach * rng.uniform(-1, 1, array.shape), -info.max, info.max)
    if np.any(floor):  # What cancels may come out as exactly 0.
        moved = np.where((abs(array) <= reach) & (rng.random(array.shape) < 0.25), 0.0, moved)
    return np.where(np.isfinite(array), moved, array).astype(array.dtype)
