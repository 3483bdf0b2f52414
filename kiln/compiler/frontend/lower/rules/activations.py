"""Activation functions."""

from __future__ import annotations

import math

from kiln.compiler.frontend.lower.float16 import runs_in_float16
from kiln.compiler.frontend.lower.operation import Operation
from kiln.compiler.frontend.lower.registry import NUMBERS, pointwise, rule
from kiln.compiler.frontend.lower.scalars import at_least, clip, finite_range
from kiln.compiler.ir.expr import FLOATS, SIGNED, Expr, Tensor, call, const, select
from kiln.compiler.ir.program_builder import ProgramBuilder, Unsupported


@pointwise("Relu", dtypes=FLOATS + SIGNED)
def relu(x: Expr) -> Expr:
    return at_least(x, 0)


@pointwise("LeakyRelu", dtypes=FLOATS)
def leaky_relu(x: Expr, *, alpha: float = 0.01) -> Expr:
    return select(x < 0, x * alpha, x)


@pointwise("PRelu", since=7, dtypes=FLOATS + SIGNED)
def prelu(x: Expr, slope: Expr) -> Expr:
    return select(x < 0, x * slope, x)


@pointwise("ThresholdedRelu", dtypes=FLOATS)
def thresholded_relu(x: Expr, *, alpha: float = 1.0) -> Expr:
    return select(x > alpha, x, 0)


@pointwise("Elu", dtypes=FLOATS)
def elu(x: Expr, *, alpha: float = 1.0) -> Expr:
    return select(x < 0, alpha * call("expm1", x), x)


@pointwise("Selu", since=6, dtypes=FLOATS)
def selu(x: Expr, *, alpha: float = 1.6732632423543772, gamma: float = 1.0507009873554805) -> Expr:
    return gamma * elu(x, alpha=alpha)


@pointwise("Celu", dtypes=FLOATS)
def celu(x: Expr, *, alpha: float = 1.0) -> Expr:
    if alpha == 0:
        raise Unsupported("an alpha of 0 divides by zero")
    return select(x < 0, alpha * call("expm1", x / alpha), x)


@pointwise("HardSigmoid", dtypes=FLOATS)
def hard_sigmoid(x: Expr, *, alpha: float = 0.2, beta: float = 0.5) -> Expr:
    return clip(x * alpha + beta, 0, 1)


@pointwise("HardSwish", dtypes=FLOATS)
def hard_swish(x: Expr) -> Expr:
    return x * hard_sigmoid(x, alpha=1 / 6)


@pointwise("Swish", dtypes=FLOATS)
def swish(x: Expr, *, alpha: float = 1.0) -> Expr:
    return x * call("sigmoid", x * alpha)


@pointwise("Softsign", dtypes=FLOATS)
def softsign(x: Expr) -> Expr:
    return x / (1 + call("abs", x))


@pointwise("Softplus", dtypes=FLOATS)
def softplus(x: Expr) -> Expr:
    return at_least(x, 0) + call("log1p", call("exp", -call("abs", x)))


@pointwise("Mish", dtypes=FLOATS)
def mish(x: Expr) -> Expr:
    return x * call("tanh", softplus(x))


@pointwise("Gelu", dtypes=FLOATS, attributes={"approximate": ("none", "tanh")})
def gelu(x: Expr, *, approximate: str = "none") -> Expr:
    if approximate == "tanh":
        slope = math.sqrt(2 / math.pi)
        return 0.5 * x * (1 + call("tanh", x * (slope + 0.044715 * slope * (x * x))))
    return 0.5 * x * (1 + call("erf", x * math.sqrt(0.5)))


@pointwise("Shrink", dtypes=FLOATS)
def shrink(x: Expr, *, bias: float = 0.0, lambd: float = 0.5) -> Expr:
    single = x.astype("float32")  # ORT works in float32, whatever the type.
    return select(single < -lambd, single + bias, select(single > lambd, single - bias, 0)).astype(x.dtype)


@rule("Clip", since=6, dtypes=NUMBERS)
def clip_to_bounds(
    b: ProgramBuilder, op: Operation, *, min: float | None = None, max: float | None = None
) -> Tensor:
    """The bounds are attributes before opset 11 and inputs after; an absent one is the type's extreme."""
    x = op.tensor(0)

    def bound(attribute: float | None, position: int, extreme: Expr) -> Expr:
        if op.has(position):
            return b.reshape(op.tensor(position), ())[()]
        return extreme.astype(x.dtype) if attribute is None else const(attribute, x.dtype)

    lowest, highest = finite_range("float16" if runs_in_float16(op.graph, op.node) else x.dtype)
    low, high = bound(min, 1, lowest), bound(max, 2, highest)
    return b.map(lambda element: clip(element, low, high), x)
