"""Comparisons, selection, and logic on truth values and bits."""

from __future__ import annotations

import math
import operator
from functools import partial

from kiln.compiler.frontend.lower.operation import Operation
from kiln.compiler.frontend.lower.registry import NUMBERS, pointwise, rule
from kiln.compiler.ir.expr import FLOATS, INTEGERS, UNSIGNED, Expr, Tensor, call, const, equal, select
from kiln.compiler.ir.program_builder import ProgramBuilder

_ORDERINGS = {
    "Less": operator.lt,
    "LessOrEqual": operator.le,
    "Greater": operator.gt,
    "GreaterOrEqual": operator.ge,
}


@rule(*_ORDERINGS, since=7, dtypes=NUMBERS)
def ordering(b: ProgramBuilder, op: Operation) -> Tensor:
    return b.map(_ORDERINGS[op.node.op_type], *op.tensors(), shape=op.shape)


@pointwise("Equal", since=7)
def equality(x: Expr, y: Expr) -> Expr:
    return equal(x, y)


@rule("And", "Or", "Xor", "Not", dtypes=("bool",))
@rule("BitwiseAnd", "BitwiseOr", "BitwiseXor", "BitwiseNot", dtypes=INTEGERS)
def connective(b: ProgramBuilder, op: Operation) -> Tensor:
    name = op.node.op_type.removeprefix("Bitwise").lower()
    return b.map(partial(call, name), *op.tensors(), shape=op.shape)


@pointwise("BitShift", dtypes=INTEGERS, attributes={"direction": ("LEFT", "RIGHT")})
def bit_shift(x: Expr, count: Expr, *, direction: str) -> Expr:
    unsigned = x.dtype if x.dtype in UNSIGNED else f"u{x.dtype}"

    def shifted(op: str, bits: Expr) -> Expr:
        return call(op, bits.astype(unsigned), count.astype(unsigned)).astype(x.dtype)

    if direction == "LEFT":
        return shifted("shl", x)
    # A negative number fills with ones, which are the zeros of its complement.
    return shifted("shr", x) if x.dtype in UNSIGNED else select(x < 0, ~shifted("shr", ~x), shifted("shr", x))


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
