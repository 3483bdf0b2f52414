"""Ops that take an image apart into windows, or put one together from them."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from functools import reduce
from itertools import product

from kiln.compiler.frontend.graph.geometry import window
from kiln.compiler.frontend.lower.operation import Operation
from kiln.compiler.frontend.lower.registry import ANY_VALUE, rule
from kiln.compiler.frontend.lower.rules.convolution import with_bias
from kiln.compiler.frontend.lower.rules.gathering import require_filled
from kiln.compiler.frontend.lower.scalars import size_as
from kiln.compiler.ir import dims
from kiln.compiler.ir.dims import Shape
from kiln.compiler.ir.expr import FLOATS, Expr, Tensor, call, if_inside, if_less, lookup, select
from kiln.compiler.ir.program_builder import ProgramBuilder, Unsupported

_SLIDING = dict.fromkeys(("dilations", "pads", "strides"), ANY_VALUE)


@rule("Col2Im", since=18, dtypes=FLOATS, attributes=_SLIDING)
def columns_to_image(b: ProgramBuilder, op: Operation) -> Tensor:
    x, kernel = op.tensor(0), op.integers(2)
    sliding = window(op.node, op.shape[2:], kernel)
    expected = (op.shape[0], op.shape[1] * dims.product(kernel), dims.product(sliding.output))
    b.require_shape(x.shape, expected, "there must be one column for each place of the window")

    def term(i: Shape, taps: Shape) -> Expr:
        along = zip(i[2:], sliding.pads_before, taps, sliding.dilations, strict=True)
        corners = [at + pad - tap * dilation for at, pad, tap, dilation in along]
        place = [corner // stride for corner, stride in zip(corners, sliding.strides, strict=True)]
        element = x[
            i[0], i[1] * dims.product(kernel) + dims.ravel(taps, kernel), dims.ravel(place, sliding.output)
        ]
        between = sum(corner % stride for corner, stride in zip(corners, sliding.strides, strict=True))
        return if_less(between, 1, if_inside(place, sliding.output, element, 0), 0)

    return b.reduce("add", op.shape, kernel, term)


@rule(
    "MaxUnpool",
    since=9,
    dtypes=FLOATS,
    attributes=dict.fromkeys(("kernel_shape", "pads", "strides"), ANY_VALUE),
)
def max_unpool(b: ProgramBuilder, op: Operation) -> Tensor:
    x, indices = op.tensor(0), op.tensor(1)
    b.require_shape(indices.shape, x.shape, "there must be one index for each value")
    size = dims.product(op.shape)
    require_filled(b, (size,), indices)
    flat = b.scatter_in_order(
        Tensor((size,), x.dtype),
        b.zeros((size,), x.dtype),
        (),
        x.shape,
        lambda _, r: ((lookup(indices[r], size),), x[r]),
    )
    return b.reshape(flat, op.shape)


@rule("DeformConv", since=19, dtypes=FLOATS, attributes={**_SLIDING, "kernel_shape": ANY_VALUE})
def deformable_conv(b: ProgramBuilder, op: Operation, *, group: int = 1, offset_group: int = 1) -> Tensor:
    """Samples each window into a row, and multiplies the rows by the filters."""
    x, weights, offsets = (op.tensor(position) for position in range(3))
    if x.rank != 4:
        raise Unsupported("DeformConv is implemented for two spatial axes")
    batch, filters, *places = op.shape
    channels, kernel = x.shape[1], weights.shape[2:]
    taps, depth = dims.product(kernel), weights.shape[1]
    b.require(channels - depth * group, "the channels must match the weights")
    b.require(channels % offset_group, "the channels must divide into the offset groups")
    b.require_shape(offsets.shape, (batch, offset_group * taps * 2, *places), "each tap needs an offset")
    b.require_if_empty(dims.product(x.shape[2:]), dims.product(op.shape), "an empty image cannot be sampled")
    mask = op.tensor(4) if op.has(4) else None
    if mask:
        b.require_shape(mask.shape, (batch, offset_group * taps, *places), "each tap needs a mask")
    sliding = window(op.node, x.shape[2:], kernel)

    def sample(i: Shape) -> Expr:
        place, tap, channel = i[2:4], i[4:6], i[1] * depth + i[6]
        nth = channel // (channels // offset_group) * taps + dims.ravel(tap, kernel)
        regular = (
            place[n] * sliding.strides[n] + tap[n] * sliding.dilations[n] - sliding.pads_before[n]
            for n in range(2)
        )
        at = [size_as(base, x.dtype) + offsets[i[0], 2 * nth + n, *place] for n, base in enumerate(regular)]
        value = _bilinear(x, (i[0], channel), at)
        return value * mask[i[0], nth, *place] if mask else value

    samples = b.compute((batch, group, *places, *kernel, depth), sample)
    rows = b.reshape(samples, (batch, group, dims.product(places), taps * depth))
    columns = b.transpose(b.reshape(weights, (group, filters // group, depth, taps)), (0, 3, 2, 1))
    sums = b.matmul(rows, b.reshape(columns, (group, taps * depth, filters // group)))
    return with_bias(b, op, b.reshape(b.transpose(sums, (0, 1, 3, 2)), op.shape), position=3)


def _bilinear(x: Tensor, plane: Shape, at: Sequence[Expr]) -> Expr:
    """Pixels off the image are 0."""

    def corner(sides: Sequence[int]) -> Expr:
        index, insides, weights = [], [], []
        for coordinate, side, size in zip(at, sides, x.shape[2:], strict=True):
            floor = call("floor", coordinate)
            pixel = floor + side
            insides.append((coordinate > -1) & (pixel >= 0) & (pixel < size_as(size, x.dtype)))
            index.append(lookup(select(insides[-1], pixel, 0), size))
            weights.append(coordinate - floor if side else 1 - (coordinate - floor))
        return select(insides[0] & insides[1], weights[0] * weights[1] * x[*plane, *index], 0)

    return reduce(operator.add, map(corner, product(range(2), repeat=2)))
