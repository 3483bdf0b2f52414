"""The types and operations that expressions may have."""

from __future__ import annotations

import ml_dtypes  # noqa: F401 - teaches numpy the name "bfloat16"

FLOATS = ("float16", "float32", "float64")
SIGNED = ("int8", "int16", "int32", "int64")
UNSIGNED = ("uint8", "uint16", "uint32", "uint64")
INTEGERS = SIGNED + UNSIGNED
HALVES = ("float16", "bfloat16")  # bfloat16 arises only inside a program, from the option `precision`
DTYPES = ("bool", *FLOATS, *INTEGERS)

# What `call` takes. Operands share one dtype; HALVES are for storage, so cast them before arithmetic.
# - Integers wrap around. Their `div` and `rem` truncate as in C, and a zero divisor fails the call.
# - `rem` on floats is fmod. `min` and `max` pass NaN on. `round` goes to the even neighbour.
# - `and`, `or`, `xor` and `not` are logical on bool and bitwise on integers. Shifts past the width give 0.
ARITHMETIC = frozenset({
    "add", "sub", "mul", "div", "rem", "neg", "abs", "min", "max", "and", "or", "xor", "not", "shl", "shr",
})  # fmt: skip
PREDICATES = frozenset(["eq", "lt", "le", "isnan"])
FUNCTIONS = frozenset({
    "sqrt", "floor", "ceil", "round", "exp", "log", "erf", "tanh", "sigmoid", "pow", "log1p", "expm1", "sin",
    "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "asinh", "acosh", "atanh",
})  # fmt: skip
