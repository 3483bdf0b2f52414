"""Recognises a softmax in the expression of one attention weight, with every view spelled out.

    exp(s - max(s)) / sum(...)   with a division or a reciprocal, and with or without the maximum
    Where(IsNaN(p), 0, p)        as PyTorch exports it
    zeros for a hidden row       as ONNX's Attention lowers
    ... / (sum + exp(z - max))   with a sink z, which is the same for every key
    p * factor                   where the factor is the same for every key, as a head mask is
    Where(condition, 0, p)       where the condition is, as in the function that defines ONNX's Attention

Casts between floats are overlooked outside the score: weights that are not rounded are only more exact.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from kiln.compiler.ir import expr
from kiln.compiler.ir.dims import Axis
from kiln.compiler.ir.expr import Call, Const, Expr, Total, When
from kiln.compiler.ir.program import Reducer

# Beyond these, float32's exp is 0 or infinite.
_LEAST_EXPONENT = math.log(np.finfo(np.float32).smallest_subnormal) - math.log(2)
_LARGEST_EXPONENT = math.log(np.finfo(np.float32).max)

RESULT = Total("float32")


@dataclass(frozen=True)
class Softmax:
    """The fields are those of `Attention`. `epilogue` is what then becomes of its result, `Total`."""

    score: Expr
    hidden: float | None = None
    zeroes_nan: bool = False
    epilogue: Expr = RESULT
    sink: Expr | None = None


@dataclass(frozen=True)
class SoftmaxMatcher:
    key: Axis
    # The term of an expression that is such a reduction over all keys, or else None.
    term_of: Callable[[Expr, Reducer], Expr | None]
    # Whether an expression is the same for every key, and known without the scores.
    is_per_row: Callable[[Expr], bool]

    def match(self, weight: Expr) -> Softmax | None:
        weight = _uncast(weight)
        match weight:
            case Call(op="select", args=(test, a, b)) if self.is_per_row(test) and (_is(a, 0) or _is(b, 0)):
                hides, kept = (test, b) if _is(a, 0) else (~test, a)
                inner = self.match(kept)
                return inner and replace(inner, epilogue=expr.select(hides, 0, inner.epilogue))
            case Call(op="select", args=(Call(op="isnan", args=(tested,)), zero, kept)):
                is_guard = _is(zero, 0) and _uncast(tested) == _uncast(kept)
                inner = self._quotient(_uncast(kept)) if is_guard else None
                return inner and replace(inner, zeroes_nan=True)
            case Call("float32", "mul", (a, b)):
                for factor, rest in ((a, b), (b, a)):
                    if self.is_per_row(factor):
                        inner = self.match(rest)
                        return inner and replace(inner, epilogue=inner.epilogue * factor)
        return self._quotient(weight)

    def _quotient(self, weight: Expr) -> Softmax | None:
        match weight:
            case Call(op="div", args=(power, total)):
                return self._normalised(_uncast(power), total, None)
            case Call(op="mul", args=(a, b)):
                return self._scaled(_uncast(a), _uncast(b)) or self._scaled(_uncast(b), _uncast(a))
        return None

    def _scaled(self, power: Expr, scale: Expr) -> Softmax | None:
        is_hidden, scale = _zero_where(scale)
        match scale:
            case Call(op="div", args=(one, total)) if _is(one, 1):
                return self._normalised(power, total, is_hidden)
        return None

    def _normalised(self, power: Expr, total: Expr, is_hidden: Expr | None) -> Softmax | None:
        match power, total:
            case Call(op="exp", args=(Call(op="sub", args=(_, shift)),)), Call(
                op="add", args=(rest, Call(op="exp", args=(Call(op="sub", args=(sink, other)),)))
            ) if shift == other and self.is_per_row(sink):
                inner = self._normalised(power, rest, is_hidden)
                is_plain = inner is not None and inner.sink is None and inner.hidden is not None
                return replace(inner, sink=sink) if inner and is_plain else None
        summed = self.term_of(_uncast(total), "add")
        if summed is None or _uncast(summed) != power:
            return None
        match power:
            case Call("float32", "exp", (exponent,)):
                return self._shifted(exponent, is_hidden)
        return None

    def _shifted(self, exponent: Expr, is_hidden: Expr | None) -> Softmax | None:
        match _uncast(exponent), is_hidden:
            case Call("float32", "sub", (score, shift)), None if self._is_peak(shift, score):
                return Softmax(self._unshifted(score))
            case Call("float32", "sub", (score, shift)), Call(op="le", args=(peak, Const(value=limit))):
                fits = _zero_where(shift) == (is_hidden, peak) and self._is_peak(peak, score)
                return Softmax(score, hidden=float(limit)) if fits else None
            case _, None:
                # The graph subtracts no maximum, so its rows of very large or very small scores are NaN.
                overflowing = expr.select(exponent > _LARGEST_EXPONENT, math.inf, exponent)
                return Softmax(expr.select(exponent < _LEAST_EXPONENT, -math.inf, overflowing))
        return None

    def _unshifted(self, score: Expr) -> Expr:
        """Some models subtract the maximum before a Softmax that does so again."""
        match score:
            case Call(op="sub", args=(inner, shift)) if self._is_peak(shift, inner):
                return inner
        return score

    def _is_peak(self, peak: Expr, score: Expr) -> bool:
        """ReduceMax skips every NaN but a first one. A row with any is NaN through its total all the same."""
        match _uncast(peak):
            case When(then=then, otherwise=otherwise):
                return self._is_peak(then, score) and self._is_peak(otherwise, score)
            case Call(op="select", args=(Call(op="isnan", args=(tested,)), first, rest)) if tested == first:
                is_first = _uncast(first) == _uncast(expr.substitute(score, {self.key: 0}))
                return is_first and self._is_peak(rest, score)
        term = self.term_of(_uncast(peak), "max")
        match term:
            case Call(op="select", args=(Call(op="isnan", args=(tested,)), low, kept)) if tested == kept:
                term = kept if _is(low, -math.inf) else term
        return term is not None and _uncast(term) == _uncast(score)


def _zero_where(value: Expr) -> tuple[Expr | None, Expr]:
    """The condition under which `value` is replaced by 0, if any, and what it is otherwise."""
    match value:
        case Call(op="select", args=(condition, zero, otherwise)) if _is(zero, 0):
            return condition, otherwise
    return None, value


def _is(value: Expr, number: float) -> bool:
    return isinstance(value, Const) and value.value == number


def _uncast(value: Expr) -> Expr:
    floats = {*expr.FLOATS, *expr.HALVES}
    while isinstance(value, Call) and value.op == "cast" and {value.dtype, value.args[0].dtype} <= floats:
        value = value.args[0]
    return value
