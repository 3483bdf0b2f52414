"""Convolution and its transpose."""

from __future__ import annotations

from kiln.compiler.frontend.graph.geometry import transposed_window, window
from kiln.compiler.frontend.lower import quantized
from kiln.compiler.frontend.lower.exact_zeros import feeding_steps
from kiln.compiler.frontend.lower.operation import Operation
from kiln.compiler.frontend.lower.registry import ANY_VALUE, rule
from kiln.compiler.ir import dims
from kiln.compiler.ir.dims import Shape
from kiln.compiler.ir.expr import Expr, Tensor, if_inside, if_less
from kiln.compiler.ir.program_builder import ProgramBuilder

WINDOW_ATTRIBUTES = {
    "auto_pad": ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"),
    **dict.fromkeys(("dilations", "kernel_shape", "pads", "strides"), ANY_VALUE),
}


@rule("Conv", dtypes=("float16", "float32"), attributes=WINDOW_ATTRIBUTES)
def conv(b: ProgramBuilder, op: Operation, *, group: int = 1) -> Tensor:
    return _add_bias(b, op, convolve(b, op, op.tensor(0), op.tensor(1), group))


def convolve(b: ProgramBuilder, op: Operation, image: Tensor, weights: Tensor, group: int) -> Tensor:
    sliding = window(op.node, image.shape[2:], weights.shape[2:])
    for size in op.shape[2:]:
        b.require_at_most(1, size, "the padded image must be at least as large as the window")
    return quantized.conv(
        b,
        image,
        weights,
        op.shape[2:],
        strides=sliding.strides,
        dilations=sliding.dilations,
        pads=sliding.pads_before,
        groups=group,
        exact=op.node in feeding_steps(op.graph),
    )


@rule(
    "ConvTranspose",
    dtypes=("float16", "float32"),
    attributes={**WINDOW_ATTRIBUTES, "output_padding": ANY_VALUE, "output_shape": ANY_VALUE},
)
def conv_transpose(b: ProgramBuilder, op: Operation, *, group: int = 1) -> Tensor:
    """A matrix product gives what each pixel adds through each tap; each output then sums its share.

    Convolving an image with zeros between its pixels would do stride times the work on every axis.
    """
    image, weights = op.tensor(0), op.tensor(1)
    batch, channels, *spatial = image.shape
    filters, *kernel = weights.shape[1:]
    sliding = transposed_window(op.node, spatial, kernel)
    strides, dilations, pads = sliding.strides, sliding.dilations, sliding.pads_before
    b.require(channels - weights.shape[0], "the channels must match the weights")
    for size in op.shape[2:]:
        b.require_at_most(1, size, "the padding must leave some of the output")
    depth = weights.shape[0] // group
    pixels = b.transpose(b.reshape(image, (batch, group, depth, dims.product(spatial))), (0, 1, 3, 2))
    columns = (depth, filters * dims.product(kernel))
    shares = b.matmul(pixels, b.reshape(weights, (group, *columns) if group > 1 else columns))
    # Without dilation, only every stride-th tap reaches a given output.
    steps = [stride if dilation == 1 else 1 for stride, dilation in zip(strides, dilations, strict=True)]

    def share(i: Shape, r: Shape) -> Expr:
        padded = [position + pad for position, pad in zip(i[2:], pads, strict=True)]
        tap = [position % step + n * step for position, step, n in zip(padded, steps, r, strict=True)]
        spread = [position - t * d for position, t, d in zip(padded, tap, dilations, strict=True)]
        pixel = [position // stride for position, stride in zip(spread, strides, strict=True)]
        column = dims.ravel((i[1] % filters, *tap), (filters, *kernel))
        value = shares[i[0], i[1] // filters, dims.ravel(pixel, spatial), column]
        for position, stride in zip(spread, strides, strict=True):
            value = if_less(position % stride, 1, value, 0)
        return if_inside((*pixel, *tap), (*spatial, *kernel), value, 0)

    extents = [dims.ceil_div(size, step) for size, step in zip(kernel, steps, strict=True)]
    return _add_bias(b, op, b.reduce("add", (batch, filters * group, *op.shape[2:]), extents, share))


def _add_bias(b: ProgramBuilder, op: Operation, result: Tensor) -> Tensor:
    if not op.has(2):
        return result
    bias = op.tensor(2)
    return quantized.add_bias(b, result, bias, by_filter(b, bias, result))


def by_filter(b: ProgramBuilder, bias: Tensor, result: Tensor) -> Shape:
    """The shape in which a bias broadcasts to a convolution's result."""
    b.require_shape(bias.shape, result.shape[1:2], "the bias must have one value for each filter")
    return (result.shape[1], *[1] * (result.rank - 2))
