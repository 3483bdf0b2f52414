"""Respells the masks that hide keys by position as the bounds that `key_window.py` reads.

Such a mask may be added to the score or replace it, and may compare any sums with the key's position in them.
A NaN among the keys that an added mask hides then no longer counts, as in ORT's CUDA provider.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

from kiln.compiler.ir import dims, expr
from kiln.compiler.ir.dims import Axis
from kiln.compiler.ir.expr import Call, Const, Expr, Index


def with_masks_as_bounds(score: Expr, key: Axis, hidden: float | None) -> Expr:
    bounds = {
        (test, holds): bound
        for test, holds in _requirements(score, -math.inf if hidden is None else hidden)
        if (bound := _as_bound(test, holds, key)) is not None
    }
    if not bounds:
        return score
    settled = {test: expr.const(holds, "bool") for test, holds in bounds}
    score = expr.fold(expr.transform(score, lambda node: settled.get(node, node)))
    for bound in bounds.values():
        score = expr.select(bound, score, -math.inf)
    return score


def _requirements(score: Expr, hidden: float) -> Iterator[tuple[Expr, bool]]:
    """Tests, each with the outcome that it has for every key that is not hidden."""
    match score:
        case Call(op="select", args=(condition, seen, Const(value=value))) if value <= hidden:
            yield from _implied(condition, True)
            yield from _requirements(seen, hidden)
        case Call(op="select", args=(condition, Const(value=value), seen)) if value <= hidden:
            yield from _implied(condition, False)
            yield from _requirements(seen, hidden)
        case Call(op="add" | "cast", args=terms) if score.dtype in expr.FLOATS:
            for term in terms:
                yield from _requirements(term, hidden)


def _implied(condition: Expr, holds: bool) -> Iterator[tuple[Expr, bool]]:
    match condition, holds:
        case (Call(op="and", args=parts), True) | (Call(op="or", args=parts), False):
            for part in parts:
                yield from _implied(part, holds)
        case Call(op="not", args=(opposite,)), _:
            yield from _implied(opposite, not holds)
        case _:
            yield condition, holds


def _as_bound(test: Expr, holds: bool, key: Axis) -> Expr | None:
    """As `key < end` or `begin <= key`."""
    if not (isinstance(test, Call) and test.op in ("lt", "le") and test.args[0].dtype == "int64"):
        return None
    if any(isinstance(node, Const) and abs(node.value) > dims.LARGEST_SIZE for node in expr.walk(test)):
        return None  # It could wrap around on the other side.
    low, high = test.args if holds else test.args[::-1]
    is_strict, position = (test.op == "lt") == holds, expr.index_value(key.dim)
    gap = high - low  # at least 1 if strict, and else 0
    at_first_key, slope = expr.substitute(gap, {key: 0}), _slope(gap, key)
    if slope == -1:
        end = at_first_key if is_strict else expr.call("min", at_first_key, expr.index_value(key.extent)) + 1
        return position < expr.fold(end)
    return expr.fold(int(is_strict) - at_first_key) <= position if slope == 1 else None


def _slope(value: Expr, key: Axis) -> int | None:
    """How much it grows from one key to the next, if that is fixed."""
    if key not in value.variables:
        return 0
    match value:
        case Index(dim=position) if isinstance(stride := dims.stride_of(position, key), int):
            return stride
        case Call(op="add" | "sub" as op, args=(a, b)):
            left, right = _slope(a, key), _slope(b, key)
            return None if left is None or right is None else left + right * (1 if op == "add" else -1)
    return None
