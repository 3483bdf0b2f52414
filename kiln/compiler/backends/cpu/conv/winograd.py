"""Stages for 3x3 convolution by Winograd's minimal filtering (Lavin and Gray, 2015).

F(m, 3) makes an m x m tile of results from (m + 2)^2 products instead of 9 m^2, at the price of larger
weights and of two transforms. A NaN or an infinity in the image spreads over the tiles that hold it.
On int16, F(2, 3) is exact: with its filter transform doubled, it gives four times the sums.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from kiln.compiler.backends.cpu.machine import machine_of
from kiln.compiler.backends.cpu.matmul.products import Product
from kiln.compiler.fusion.buffers import Array, Buffers, fill_stage
from kiln.compiler.fusion.contractions.windows import pixel_reader
from kiln.compiler.fusion.tuning import Tuning
from kiln.compiler.ir import dims, expr
from kiln.compiler.ir.dims import Dim, Shape
from kiln.compiler.ir.expr import Expr, Load, Total, fma
from kiln.compiler.ir.program import Conv, axes_of, index_of
from kiln.compiler.ir.stages import Contraction, Reduction, Stage

Transform = Callable[[Sequence[Expr]], Sequence[Expr]]

# What one core draws from main memory, where the weights of any large network lie.
BYTES_PER_CYCLE = 4
# For one vector of one element of a transformed tile, with its trip through the cache.
TRANSFORM_CYCLES = 5


def _image_2(d: Sequence[Expr]) -> Sequence[Expr]:
    return d[0] - d[2], d[1] + d[2], d[2] - d[1], d[1] - d[3]


def _result_2(p: Sequence[Expr]) -> Sequence[Expr]:
    return p[0] + p[1] + p[2], p[1] - p[2] - p[3]


def _image_4(d: Sequence[Expr]) -> Sequence[Expr]:
    even, odd = fma(d[2], -4.0, d[4]), fma(d[1], -4.0, d[3])
    upper, lower = d[4] - d[2], d[3] - d[1]
    first, last = fma(d[0] - d[2], 4.0, upper), fma(lower, -4.0, d[5] - d[3])
    return first, even + odd, even - odd, fma(lower, 2.0, upper), fma(lower, -2.0, upper), last


def _result_4(p: Sequence[Expr]) -> Sequence[Expr]:
    near_sum, near_gap, far_sum, far_gap = p[1] + p[2], p[1] - p[2], p[3] + p[4], p[3] - p[4]
    middle = fma(far_gap, 2.0, near_gap), fma(far_sum, 4.0, near_sum)
    return p[0] + near_sum + far_sum, *middle, fma(far_gap, 8.0, near_gap) + p[5]


_FILTER_2 = np.array([[2, 0, 0], [1, 1, 1], [1, -1, 1], [0, 0, 2]]) / 2
_FILTER_4 = np.array([[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]) / 24
_TRANSFORMS = {2: (_image_2, _FILTER_2, _result_2), 4: (_image_4, _FILTER_4, _result_4)}


def choose_tile_side(op: Conv, product: Product, tuning: Tuning) -> int | None:
    """The m that is expected to be fastest; None for direct convolution."""
    filters, channels, *window = op.weights.shape
    fits = window == [3, 3] and op.strides == op.dilations == (1, 1) and op.groups == 1
    if not fits or op.weights.data is None or "winograd" in tuning.disabled_passes:
        return None
    is_integer = product.left == "int16"
    if not (_fits_int32(op.weights.data) if is_integer else product.left == "float32" and not op.exact):
        return None
    samples, _, height, width = map(tuning.expect, op.output.shape)
    lanes, pairs = machine_of(tuning).lanes, tuning.expect(filters * channels)
    if min(map(tuning.expect, (filters, channels))) < 2 * lanes:
        return None

    def cycles(side: int | None) -> float:
        tiles = samples * -(-height // (side or 1)) * -(-width // (side or 1))
        products = (side + 2) ** 2 if side else 9
        itemsize = 4 if side == 4 else np.dtype(product.right).itemsize
        multiplying = max(max(tiles, 4) * pairs / (2 * lanes), itemsize * pairs / BYTES_PER_CYCLE)
        transforming = tiles * tuning.expect(filters + channels) / lanes * TRANSFORM_CYCLES if side else 0
        return products * (multiplying + transforming)

    ranked = sorted((None, 2) if is_integer else (None, 2, 4), key=cycles)
    return ranked[tuning.variant.algorithm % len(ranked)]


def _fits_int32(weights: Array) -> bool:
    """Whether four times any sum does. What the products add up to on the way may wrap."""
    return bool(4 * 255 * abs(weights).reshape(len(weights), -1).sum(1, np.int64).max() < 2**31)


def pick(options: Sequence[Expr], position: Dim) -> Expr:
    """The position is that of an unrolled axis, so the choice is made at compile time."""
    rest = pick(options[1:], position - 1) if len(options) > 1 else options[0]
    return expr.if_less(position, 1, options[0], rest)


def _both_ways(transform: Transform, side: int, at: Callable[[int, int], Expr], y: Dim, x: Dim) -> Expr:
    """Element (y, x) of the transformed tile."""
    columns = [transform([at(row, column) for row in range(side)]) for column in range(side)]
    return pick([pick(transform(row), x) for row in zip(*columns, strict=True)], y)


def winograd_stages(op: Conv, buffers: Buffers, m: int) -> list[Stage]:
    image_transform, filter_transform, result_transform = _TRANSFORMS[m]
    samples, filters, height, width = op.output.shape
    channels, side = op.image.shape[1], m + 2
    grid = (samples, dims.ceil_div(height, m), dims.ceil_div(width, m))
    tiles = dims.product(grid)
    stages, pixel = pixel_reader(op, buffers)
    dtype, total = op.image.dtype, op.output.dtype
    is_integer = total == "int32"

    def transformed(index: Shape) -> Expr:
        sample, top, left = dims.unravel(index[0], grid)
        return _both_ways(
            image_transform,
            side,
            lambda y, x: pixel(sample, (top * m + y, left * m + x), index[3]),
            *index[1:3],
        )

    spread = fill_stage((tiles, side, side, channels), transformed, unrolled=2)

    weights = op.weights.data
    assert weights is not None

    def as_matrices() -> Array:
        taps = np.asarray(weights, np.float64).reshape(*weights.shape[:2], 9).transpose(2, 1, 0)
        both_ways = np.kron(filter_transform, filter_transform)
        return np.tensordot(4 * both_ways if is_integer else both_ways, taps, 1)

    matrices = buffers.constant(weights, ("winograd", m), weights.size // 9 * side**2, as_matrices, dtype)
    products = fill_stage((tiles, side**2, filters), lambda _: Total(total))
    row, point, column = index_of(products.axes)
    k = index_of(axes_of((1, channels), "r"))[1]
    left = Load(dtype, spread.output, ((row * side**2 + point) * channels + k,))
    right = Load(dtype, matrices, (dims.ravel((point, k, column), (side**2, channels, filters)),))
    # F(4, 3) magnifies the rounding of its weights many times, which only float32 can afford.
    core = Contraction((1, channels), left, right, 0, op.precision if m == 2 else "float32")

    shape = (tiles, m, m, filters)
    row, y, x, column = index_of(axes_of(shape))
    sample, down, across = dims.unravel(row, grid)

    def product_at(a: int, b: int) -> Expr:
        offset = dims.ravel((row, a, b, column), (tiles, side, side, filters))
        return Load(total, products.output, (offset,))

    value = _both_ways(result_transform, side, product_at, y, x)
    value = expr.call("shr", value, 2) if is_integer else value
    place = down * m + y, across * m + x
    output, offset = buffers.locate(op.output, (sample, column, *place))
    guards = tuple(size - 1 - at for size, at in zip((height, width), place, strict=True) if size % m != 0)
    gathered = Stage(output, shape, offset, Total(total), Reduction("add", (), value), guards, unrolled=2)
    return [*stages, spread, replace(products, core=core), gathered]
