"""Stages for convolution, channels last: an implicit matmul over the window's taps, or reductions."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from kiln.compiler.fusion.buffers import Array, Buffers
from kiln.compiler.fusion.contractions.windows import pixel_reader
from kiln.compiler.ir import dims, expr
from kiln.compiler.ir.dims import Dim
from kiln.compiler.ir.expr import Expr, Load, Total
from kiln.compiler.ir.program import Conv, axes_of, index_of
from kiln.compiler.ir.stages import Contraction, Reduction, Stage


def _positions(op: Conv, place: Sequence[Dim], tap: Sequence[Dim]) -> list[Dim]:
    geometry = zip(place, op.strides, tap, op.dilations, strict=True)
    return [p * stride + t * gap for p, stride, t, gap in geometry]


def has_dense_rows(op: Conv) -> bool:
    """Whether a row of the window is one run of memory in a padded copy, and so can be one longer tap."""
    return op.groups == 1 and op.dilations[-1] == 1 and op.weights.shape[-1] != 1


def implicit_gemm_stages(op: Conv, buffers: Buffers, *, merge_row: bool) -> list[Stage]:
    filters, channels, *window = op.weights.shape
    columns = filters // op.groups
    grid = (op.output.shape[0], *op.output.shape[2:])
    shape = (dims.product(grid), op.groups, columns)
    stages, pixel = pixel_reader(op, buffers, padded=merge_row)
    tap_shape = (*window[:-1], 1) if merge_row else tuple(window)
    extents = dims.product(tap_shape), channels * (window[-1] if merge_row else 1)

    row, group, column = index_of(axes_of(shape))
    tap, k = index_of(axes_of(extents, "r"))
    sample, *place = dims.unravel(row, grid)
    left = pixel(sample, _positions(op, place, dims.unravel(tap, tap_shape)), group * channels + k)

    weights = op.weights.data
    if weights is None:
        *taps, channel = dims.unravel(dims.ravel((tap, k), extents), (*window, channels))
        right = buffers.flatten(op.weights[(group * columns + column, channel, *taps)])
    else:

        def as_matrices() -> Array:
            return (
                np.moveaxis(weights, 1, -1).reshape(op.groups, len(weights) // op.groups, -1).swapaxes(1, 2)
            )

        matrices = buffers.constant(
            weights, ("filters", op.groups), weights.size, as_matrices, op.weights.dtype
        )
        at = dims.ravel((group, tap, k, column), (op.groups, *extents, columns))
        right = Load(matrices.dtype, matrices, (at,))
    output, offset = buffers.locate(op.output, (sample, group * columns + column, *place))
    core = Contraction(extents, left, right, 0, op.precision)
    return [*stages, Stage(output, shape, offset, Total(core.dtype), core)]


def depthwise_stages(op: Conv, buffers: Buffers) -> list[Stage]:
    window = op.weights.shape[2:]
    shape = (op.output.shape[0], *op.output.shape[2:], op.groups)
    sample, *place, channel = index = index_of(axes_of(shape))
    tap = index_of(axes_of(window, "r"))
    stages, pixel = pixel_reader(op, buffers)
    weights = op.weights.data
    if weights is None:
        weight = buffers.flatten(op.weights[(channel, 0, *tap)])
    else:
        packed = buffers.constant(weights, "taps", weights.size, lambda: np.moveaxis(weights, 0, -1))
        weight = Load("float32", packed, (dims.ravel((*tap, channel), (*window, op.groups)),))
    product = _where_inside(pixel(sample, _positions(op, place, tap), channel), lambda value: value * weight)
    output, _ = buffers.locate(op.output, (sample, channel, *place))
    return [
        *stages,
        Stage(output, shape, dims.ravel(index, shape), Total("float32"), Reduction("add", window, product)),
    ]


def narrow_group_stages(op: Conv, buffers: Buffers) -> list[Stage]:
    """As depthwise, with a sum over a group's few channels, for constant weights."""
    filters, channels, *rows, width = op.weights.shape
    shape, extents = (op.output.shape[0], *op.output.shape[2:], filters), (*rows, channels, width)
    sample, *place, column = index = index_of(axes_of(shape))
    *tap, channel, across = step = index_of(axes_of(extents, "r"))
    stages, pixel = pixel_reader(op, buffers)
    weights = op.weights.data
    assert weights is not None
    packed = buffers.constant(
        weights, "filters last", weights.size, lambda: np.moveaxis(weights, (0, 1), (-1, -3))
    )
    weight = Load("float32", packed, (dims.ravel((*step, column), (*extents, filters)),))
    first = column // (filters // op.groups) * channels
    value = pixel(sample, _positions(op, place, (*tap, across)), first + channel)
    output, _ = buffers.locate(op.output, (sample, column, *place))
    total = Reduction("add", extents, _where_inside(value, lambda x: x * weight))
    return [*stages, Stage(output, shape, dims.ravel(index, shape), Total("float32"), total)]


def dot_product_stages(op: Conv, buffers: Buffers) -> list[Stage]:
    """Each result is a sum of its own over the taps and channels, for constant weights."""
    filters, channels, *window = op.weights.shape
    shape, extents = (op.output.shape[0], *op.output.shape[2:], filters), (*window, channels)
    sample, *place, column = index = index_of(axes_of(shape))
    *tap, channel = step = index_of(axes_of(extents, "r"))
    stages, pixel = pixel_reader(op, buffers)
    weights = op.weights.data
    assert weights is not None
    packed = buffers.constant(weights, "channels last", weights.size, lambda: np.moveaxis(weights, 1, -1))
    weight = Load("float32", packed, (dims.ravel((column, *step), (filters, *extents)),))
    first = column // (filters // op.groups) * channels
    term = _where_inside(pixel(sample, _positions(op, place, tap), first + channel), lambda x: x * weight)
    output, _ = buffers.locate(op.output, (sample, column, *place))
    total = Reduction("add", extents, term)
    return [*stages, Stage(output, shape, dims.ravel(index, shape), Total("float32"), total)]


def _where_inside(pixel: Expr, use: Callable[[Expr], Expr]) -> Expr:
    """Keeps the padding's conditions outermost, where they skip a whole tap."""
    if isinstance(pixel, expr.When):
        return pixel.rebuild([_where_inside(pixel.then, use), pixel.otherwise], pixel.indices)
    return use(pixel)
