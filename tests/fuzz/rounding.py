"""How far ORT's own result moves when the last bits move, in the ops whose rounding the standard leaves open."""

import numpy as np

LAST_BITS = 2.0**-21  # four units in the last place of a float32

# Their result is within a few units in its last place.
_APPROXIMATE = set(
    """Acos Acosh Asin Asinh Atan Atanh Cos Cosh Exp Log Pow Reciprocal Sin Sinh Softsign Tan Range""".split()
)
# ORT's result is within a few units in the last place of 1, or of the input where that is a factor.
_NEAR_ONE = set(
    "Celu Elu Erf GRU HardSigmoid LSTM LogSoftmax RNN ReduceLogSumExp Selu Sigmoid Softplus Tanh".split()
)
_NEAR_ONE |= {"SoftmaxCrossEntropyLoss", "com.microsoft.FusedConv", "AffineGrid"}
_GATED = {"Gelu", "HardSwish", "Mish", "Swish"}
_GATED |= {f"com.microsoft.{op}" for op in ("BiasGelu", "FastGelu", "Gelu", "QuickGelu")}
# They add or multiply several terms in an order of their own, which moves the result as its inputs' last bits do.
SUMMING = set(
    """AffineGrid Attention AveragePool BatchNormalization Conv ConvTranspose Einsum GRU Gemm GlobalAveragePool
    GlobalLpPool GridSample GroupNormalization InstanceNormalization LRN LSTM LayerNormalization LogSoftmax
    LpNormalization LpPool MatMul Mean MeanVarianceNormalization NegativeLogLikelihoodLoss QLinearConv
    QLinearMatMul RMSNormalization RNN ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMean ReduceProd
    ReduceSum ReduceSumSquare Resize RoiAlign RotaryEmbedding SimplifiedLayerNormalization Softmax
    SoftmaxCrossEntropyLoss Sum Upsample""".split()
) | {
    f"com.microsoft.{op}"
    for op in """Attention DynamicQuantizeMatMul EmbedLayerNormalization FusedConv FusedMatMul
    MatMulIntegerToFloat MultiHeadAttention QGemm QLinearAdd QLinearAveragePool QLinearGlobalAveragePool
    QLinearMul QLinearSigmoid QLinearSoftmax SkipLayerNormalization SkipSimplifiedLayerNormalization
    TransposeMatMul""".split()
}
_RESIZES = ("Resize", "Upsample")
INTERPOLATING = (*_RESIZES, "GridSample", "RoiAlign")


def is_exact(node):
    """Whether Kiln must give the very bits that ORT gives."""
    if node.op in _RESIZES:
        return node.attributes.get("mode", "nearest") == "nearest"
    return not any(node.op in ops for ops in (_APPROXIMATE, _NEAR_ONE, _GATED, SUMMING))


def run_shaken(node, operands, rng):
    if is_exact(node):
        return node.run(operands)
    if node.op in SUMMING:
        count = 1 if node.op in _RESIZES else len(operands)  # Scales set the shape.
        operands = [_shaken(array, rng) for array in operands[:count]] + operands[count:]
    floor = 1.0 if node.op in _NEAR_ONE else 0.0
    if node.op in _GATED:
        floor = np.nan_to_num(abs(sum(operands).astype(float)), posinf=0)
    results = node.run(operands)
    if "Normalization" in node.op and node.op != "BatchNormalization":
        floor = _peak(results[0])
    elif node.op in INTERPOLATING:  # Their weights are rounded on the scale of 1.
        floor = _peak(operands[0])
    elif node.op == "Attention" and results[0].dtype == np.float16:  # ORT rounds the weights to float16.
        floor = _peak(operands[2]) * 2.0**-12 / LAST_BITS
    # The errors of a long sum of like terms all lean one way.
    terms = operands[0].size / max(results[0].size, 1)
    return [_shaken(array, rng, floor, max(terms / 32, 1)) for array in results]


def _peak(array):
    return float(np.max(abs(array), initial=0, where=np.isfinite(array)))


def _shaken(array, rng, floor=0.0, times=1):
    if array is None or array.dtype.kind != "f":
        return array
    info = np.finfo(array.dtype)
    # A float16 is rounded from a float32, whose last bits can tip it by one unit.
    share = max(times * LAST_BITS, float(info.eps))
    reach = abs(array.astype(float)) * share + floor * LAST_BITS
    moved = np.clip(array + reach * rng.uniform(-1, 1, array.shape), -info.max, info.max)
    return np.where(np.isfinite(array), moved, array).astype(array.dtype)
