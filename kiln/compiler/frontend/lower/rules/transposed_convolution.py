"""ConvTranspose. Convolving an image with zeros between its pixels would do stride times the work on each
axis."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable

import numpy as np

from kiln.compiler.frontend.analysis.sensitivity import tolerating_noise
from kiln.compiler.frontend.graph.geometry import Window, transposed_window
from kiln.compiler.frontend.lower.operation import Operation
from kiln.compiler.frontend.lower.registry import ANY_VALUE, rule
from kiln.compiler.frontend.lower.rules.convolution import WINDOW_ATTRIBUTES, by_filter, with_bias
from kiln.compiler.ir import dims
from kiln.compiler.ir.dims import Shape
from kiln.compiler.ir.expr import Expr, Tensor, if_inside, if_less
from kiln.compiler.ir.program_builder import ProgramBuilder, constant

# What a pixel adds through a tap: (sample, filter, pixel, tap) to its value.
Share = Callable[[dims.Dim, dims.Dim, Shape, Shape], Expr]


@rule(
    "ConvTranspose",
    dtypes=("float16", "float32"),
    attributes={**WINDOW_ATTRIBUTES, "output_padding": ANY_VALUE, "output_shape": ANY_VALUE},
)
def conv_transpose(b: ProgramBuilder, op: Operation, *, group: int = 1) -> Tensor:
    image, weights = op.tensor(0), op.tensor(1)
    kernel = weights.shape[2:]
    sliding = transposed_window(op.node, image.shape[2:], kernel)
    b.require(image.shape[1] - weights.shape[0], "the channels must match the weights")
    for size in op.shape[2:]:
        b.require_at_most(1, size, "the padding must leave some of the output")
    if weights.shape[:2] == (group, 1):
        return with_bias(b, op, _sum_of_shares(b, op, sliding, _depthwise_share(b, image, weights)))
    steps = zip(kernel, sliding.strides, sliding.dilations, strict=True)
    has_even_offsets = all(taps % stride == 0 and 1 in (stride, gap) for taps, stride, gap in steps)
    if has_even_offsets and weights.data is not None and weights.size != 0:
        return _by_offsets(b, op, sliding, weights.data, group)
    return with_bias(b, op, _sum_of_shares(b, op, sliding, _matmul_share(b, image, weights, group)))


def _by_offsets(
    b: ProgramBuilder, op: Operation, sliding: Window, weights: np.ndarray, groups: int
) -> Tensor:
    """Every stride-th result is a plain convolution with every stride-th tap. One convolution has filters for
    all these offsets, and with channels last its result is already in order."""
    channels, filters, *kernel = weights.shape
    strides, rank = sliding.strides, len(kernel)
    taps = [size // stride for size, stride in zip(kernel, strides, strict=True)]
    split = weights.reshape(
        groups, -1, filters, *(n for pair in zip(taps, strides, strict=True) for n in pair)
    )
    tap_axes, phase_axes = range(3, split.ndim, 2), range(4, split.ndim, 2)
    phased = np.flip(split, tuple(tap_axes)).transpose(0, *phase_axes, 2, 1, *tap_axes)
    geometry = list(zip(op.shape[2:], sliding.pads_before, strides, strict=True))
    result = b.conv(
        op.tensor(0),
        constant(phased.reshape(-1, channels // groups, *taps)),
        [dims.ceil_div(size + pad, stride) for size, pad, stride in geometry],
        strides=(1,) * rank,
        dilations=sliding.dilations,
        pads=[(count - 1) * gap for count, gap in zip(taps, sliding.dilations, strict=True)],
        groups=groups,
        exact=op.node not in tolerating_noise(op.graph),
    )
    if op.has(2):
        bias = op.tensor(2)
        by_filter(b, bias, Tensor(op.shape, bias.dtype))
        repeated = (groups, math.prod(strides), filters)
        each = b.reshape(bias, (groups, 1, filters))
        each = (
            b.broadcast(each, repeated)
            if each.data is None
            else constant(np.broadcast_to(each.data, repeated))
        )
        result = b.map(
            operator.add, result, b.reshape(each, (result.shape[1], *[1] * rank)), shape=result.shape
        )

    def element(i: Shape) -> Expr:
        padded = [(at + pad, stride) for at, (_, pad, stride) in zip(i[2:], geometry, strict=True)]
        place = (i[1] // filters, *(at % stride for at, stride in padded), i[1] % filters)
        return result[
            i[0], dims.ravel(place, (groups, *strides, filters)), *(at // stride for at, stride in padded)
        ]

    return b.compute((op.shape[0], groups * filters, *op.shape[2:]), element)


def _depthwise_share(b: ProgramBuilder, image: Tensor, weights: Tensor) -> Share:
    by_tap = b.transpose(weights, (*range(1, weights.rank), 0))
    return lambda sample, channel, pixel, tap: image[sample, channel, *pixel] * by_tap[0, *tap, channel]


def _matmul_share(b: ProgramBuilder, image: Tensor, weights: Tensor, groups: int) -> Share:
    batch, _, *spatial = image.shape
    filters, *kernel = weights.shape[1:]
    depth = weights.shape[0] // groups
    pixels = b.transpose(b.reshape(image, (batch, groups, depth, dims.product(spatial))), (0, 1, 3, 2))
    by_tap = b.transpose(weights, (0, *range(2, weights.rank), 1))
    columns = (depth, filters * dims.product(kernel))
    shares = b.matmul(pixels, b.reshape(by_tap, (groups, *columns) if groups > 1 else columns))

    def share(sample: dims.Dim, channel: dims.Dim, pixel: Shape, tap: Shape) -> Expr:
        column = dims.ravel((*tap, channel % filters), (*kernel, filters))
        return shares[sample, channel // filters, dims.ravel(pixel, spatial), column]

    return share


def _sum_of_shares(b: ProgramBuilder, op: Operation, sliding: Window, share: Share) -> Tensor:
    spatial, kernel = op.tensor(0).shape[2:], op.tensor(1).shape[2:]
    strides, dilations, pads = sliding.strides, sliding.dilations, sliding.pads_before
    # Without dilation, only every stride-th tap reaches a given output.
    steps = [stride if dilation == 1 else 1 for stride, dilation in zip(strides, dilations, strict=True)]

    def term(i: Shape, r: Shape) -> Expr:
        padded = [position + pad for position, pad in zip(i[2:], pads, strict=True)]
        tap = [position % step + n * step for position, step, n in zip(padded, steps, r, strict=True)]
        spread = [position - t * d for position, t, d in zip(padded, tap, dilations, strict=True)]
        pixel = [position // stride for position, stride in zip(spread, strides, strict=True)]
        value = share(i[0], i[1], tuple(pixel), tuple(tap))
        for position, stride in zip(spread, strides, strict=True):
            value = if_less(position % stride, 1, value, 0)
        return if_inside((*pixel, *tap), (*spatial, *kernel), value, 0)

    extents = [dims.ceil_div(size, step) for size, step in zip(kernel, steps, strict=True)]
    return b.reduce("add", op.shape, extents, term)
