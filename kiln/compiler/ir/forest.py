"""Decision trees as tables, in which every split is one comparison of integers.

A row's features become keys, which are integers in the order of the floats. NaN becomes the lowest key in one
column of keys and the highest in another, so a split sends it either way by its choice of column.
"""

from __future__ import annotations

import enum
from dataclasses import dataclass

import numpy as np

from kiln.compiler.ir.dims import Dim
from kiln.compiler.ir.expr import Call, Expr, Tensor, call, lookup, select

KEY_TYPES = {"float32": "int32", "float64": "int64"}


class SplitField(enum.IntEnum):
    """A split goes on to the link ABOVE if the key in COLUMN exceeds BOUND, and else to BELOW."""

    COLUMN = 0
    BOUND = 1
    BELOW = 2
    ABOVE = 3


class TreeField(enum.IntEnum):
    """A tree has COUNT splits of its own from the link FIRST on, in DEPTH levels. It votes from TARGET on."""

    ROOT = 0
    FIRST = 1
    COUNT = 2
    DEPTH = 3
    TARGET = 4


@dataclass(frozen=True)
class Forest:
    """Its tables are flat constants. A link is an offset from the `origin` of `splits`.

    Leaves lie backwards from there, as splits that lead to themselves. Any other split leads only to later
    ones and to leaves, so every walk ends, whatever the keys.
    """

    splits: Tensor
    origin: int
    trees: Tensor
    votes: Tensor
    width: int  # a leaf's votes, which are for consecutive targets
    features: Tensor  # for each column of keys
    nan_keys: Tensor  # likewise

    def key(self, examples: Tensor, row: Dim, column: Dim) -> Expr:
        x = examples[row, lookup(self.features[column], examples.shape[1])]
        bits = Call(self.splits.dtype, "bits", (x,))
        ordered = select(bits < 0, call("xor", bits, np.iinfo(bits.dtype).max), bits)
        return select(call("isnan", x), self.nan_keys[column], ordered)


def key_range(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The lowest and the highest key that equal each value. They differ for zero, which has two signs."""
    bits = values.view(KEY_TYPES[values.dtype.name])
    keys = np.where(bits < 0, bits ^ np.iinfo(bits.dtype).max, bits)
    return np.where(values == 0, -1, keys), np.where(values == 0, 0, keys)
