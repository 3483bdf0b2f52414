"""Attention's two products for a panel that is nearly empty, as in decoding.

They are reductions with vectors along the depth and along the values, so no lane is idle.
"""

from __future__ import annotations

from dataclasses import dataclass

from kiln.compiler.backends.cpu.attention.tiling import AttentionKernel
from kiln.compiler.backends.tir.builder import Span
from kiln.compiler.backends.tir.results import Point
from kiln.compiler.ir import expr
from kiln.compiler.ir.dims import Dim, Shape
from kiln.compiler.ir.expr import Expr, Load, Tensor, Total
from kiln.compiler.ir.program import axes_of, index_of
from kiln.compiler.ir.stages import Reduction, Stage


@dataclass(frozen=True)
class FewQueries:
    """For one block of keys. `scores` and `sums` are the task's panels."""

    kernel: AttentionKernel
    outer: Point
    queries: Span
    keys: Span
    scores: Tensor
    sums: Tensor

    def scores_stage(self) -> Stage:
        core, shape = self.kernel.core, (self.queries.count, self.keys.count)
        (row, key), (step,) = _indices(shape, core.extents[1])
        term = self._at(core.query * core.key.astype("float32"), row, key, step, 0)
        total = Reduction("add", core.extents[1:], term)
        return Stage(self.scores, shape, key * self.kernel.panel_width + row, Total("float32"), total)

    def sums_stage(self) -> Stage:
        width, shape = self.kernel.panel_width, (self.queries.count, self.kernel.stage.shape[-1])
        (row, column), (key,) = _indices(shape, self.keys.count)
        weight = Load("float32", self.scores, (key * width + row,))
        term = weight * self._at(self.kernel.core.value.astype("float32"), row, key, 0, column)
        offset = column * width + row
        value = Load("float32", self.sums, (offset,)) + Total("float32")
        return Stage(self.sums, shape, offset, value, Reduction("add", (self.keys.count,), term))

    def _at(self, body: Expr, row: Dim, key: Dim, step: Dim, column: Dim) -> Expr:
        axes = (*self.kernel.stage.axes[-2:], *axes_of(self.kernel.core.extents, "r"))
        place = (self.queries.start + row, column, self.keys.start + key, step)
        return expr.substitute(body, self.outer | dict(zip(axes, place, strict=True)))


def _indices(shape: Shape, extent: Dim) -> tuple[Shape, Shape]:
    return index_of(axes_of(shape)), index_of(axes_of([extent], "r"))
