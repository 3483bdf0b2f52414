"""Ops that read at positions given by data. A position out of bounds fails the call."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from kiln.compiler.frontend.lower.operation import Operation, axis_in
from kiln.compiler.frontend.lower.registry import rule
from kiln.compiler.ir.dims import Dim, Shape
from kiln.compiler.ir.expr import Const, Expr, Tensor, equal, index_value, lookup, select
from kiln.compiler.ir.program_builder import ProgramBuilder, Unsupported, replaced


@rule("Gather", widens=False)
def gather(b: ProgramBuilder, op: Operation, *, axis: int = 0) -> Tensor:
    x, indices = op.tensors()
    axis = axis_in(axis, x.rank)
    end = axis + indices.rank
    require_filled(b, x.shape[axis : axis + 1], indices)
    return b.compute(
        (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]),
        lambda i: fetch(x, (*i[:axis], 0, *i[end:]), {axis: indices[i[axis:end]]}),
    )


@rule("GatherElements", widens=False)
def gather_elements(b: ProgramBuilder, op: Operation, *, axis: int = 0) -> Tensor:
    x, indices = op.tensors()
    axis = axis_in(axis, x.rank)
    require_filled(b, x.shape[axis : axis + 1], indices)
    for other, (count, size) in enumerate(zip(indices.shape, x.shape, strict=True)):
        if other != axis:
            b.require_at_most(count, size, "the indices must not be larger than the data on other axes")
    return b.compute(indices.shape, lambda i: fetch(x, i, {axis: indices[i]}))


@rule("GatherND", widens=False)
def gather_nd(b: ProgramBuilder, op: Operation, *, batch_dims: int = 0) -> Tensor:
    x, indices = op.tensors()
    *lead, depth = indices.shape
    if not isinstance(depth, int):
        raise Unsupported("the length of its index tuples is not fixed")
    b.require_shape(lead[:batch_dims], x.shape[:batch_dims], "the batch axes must be equal")
    require_filled(b, x.shape[batch_dims : batch_dims + depth], indices)

    def element(i: Shape) -> Expr:
        positions = {batch_dims + n: indices[*i[: len(lead)], n] for n in range(depth)}
        return fetch(x, (*i[:batch_dims], *[0] * depth, *i[len(lead) :]), positions)

    return b.compute((*lead, *x.shape[batch_dims + depth :]), element)


@rule("ReverseSequence", widens=False)
def reverse_sequence(b: ProgramBuilder, op: Operation, *, batch_axis: int = 1, time_axis: int = 0) -> Tensor:
    x, lengths = op.tensors()
    b.require_shape(lengths.shape, (x.shape[batch_axis],), "there must be one length for each sequence")

    def element(i: Shape) -> Expr:
        step, steps = index_value(i[time_axis]), x.shape[time_axis]
        length = index_value(lookup(lengths[i[batch_axis]], steps + 1))
        return x[replaced(i, time_axis, lookup(select(step < length, length - 1 - step, step), steps))]

    return b.compute(x.shape, element)


def require_filled(b: ProgramBuilder, sizes: Sequence[Dim], indices: Tensor) -> None:
    for size in sizes:
        b.require_if_empty(size, indices.size, "an index into an empty axis is out of bounds")


def fetch(x: Tensor, index: Shape, positions: Mapping[int, Expr], wraps: bool = True) -> Expr:
    """x[index], but at `positions` on those axes; a negative one counts from the end if `wraps`."""
    locate = position_in if wraps else lookup
    found = {axis: locate(value.astype("int64"), x.shape[axis]) for axis, value in positions.items()}
    element = x[[found.get(axis, position) for axis, position in enumerate(index)]]
    for axis, position in found.items():
        if x.shape[axis] == 1 and position != 0:
            # A load ignores its index on such an axis, so the bounds check has to be reached another way.
            element = select(equal(index_value(position), 0), element, 0)
    return element


def position_in(value: Expr, size: Dim) -> Dim:
    if isinstance(value, Const):
        return lookup(index_value(int(value.value) + (size if value.value < 0 else 0)), size)
    return lookup(select(value < 0, value + index_value(size), value), size)
