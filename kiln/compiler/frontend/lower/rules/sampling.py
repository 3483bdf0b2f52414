"""Sampling an image at computed coordinates, which run from -1 to 1 along each axis."""

from __future__ import annotations

import operator
from dataclasses import dataclass
from functools import reduce
from itertools import product

from kiln.compiler.frontend.lower.operation import Operation
from kiln.compiler.frontend.lower.registry import rule
from kiln.compiler.frontend.lower.rules.resizing import cubic_weight
from kiln.compiler.frontend.lower.scalars import clip, size_as
from kiln.compiler.ir import dims
from kiln.compiler.ir.dims import Dim, Shape
from kiln.compiler.ir.expr import FLOATS, Expr, Tensor, call, const, if_less, lookup, select
from kiln.compiler.ir.program_builder import ProgramBuilder, Unsupported

_TAPS = {"nearest": (0,), "linear": (0, 1), "cubic": (-1, 0, 1, 2)}


@rule("AffineGrid", dtypes=FLOATS)
def affine_grid(b: ProgramBuilder, op: Operation, *, align_corners: int = 0) -> Tensor:
    theta = op.tensor(0)
    batch, _, *spatial = op.sizes(1)
    rank = len(spatial)
    b.require_shape(theta.shape, (batch, rank, rank + 1), "there must be one matrix for each image")

    def coordinate(position: Dim, size: Dim) -> Expr:
        if align_corners:  # ORT puts a lone pixel at 1.
            return if_less(
                1, size, size_as(2 * position, theta.dtype) / size_as(size - 1, theta.dtype) - 1, 1
            )
        return size_as(2 * position + 1, theta.dtype) / size_as(size, theta.dtype) - 1

    def element(i: Shape) -> Expr:
        terms = (theta[i[0], i[-1], n] * coordinate(i[rank - n], spatial[-1 - n]) for n in range(rank))
        return reduce(operator.add, terms) + theta[i[0], i[-1], rank]

    return b.compute((batch, *spatial, rank), element)


@dataclass(frozen=True)
class _Tap:
    """One of the pixels that a sample blends, along one axis."""

    pixel: Tensor  # -1 where it lies in zero padding
    weight: Tensor


@rule(
    "GridSample",
    dtypes=FLOATS,
    attributes={"mode": (*_TAPS, "bilinear", "bicubic"), "padding_mode": ("zeros", "border", "reflection")},
)
def grid_sample(
    b: ProgramBuilder,
    op: Operation,
    *,
    mode: str = "linear",
    padding_mode: str = "zeros",
    align_corners: int = 0,
) -> Tensor:
    image, grid = op.tensors()
    batch, channels, *spatial = image.shape
    points = grid.shape[:-1]
    if len(spatial) not in (2, 3) or grid.dtype != image.dtype:
        raise Unsupported("it needs a 2-D or 3-D image, and a grid of the same type")
    b.require_shape(grid.shape, (batch, *points[1:], len(spatial)), "the grid must fit the image")
    b.require_if_empty(dims.product(spatial), channels * grid.size, "an empty image cannot be sampled")

    def taps(axis: int) -> list[_Tap]:
        size = size_as(spatial[axis], image.dtype)
        given = b.compute(points, lambda i: grid[*i, len(spatial) - 1 - axis])
        at = b.map(lambda element: _in_pixels(element, size, bool(align_corners)), given)
        return [
            _tap(b, at, offset, size, mode.removeprefix("bi"), padding_mode, bool(align_corners))
            for offset in _TAPS[mode.removeprefix("bi")]
        ]

    corners = list(product(*map(taps, range(len(spatial)))))

    def share(i: Shape, corner: tuple[_Tap, ...]) -> Expr:
        point = (i[0], *i[2:])
        pixels = [tap.pixel[point] for tap in corner]
        index = [lookup(call("max", pixel, 0), size) for pixel, size in zip(pixels, spatial, strict=True)]
        value = image[*i[:2], *index]
        if padding_mode == "zeros":
            value = select(reduce(operator.or_, (pixel < 0 for pixel in pixels)), 0, value)
        return reduce(operator.mul, (tap.weight[point] for tap in corner), value)

    shape = (batch, channels, *points[1:])
    return b.compute(shape, lambda i: reduce(operator.add, (share(i, corner) for corner in corners)))


def _in_pixels(coordinate: Expr, size: Expr, aligned: bool) -> Expr:
    """ORT moves a NaN, or a coordinate too large for an index, to the image's first edge."""
    at = (coordinate + 1) / 2 * (size - 1) if aligned else ((coordinate + 1) * size - 1) / 2
    return select(call("abs", at) <= 2.0**62, at, 0 if aligned else -0.5)


def _tap(
    b: ProgramBuilder, at: Tensor, offset: int, size: Expr, mode: str, padding: str, aligned: bool
) -> _Tap:
    def pixel(coordinate: Expr) -> Expr:
        position = call("round" if mode == "nearest" else "floor", coordinate) + offset
        if padding == "zeros":
            return select((position >= 0) & (position < size), position, -1).astype("int64")
        if padding == "reflection":
            period = 2 * (size - 1 if aligned else size)
            folded = call("rem", call("abs", position if aligned else position + 0.5), period)
            position = call("min", folded, period - folded) - (0 if aligned else 0.5)
        return select(position > 0, clip(position, 0, size - 1), 0).astype("int64")

    def weight(coordinate: Expr) -> Expr:
        if mode == "nearest":
            return const(1, at.dtype)
        fraction = coordinate - call("floor", coordinate)
        if mode == "linear":
            return fraction if offset else 1 - fraction
        return cubic_weight(call("abs", fraction - offset), offset, -0.75)

    return _Tap(b.map(pixel, at), b.map(weight, at))
