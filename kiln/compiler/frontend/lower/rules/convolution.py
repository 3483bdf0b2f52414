"""Convolution."""

from __future__ import annotations

from kiln.compiler.frontend.analysis.sensitivity import tolerating_noise
from kiln.compiler.frontend.graph.geometry import window
from kiln.compiler.frontend.lower import quantized
from kiln.compiler.frontend.lower.operation import Operation
from kiln.compiler.frontend.lower.registry import ANY_VALUE, rule
from kiln.compiler.ir.dims import Shape
from kiln.compiler.ir.expr import Tensor
from kiln.compiler.ir.program_builder import ProgramBuilder

WINDOW_ATTRIBUTES = {
    "auto_pad": ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"),
    **dict.fromkeys(("dilations", "kernel_shape", "pads", "strides"), ANY_VALUE),
}


@rule("Conv", dtypes=("float16", "float32"), attributes=WINDOW_ATTRIBUTES)
def conv(b: ProgramBuilder, op: Operation, *, group: int = 1) -> Tensor:
    return with_bias(b, op, convolve(b, op, op.tensor(0), op.tensor(1), group))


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
        exact=op.node not in tolerating_noise(op.graph),
    )


def with_bias(b: ProgramBuilder, op: Operation, result: Tensor, position: int = 2) -> Tensor:
    if not op.has(position):
        return result
    bias = op.tensor(position)
    return quantized.add_bias(b, result, bias, by_filter(b, bias, result))


def by_filter(b: ProgramBuilder, bias: Tensor, result: Tensor) -> Shape:
    """The shape in which a bias broadcasts to a convolution's result."""
    b.require_shape(bias.shape, result.shape[1:2], "the bias must have one value for each filter")
    return (result.shape[1], *[1] * (result.rank - 2))
