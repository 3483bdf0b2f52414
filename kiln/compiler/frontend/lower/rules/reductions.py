"""Reductions along axes. Running sums and products are taken in ORT's order."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

from kiln.compiler.frontend.lower.operation import Operation, axes_in, axis_in
from kiln.compiler.frontend.lower.registry import ANY_VALUE, NUMBERS, rule
from kiln.compiler.frontend.lower.rules.arithmetic import absolute
from kiln.compiler.frontend.lower.scalars import is_finite, size_as, truncated_into
from kiln.compiler.ir import dims
from kiln.compiler.ir.dims import Dim, Shape
from kiln.compiler.ir.expr import (
    DTYPES,
    FLOATS,
    INTEGERS,
    Expr,
    Tensor,
    call,
    equal,
    if_less,
    index_value,
    select,
)
from kiln.compiler.ir.program import Reducer, neutral
from kiln.compiler.ir.program_builder import ProgramBuilder

Reduction: TypeAlias = Callable[[ProgramBuilder, Tensor, Sequence[int]], Tensor]
_REDUCERS: dict[str, Reducer] = {"CumSum": "add", "CumProd": "mul"}


def reduction(op_type: str, dtypes: Sequence[str] = NUMBERS) -> Callable[[Reduction], Reduction]:
    """Registers `function(builder, x, axes)`, which keeps the reduced axes with size 1."""

    def register(function: Reduction) -> Reduction:
        @rule(op_type, dtypes=dtypes, attributes={"keepdims": ANY_VALUE})
        def lower(
            b: ProgramBuilder, op: Operation, *, axes: Sequence[int] = (), noop_with_empty_axes: int = 0
        ) -> Tensor:
            x = op.tensor(0)
            axes = op.integers(1) if op.has(1) else axes
            if not axes and not noop_with_empty_axes:
                axes = range(x.rank)
            along = sorted(set(axes_in(axes, x.rank)))
            if (
                x.dtype in INTEGERS
                and (along or not noop_with_empty_axes)
                and op_type not in ("ReduceMax", "ReduceMin")
            ):
                # ORT adds and multiplies integers in double precision, and saturates the result.
                result = function(b, b.cast(x, "float64"), along)
                result = b.map(functools.partial(truncated_into, dtype=x.dtype), result)
            elif op_type == "ReduceMean" and _is_subtracted(op):
                result = centre_along(b, x, along)
            else:
                result = function(b, x, along)
            return b.reshape(result, op.shape)

        return function

    return register


def _is_subtracted(op: Operation) -> bool:
    """Whether the result is taken from the input, as in a normalisation that is spelled out."""
    (result,) = op.node.outputs
    readers = op.graph.readers[result] if result else ()
    return any(reader.op_type == "Sub" and reader.inputs == (op.value(0), result) for reader in readers)


def centre_along(b: ProgramBuilder, x: Tensor, axes: Sequence[int]) -> Tensor:
    """The mean, as a distance from a typical element. That of a constant row is then exact, where a
    normalisation would blow its rounding up. Its error is small beside the row's spread, though not always
    beside itself."""
    typical = _typical_along(b, x, axes)
    distance = mean_along(b, x.shape, axes, lambda i: x[i] - typical[i])
    return b.compute(distance.shape, lambda i: typical[i] + distance[i])


def _typical_along(b: ProgramBuilder, x: Tensor, axes: Sequence[int]) -> Tensor:
    """The median of three elements, as distances from an outlier would lose their last bits.

    They lie well inside the row, since its ends are often special.
    """
    count = dims.product(x.shape[axis] for axis in axes)

    def at_quarter(i: Shape, quarter: int) -> Expr:
        return x[[x.shape[axis] * quarter // 4 if axis in axes else i[axis] for axis in range(x.rank)]]

    def median(i: Shape) -> Expr:
        p, q, r = (at_quarter(i, quarter) for quarter in (1, 2, 3))
        middle = call("max", call("min", p, q), call("min", call("max", p, q), r))
        return if_less(0, count, select(is_finite(middle), middle, 0), 0)

    return b.compute([1 if axis in axes else size for axis, size in enumerate(x.shape)], median)


def mean_along(
    b: ProgramBuilder, shape: Shape, axes: Sequence[int], element: Callable[[Shape], Expr]
) -> Tensor:
    """The mean of nothing is 0."""
    total = b.reduce_axes("add", shape, axes, element)
    count = dims.maximum(dims.product(shape[axis] for axis in axes), 1)
    return b.map(lambda x: x / size_as(count, x.dtype), total)


@reduction("ReduceSum")
def reduce_sum(b: ProgramBuilder, x: Tensor, axes: Sequence[int]) -> Tensor:
    return b.reduce_axes("add", x.shape, axes, x.__getitem__)


@reduction("ReduceProd")
def reduce_product(b: ProgramBuilder, x: Tensor, axes: Sequence[int]) -> Tensor:
    return b.reduce_axes("mul", x.shape, axes, x.__getitem__)


@reduction("ReduceMean")
def reduce_mean(b: ProgramBuilder, x: Tensor, axes: Sequence[int]) -> Tensor:
    return mean_along(b, x.shape, axes, x.__getitem__)


@reduction("ReduceMax", DTYPES)
def reduce_max(b: ProgramBuilder, x: Tensor, axes: Sequence[int]) -> Tensor:
    return _extreme(b, "max", x, axes)


@reduction("ReduceMin", DTYPES)
def reduce_min(b: ProgramBuilder, x: Tensor, axes: Sequence[int]) -> Tensor:
    return _extreme(b, "min", x, axes)


def _extreme(b: ProgramBuilder, reducer: Reducer, x: Tensor, axes: Sequence[int]) -> Tensor:
    """As a scan that compares with the best so far finds it: a NaN wins only by coming first."""
    numbers = b.cast(x, "uint8") if x.dtype == "bool" else x
    best = b.reduce_axes(reducer, x.shape, axes, lambda i: nan_as_loser(numbers[i], reducer))
    count = dims.product(x.shape[axis] for axis in axes)
    if x.dtype not in FLOATS:
        return b.cast(best, x.dtype)
    return b.compute(
        best.shape, lambda i: if_less(0, count, select(call("isnan", x[i]), x[i], best[i]), best[i])
    )


def nan_as_loser(x: Expr, reducer: Reducer) -> Expr:
    if x.dtype not in FLOATS:
        return x
    return select(call("isnan", x), -math.inf if reducer == "max" else math.inf, x)


@reduction("ReduceSumSquare")
def reduce_sum_square(b: ProgramBuilder, x: Tensor, axes: Sequence[int]) -> Tensor:
    return b.reduce_axes("add", x.shape, axes, lambda i: x[i] * x[i])


@reduction("ReduceL1")
def reduce_l1(b: ProgramBuilder, x: Tensor, axes: Sequence[int]) -> Tensor:
    return b.reduce_axes("add", x.shape, axes, lambda i: absolute(x[i]))


@reduction("ReduceL2", FLOATS)
def reduce_l2(b: ProgramBuilder, x: Tensor, axes: Sequence[int]) -> Tensor:
    return b.map(functools.partial(call, "sqrt"), reduce_sum_square(b, x, axes))


@reduction("ReduceLogSum", FLOATS)
def reduce_log_sum(b: ProgramBuilder, x: Tensor, axes: Sequence[int]) -> Tensor:
    return b.map(functools.partial(call, "log"), reduce_sum(b, x, axes))


@reduction("ReduceLogSumExp", FLOATS)
def reduce_log_sum_exp(b: ProgramBuilder, x: Tensor, axes: Sequence[int]) -> Tensor:
    shift = b.map(
        lambda peak: select(is_finite(peak), peak, 0), b.reduce_axes("max", x.shape, axes, x.__getitem__)
    )
    total = b.reduce_axes("add", x.shape, axes, lambda i: call("exp", x[i] - shift[i]))
    return b.compute(total.shape, lambda i: call("log", total[i]) + shift[i])


@rule("ArgMax", "ArgMin", dtypes=NUMBERS, attributes={"keepdims": ANY_VALUE})
def arg_extreme(b: ProgramBuilder, op: Operation, *, axis: int = 0, select_last_index: int = 0) -> Tensor:
    x = op.tensor(0)
    reducer: Reducer = "max" if op.node.op_type == "ArgMax" else "min"
    axis = axis_in(axis, x.rank)
    b.require_if_empty(x.shape[axis], dims.product(op.shape), "the axis must not be empty")
    found = position_of_extreme(b, reducer, x, axis, last=bool(select_last_index))
    return b.reshape(found, op.shape)


def position_of_extreme(
    b: ProgramBuilder, reducer: Reducer, x: Tensor, axis: int, *, last: bool = False
) -> Tensor:
    """As a scan that compares with the best so far finds it: a NaN wins only by coming first."""
    best = b.reduce_axes(reducer, x.shape, [axis], lambda i: nan_as_loser(x[i], reducer))
    miss = index_value(0 if last else x.shape[axis])
    found = b.reduce_axes(
        "max" if last else "min",
        x.shape,
        [axis],
        lambda i: select(equal(x[i], best[i]), index_value(i[axis]), miss),
    )
    if x.dtype not in FLOATS:
        return found
    return b.compute(
        found.shape, lambda i: if_less(0, x.shape[axis], select(call("isnan", x[i]), 0, found[i]), 0)
    )


@rule("CumSum", since=11, dtypes=NUMBERS)
@rule("CumProd", since=26, dtypes=NUMBERS)
def accumulate(b: ProgramBuilder, op: Operation, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
    x, reducer = op.tensor(0), _REDUCERS[op.node.op_type]
    axis = axis_in(op.integers(1)[0], x.rank)
    length, totals = x.shape[axis], Tensor(x.shape, x.dtype)

    def write(i: Shape, r: Shape) -> tuple[Shape, Expr]:
        def at(step: Dim) -> Shape:
            return (*i[:axis], length - 1 - step if reverse else step, *i[axis:])

        here, before = at(r[0]), at(r[0] - 1)
        first = neutral(reducer, x.dtype) if exclusive else x[here]
        return here, if_less(0, r[0], call(reducer, totals[before], x[before if exclusive else here]), first)

    return b.scatter_in_order(totals, None, (*x.shape[:axis], *x.shape[axis + 1 :]), (length,), write)
