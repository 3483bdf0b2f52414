"""Proves that each row of a batch gets the result that it would get alone.

That holds if every op makes row n of its result from row n of its operands, by a formula that mentions
neither n nor the size of the batch.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product

from kiln.compiler.ir import dims, expr
from kiln.compiler.ir.dims import Axis, Dim, Shape, Symbol
from kiln.compiler.ir.expr import Expr, Load, Tensor
from kiln.compiler.ir.program import (
    BlockMatMul,
    Compute,
    Conv,
    ForestVotes,
    Loop,
    MatMul,
    Op,
    Program,
    Scatter,
    StackedMatMul,
    axes_of,
    broadcast_index,
    index_of,
)


def has_independent_rows(program: Program, batch: Symbol) -> bool:
    """The batch must be the first axis of every output, and of every input that has it."""
    proof = _Proof(batch)
    first = _Rows(0, 1, 1)
    proof.rows = {x: first if x.shape[:1] == (batch.dim,) else None for x in program.inputs.values()}
    scaled = (dims.exact_div(each.zero, batch.dim) or each.zero for each in program.requirements)
    return (
        not any(map(proof.varies, scaled))
        and all(map(proof.add, program.ops))
        and all(proof.rows.get(tensor) == first for tensor in program.outputs.values())
    )


@dataclass(frozen=True)
class _Rows:
    """Where a shape has the batch: this axis is [outer, batch, inner], flattened."""

    axis: int
    outer: Dim
    inner: Dim


class _Proof:
    def __init__(self, batch: Symbol) -> None:
        self.batch, self.row = batch, Axis("row", batch.dim)
        self.rows: dict[Tensor, _Rows | None] = {}  # None for a tensor that is the same for every row
        # These do depend on the row's number, but that may cancel in a reader, as when it indexes by them.
        self.inlined: dict[Tensor, Compute] = {}

    def varies(self, dim: Dim) -> bool:
        return not dims.variables(dim).isdisjoint((self.batch, self.row))

    def add(self, op: Op) -> bool:
        if isinstance(op, Loop):
            return self._add_loop(op)
        if isinstance(op, Scatter):
            if op.base is not None and not self.add(Compute(op.output, _whole(op.base))):
                return False
            values = [op.value] if op.count is None else [op.value, op.count]
            return self._writes(op.output, op.shape, op.index, op.steps, values)
        extents, reads = _reads(op)
        if self._writes(op.output, op.output.shape, _index(op.output), extents, reads):
            return True
        if isinstance(op, Compute) and op.reducer is None:
            self.inlined[op.output] = Compute(op.output, self._expanded(op.body))
        return op.output in self.inlined

    def _add_loop(self, op: Loop) -> bool:
        start = dims.unravel(dims.ravel(_index(op.initial), op.initial.shape), op.output.shape)
        return (
            self._writes(op.output, op.initial.shape, start, (op.iterations,), [_whole(op.initial)])
            and all(map(self.add, op.body))
            and all(
                self._writes(op.output, each.source.shape, each.index, (), [_whole(each.source)])
                for each in op.updates
            )
        )

    def _writes(
        self, output: Tensor, loops: Shape, index: Shape, steps: Shape, values: Sequence[Expr]
    ) -> bool:
        """Whether `output[index] = values`, for all of `loops` and `steps`, keeps to one row."""
        if output in self.inlined or any(map(self.varies, steps)):
            return False
        values = [self._expanded(value) for value in (*values, output[index])]
        is_new = output not in self.rows
        layouts = self._layouts(output.shape) if is_new else [self.rows[output]]
        for layout, looped in product(layouts, self._layouts(loops)):
            self.rows[output] = layout
            if bool(layout) == bool(looped) and all(self._keeps_to_row(v, loops, looped) for v in values):
                return True
        if is_new:
            self.rows.pop(output, None)
        return False

    def _layouts(self, shape: Shape) -> Iterator[_Rows | None]:
        axes = [axis for axis, size in enumerate(shape) if self.varies(size)]
        if not axes:
            yield None
        elif len(axes) == 1:
            rest = dims.exact_div(shape[axes[0]], self.batch.dim)
            if rest and not self.varies(rest):
                yield from dict.fromkeys([_Rows(axes[0], 1, rest), _Rows(axes[0], rest, 1)])

    def _expanded(self, value: Expr) -> Expr:
        def read(load: Load) -> Expr:
            return self.inlined[load.tensor].at(load.index) if load.tensor in self.inlined else load

        return expr.rewrite(value, read)

    def _keeps_to_row(self, value: Expr, loops: Shape, looped: _Rows | None) -> bool:
        if looped:
            outer, inner = index_of(axes_of((looped.outer, looped.inner), "part"))
            split = (outer * self.batch.dim + self.row.dim) * looped.inner + inner
            value = expr.substitute(value, {axes_of(loops)[looped.axis]: split})
        return expr.rewrite(expr.fold(value), self._within_row).variables.isdisjoint((self.batch, self.row))

    def _within_row(self, load: Load) -> Expr:
        """The same read, of one row alone. It mentions the batch if it may reach another."""
        if (rows := self.rows.get(load.tensor)) is None:
            return load
        outer, row, inner = dims.unravel(load.index[rows.axis], (rows.outer, self.batch.dim, rows.inner))
        others = (*load.index[: rows.axis], *load.index[rows.axis + 1 :])
        stray = 0 if row == self.row.dim else self.batch.dim
        return Load(load.dtype, load.tensor, (outer, stray, inner, *others))


def _index(tensor: Tensor) -> Shape:
    return index_of(axes_of(tensor.shape))


def _whole(tensor: Tensor) -> Expr:
    return tensor[_index(tensor)]


def _reads(op: Op) -> tuple[Shape, list[Expr]]:
    """What one element of the result is summed over, and all that it reads."""
    if isinstance(op, Compute):
        return op.extents, [op.body]
    shape = op.output.shape
    # For each operand, how many of its last axes an element may read any part of.
    if isinstance(op, MatMul):
        summed = dict(zip(op.inputs, (1, 2, 1, 2), strict=False)) | {op.right: 2}
    elif isinstance(op, ForestVotes):
        summed = {op.examples: 1}
    elif isinstance(op, Conv):
        summed = {op.image: op.image.rank - 1} | {x: x.rank for x in op.inputs[1:]}
    elif isinstance(op, StackedMatMul):
        widths = tuple(x.shape[-1] for x in op.left)
        row, depths = _index(op.output)[:-1], index_of(axes_of(widths, "r"))
        return widths, [op.choices[row], *(x[*row, k] for x, k in zip(op.left, depths, strict=True))]
    else:
        assert isinstance(op, BlockMatMul), "attention is fused later"
        summed = dict.fromkeys(op.left, 1)
    extents: list[Dim] = []
    reads = []
    for x, count in summed.items():
        kept, first = max(x.rank - count, 0), len(extents)
        extents += x.shape[kept:]
        end = len(shape) - count if kept else 0
        lead = broadcast_index(_index(op.output)[:end], x.shape[:kept], shape[:end])
        reads.append(x[*lead, *index_of(axes_of(extents, "r"))[first:]])
    return tuple(extents), reads
