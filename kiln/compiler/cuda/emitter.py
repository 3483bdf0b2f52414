"""Writes expressions as the scalar TIR of one CUDA thread."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from tvm import tirx

from kiln.compiler.program.expr import FLOATS, INTEGERS
from kiln.compiler.tir import operations
from kiln.compiler.tir.builder import Tir
from kiln.compiler.tir.emitter import Emitter

_C_NAMES = {
    "fma": "fma",
    "abs": "fabs",
    "sqrt": "sqrt",
    "floor": "floor",
    "ceil": "ceil",
    "round": "nearbyint",
}


class DeviceEmitter(Emitter):
    approximates = False  # CUDA's own functions are fast

    def operate(self, op: str, dtype: str, args: Sequence[Tir], lanes: int) -> Tir:
        if dtype in FLOATS and op in _C_NAMES:
            return tirx.call_pure_extern(dtype, _C_NAMES[op] + "f" * (dtype == "float32"), *args)
        if dtype in INTEGERS and op == "fma":
            return self.operate("add", dtype, [self.operate("mul", dtype, args[:2], 1), args[2]], 1)
        if dtype in INTEGERS and op in ("neg", "abs"):
            zero = operations.constant(0, dtype)
            negated = self.operate("sub", dtype, [zero, *args], 1)
            return negated if op == "neg" else tirx.Select(tirx.LT(args[0], zero), negated, args[0])
        if dtype in INTEGERS and op in ("add", "sub", "mul"):
            unsigned = "uint64" if np.dtype(dtype).itemsize == 8 else "uint32"  # only these wrap in C++
            plain = {"add": tirx.Add, "sub": tirx.Sub, "mul": tirx.Mul}[op]
            return tirx.Cast(dtype, plain(*(tirx.Cast(unsigned, arg) for arg in args)))
        return super().operate(op, dtype, args, lanes)

    def synchronize(self, what: str) -> None:
        self.emit(tirx.Evaluate(tirx.call_extern("int32", f"__sync{what}")))

    def from_other_lane(self, value: Tir, dtype: str, distance: int) -> Tir:
        """`value` as the lane holds it whose number differs from this one's in the bit `distance`."""
        carried = dtype if np.dtype(dtype).itemsize >= 4 else "int32"
        everyone = tirx.const(0xFFFFFFFF, "uint32")
        moved = tirx.call_extern(carried, "__shfl_xor_sync", everyone, tirx.Cast(carried, value), distance)
        return self.bind(tirx.Cast(dtype, moved))

    def save_faults(self, address: Tir) -> None:
        faults, flags = self.get(self.faults), self.array_at(address, "int32")
        # Threads may overwrite each other's flags, but any one of them is a true cause.
        report = self.block(lambda: self.set(flags, faults))
        self.emit(tirx.IfThenElse(tirx.NE(faults, tirx.IntImm("int32", 0)), report, None))
