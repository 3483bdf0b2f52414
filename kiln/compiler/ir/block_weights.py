"""Weights of a few bits each, with a scale for every block of them along the depth."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from kiln.compiler.ir.dims import Dim
from kiln.compiler.ir.expr import Expr, Tensor, call, index_value

# Activations are summed in runs of at most this many, whose products with 4-bit weights fit in 16 bits.
LONGEST_RUN = 32


@dataclass(frozen=True)
class BlockWeights:
    """A [K, N] matrix of (code - zero) * scale. Each row of the tensors is a column of the matrix."""

    codes: Tensor  # uint8 [N, blocks * block * bits / 8], the low bits first
    scales: Tensor  # float32 or float16 [N, blocks]
    zeros: Tensor | None  # float32 [N, blocks]; None where all are in the middle of the codes' range
    bits: int
    block: int

    @property
    def depth(self) -> Dim:
        """K, up to whole blocks."""
        return self.scales.shape[1] * self.block

    @property
    def run(self) -> int:
        return min(self.block, LONGEST_RUN)

    @property
    def middle(self) -> int:
        return 1 << (self.bits - 1)

    def matrices(self, columns: Dim) -> Dim:
        """How many it is a stack of, if each has so many columns."""
        return self.scales.shape[0] // columns

    def element(self, k: Dim, column: Dim) -> Expr:
        code = unpacked(self.codes, (column,), k, self.bits).astype("float32")
        block = column, k // self.block
        zero = self.middle if self.zeros is None else self.zeros[block]
        return (code - zero) * self.scales[block].astype("float32")


def unpacked(codes: Tensor, row: tuple[Dim, ...], position: Dim, bits: int) -> Expr:
    """The int32 at this position of a row of bytes, or of wider integers."""
    together = 8 * np.dtype(codes.dtype).itemsize // bits
    packed = codes[*row, position // together].astype("int32")
    if together == 1:
        return packed
    shift = index_value(position % together * bits).astype("int32")
    return call("shr", packed, shift) & ((1 << bits) - 1)
