"""Ops on quantised tensors."""

from kiln.compiler.frontend.ort.sessions import saturates_bytes
from tests.fuzz.generators.networks import filters, image, window
from tests.fuzz.generators.registry import generates

BYTES = ("int8", "uint8")


def scale(g, shape=(), dtype="float32", times=1):
    return g.uniform(shape, times / 64, times * 9 / 64, dtype, constant=g.maybe(0.8))


def grid(g, dtype, shape=(), times=1):
    """A scale and a zero point."""
    return scale(g, shape, times=times), g.operand(shape, dtype, constant=g.maybe(0.8))


def weights(g, shape, left):
    dtype = g.pick("int8", left)
    # Without VNNI, ORT's sums of two products saturate at 16 bits.
    fill = (
        (lambda rng, actual, _: rng.integers(-64, 64, actual))
        if dtype == "int8" and saturates_bytes()
        else None
    )
    return g.operand(shape, dtype, constant=g.maybe(0.7), fill=fill)


def _bias(g, count):
    return g.optional(g.indices([count], 3000, "int32", wraps=True))


@generates("QuantizeLinear DequantizeLinear", microsoft="QuantizeLinear DequantizeLinear")
def conversion(g):
    x = g.first(1)
    quantizes = g.rule.op_type == "QuantizeLinear"
    axis = g.optional(g.axis(x)) if g.opset >= 13 or g.rule.domain else None
    shape = [] if axis is None else [x.shape[axis]]
    zero = g.operand(shape, g.pick(*BYTES, *BYTES, "int16", "uint16") if quantizes else x.dtype)
    zero = zero if g.maybe(0.8) and x.dtype != "int32" else None
    return g.node(
        x, scale(g, shape, x.dtype if quantizes else g.pick(*["float32"] * 3, "float16")), zero, axis=axis
    )


@generates("DynamicQuantizeLinear")
def dynamic_quantize(g):
    return g.node(g.first(1), outputs=3)


@generates("MatMulInteger QLinearMatMul", microsoft="MatMulIntegerToFloat DynamicQuantizeMatMul QGemm")
def matmul(g):
    x, columns = g.first(2, 2 if g.rule.op_type == "QGemm" else 3), g.size()
    left = x.dtype if x.dtype in BYTES else "uint8"
    w = weights(g, [x.shape[-1], columns], left)
    (x_scale, x_zero), (w_scale, w_zero) = grid(g, left), grid(g, w.dtype, g.pick((), [columns]))
    bias = g.optional(g.operand([columns], "float32"))
    match g.rule.op_type:
        case "MatMulInteger":
            return g.node(x, w, g.optional(x_zero), g.optional(w_zero))
        case "QLinearMatMul":
            return g.node(x, x_scale, x_zero, w, w_scale, w_zero, *grid(g, left, times=16))
        case "MatMulIntegerToFloat":
            return g.node(x, w, x_scale, w_scale, g.optional(x_zero), g.optional(w_zero), bias)
        case "DynamicQuantizeMatMul":
            return g.node(x, w, w_scale, g.optional(w_zero), bias)
    result = g.pick((), grid(g, left, times=16))
    return g.node(x, x_scale, x_zero, w, w_scale, w_zero, _bias(g, columns), *result)


@generates("ConvInteger QLinearConv")
def conv(g):
    x = image(g, [1])
    shape, attributes = filters(g, x)
    w = weights(g, shape, x.dtype)
    (x_scale, x_zero), w_zero = grid(g, x.dtype), g.operand((), w.dtype)
    if g.rule.op_type == "ConvInteger":
        return g.node(x, w, g.optional(x_zero), g.optional(w_zero), **attributes)
    w_scale, result = scale(g, g.pick((), shape[:1])), grid(g, x.dtype, times=16)
    return g.node(x, x_scale, x_zero, w, w_scale, w_zero, *result, _bias(g, shape[0]), **attributes)


@generates("", microsoft="QLinearAdd QLinearMul")
def binary(g):
    x = g.first(1)
    return g.node(
        x, *grid(g, x.dtype), g.partner(x), *grid(g, x.dtype), *grid(g, x.dtype, times=g.pick(1, 8))
    )


@generates("", microsoft="QLinearLeakyRelu QLinearSigmoid")
def unary(g):
    x = g.first(1)
    return g.node(x, *grid(g, x.dtype), *grid(g, x.dtype))


@generates("", microsoft="QLinearSoftmax")
def softmax(g):
    x = g.first(2)
    result = g.constant(1 / 256, "float32"), g.constant(-128 if x.dtype == "int8" else 0, x.dtype)
    return g.node(x, *grid(g, x.dtype), *result, axis=g.axis(x), opset=g.pick(11, 13))


@generates("", microsoft="QLinearAveragePool QLinearGlobalAveragePool")
def pool(g):
    x = image(g)
    attributes = {"channels_last": g.between(0, 1)} if "Global" in g.rule.op_type else window(g, x)
    return g.node(x, *grid(g, x.dtype), *grid(g, x.dtype), **attributes)


@generates("", microsoft="QLinearConcat")
def concat(g):
    x = g.first(1, dtypes=BYTES)
    other = g.operand(x.shape, x.dtype)
    return g.node(*grid(g, x.dtype), x, *grid(g, x.dtype), other, *grid(g, x.dtype), axis=g.axis(x))
