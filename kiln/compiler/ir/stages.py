"""Stages: loop nests over flat buffers, the form in which ops are fused and scheduled."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import ClassVar, Self

from kiln.compiler.ir import dims, expr
from kiln.compiler.ir.dims import Axis, Dim, Shape, Substitution
from kiln.compiler.ir.expr import Expr, Load, Tensor
from kiln.compiler.ir.forest import TreeField
from kiln.compiler.ir.program import Reducer, axes_of

WIDEST_WINDOW = 7
WORK_OF_A_TREE = 64  # for one row: about eight steps of eight operations

Rewriter = Callable[[Expr], Expr]


@dataclass(frozen=True)
class Reduction:
    family: ClassVar[str] = "reduce"

    reducer: Reducer
    extents: Shape
    body: Expr

    @property
    def exprs(self) -> tuple[Expr, ...]:
        return (self.body,)

    def map(self, rewrite: Rewriter) -> Self:
        return replace(self, body=rewrite(self.body))


@dataclass(frozen=True)
class InOrder:
    """Stores the stage's value at each r... in turn. That and the offset vary with r, and may read the
    output."""

    family: ClassVar[str] = "scan"

    extents: Shape
    count: Expr | None = None  # as in `Scatter`

    @property
    def exprs(self) -> tuple[Expr, ...]:
        return () if self.count is None else (self.count,)

    def is_uniform_along(self, axis: Axis) -> bool:
        """Whether neighbours take the same steps, and so can be lanes."""
        return self.count is None or axis not in self.count.variables

    def map(self, rewrite: Rewriter) -> Self:
        return self if self.count is None else replace(self, count=rewrite(self.count))


@dataclass(frozen=True)
class Contraction:
    """left * right, summed over taps (r0) and depth (r1), in a stage of (outer..., rows, inner..., columns).

    `left` does not vary with the column. It loads consecutive elements along the depth, perhaps under a
    condition that gives zeros instead. `right` does not vary with the row. Integers give int32 sums;
    floats may be rounded to `precision`. A backend subclasses this with its instruction, tile and packing.
    """

    family: ClassVar[str] = "matmul"

    extents: tuple[Dim, Dim]
    left: Expr
    right: Expr
    row_axis: int
    precision: str

    @property
    def dtype(self) -> str:
        """That of the sums."""
        return "int32" if self.left.dtype in expr.INTEGERS else "float32"

    @property
    def step(self) -> int:
        """The products for each index of the depth: a backend may count it in dot products."""
        return 1

    @property
    def exprs(self) -> tuple[Expr, ...]:
        return self.left, self.right

    def map(self, rewrite: Rewriter) -> Self:
        return replace(self, left=rewrite(self.left), right=rewrite(self.right))


@dataclass(frozen=True)
class AttentionCore:
    """`ops.Attention` over keys (r0) and depth (r1), in a stage of (outer..., queries, value width).

    `query` is in (outer, row, r1), `key` in (outer, r0, r1) and `value` in (outer, r0, column). Each has a
    stride of 1 along the last of these, and on a CPU a fixed stride along the one before. They may be
    float16. `score` is in (outer, row, r0), with `Total` for the dot product, and `sink` in (outer, row).
    """

    family: ClassVar[str] = "attention"

    extents: tuple[Dim, Dim]
    query: Load
    key: Load
    value: Load
    score: Expr
    hidden: float | None
    zeroes_nan: bool
    precision: str
    sink: Expr | None

    @property
    def exprs(self) -> tuple[Expr, ...]:
        return self.query, self.key, self.value, self.score, *(() if self.sink is None else (self.sink,))

    def map(self, rewrite: Rewriter) -> Self:
        query, key, value, score, *sink = map(rewrite, self.exprs)
        assert isinstance(query, Load) and isinstance(key, Load) and isinstance(value, Load)
        return replace(self, query=query, key=key, value=value, score=score, sink=next(iter(sink), None))

    def divisor(self, total: Expr, peak: Expr, row: Substitution) -> Expr:
        """Of a row's sums, from the `total` of its keys' weights relative to their `peak`."""
        return (
            total if self.sink is None else total + expr.call("exp", expr.substitute(self.sink, row) - peak)
        )


@dataclass(frozen=True)
class Bundles:
    """The rows of a contraction that each choose one of `matrices` right operands, in bundles that agree.

    Bundle n has the rows at the places from `start(n)` to `start(n + 1)`. Sorted rows make a bundle for each
    matrix. Otherwise each row is one.
    """

    matrices: int
    rows: Dim
    starts: Expr  # in the first of `axes`
    order: Expr  # in the second

    @staticmethod
    def axes(matrices: int, rows: Dim) -> tuple[Axis, ...]:
        return axes_of((matrices + rows + 1, rows), "bundled")

    @property
    def are_single_rows(self) -> bool:
        return isinstance(self.starts, expr.Index)

    @property
    def count(self) -> Dim:
        return self.rows if self.are_single_rows else self.matrices

    def start(self, bundle: Dim) -> Dim:
        value = expr.substitute(self.starts, {self.axes(self.matrices, self.rows)[0]: bundle})
        return bundle if self.are_single_rows else expr.lookup(value, self.rows + 1)

    def row(self, place: Dim) -> Dim:
        value = expr.substitute(self.order, {self.axes(self.matrices, self.rows)[1]: place})
        return place if self.are_single_rows else expr.lookup(value, self.rows)

    def map(self, rewrite: Rewriter) -> Self:
        return replace(self, starts=rewrite(self.starts), order=rewrite(self.order))


@dataclass(frozen=True)
class ForestWalk:
    """`ForestVotes`, in a stage of (rows, targets). `key` is in the row and the column of keys (r0).

    The loads are of the origin of the forest's splits, and of the start of its other tables.
    """

    family: ClassVar[str] = "trees"

    extents: Shape
    key: Expr
    splits: Load
    trees: Load
    votes: Load
    width: int
    reducer: Reducer

    @property
    def tree_count(self) -> int:
        return dims.evaluate(self.trees.tensor.size, {}) // len(TreeField)

    @property
    def exprs(self) -> tuple[Expr, ...]:
        return self.key, self.splits, self.trees, self.votes

    def map(self, rewrite: Rewriter) -> Self:
        key, splits, trees, votes = map(rewrite, self.exprs)
        assert isinstance(splits, Load) and isinstance(trees, Load) and isinstance(votes, Load)
        return replace(self, key=key, splits=splits, trees=trees, votes=votes)


@dataclass(frozen=True)
class Stage:
    """For each index (i0, i1, ...) of `shape` where no guard is negative: output[offset] = value."""

    output: Tensor
    shape: Shape
    offset: Dim
    value: Expr
    core: Reduction | InOrder | Contraction | AttentionCore | ForestWalk | None = None
    guards: Shape = ()
    unrolled: int = 0  # how many axes before the last are written out, so that their values share work
    bundles: Bundles | None = None
    origins: tuple[str, ...] = field(default=(), repr=False, compare=False)
    site: str = field(default="", repr=False, compare=False)

    @property
    def axes(self) -> tuple[Axis, ...]:
        return axes_of(self.shape)

    @property
    def exprs(self) -> tuple[Expr, ...]:
        bundles = (self.bundles.starts, self.bundles.order) if self.bundles else ()
        return (self.value, *(self.core.exprs if self.core else ()), *self._looked_up_offset, *bundles)

    @property
    def _looked_up_offset(self) -> tuple[Expr, ...]:
        return (expr.index_value(self.offset),) if expr.looks_up(self.offset) else ()

    @cached_property
    def loads(self) -> list[Load]:
        return expr.loads(*self.exprs)

    @property
    def extents(self) -> Shape:
        return self.core.extents if self.core else ()

    @property
    def flops(self) -> Dim:
        """The operations of its sums."""
        if isinstance(self.core, InOrder | ForestWalk):
            return 0
        if isinstance(self.core, AttentionCore):
            keys, depth = self.extents
            return 2 * dims.product(self.shape[:-1]) * keys * (depth + self.shape[-1])
        step = self.core.step if isinstance(self.core, Contraction) else 1
        return 2 * step * dims.product((*self.shape, *self.extents)) if self.extents else 0

    @property
    def window(self) -> int:
        """The width of the small window that this stage slides over an image, as pooling does, or 0."""
        if not isinstance(self.core, Reduction) or len(self.shape) < 2 or not self.extents:
            return 0
        width, row, tap = self.extents[-1], self.axes[-2], axes_of(self.extents, "r")[-1]
        # A lone row of any length has to be divided among threads.
        has_whole_rows = isinstance(row.extent, int) or (len(self.extents) > 1 and len(self.shape) > 2)
        if not (isinstance(width, int) and has_whole_rows and 1 < width <= WIDEST_WINDOW):
            return 0
        offsets = [load.index[0] for load in expr.loads(self.core.body)]
        slides = any({row, tap} <= dims.variables(offset) for offset in offsets)
        return width if slides and all(_suits_vectors(at, self.axes[-1]) for at in offsets) else 0

    def all_dims(self) -> Iterator[Dim]:
        yield from (*self.shape, *self.extents, self.offset, *self.guards)
        for node in expr.walk(*self.exprs):
            yield from node.indices

    def map(self, rewrite: Rewriter) -> Stage:
        offset = self.offset
        for place in map(rewrite, self._looked_up_offset):
            offset = expr.as_dim(place)
        core, bundles = self.core and self.core.map(rewrite), self.bundles and self.bundles.map(rewrite)
        return replace(self, offset=offset, value=rewrite(self.value), core=core, bundles=bundles)

    def substitute(self, values: Substitution) -> Stage:
        return replace(
            self.map(lambda body: expr.substitute(body, values)),
            offset=dims.substitute(self.offset, values),
            guards=tuple(dims.substitute(guard, values) for guard in self.guards),
        )


def _suits_vectors(offset: Dim, channel: Axis) -> bool:
    """Whether neighbouring channels read neighbouring elements, or all those of a group the same one."""
    quotients = (atom for atom in dims.atoms_in(offset) if isinstance(atom, dims.Binary) and atom.op == "div")
    group = next((atom.right for atom in quotients if atom.left == channel.dim), None)
    if group is None:
        return dims.stride_of(offset, channel) in (0, 1)
    member = Axis("member", group)
    return member not in dims.variables(dims.substitute(offset, {channel: member.dim}))


def operation_count(*roots: Expr) -> int:
    """Roughly the vector instructions that one evaluation takes."""
    calls = (node for node in expr.walk(*roots) if isinstance(node, expr.Call))
    return sum(16 if node.op in expr.FUNCTIONS else 1 for node in calls)


def work(stages: Sequence[Stage]) -> Dim:
    """Roughly the scalar operations that the stages take."""
    total: Dim = 0
    for stage in stages:
        shared = math.prod(dims.interval(size)[1] for size in stage.shape[-1 - stage.unrolled : -1])
        each = dims.product(stage.extents) if stage.core else 0
        if isinstance(stage.core, Reduction):
            each = each * (2 + operation_count(stage.core.body) // shared)
        elif isinstance(stage.core, InOrder):
            each = each * (4 + operation_count(*stage.exprs))
        elif isinstance(stage.core, AttentionCore):
            (keys, depth), softmax = stage.extents, operation_count(expr.call("exp", stage.core.score))
            each, total = keys, total + dims.product(stage.shape[:-1]) * keys * (depth + softmax)
        elif isinstance(stage.core, ForestWalk):
            each, total = 0, total + stage.shape[0] * stage.core.tree_count * WORK_OF_A_TREE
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
