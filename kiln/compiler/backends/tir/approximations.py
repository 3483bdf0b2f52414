"""float32 exp, log, erf, tanh, sine and their kin as arithmetic that vectorises; libm's are scalar calls.

The coefficients are minimax fits. Each function passes NaN on and has libm's limits at the
infinities. Relative errors, measured against float64: exp and log 3e-7, the others 6e-7.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence

from kiln.compiler.ir.expr import Call, Expr, call, const, equal, fma, select

_LN2_HIGH, _LN2_LOW = 0.693145751953125, 1.428606765330187e-06  # n * high is exact
_ROUNDER = 1.5 * 2**23  # a sum with this keeps the nearest integer in its low bits
_LEAST_NORMAL_EXPONENT = -126 * math.log(2)

_EXP = (1.0, 0.999999707, 0.499991493, 0.166676365, 0.041897967, 0.00829030637)
_LOG = (
    -0.499999916, 0.333339515, -0.250017628, 0.199620233, -0.165702676, 0.14918281, -0.143095976,
    0.0873663994,
)  # fmt: skip
_ERF_TOP = (1.12837915, 0.189667596, 0.0526681877, 0.00373838001, 0.000285063105, 2.06646921e-06)
_ERF_BOTTOM = (1.0, 0.501421312, 0.11381928, 0.0149143448, 0.00115738467, 3.82700262e-05)
_TANH_TOP = (1.0, 0.134132466, 0.00353402646, 2.12510385e-05, 1.42692218e-08)
_TANH_BOTTOM = (1.0, 0.467465693, 0.0260227498, 0.000334886418, 8.14512047e-07)
_SINE = (-0.166666598, 0.00833307141, -0.000198098691, 2.60618278e-06)
# The first three have nine bits each, so their products with a whole number up to 2^15 are exact.
_HALF_PI = (1.5703125, 0.00048351287841796875, 3.1385570764541626e-07, 6.077094383272197e-11)
# Past these magnitudes the approximation does not hold, and libm is called.
LARGEST_ARGUMENTS = {"sin": 2.0**15, "cos": 2.0**15}


def _bits_as(dtype: str, x: Expr) -> Expr:
    return Call(dtype, "bits", (x,))


def _at_most(x: Expr, limit: float) -> Expr:
    return select(x > limit, limit, x)


def _within(x: Expr, limit: float) -> Expr:
    x = _at_most(x, limit)
    return select(x < -limit, -limit, x)


def _polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    total = const(coefficients[-1], x.dtype)
    for coefficient in reversed(coefficients[:-1]):
        total = fma(total, x, coefficient)
    return total


def _exp(x: Expr) -> Expr:
    # Masked scores are worked out as exp(0): arithmetic that underflows is very slow on Intel.
    vanishes = x < -104.0
    x = _at_most(select(vanishes, 0.0, x), 89.0)
    rounded = fma(x, 1 / math.log(2), _ROUNDER)
    n = rounded - _ROUNDER
    mantissa = _polynomial(fma(n, -_LN2_LOW, fma(n, -_LN2_HIGH, x)), _EXP)
    # 2^n in two factors, so that it reaches the subnormals and infinity.
    whole = _bits_as("int32", rounded)
    half = call("shr", whole, 1)
    first, second = (_bits_as("float32", call("shl", part + 127, 23)) for part in (half, whole - half))
    return select(vanishes, 0.0, mantissa * first * second)


def softmax_exp(x: Expr) -> Expr:
    """exp for x <= 0, with 0 below 1.7e-38: Intel processors are very slow on subnormal numbers.

    Its relative error grows with -x, where the weight shrinks far faster.
    """
    lowest = _LEAST_NORMAL_EXPONENT
    x = select(x < lowest, lowest, x)
    # The low bits are the biased exponent of 2^(n - 1), which at the lowest are the bits of zero.
    rounded = fma(x, 1 / math.log(2), _ROUNDER + 126)
    doubled = _polynomial(fma(rounded - (_ROUNDER + 126), -math.log(2), x), [2 * each for each in _EXP])
    return doubled * _bits_as("float32", call("shl", _bits_as("int32", rounded), 23))


def _log(x: Expr) -> Expr:
    subnormal = x < 2.0**-126
    # Subtracting the bits of sqrt(1/2) puts the mantissa in [sqrt(1/2), sqrt(2)).
    shifted = _bits_as("int32", select(subnormal, x * 2.0**23, x)) - 0x3F3504F3
    exponent = call("shr", shifted, 23).astype("float32")
    exponent = select(subnormal, exponent - 23.0, exponent)
    m = _bits_as("float32", (shifted & 0x7FFFFF) + 0x3F3504F3) - 1.0
    result = fma(exponent, _LN2_HIGH, fma(exponent, _LN2_LOW, fma(m * m, _polynomial(m, _LOG), m)))
    special = select(equal(x, 0.0), -math.inf, select(x < 0.0, math.nan, x))
    return select((x > 0.0) & (x < math.inf), result, special)


def _saturating(x: Expr, limit: float, top: Sequence[float], bottom: Sequence[float]) -> Expr:
    """x * P(x^2) / Q(x^2), which has passed 1 at `limit`, so that the tails are exactly 1 and -1."""
    x = _within(x, limit)
    square = x * x
    return _within(x * _polynomial(square, top) / _polynomial(square, bottom), 1.0)


def _sine(x: Expr, quarter_turns: int) -> Expr:
    """sin(x + quarter_turns * pi / 2), from the distance to its nearest zero."""
    rounded = fma(x, 1 / math.pi, quarter_turns / 2) + _ROUNDER
    zero = (rounded - _ROUNDER) * 2.0 - float(quarter_turns)
    for part in _HALF_PI:
        x = fma(zero, -part, x)
    square = x * x
    value = x * fma(square, _polynomial(square, _SINE), 1.0)  # A product keeps the sign of a zero.
    sign = call("shl", _bits_as("int32", rounded), 31)
    return _within(_bits_as("float32", call("xor", _bits_as("int32", value), sign)), 1.0)


def _log1p(x: Expr) -> Expr:
    """The quotient undoes the rounding of 1 + x."""
    rounded = x + 1.0
    is_its_own_result = equal(rounded, 1.0) | equal(x, math.inf)
    return select(is_its_own_result, x, _log(rounded) * (x / (rounded - 1.0)))


def _expm1(x: Expr) -> Expr:
    series = x * _polynomial(x, [1 / math.factorial(n) for n in range(1, 10)])
    return select(call("abs", x) < 0.75, series, _exp(x) - 1.0)


APPROXIMATIONS: Mapping[str, Callable[[Expr], Expr]] = {
    "exp": _exp,
    "log": _log,
    "log1p": _log1p,
    "expm1": _expm1,
    "sin": lambda x: _sine(x, 0),
    "cos": lambda x: _sine(x, 1),
    "erf": lambda x: _saturating(x, 4.2, _ERF_TOP, _ERF_BOTTOM),
    "tanh": lambda x: _saturating(x, 9.4, _TANH_TOP, _TANH_BOTTOM),
    "sigmoid": lambda x: 1.0 / (1.0 + _exp(-x)),
}
