"""Ops whose values follow from the position of each element."""

from __future__ import annotations

from typing import Any

import numpy as np

from kiln.compiler.frontend.lower.operation import Operation, axis_in
from kiln.compiler.frontend.lower.registry import ANY_VALUE, NUMBERS, rule
from kiln.compiler.frontend.lower.scalars import size_as
from kiln.compiler.ir.dims import Shape
from kiln.compiler.ir.expr import FLOATS, Expr, Tensor, const, equal, index_value, select
from kiln.compiler.ir.program_builder import ProgramBuilder


@rule("ConstantOfShape")
def constant_of_shape(
    b: ProgramBuilder, op: Operation, *, value: np.ndarray[Any, Any] | None = None
) -> Tensor:
    return b.compute(op.sizes(0), lambda _: const(0 if value is None else value.item(), op.dtype))


@rule("Range", dtypes=NUMBERS, attributes={"stash_type": (1,)})
def arithmetic_range(b: ProgramBuilder, op: Operation) -> Tensor:
    if op.dtype in FLOATS:
        first, stride = (b.reshape(op.tensor(position), ())[()] for position in (0, 2))
        return b.compute(op.shape, lambda i: first + size_as(i[0], first.dtype) * stride)
    (start,), (step,) = op.sizes(0), op.sizes(2)
    return b.compute(op.shape, lambda i: size_as(start + i[0] * step, op.dtype))


@rule("EyeLike", attributes={"dtype": ANY_VALUE})
def eye_like(b: ProgramBuilder, op: Operation, *, k: int = 0) -> Tensor:
    return b.compute(op.shape, lambda i: equal(index_value(i[1] - i[0]), k).astype(op.dtype))


@rule("OneHot", since=9, dtypes=NUMBERS, widens=False)
def one_hot(b: ProgramBuilder, op: Operation, *, axis: int = -1) -> Tensor:
    indices, values = op.tensor(0), b.reshape(op.tensor(2), (2,))
    axis = axis_in(axis, len(op.shape))
    depth = op.shape[axis]
    b.require_at_most(1, depth, "the depth must be positive")

    def element(i: Shape) -> Expr:
        index = indices[i[:axis] + i[axis + 1 :]].astype("int64")
        index = select(index < 0, index + index_value(depth), index)
        return select(equal(index, index_value(i[axis])), values[1], values[0])

    return b.compute(op.shape, element)


@rule("Trilu", widens=False)
def triangle(b: ProgramBuilder, op: Operation, *, upper: int = 1) -> Tensor:
    x = op.tensor(0)
    k = b.reshape(op.tensor(1), ())[()] if op.has(1) else index_value(0)

    def element(i: Shape) -> Expr:
        diagonal = index_value(i[-1] - i[-2])
        return select(diagonal >= k if upper else diagonal <= k, x[i], 0)

    return b.compute(x.shape, element)
