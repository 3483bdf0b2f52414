"""Element-wise ops, reductions and normalisations."""

import numpy as np

from kiln.compiler.ir.expr import DTYPES, FLOATS
from tests.fuzz.cases import element_type
from tests.fuzz.generators.registry import generates


@generates(
    """Abs Acos Acosh Asin Asinh Atan Atanh BitwiseNot Ceil Celu Cos Cosh Elu Erf Exp Floor Gelu HardSigmoid
    HardSwish Identity IsInf IsNaN LeakyRelu Log Mish Neg Not Reciprocal Relu Round Selu Shrink Sigmoid Sign
    Sin Sinh Softplus Softsign Sqrt Swish Tan Tanh ThresholdedRelu""",
    microsoft="Gelu QuickGelu",
)
def unary(g):
    return g.node(g.first())


@generates(
    """Add And BitShift BitwiseAnd BitwiseOr BitwiseXor Div Equal Greater GreaterOrEqual Less LessOrEqual Mod
    Mul Or Sub Xor"""
)
def binary(g):
    x = g.first()
    return g.node(*g.random.sample([x, g.partner(x)], 2))


@generates("Max Mean Min Sum")
def variadic(g):
    x = g.first()
    return g.node(x, *(g.partner(x) for _ in range(g.pick(0, 1, 1, 2))))


@generates("PRelu")
def prelu(g):
    x = g.first()
    return g.node(x, g.partner(x, widens=False))


@generates("Pow")
def power(g):
    x = g.first()
    dtype = g.pick(x.dtype, x.dtype, "float32", "int64", "int32")
    return g.node(x, g.constant(g.pick(0, 0.5, 1, 2, 3, 4, -1), dtype) if g.maybe() else g.partner(x, dtype))


@generates("Where")
def where(g):
    x = g.first()
    if x.dtype == "bool":
        dtype = g.dtype()
        return g.node(x, g.partner(x, dtype), g.partner(x, dtype))
    return g.node(g.partner(x, "bool"), *g.random.sample([x, g.partner(x)], 2))


@generates("Clip")
def clip(g):
    x = g.first()
    low, high = (
        g.optional(g.operand((), x.dtype) if g.opset >= 11 else g.pick(-1.0, 0.0, 0.5)) for _ in "lh"
    )
    return g.node(x, min=low, max=high)


@generates("Cast")
def cast(g):
    return g.node(g.first(), to=element_type(g.dtype(g.pick(DTYPES, FLOATS))))


@generates("BitCast")
def bit_cast(g):
    x = g.first()
    alike = [dtype for dtype in g.rule.dtypes if np.dtype(dtype).itemsize == np.dtype(x.dtype).itemsize]
    return g.node(x, to=element_type(g.pick(*alike)))


@generates("CastLike")
def cast_like(g):
    return g.node(g.first(), g.operand((1,), g.dtype()))


@generates("Dropout")
def dropout(g):
    return g.node(g.first(), outputs=g.between(1, 2) if g.opset >= 12 else 1)


@generates("", microsoft="BiasGelu FastGelu")
def with_bias(g):
    x = g.first(1)
    return g.node(x, g.operand(x.shape[-1:], x.dtype))


@generates(
    """ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum
    ReduceSumSquare"""
)
def reduction(g):
    x = g.first()
    return g.node(x, axes=g.axes(x.rank, 0) or None)


@generates("ArgMax ArgMin Hardmax LogSoftmax LpNormalization Softmax")
def along_an_axis(g):
    x = g.first(1)
    return g.node(x, axis=g.axis(x))


@generates("MeanVarianceNormalization")
def mean_variance_normalization(g):
    x = g.first(4, 4)
    return g.node(x, axes=g.pick(None, [2, 3], [1, 2, 3]))


@generates("LayerNormalization RMSNormalization SimplifiedLayerNormalization")
def layer_normalization(g):
    x = g.first(1)
    axis, centres = g.pick(-1, g.axis(x)), g.rule.op_type == "LayerNormalization"
    scale, bias = (g.operand(x.shape[axis:], x.dtype) for _ in range(2))
    return g.node(
        x, scale, g.optional(bias) if centres else None, axis=axis, outputs=g.pick(1, 1 + 2 * centres)
    )


@generates("", microsoft="SkipLayerNormalization SkipSimplifiedLayerNormalization")
def skip_normalization(g):
    x = g.first(2, 3)
    scale, *others = (
        g.operand(x.shape[-1:], x.dtype) for _ in range(2 + ("Simplified" not in g.rule.op_type))
    )
    outputs = g.pick(1, (True, False, False, True))
    return g.node(x, g.operand(x.shape, x.dtype), scale, *map(g.optional, others), outputs=outputs)


@generates("InstanceNormalization BatchNormalization")
def channel_normalization(g):
    is_batch = g.rule.op_type == "BatchNormalization"
    x = g.first(2 if is_batch else 3)
    parameters = [g.operand(x.shape[1:2], x.dtype) for _ in range(2 + is_batch)]
    return g.node(x, *parameters, g.uniform(x.shape[1:2], 0, 2, x.dtype) if is_batch else None)


@generates("GroupNormalization")
def group_normalization(g):
    x = g.first(3, fixed=[1])
    groups = g.divisor(x.shape[1])
    shape = [x.shape[1] if g.opset >= 21 else groups]
    return g.node(x, g.operand(shape, x.dtype), g.operand(shape, x.dtype), num_groups=groups)


@generates("LRN")
def local_response_normalization(g):
    return g.node(g.first(4, 4), size=g.pick(1, 3, 5), bias=g.pick(1.0, 2.0))


@generates("NegativeLogLikelihoodLoss SoftmaxCrossEntropyLoss")
def loss(g):
    x = g.first(2)
    labels = g.indices((x.shape[0], *x.shape[2:]), x.shape[1], g.pick("int32", "int64"))
    return g.node(x, labels, g.optional(g.uniform(x.shape[1:2], 0.25, 2, x.dtype)))
