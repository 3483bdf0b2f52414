"""Comparisons, selection, and logic on truth values and bits."""

from __future__ import annotations

import math
import operator
from functools import partial

from kiln.compiler.lower.builder import Builder
from kiln.compiler.lower.operation import Operation
from kiln.compiler.lower.registry import NUMBERS, pointwise, rule
from kiln.compiler.program.expr import FLOATS, INTEGERS, UNSIGNED, Expr, Tensor, call, const, equal, select

_ORDERINGS = {
    "Less": operator.lt,
    "LessOrEqual": operator.le,
    "Greater": operator.gt,
    "GreaterOrEqual": operator.ge,
}


@rule(*_ORDERINGS, since=7, dtypes=NUMBERS)
def ordering(b: Builder, op: Operation) -> Tensor:
    return b.map(_ORDERINGS[op.node.op_type], *op.tensors(), shape=op.shape)


@pointwise("Equal", since=7)
def equality(x: Expr, y: Expr) -> Expr:
    return equal(x, y)


@rule("And", "Or", "Xor", "Not", dtypes=("bool",))
@rule("BitwiseAnd", "BitwiseOr", "BitwiseXor", "BitwiseNot", dtypes=INTEGERS)
def connective(b: Builder, op: Operation) -> Tensor:
    name = op.node.op_type.removeprefix("Bitwise").lower()
    return b.map(partial(call, name), *op.tensors(), shape=op.shape)


@pointwise("BitShift", dtypes=UNSIGNED, attributes={"direction": ("LEFT", "RIGHT")})
def bit_shift(x: Expr, count: Expr, *, direction: str) -> Expr:
    return call("shl" if direction == "LEFT" else "shr", x, count)


@pointwise("Where", widens=False)
def where(condition: Expr, x: Expr, y: Expr) -> Expr:
    return select(condition, x, y)


@pointwise("IsNaN", dtypes=FLOATS)
def is_nan(x: Expr) -> Expr:
    return call("isnan", x)


@pointwise("IsInf", dtypes=FLOATS)
def is_inf(x: Expr, *, detect_negative: int = 1, detect_positive: int = 1) -> Expr:
    negative = equal(x, -math.inf) if detect_negative else const(False, "bool")
    return negative | equal(x, math.inf) if detect_positive else negative
