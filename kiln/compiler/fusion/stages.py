"""Stages: loop nests over flat buffers, the form in which ops are fused and scheduled."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

from kiln.compiler import dims
from kiln.compiler.dims import Axis, Dim, Shape, Substitution
from kiln.compiler.fusion.products import Product
from kiln.compiler.program import expr
from kiln.compiler.program.expr import Expr, Load, Tensor
from kiln.compiler.program.ops import Reducer, axes_of

WIDEST_WINDOW = 7

Rewriter = Callable[[Expr], Expr]


@dataclass(frozen=True, eq=False, repr=False)
class Total(Expr):
    """Stands, in a stage's value, for the result of its core."""

    def spell(self) -> str:
        return f"total({self.dtype})"


@dataclass(frozen=True)
class Reduction:
    reducer: Reducer
    extents: Shape
    body: Expr

    @property
    def exprs(self) -> tuple[Expr, ...]:
        return (self.body,)

    def map(self, rewrite: Rewriter) -> Self:
        return replace(self, body=rewrite(self.body))


@dataclass(frozen=True)
class Tile:
    """The block of results that a contraction keeps in registers."""

    rows: int
    vectors: int
    lanes: int

    @property
    def columns(self) -> int:
        return self.vectors * self.lanes


@dataclass(frozen=True)
class Contraction:
    """A sum over taps (r0) and depth (r1), in a stage of shape (outer..., rows, inner..., columns).

    `left` loads consecutive elements along the depth, perhaps under a condition that gives zeros
    instead. `panels` is the first element of the right operand, packed as [panel][tap][depth][column].
    The depth counts steps of the `product`, and `left` is a step's first element.
    """

    extents: tuple[Dim, Dim]
    left: Expr
    panels: Load
    row_axis: int
    tile: Tile
    product: Product = field(default_factory=Product)

    @property
    def exprs(self) -> tuple[Expr, ...]:
        return self.left, self.panels

    def map(self, rewrite: Rewriter) -> Self:
        panels = rewrite(self.panels)
        assert isinstance(panels, Load)
        return replace(self, left=rewrite(self.left), panels=panels)


@dataclass(frozen=True)
class Stage:
    """For each index (i0, i1, ...) of `shape` where no guard is negative: output[offset] = value."""

    output: Tensor
    shape: Shape
    offset: Dim
    value: Expr
    core: Reduction | Contraction | None = None
    guards: Shape = ()
    unrolled: int = 0  # how many axes before the last are written out, so that their values share work
    origins: tuple[str, ...] = field(default=(), repr=False, compare=False)
    site: str = field(default="", repr=False, compare=False)

    @property
    def axes(self) -> tuple[Axis, ...]:
        return axes_of(self.shape)

    @property
    def exprs(self) -> tuple[Expr, ...]:
        return (self.value, *(self.core.exprs if self.core else ()))

    @property
    def loads(self) -> list[Load]:
        return expr.loads(*self.exprs)

    @property
    def extents(self) -> Shape:
        return self.core.extents if self.core else ()

    @property
    def flops(self) -> Dim:
        """The operations of its sums."""
        group = self.core.product.group if isinstance(self.core, Contraction) else 1
        return 2 * group * dims.product((*self.shape, *self.extents)) if self.extents else 0

    @property
    def window(self) -> int:
        """The width of the small window that this stage slides over an image, as pooling does, or 0."""
        if not isinstance(self.core, Reduction) or len(self.shape) < 2 or not self.extents:
            return 0
        width, row, tap = self.extents[-1], self.axes[-2], axes_of(self.extents, "r")[-1]
        if not (isinstance(width, int) and isinstance(row.extent, int) and 1 < width <= WIDEST_WINDOW):
            return 0
        offsets = [load.index[0] for load in expr.loads(self.core.body)]
        slides = any({row, tap} <= dims.variables(offset) for offset in offsets)
        return width if slides and all(dims.stride_of(at, self.axes[-1]) in (0, 1) for at in offsets) else 0

    def all_dims(self) -> Iterator[Dim]:
        yield from (*self.shape, *self.extents, self.offset, *self.guards)
        for node in expr.walk(*self.exprs):
            yield from node.indices

    def map(self, rewrite: Rewriter) -> Stage:
        return replace(self, value=rewrite(self.value), core=self.core and self.core.map(rewrite))

    def substitute(self, values: Substitution) -> Stage:
        return replace(
            self.map(lambda body: expr.substitute(body, values)),
            offset=dims.substitute(self.offset, values),
            guards=tuple(dims.substitute(guard, values) for guard in self.guards),
        )


def operation_count(*roots: Expr) -> int:
    """Roughly the vector instructions that one evaluation takes."""
    calls = (node for node in expr.walk(*roots) if isinstance(node, expr.Call))
    return sum(16 if node.op in expr.FUNCTIONS else 1 for node in calls)


def panel_count(stage: Stage) -> Dim:
    assert isinstance(stage.core, Contraction)
    inner = stage.shape[stage.core.row_axis + 1 : -1]
    return dims.product(inner) * dims.ceil_div(stage.shape[-1], stage.core.tile.columns)


def work(stages: Sequence[Stage]) -> Dim:
    """Roughly the scalar operations that the stages take."""
    total: Dim = 0
    for stage in stages:
        shared = math.prod(dims.interval(size)[1] for size in stage.shape[-1 - stage.unrolled : -1])
        each = dims.product(stage.extents) if stage.core else 0
        if isinstance(stage.core, Reduction):
            each = each * (2 + operation_count(stage.core.body) // shared)
        total = total + dims.product(stage.shape) * (each + 4 + operation_count(stage.value) // shared)
    return total


def reduces_along_memory(core: Reduction, last_output: Axis) -> bool:
    """Whether vectors should lie along the reduction rather than along the results."""
    if not core.extents:
        return False
    offsets = [load.index[0] for load in expr.loads(core.body)]

    def scattered(axis: Axis) -> int:
        return sum(dims.stride_of(offset, axis) not in (0, 1) for offset in offsets)

    last = axes_of(core.extents, "r")[-1]
    is_short = dims.interval(last.extent)[1] < 4
    return last_output.extent == 1 or (not is_short and scattered(last) < scattered(last_output))
