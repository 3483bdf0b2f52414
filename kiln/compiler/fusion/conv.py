"""Stages for convolution, channels last: an implicit matmul over the window's taps, or a depthwise sum."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from kiln.compiler import dims
from kiln.compiler.dims import Dim, Shape
from kiln.compiler.fusion.buffers import Array, Buffers
from kiln.compiler.fusion.layout import channels_last
from kiln.compiler.fusion.matmul import choose_tile, constant_panels, pack_right, packed_size
from kiln.compiler.fusion.products import Product, product_for
from kiln.compiler.fusion.stages import Contraction, Reduction, Stage, Total
from kiln.compiler.fusion.windows import is_depthwise, pixel_reader
from kiln.compiler.fusion.winograd import choose_tile_side, winograd_stages
from kiln.compiler.program import expr
from kiln.compiler.program.expr import Expr, Load
from kiln.compiler.program.ops import Conv, axes_of, index_of

# With fewer channels than this, finding a tap's address costs as much as its arithmetic.
FEWEST_CHANNELS_IN_A_TAP = 16


def conv_stages(op: Conv, buffers: Buffers) -> list[Stage]:
    buffers.place(op.output, channels_last(op.output.rank))
    product = product_for(op.image.dtype, buffers.tuning.machine, op.precision)
    if product.left == "float32" and is_depthwise(op):
        return _depthwise(op, buffers)
    side = choose_tile_side(op, product, buffers.tuning)
    return winograd_stages(op, product, buffers, side) if side else _implicit_matmul(op, product, buffers)


def _positions(op: Conv, place: Sequence[Dim], tap: Sequence[Dim]) -> list[Dim]:
    geometry = zip(place, op.strides, tap, op.dilations, strict=True)
    return [p * stride + t * gap for p, stride, t, gap in geometry]


def _implicit_matmul(op: Conv, product: Product, buffers: Buffers) -> list[Stage]:
    filters, channels, *window = op.weights.shape
    columns = filters // op.groups
    grid = (op.output.shape[0], *op.output.shape[2:])
    shape = (dims.product(grid), op.groups, columns)
    # In a padded copy, a row of the window is one run of memory, and so one longer tap.
    merge_row = (
        op.groups == 1
        and op.dilations[-1] == 1
        and window[-1] != 1
        and buffers.tuning.expect(channels // product.group) < FEWEST_CHANNELS_IN_A_TAP
    )
    stages, pixel = pixel_reader(op, buffers, padded=merge_row)
    tap_shape = (*window[:-1], 1) if merge_row else tuple(window)
    extents = dims.product(tap_shape), channels // product.group * (window[-1] if merge_row else 1)

    row, group, column = index_of(axes_of(shape))
    tap, k = index_of(axes_of(extents, "r"))
    sample, *place = dims.unravel(row, grid)
    left = pixel(
        sample, _positions(op, place, dims.unravel(tap, tap_shape)), group * channels + k * product.group
    )

    tile = choose_tile(shape[0], columns, product, buffers.tuning)
    depth = dims.product(extents)
    weights = op.weights.data
    if weights is None:

        def weight(index: Shape) -> Expr:
            *taps, channel = dims.unravel(index[1], (*window, channels))
            return op.weights[(index[0] * columns + index[2], channel, *taps)]

        stages.append(pack_right(buffers, (op.groups, depth * product.group, columns), tile, product, weight))
        packed = stages[-1].output
    else:

        def as_matrices(data: Array) -> Array:
            return np.moveaxis(data, 1, -1).reshape(op.groups, len(data) // op.groups, -1).swapaxes(1, 2)

        size = op.groups * packed_size(depth, columns, tile)
        packed = constant_panels(buffers, weights, ("filters", op.groups), size, tile, product, as_matrices)
    panels = Load(packed.dtype, packed, (group * packed_size(depth, columns, tile),))
    output, offset = buffers.locate(op.output, (sample, group * columns + column, *place))
    core = Contraction(extents, left, panels, 0, tile, product)
    return [*stages, Stage(output, shape, offset, Total(product.total), core)]


def _depthwise(op: Conv, buffers: Buffers) -> list[Stage]:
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


def _where_inside(pixel: Expr, use: Callable[[Expr], Expr]) -> Expr:
    """Keeps the padding's conditions outermost, where they skip a whole tap."""
    if isinstance(pixel, expr.When):
        return pixel.rebuild([_where_inside(pixel.then, use), pixel.otherwise], pixel.indices)
    return use(pixel)
