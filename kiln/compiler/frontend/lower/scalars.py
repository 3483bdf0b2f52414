"""Scalar expressions that several families of rules share."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from kiln.compiler.ir.dims import Dim
from kiln.compiler.ir.expr import FLOATS, Call, Expr, Operand, call, const, if_less, index_value, select


def finite_range(dtype: str) -> tuple[Expr, Expr]:
    if dtype in FLOATS:
        largest = float(np.finfo(dtype).max)
        return const(-largest, dtype), const(largest, dtype)
    return const(np.iinfo(dtype).min, dtype), const(np.iinfo(dtype).max, dtype)


def size_as(size: Dim, dtype: str) -> Expr:
    return index_value(size).astype(dtype)


def at_least(x: Expr, low: Operand) -> Expr:
    """A NaN in `x` stays."""
    return select(x < low, low, x)


def clip(x: Expr, low: Operand, high: Operand) -> Expr:
    """A NaN in `x` stays, and `high` wins where the bounds cross."""
    raised = at_least(x, low)
    return select(raised > high, high, raised)


def truncated_into(x: Expr, dtype: str) -> Expr:
    """A float64 as the nearest integer toward 0 that `dtype` holds. NaN becomes 0."""
    low, high = finite_range(dtype)
    inside = select(call("isnan", x), 0, x).astype(dtype)
    return select(x >= high.astype(x.dtype), high, select(x <= low.astype(x.dtype), low, inside))


def is_finite(x: Expr) -> Expr:
    return call("abs", x) < math.inf


def piecewise(position: Dim, starts: Sequence[Dim], piece: Callable[[int], Expr]) -> Expr:
    """`piece(n)` for the last n with starts[n] <= position, found by bisection."""

    def among(low: int, high: int) -> Expr:
        if high - low == 1:
            return piece(low)
        middle = (low + high) // 2
        return if_less(position, starts[middle], among(low, middle), among(middle, high))

    return among(0, len(starts))


def sort_key(x: Expr) -> Expr:
    """An integer in the same order. As in ORT, NaN is above infinity, and the two zeros are equal."""
    if x.dtype not in FLOATS:
        return x
    bits = Call(x.dtype.replace("float", "int"), "bits", (x,))
    highest = finite_range(bits.dtype)[1]
    return select(call("isnan", x), highest, select(bits < 0, -(bits & highest), bits))
