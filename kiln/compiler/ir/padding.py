"""Which tokens of a padded batch are computed."""

from __future__ import annotations

from dataclasses import dataclass

from kiln.compiler.ir import dims
from kiln.compiler.ir.dims import Counted, Dim


@dataclass(frozen=True)
class Padding:
    """The input `mask` has a value for each of `length` positions in each of `rows`.

    A row keeps the tokens that are not `pad`. It keeps them all if it has none, if its `anchor` is `pad`, or
    if a value is neither `pad` nor `live`. runtime/core/padding.c counts by the same rule.
    """

    mask: str
    rows: Dim
    length: Dim
    pad: float
    live: float | None  # None where any other value is live, as among ids
    anchor: Dim | None = None  # a position that is read whatever the mask says, as a classifier's first is

    @property
    def kept(self) -> Counted:
        """The tokens of all rows."""
        return _counted("kept", self.rows * self.length)

    @property
    def longest(self) -> Counted:
        """The most that one row keeps."""
        return _counted("longest", self.length)


def _counted(name: str, most: Dim) -> Counted:
    return Counted(name, 1, min(max(dims.interval(most)[1], 1), dims.LARGEST_SIZE), most=most)
