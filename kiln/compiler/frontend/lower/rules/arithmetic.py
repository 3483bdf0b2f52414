"""Element-wise arithmetic and the functions of the maths library."""

from __future__ import annotations

from functools import partial

import numpy as np

from kiln.compiler.frontend.lower.float16 import runs_in_float16
from kiln.compiler.frontend.lower.operation import Operation
from kiln.compiler.frontend.lower.registry import ANY_VALUE, NUMBERS, pointwise, rule
from kiln.compiler.ir.expr import (
    FLOATS,
    SIGNED,
    UNSIGNED,
    Call,
    Const,
    Expr,
    Tensor,
    call,
    const,
    equal,
    select,
)
from kiln.compiler.ir.program_builder import ProgramBuilder, Unsupported

_FUNCTIONS = (
    "Sqrt Floor Ceil Round Exp Log Erf Tanh Sigmoid Sin Cos Tan Asin Acos Atan Sinh Cosh Asinh Acosh Atanh"
)


@rule(*_FUNCTIONS.split(), dtypes=FLOATS)
def function(b: ProgramBuilder, op: Operation) -> Tensor:
    return b.map(partial(call, op.node.op_type.lower()), op.tensor(0))


@rule("Add", "Sub", "Mul", "Div", since=7, dtypes=NUMBERS)
def binary(b: ProgramBuilder, op: Operation) -> Tensor:
    return b.map(partial(call, op.node.op_type.lower()), *op.tensors(), shape=op.shape)


@pointwise("Neg", dtypes=FLOATS + SIGNED)
def negate(x: Expr) -> Expr:
    return -x


@pointwise("Abs", dtypes=NUMBERS)
def absolute(x: Expr) -> Expr:
    return x if x.dtype in UNSIGNED else call("abs", x)


@pointwise("Reciprocal", dtypes=FLOATS)
def reciprocal(x: Expr) -> Expr:
    return 1 / x


@rule("Sign", dtypes=NUMBERS)
def sign(b: ProgramBuilder, op: Operation) -> Tensor:
    drops_nan = runs_in_float16(op.graph, op.node)

    def element(x: Expr) -> Expr:
        rest = const(0, x.dtype) if drops_nan else x
        return select(x > 0, 1, x if x.dtype in UNSIGNED else select(x < 0, -1, rest))

    return b.map(element, op.tensor(0))


@pointwise("Mod", dtypes=NUMBERS)
def modulo(x: Expr, y: Expr, *, fmod: int = 0) -> Expr:
    rest = call("rem", x, y)
    if fmod or x.dtype in UNSIGNED:
        return rest
    return select(call("xor", rest < 0, y < 0) & ~equal(rest, 0), rest + y, rest)


@pointwise("Pow", since=7, dtypes=NUMBERS)
def power(x: Expr, exponent: Expr) -> Expr:
    if isinstance(exponent, Const) and exponent.value in ((1, 2, 3) if x.dtype in FLOATS else (2, 3)):
        return x if exponent.value == 1 else x * x if exponent.value == 2 else x * x * x
    # As in C++, any pair of types but two floats is raised in double precision.
    dtype = "float32" if x.dtype == exponent.dtype == "float32" else "float64"
    return call("pow", x.astype(dtype), exponent.astype(dtype)).astype(x.dtype)


@rule("Sum", "Min", "Max", since=6, dtypes=NUMBERS)
def fold(b: ProgramBuilder, op: Operation) -> Tensor:
    combine = partial(call, {"Min": "min", "Max": "max"}.get(op.node.op_type, "add"))
    total, *others = op.tensors()
    for x in others:
        total = b.map(combine, total, x, shape=op.shape)
    return total


@rule("Mean", since=6, dtypes=FLOATS)
def mean(b: ProgramBuilder, op: Operation) -> Tensor:
    return b.map(lambda total: total / len(op.node.inputs), fold(b, op))


# `saturate` and `round_mode` affect only the 8-bit floats, which programs do not hold.
@rule("Cast", "CastLike", since=6, attributes=dict.fromkeys(("to", "saturate", "round_mode"), ANY_VALUE))
def cast(b: ProgramBuilder, op: Operation) -> Tensor:
    return b.cast(op.tensor(0), "float32" if op.dtype == "float16" else op.dtype)  # see `float16.py`


@rule("BitCast", since=26, dtypes=NUMBERS, attributes={"to": ANY_VALUE}, widens=False)
def bit_cast(b: ProgramBuilder, op: Operation) -> Tensor:
    x = b.cast(op.tensor(0), op.value(0).dtype or op.dtype)
    if op.dtype == "bool" or np.dtype(op.dtype).itemsize != np.dtype(x.dtype).itemsize:
        raise Unsupported("it needs two types of numbers of one width")
    return b.map(lambda element: Call(op.dtype, "bits", (element,)), x)
