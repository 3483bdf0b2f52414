"""Reads from an attention's score which keys a query can see, so that the others need not be visited.

A score that is replaced where `key < end` or `begin <= key` fails gives such a bound. One to which a mask is
added does not, since a NaN among the hidden keys still counts there.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

from kiln.compiler.ir import expr
from kiln.compiler.ir.dims import Axis
from kiln.compiler.ir.expr import Call, Const, Expr, Index, Total


def key_window(score: Expr, key: Axis, hidden: float | None) -> tuple[Expr, Expr] | None:
    """Its begin and end: int64 values from 0 to the count of keys. None where a query may see every key."""
    zero, count = expr.index_value(0), expr.index_value(key.extent)
    begin, end = zero, count
    for condition in window_conditions(score, key, hidden):
        left, right = condition.args
        if condition.op == "lt":
            end = expr.call("min", end, expr.call("max", right, zero))
        else:
            begin = expr.call("max", begin, expr.call("min", left, count))
    return None if (begin, end) == (zero, count) else (begin, end)


def within_window(score: Expr, key: Axis, hidden: float | None) -> Expr:
    """The score of a key that the query can see."""
    met = set(window_conditions(score, key, hidden))
    return expr.transform(score, lambda node: expr.const(True, "bool") if node in met else node)


def with_one_window_test(score: Expr, key: Axis, hidden: float | None) -> Expr:
    """With its bounds joined and compared in 32 bits, so that a vector of scores takes few tests."""
    if (window := key_window(score, key, hidden)) is None:
        return score
    position, begin, end = (each.astype("int32") for each in (expr.index_value(key.dim), *window))
    is_visible = (
        position < end
        if isinstance(begin, Const) and not begin.value
        else (begin <= position) & (position < end)
    )
    return expr.select(is_visible, within_window(score, key, hidden), -math.inf)


def window_conditions(score: Expr, key: Axis, hidden: float | None) -> Iterator[Call]:
    """Each `key < end` and `begin <= key` that a visible key meets."""

    def is_fixed(bound: Expr) -> bool:
        return key not in bound.variables and Total("float32") not in expr.walk(bound)

    while isinstance(score, Call) and score.op == "select":
        condition, score, otherwise = score.args
        if not isinstance(otherwise, Const) or otherwise.value > (-math.inf if hidden is None else hidden):
            break
        match condition:
            case Call(op="lt", args=(Index(dim=position), bound)) if position == key.dim and is_fixed(bound):
                yield condition
            case Call(op="le", args=(bound, Index(dim=position))) if position == key.dim and is_fixed(bound):
                yield condition
