"""The scalar operations whose CUDA C++ differs from what the CPU's TIR would print as."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from tvm import tirx

from kiln.compiler.backends.tir import operations
from kiln.compiler.backends.tir.builder import Tir
from kiln.compiler.ir.expr import FLOATS, INTEGERS


def operate(op: str, dtype: str, args: Sequence[Tir]) -> Tir:
    if dtype in FLOATS and op in operations.C_NAMES:
        return tirx.call_pure_extern(dtype, operations.C_NAMES[op] + "f" * (dtype == "float32"), *args)
    if dtype in FLOATS and op == "mul":  # nvcc is told to fuse none
        return tirx.Mul(*args)
    if dtype in FLOATS and op in ("min", "max"):
        # CUDA's own drop a NaN on either side.
        wins = (tirx.LT if op == "min" else tirx.GT)(*args)
        return tirx.Select(tirx.Or(wins, tirx.isnan(args[0])), *args)
    if dtype in INTEGERS and op == "fma":
        return operate("add", dtype, [operate("mul", dtype, args[:2]), args[2]])
    if dtype in INTEGERS and op in ("neg", "abs"):
        zero = operations.constant(0, dtype)
        negated = operate("sub", dtype, [zero, *args])
        return negated if op == "neg" else tirx.Select(tirx.LT(args[0], zero), negated, args[0])
    if dtype in INTEGERS and op in ("add", "sub", "mul"):
        unsigned = "uint64" if np.dtype(dtype).itemsize == 8 else "uint32"  # only these wrap in C++
        operator = {"add": tirx.Add, "sub": tirx.Sub, "mul": tirx.Mul}[op]
        return tirx.Cast(dtype, operator(*(tirx.Cast(unsigned, arg) for arg in args)))
    return operations.operate(op, dtype, args, 1)
