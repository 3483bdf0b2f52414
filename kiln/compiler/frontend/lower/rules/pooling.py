"""Pooling: a reduction over a window that slides across the spatial axes."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from kiln.compiler.frontend.graph.geometry import window
from kiln.compiler.frontend.lower.operation import Operation
from kiln.compiler.frontend.lower.registry import ANY_VALUE, rule
from kiln.compiler.frontend.lower.rules.convolution import WINDOW_ATTRIBUTES
from kiln.compiler.frontend.lower.rules.reductions import mean_along, nan_as_loser
from kiln.compiler.frontend.lower.scalars import finite_range, size_as
from kiln.compiler.ir import dims
from kiln.compiler.ir.dims import Dim, Shape
from kiln.compiler.ir.expr import (
    FLOATS,
    Expr,
    Operand,
    Tensor,
    call,
    equal,
    if_inside,
    if_less,
    index_value,
    select,
)
from kiln.compiler.ir.program import Reducer
from kiln.compiler.ir.program_builder import ProgramBuilder, Unsupported

_ATTRIBUTES = {**WINDOW_ATTRIBUTES, "ceil_mode": ANY_VALUE}


class _Pool:
    """The window of one pooling node."""

    def __init__(self, b: ProgramBuilder, op: Operation, image: Tensor) -> None:
        self.b, self.image, self.shape = b, image, op.shape
        self.kernel: Sequence[int] = op.node.attributes["kernel_shape"]
        self.window = window(op.node, self.image.shape[2:], tuple(self.kernel))
        _require_pixels(b, self.image)
        skips = any(stride > size for stride, size in zip(self.window.strides, self.kernel, strict=True))
        if skips and op.node.attributes.get("auto_pad", "").startswith("SAME"):
            raise Unsupported("ORT departs from the standard where SAME padding has a stride over the kernel")

    def start(self, i: Shape, axis: int) -> Dim:
        return i[2 + axis] * self.window.strides[axis] - self.window.pads_before[axis]

    def reduce(self, reducer: Reducer, element: Callable[[Shape, Shape], Expr], padding: Operand) -> Tensor:
        """Reduces `element(output index, image index)` over each window."""

        def tap(i: Shape, r: Shape) -> Expr:
            pixel = [self.start(i, axis) + n * self.window.dilations[axis] for axis, n in enumerate(r)]
            return if_inside(pixel, self.image.shape[2:], element(i, (*i[:2], *pixel)), padding)

        return self.b.reduce(reducer, self.shape, self.kernel, tap)

    def count(self, i: Shape, with_padding: bool = False) -> Dim:
        """How many of a window's taps lie in the image, or in the padded image."""
        total: Dim = 1
        for axis, dilation in enumerate(self.window.dilations):
            low = -self.window.pads_before[axis] if with_padding else 0
            high = self.image.shape[2 + axis] + (self.window.pads_after[axis] if with_padding else 0)
            first, end = (dims.ceil_div(edge - self.start(i, axis), dilation) for edge in (low, high))
            total *= dims.minimum(end, self.kernel[axis]) - dims.maximum(first, 0)
        return total


@rule("MaxPool", dtypes=(*FLOATS, "int8", "uint8"), attributes=_ATTRIBUTES)
def max_pool(b: ProgramBuilder, op: Operation, *, storage_order: int = 0) -> list[Tensor]:
    pool = _Pool(b, op, op.tensor(0))
    x = pool.image
    lowest, _ = finite_range(op.dtype)
    padding = -math.inf if x.dtype in FLOATS else lowest
    largest = pool.reduce("max", lambda _, j: nan_as_loser(x[j], "max") if op.wants(1) else x[j], padding)
    if any(dilation > 1 for dilation in pool.window.dilations):
        # A dilated window can miss the image altogether, and then ORT gives the lowest finite value.
        if op.wants(1):
            raise Unsupported("the indices of a dilated MaxPool are not implemented")
        return [b.compute(op.shape, lambda i: if_less(0, pool.count(i), largest[i], lowest.astype(x.dtype)))]
    if not op.wants(1):
        is_scanned = storage_order or len(op.node.outputs) > 1
        return [largest if is_scanned else _at_least_lowest(b, largest)]
    spatial = x.shape[2:]
    area = dims.product(spatial)

    def corner(i: Shape) -> Expr:
        return x[*i[:2], *(dims.clamp(pool.start(i, axis), 0, size - 1) for axis, size in enumerate(spatial))]

    def starts_with_nan(i: Shape) -> Expr:
        """ORT scans the window when it wants indices, so a NaN wins only by coming first."""
        return ~equal(corner(i), corner(i))

    def candidate(i: Shape, j: Shape) -> Expr:
        wins = equal(x[j], largest[i]) | starts_with_nan(i)
        return select(wins, index_value(dims.ravel(j[2:], spatial)), index_value(area))

    first = pool.reduce("min", candidate, index_value(area))

    def position(i: Shape) -> Expr:
        offset = _column_major(first[i], spatial) if storage_order else first[i]
        return index_value(dims.ravel(i[:2], x.shape[:2]) * area) + offset

    values = b.compute(op.shape, lambda i: select(starts_with_nan(i), corner(i), largest[i]))
    return [values, b.compute(op.shape, position)]


def _at_least_lowest(b: ProgramBuilder, largest: Tensor) -> Tensor:
    """ORT's float32 kernels start from the lowest finite value, which a window masked with -inf keeps."""
    if largest.dtype != "float32":
        return largest
    lowest, _ = finite_range(largest.dtype)
    return b.map(lambda x: select(x < lowest, lowest, x), largest)


def _column_major(offset: Expr, shape: Shape) -> Expr:
    result = index_value(0)
    for size in map(index_value, reversed(shape)):
        result, offset = result * size + call("rem", offset, size), offset / size
    return result


@rule("AveragePool", dtypes=FLOATS, attributes=_ATTRIBUTES)
def average_pool(b: ProgramBuilder, op: Operation, *, count_include_pad: int = 0) -> Tensor:
    return window_means(b, op, op.tensor(0), with_padding=bool(count_include_pad))


def window_means(b: ProgramBuilder, op: Operation, image: Tensor, *, with_padding: bool) -> Tensor:
    pool = _Pool(b, op, image)
    total = pool.reduce("add", lambda _, j: image[j], 0)

    # Without ceil_mode, only a window that is larger than the padded image overhangs it. Before opset 19,
    # ORT counts that part too.
    is_older = op.node.op_type == "AveragePool" and op.node.opset < 19
    counts_all = with_padding and is_older and not op.node.attributes.get("ceil_mode")

    def average(i: Shape) -> Expr:
        count = math.prod(pool.kernel) if counts_all else pool.count(i, with_padding)
        return total[i] / size_as(dims.maximum(count, 1), total.dtype)

    return b.compute(op.shape, average)


@rule("LpPool", since=2, dtypes=FLOATS, attributes=_ATTRIBUTES)
def lp_pool(b: ProgramBuilder, op: Operation, *, p: int = 2) -> Tensor:
    pool = _Pool(b, op, op.tensor(0))
    return _root(b, pool.reduce("add", lambda _, j: _magnitude(pool.image[j], p), 0), p)


@rule("GlobalAveragePool", dtypes=FLOATS)
def global_average_pool(b: ProgramBuilder, op: Operation) -> Tensor:
    x = op.tensor(0)
    return mean_along(b, x.shape, _spatial_axes(b, x), x.__getitem__)


@rule("GlobalMaxPool", dtypes=FLOATS)
def global_max_pool(b: ProgramBuilder, op: Operation) -> Tensor:
    x = op.tensor(0)
    return _at_least_lowest(b, b.reduce_axes("max", x.shape, _spatial_axes(b, x), x.__getitem__))


@rule("GlobalLpPool", since=2, dtypes=FLOATS)
def global_lp_pool(b: ProgramBuilder, op: Operation, *, p: int = 2) -> Tensor:
    x = op.tensor(0)
    return _root(b, b.reduce_axes("add", x.shape, _spatial_axes(b, x), lambda i: _magnitude(x[i], p)), p)


def _spatial_axes(b: ProgramBuilder, x: Tensor) -> range:
    _require_pixels(b, x)
    return range(2, x.rank)


def _require_pixels(b: ProgramBuilder, x: Tensor) -> None:
    b.require_if_empty(dims.product(x.shape[1:]), x.shape[0], "only the batch may be empty")


def _magnitude(x: Expr, p: int) -> Expr:
    return x * x if p == 2 else call("abs", x) if p == 1 else call("pow", call("abs", x), p)


def _root(b: ProgramBuilder, total: Tensor, p: int) -> Tensor:
    if p == 1:
        return total
    return b.map(lambda x: call("sqrt", x) if p == 2 else call("pow", x, 1 / p), total)
