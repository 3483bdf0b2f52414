"""RoiAlign: each box is cut into bins, and each bin pools a grid of bilinear samples."""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import reduce
from itertools import product
from typing import TypeAlias

from kiln.compiler.frontend.lower.operation import Operation
from kiln.compiler.frontend.lower.registry import rule
from kiln.compiler.frontend.lower.rules.gathering import fetch
from kiln.compiler.frontend.lower.scalars import at_least, clip, size_as
from kiln.compiler.ir.dims import Dim, Shape
from kiln.compiler.ir.expr import Expr, Operand, Tensor, call, if_less, index_value, lookup, select
from kiln.compiler.ir.program_builder import ProgramBuilder

# In one bin of a box, where their number follows its size. A larger box fails the call.
MOST_SAMPLES = 1 << 22


# One of the two pixels that a sample blends along an axis, and its weight. It is -1 off the image.
Neighbour: TypeAlias = tuple[Expr, Expr]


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
    x, boxes, images = op.tensors()
    batch, channels, height, width = x.shape
    count = boxes.shape[0]
    b.require_shape(boxes.shape, (*images.shape, 4), "there must be one box for each batch index")
    b.require_if_empty(batch * height * width, count * channels, "an empty image cannot be sampled")
    half_pixel = op.node.opset >= 16 and coordinate_transformation_mode == "half_pixel"

    bins, sizes = (output_height, output_width), (height, width)

    def span(box: Dim, axis: int) -> tuple[Expr, Expr]:
        """Where the box starts, and the size of its bins."""
        start, end = (boxes[box, n - axis] * spatial_scale - (0.5 if half_pixel else 0) for n in (1, 3))
        return start, (end - start if half_pixel else at_least(end - start, 1)) / bins[axis]

    def coordinate(box: Dim, axis: int, nth_bin: Dim, nth: Expr, samples: Operand) -> Expr:
        start, step = span(box, axis)
        return start + size_as(nth_bin, x.dtype) * step + (nth.astype(x.dtype) + 0.5) * step / samples

    # ORT's "max" takes the largest weighted corner, and does not interpolate.
    combine = operator.add if mode == "avg" else lambda p, q: call("max", p, q)

    def sample(
        image: Tensor, box: Dim, channel: Dim, rows: list[Neighbour], columns: list[Neighbour]
    ) -> Expr:
        def term(row: Neighbour, column: Neighbour) -> Expr:
            top, left = row[0], column[0]
            index = (0, channel, lookup(call("max", top, 0), height), lookup(call("max", left, 0), width))
            value = fetch(image, index, {0: images[box]}, wraps=False)
            return select((top < 0) | (left < 0), 0, row[1] * column[1] * value)

        return reduce(combine, (term(*corner) for corner in product(rows, columns)))

    def with_a_fixed_grid() -> Tensor:
        def along(axis: int) -> Callable[[Shape], list[Neighbour]]:
            at = b.compute(
                (count, bins[axis], sampling_ratio),
                lambda i: coordinate(i[0], axis, i[1], index_value(i[2]), sampling_ratio),
            )

            def stored(side: int, part: int) -> Tensor:
                return b.map(lambda each: _neighbours(each, sizes[axis])[side][part], at)

            tables = [(stored(side, 0), stored(side, 1)) for side in range(2)]
            return lambda i: [(pixel[i], weight[i]) for pixel, weight in tables]

        rows, columns = along(0), along(1)
        pooled = b.reduce(
            "add" if mode == "avg" else "max",
            (count, channels, *bins),
            (sampling_ratio, sampling_ratio),
            lambda i, r: sample(x, i[0], i[1], rows((i[0], i[2], r[0])), columns((i[0], i[3], r[1]))),
        )
        return b.map(lambda total: total / sampling_ratio**2, pooled) if mode == "avg" else pooled

    def with_a_sample_for_each_pixel() -> Tensor:
        def grid_along(axis: int) -> Tensor:
            steps = b.compute((count,), lambda i: call("ceil", span(i[0], axis)[1]))
            return b.map(lambda n: select(n > 0, call("min", n, MOST_SAMPLES + 1), 0).astype("int64"), steps)

        grid, pooled = (grid_along(0), grid_along(1)), Tensor((count, *bins, channels), x.dtype)

        # Channels are the lanes. A transpose would be a view, so this one is written out.
        pixels = Tensor((batch, height, width, channels), x.dtype)
        b.scatter_in_order(pixels, None, pixels.shape, (), lambda i, _: (i, x[i[0], i[3], i[1], i[2]]))
        image = b.transpose(pixels, (0, 3, 1, 2))

        def samples(i: Shape) -> Expr:
            return grid[0][i[0]] * grid[1][i[0]]

        def write(i: Shape, r: Shape) -> tuple[Shape, Expr]:
            nth, across = index_value(r[0]), grid[1][i[0]]
            rows, columns = (
                _neighbours(
                    coordinate(i[0], axis, i[1 + axis], place, grid[axis][i[0]].astype(x.dtype)), sizes[axis]
                )
                for axis, place in enumerate((nth / across, call("rem", nth, across)))
            )
            value = sample(image, i[0], i[3], rows, columns)
            return i, if_less(0, r[0], combine(pooled[i], value), value)

        b.scatter_in_order(
            pooled, b.zeros(pooled.shape, x.dtype), pooled.shape, (MOST_SAMPLES,), write, samples
        )
        if mode == "avg":
            totals = pooled
            pooled = b.compute(pooled.shape, lambda i: totals[i] / call("max", samples(i), 1).astype(x.dtype))
        return b.transpose(pooled, (0, 3, 1, 2))

    return with_a_fixed_grid() if sampling_ratio > 0 else with_a_sample_for_each_pixel()


def _neighbours(at: Expr, size: Dim) -> list[Neighbour]:
    """A sample up to one pixel off the image moves to its edge."""
    last = size_as(size - 1, at.dtype)
    below = call("floor", clip(at, 0, last))
    fraction, is_near = clip(at, 0, last) - below, (at >= -1) & (at <= last + 1)
    return [
        (select(is_near, call("min", below + side, last), -1).astype("int64"), weight)
        for side, weight in enumerate((1 - fraction, fraction))
    ]
