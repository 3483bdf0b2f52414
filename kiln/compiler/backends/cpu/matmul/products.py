"""How a contraction multiplies: the types of its operands, and how many of them one step takes."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from kiln.compiler.backends.cpu.machine import Machine
from kiln.compiler.ir.expr import INTEGERS

# Fewer stay in cache, where widening them is only more work.
FEWEST_WEIGHTS_TO_NARROW = 1 << 16


@dataclass(frozen=True)
class Product:
    """A dot-product instruction takes a `group` of neighbours along the depth, which fill a 32-bit word.

    A contraction counts its depth in such steps, so that every product shares one schedule.
    """

    left: str = "float32"
    right: str = "float32"
    group: int = 1
    run: int = 1  # the steps that are added in 16 bits before they are widened: see `short_sums`
    is_matrix: bool = False  # Arm's smmla takes two steps of two rows and two columns at once

    @property
    def depth_multiple(self) -> int:
        return self.group * (2 if self.is_matrix else 1)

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
        """Beside sums and weights: the broadcast value, and what a step of several instructions needs."""
        if self.total == "int32" and machine.is_x86 and not machine.has_byte_dot:
            return 3 if self.group == 4 else 2
        return 1 if machine.has_fma else 2


def product_for(left: str, machine: Machine, precision: str = "float32") -> Product:
    """The product for a left operand of this type, where a float right one is stored in `precision`."""
    if left == "float32":
        converts = precision != "float16" or machine.has_fma  # x86 gained F16C along with FMA
        return Product(left, precision if converts else left)
    if left == "int16":
        return Product(left, left, 2 if machine.is_x86 else 1)
    if left == "bfloat16":
        return Product(left, left, 2)
    return Product(left, "int8", 4, is_matrix="i8mm" in machine.extensions)


@np.errstate(over="ignore")
def lossless_type(weights: np.ndarray[Any, Any], machine: Machine) -> str:
    """The narrowest type that holds these floats exactly. Many float32 exports are of 16-bit checkpoints."""
    for dtype in ("bfloat16", "float16")[: 1 + machine.has_fma]:
        pieces = np.nditer(weights, ["buffered", "external_loop", "zerosize_ok"], buffersize=1 << 16)
        if all(np.array_equal(np.asarray(piece).astype(dtype), piece) for piece in pieces):
            return dtype
    return "float32"
