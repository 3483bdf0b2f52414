"""Ops that write at positions given by data. Where a position repeats, the updates apply in order."""

from __future__ import annotations

import numpy as np

from kiln.compiler.frontend.lower.operation import Operation, axis_in
from kiln.compiler.frontend.lower.registry import rule
from kiln.compiler.frontend.lower.rules.gathering import position_in, require_filled
from kiln.compiler.ir.dims import Shape
from kiln.compiler.ir.expr import Expr, Tensor, select
from kiln.compiler.ir.program_builder import ProgramBuilder, Unsupported, replaced

_REDUCTIONS = {"reduction": ("none", "add", "mul", "min", "max")}


@rule("Scatter", until=10, widens=False)
@rule("ScatterElements", attributes=_REDUCTIONS, widens=False)
def scatter_elements(b: ProgramBuilder, op: Operation, *, axis: int = 0, reduction: str = "none") -> Tensor:
    x, indices, updates = op.tensors()
    axis = axis_in(axis, x.rank)
    b.require_shape(updates.shape, indices.shape, "there must be one update for each index")
    b.require(indices.rank - x.rank, "the indices must have the data's rank")
    require_filled(b, x.shape[axis : axis + 1], indices)
    for other, (count, size) in enumerate(zip(indices.shape, x.shape, strict=True)):
        if other != axis:
            b.require_at_most(count, size, "the indices must not be larger than the data on other axes")
    output = Tensor(x.shape, x.dtype)

    def write(i: Shape, r: Shape) -> tuple[Shape, Expr]:
        source = (*i[:axis], *r, *i[axis:])
        target = replaced(source, axis, position_in(indices[source].astype("int64"), x.shape[axis]))
        return target, _combine(reduction, output[target], updates[source])

    others = (*indices.shape[:axis], *indices.shape[axis + 1 :])
    return b.scatter_in_order(output, x, others, indices.shape[axis : axis + 1], write)


@rule("ScatterND", attributes=_REDUCTIONS, widens=False)
def scatter_nd(b: ProgramBuilder, op: Operation, *, reduction: str = "none") -> Tensor:
    x, indices, updates = op.tensors()
    *lead, depth = indices.shape
    if not isinstance(depth, int):
        raise Unsupported("the length of its index tuples is not fixed")
    b.require_at_most(depth, x.rank, "an index must not have more axes than the data")
    b.require_shape(updates.shape, (*lead, *x.shape[depth:]), "there must be one update for each index")
    require_filled(b, x.shape[:depth], indices)
    output = Tensor(x.shape, x.dtype)

    def write(i: Shape, r: Shape) -> tuple[Shape, Expr]:
        nth, inner = (*r, *i)[: len(lead)], (*r, *i)[len(lead) :]
        target = (*(position_in(indices[*nth, n].astype("int64"), x.shape[n]) for n in range(depth)), *inner)
        return target, _combine(reduction, output[target], updates[*nth, *inner])

    if reduction == "none" and _are_distinct(indices):
        return b.scatter(x, updates.shape, lambda i: write(i, ()))
    return b.scatter_in_order(output, x, x.shape[depth:], lead, write)


def _are_distinct(indices: Tensor) -> bool:
    if indices.data is None or indices.data.size == 0 or indices.data.min() < 0:
        return False
    tuples = indices.data.reshape(-1, indices.data.shape[-1])
    return len(np.unique(tuples, axis=0)) == len(tuples)


def _combine(reduction: str, old: Expr, new: Expr) -> Expr:
    if reduction == "none":
        return new
    if old.dtype == "float16":
        return _combine(reduction, old.astype("float32"), new.astype("float32")).astype("float16")
    if old.dtype == "bool":
        return old | new if reduction in ("add", "max") else old & new
    if reduction in ("add", "mul"):
        return old + new if reduction == "add" else old * new
    return select(old < new if reduction == "min" else old > new, old, new)
