"""How a contraction multiplies: the types of its operands, and how many of them one step takes."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from tvm import tirx

from kiln.compiler.backends.cpu.instructions import Instruction
from kiln.compiler.backends.cpu.machine import Machine
from kiln.compiler.backends.tir import operations
from kiln.compiler.backends.tir.builder import Tir
from kiln.compiler.ir.expr import INTEGERS

# Fewer stay in cache, where widening them is only more work.
FEWEST_WEIGHTS_TO_NARROW = 1 << 16


@dataclass(frozen=True)
class Product:
    """A contraction counts its depth in steps of `group` elements, so that all share one schedule."""

    left: str = "float32"
    right: str = "float32"
    instruction: Instruction | None = None  # None: an ordinary multiply and add
    run: int = 1  # the steps that are added in 16 bits before they are widened: see `short_sums`

    @property
    def group(self) -> int:
        return self.instruction.group if self.instruction else 1

    @property
    def steps_at_once(self) -> int:
        return self.instruction.steps if self.instruction else 1

    @property
    def total(self) -> str:
        return "int32" if self.left in INTEGERS else "float32"

    @property
    def panel_dtype(self) -> str:
        return self.right if self.group == 1 else "int32"

    def steps(self, weights: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
        """[..., K, N] as [..., step, N]. Floats are left for the copy into panels to round."""
        if self.group == 1:
            return weights
        *batch, depth, columns = weights.shape
        groups = weights.reshape(*batch, depth // self.group, self.group, columns).swapaxes(-1, -2)
        return np.ascontiguousarray(groups, self.right).view(np.int32)[..., 0]

    def spare_registers(self, machine: Machine) -> int:
        """Beside accumulators and weights."""
        if self.instruction:
            return self.instruction.spare_registers
        return 1 if machine.has_fma else 2

    def multiply_add(self, lanes: int, accumulator: Tir, left: Tir, right: Tir) -> Tir:
        """The operands have the type of the accumulator, or are words where a step takes several."""
        if self.instruction:
            return self.instruction.emit(self.instruction, lanes, accumulator, left, right)
        if self.total == "float32":
            return operations.operate("fma", "float32", [left, right, accumulator], lanes)
        return operations.operate("add", "int32", [accumulator, tirx.Mul(left, right)], lanes)


def product_for(left: str, machine: Machine, precision: str = "float32") -> Product:
    """The product for a left operand of this type, where a float right one is stored in `precision`."""
    if left == "float32":
        converts = precision != "float16" or machine.target.converts_float16
        return Product(left, precision if converts else left)
    right = "int8" if left == "uint8" else left
    return Product(left, right, machine.instruction(right))


@np.errstate(over="ignore")
def lossless_type(weights: np.ndarray[Any, Any], machine: Machine) -> str:
    """The narrowest type that holds these floats exactly. Many float32 exports are of 16-bit checkpoints."""
    for dtype in ("bfloat16", "float16")[: 1 + machine.target.converts_float16]:
        pieces = np.nditer(weights, ["buffered", "external_loop", "zerosize_ok"], buffersize=1 << 16)
        if all(np.array_equal(np.asarray(piece).astype(dtype), piece) for piece in pieces):
            return dtype
    return "float32"
