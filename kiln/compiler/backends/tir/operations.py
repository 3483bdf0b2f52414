"""TIR for each scalar operation of `ir.expr`, on operands of any number of lanes."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from tvm import tirx

from kiln.compiler.backends.tir.builder import Tir, splat, vector_type
from kiln.compiler.ir.expr import FLOATS, HALVES, SIGNED, UNSIGNED

_OPERATORS = {
    "add": tirx.Add,
    "sub": tirx.Sub,
    "mul": tirx.Mul,
    "div": tirx.Div,
    "rem": tirx.Mod,
    "min": tirx.Min,
    "max": tirx.Max,
    "eq": tirx.EQ,
    "lt": tirx.LT,
    "le": tirx.LE,
    "select": tirx.Select,
    "isnan": tirx.isnan,
}
_LOGICAL = {"and": tirx.And, "or": tirx.Or, "not": tirx.Not, "min": tirx.And, "max": tirx.Or}
_BITWISE = {"and": tirx.BitwiseAnd, "or": tirx.BitwiseOr, "xor": tirx.BitwiseXor, "not": tirx.BitwiseNot}
C_NAMES = {
    "fma": "fma",
    "abs": "fabs",
    "sqrt": "sqrt",
    "floor": "floor",
    "ceil": "ceil",
    "round": "nearbyint",
}
_INTRINSICS = {op: f"llvm.{name}" for op, name in C_NAMES.items()} | {"fma": "llvm.fmuladd"}


def constant(value: bool | int | float, dtype: str, lanes: int = 1) -> Tir:
    if dtype == "bfloat16":
        return constant(np.array(value, dtype).view(np.uint16).item(), "uint16", lanes)
    return splat(tirx.FloatImm(dtype, value) if dtype in FLOATS else tirx.const(value, dtype), lanes)


def convert(value: Tir, source: str, dtype: str, lanes: int) -> Tir:
    if source == dtype:
        return value
    if (source in HALVES or dtype in HALVES) and "float32" not in (source, dtype):
        return convert(convert(value, source, "float32", lanes), "float32", dtype, lanes)
    if source == "bfloat16":
        bits = tirx.LShift(tirx.Cast(vector_type("uint32", lanes), value), constant(16, "uint32", lanes))
        return tirx.reinterpret(vector_type(dtype, lanes), bits)
    if dtype == "bfloat16":
        return _to_bfloat16(value, lanes)
    if dtype == "bool":
        return tirx.Not(tirx.EQ(value, constant(0, source, lanes)))
    if source == "bool":
        return tirx.Select(value, constant(1, dtype, lanes), constant(0, dtype, lanes))
    if source in FLOATS and dtype not in FLOATS:
        return _float_to_integer(value, dtype, lanes)
    return tirx.Cast(vector_type(dtype, lanes), value)


def _to_bfloat16(value: Tir, lanes: int) -> Tir:
    """The upper half of the bits, rounded to even. A NaN could round to an infinity, so it is replaced."""

    def word(number: int) -> Tir:
        return constant(number, "uint32", lanes)

    bits = tirx.Select(
        tirx.isnan(value), word(0x7FC00000), tirx.reinterpret(vector_type("uint32", lanes), value)
    )
    is_odd = tirx.BitwiseAnd(tirx.RShift(bits, word(16)), word(1))
    rounded = tirx.RShift(tirx.Add(tirx.Add(bits, word(0x7FFF)), is_odd), word(16))
    return tirx.Cast(vector_type("uint16", lanes), rounded)


def _float_to_integer(value: Tir, dtype: str, lanes: int) -> Tir:
    """Narrow types wrap, as a C compiler's conversion through a wider integer does."""
    through = dtype if dtype in ("int64", "uint64") else "int64" if dtype == "uint32" else "int32"
    return tirx.Cast(vector_type(dtype, lanes), tirx.Cast(vector_type(through, lanes), value))


def operate(op: str, dtype: str, args: Sequence[Tir], lanes: int) -> Tir:
    """`dtype` is the operands'. Integer division takes a divisor that is known to be safe."""
    if dtype in FLOATS:
        return _on_floats(op, dtype, args, lanes)
    if dtype == "bool":
        if op in ("xor", "eq"):  # TVM compares bools as if they were floats
            differ = tirx.Select(args[0], tirx.Not(args[1]), args[1])
            return differ if op == "xor" else tirx.Not(differ)
        return (_LOGICAL.get(op) or _OPERATORS[op])(*args)
    zero = constant(0, dtype, lanes)
    if op == "neg":
        return operate("sub", dtype, [zero, *args], lanes)
    if op == "abs":
        return tirx.Select(tirx.LT(args[0], zero), operate("neg", dtype, args, lanes), args[0])
    if op in ("add", "sub", "mul"):
        # TVM tells LLVM that integers never overflow, but ONNX's wrap. LLVM narrows this again.
        kind = "uint" if op == "mul" and dtype in UNSIGNED else "int"
        wide = vector_type(f"{kind}{16 * np.dtype(dtype).itemsize}", lanes)
        return tirx.Cast(vector_type(dtype, lanes), _OPERATORS[op](*(tirx.Cast(wide, arg) for arg in args)))
    if op in ("shl", "shr"):
        return _shift(op, dtype, args, lanes)
    return (_BITWISE.get(op) or _OPERATORS[op])(*args)


def _shift(op: str, dtype: str, args: Sequence[Tir], lanes: int) -> Tir:
    unsigned = dtype if dtype in UNSIGNED else UNSIGNED[SIGNED.index(dtype)]
    value, distance = (tirx.Cast(vector_type(unsigned, lanes), arg) for arg in args)
    within = tirx.LT(distance, constant(8 * np.dtype(dtype).itemsize, unsigned, lanes))
    moved = (
        tirx.Cast(vector_type(dtype, lanes), tirx.LShift(value, distance))
        if op == "shl"
        else tirx.RShift(*args)
    )
    return tirx.Select(within, moved, constant(0, dtype, lanes))


def is_scalar_only(op: str, dtype: str) -> bool:
    if dtype not in FLOATS:
        return op in ("div", "rem")
    return op == "rem" or not (op in _OPERATORS or op in _INTRINSICS or op in ("neg", "cast", "bits"))


def _on_floats(op: str, dtype: str, args: Sequence[Tir], lanes: int) -> Tir:
    if op in _INTRINSICS:
        return tirx.call_llvm_pure_intrin(vector_type(dtype, lanes), _INTRINSICS[op], *args)
    if op == "mul":
        # TVM lets LLVM fuse any product into a sum, after which a * a - a * a is not 0. Only "fma" may.
        return tirx.call_llvm_pure_intrin(vector_type(dtype, lanes), "llvm.arithmetic.fence", tirx.Mul(*args))
    if op == "neg":
        return tirx.Sub(constant(-0.0, dtype, lanes), args[0])
    if op in ("min", "max"):
        # TIR's own gives its second operand when either is NaN.
        return tirx.Select(tirx.isnan(args[0]), args[0], _OPERATORS[op](*args))
    if op == "sigmoid":
        one = constant(1.0, dtype)
        return tirx.Div(one, tirx.Add(one, _on_floats("exp", dtype, [_on_floats("neg", dtype, args, 1)], 1)))
    if is_scalar_only(op, dtype):
        name = "fmod" if op == "rem" else op
        return tirx.call_pure_extern(dtype, name + "f" * (dtype == "float32"), *args)
    return _OPERATORS[op](*args)
