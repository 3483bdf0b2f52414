"""RoiAlign: each box is cut into bins, and each bin pools a grid of bilinear samples."""

from __future__ import annotations

import operator
from dataclasses import dataclass
from functools import reduce
from itertools import product

from kiln.compiler.frontend.lower.operation import Operation
from kiln.compiler.frontend.lower.registry import rule
from kiln.compiler.frontend.lower.rules.gathering import fetch
from kiln.compiler.frontend.lower.scalars import at_least, clip, size_as
from kiln.compiler.ir.dims import Dim, Shape
from kiln.compiler.ir.expr import Expr, Tensor, call, lookup, select
from kiln.compiler.ir.program_builder import ProgramBuilder, Unsupported


@dataclass(frozen=True)
class _Neighbour:
    """One of the two pixels that a sample blends along an axis, for each box, bin and sample."""

    pixel: Tensor  # -1 where the sample lies off the image, and counts as 0
    weight: Tensor


@rule(
    "RoiAlign",
    since=10,
    until=21,  # ONNX Runtime has no later version to check against
    dtypes=("float32", "float64"),
    attributes={
        "coordinate_transformation_mode": ("half_pixel", "output_half_pixel"),
        "mode": ("avg", "max"),
    },
)
def roi_align(
    b: ProgramBuilder,
    op: Operation,
    *,
    coordinate_transformation_mode: str = "half_pixel",
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Tensor:
    if sampling_ratio <= 0:
        raise Unsupported("RoiAlign without a sampling_ratio takes a number of samples that depends on data")
    x, boxes, images = op.tensors()
    batch, channels, height, width = x.shape
    count = boxes.shape[0]
    b.require_shape(boxes.shape, (*images.shape, 4), "there must be one box for each batch index")
    b.require_if_empty(batch * height * width, count * channels, "an empty image cannot be sampled")
    half_pixel = op.node.opset >= 16 and coordinate_transformation_mode == "half_pixel"

    def neighbours(side: int, bins: int, size: Dim) -> list[_Neighbour]:
        def coordinate(i: Shape) -> Expr:
            start, end = (
                boxes[i[0], n] * spatial_scale - (0.5 if half_pixel else 0) for n in (side, side + 2)
            )
            step = (end - start if half_pixel else at_least(end - start, 1)) / bins
            within = (size_as(i[2], x.dtype) + 0.5) * step / sampling_ratio
            return start + size_as(i[1], x.dtype) * step + within

        return _neighbours(b, b.compute((count, bins, sampling_ratio), coordinate), size)

    corners = list(product(neighbours(1, output_height, height), neighbours(0, output_width, width)))

    def term(i: Shape, r: Shape, row: _Neighbour, column: _Neighbour) -> Expr:
        down, across = (i[0], i[2], r[0]), (i[0], i[3], r[1])
        top, left = row.pixel[down], column.pixel[across]
        index = (0, i[1], lookup(call("max", top, 0), height), lookup(call("max", left, 0), width))
        value = fetch(x, index, {0: images[i[0]]}, wraps=False)
        return select((top < 0) | (left < 0), 0, row.weight[down] * column.weight[across] * value)

    def sample(i: Shape, r: Shape) -> Expr:
        # ORT's "max" takes the largest weighted corner, and does not interpolate.
        combine = operator.add if mode == "avg" else lambda p, q: call("max", p, q)
        return reduce(combine, (term(i, r, *corner) for corner in corners))

    shape, grid = (count, channels, output_height, output_width), (sampling_ratio, sampling_ratio)
    if mode == "max":
        return b.reduce("max", shape, grid, sample)
    return b.map(lambda total: total / sampling_ratio**2, b.reduce("add", shape, grid, sample))


def _neighbours(b: ProgramBuilder, coordinates: Tensor, size: Dim) -> list[_Neighbour]:
    """A sample up to one pixel off the image moves to its edge."""
    last = size_as(size - 1, coordinates.dtype)

    def neighbour(offset: int) -> _Neighbour:
        def pixel(at: Expr) -> Expr:
            nearest = call("min", call("floor", clip(at, 0, last)) + offset, last)
            return select((at >= -1) & (at <= last + 1), nearest, -1).astype("int64")

        def weight(at: Expr) -> Expr:
            fraction = clip(at, 0, last) - call("floor", clip(at, 0, last))
            return fraction if offset else 1 - fraction

        return _Neighbour(b.map(pixel, coordinates), b.map(weight, coordinates))

    return [neighbour(0), neighbour(1)]
