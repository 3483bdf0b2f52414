"""How a convolution reads its image: channels last, with zeros around it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from kiln.compiler.fusion.buffers import Buffers, fill_stage
from kiln.compiler.fusion.contractions.matmul import runs_along
from kiln.compiler.ir import dims, expr
from kiln.compiler.ir.dims import Dim, Shape
from kiln.compiler.ir.expr import Expr, Load
from kiln.compiler.ir.program import Conv, axes_of, index_of
from kiln.compiler.ir.program_builder import ProgramBuilder
from kiln.compiler.ir.stages import Stage

# Reads the padded image at (sample, position in the padded image, channel).
Pixel = Callable[[Dim, Sequence[Dim], Dim], Expr]


def is_depthwise(op: Conv) -> bool:
    return op.weights.shape[1] == 1 and op.weights.shape[0] == op.groups > 1


def reach(op: Conv) -> Shape:
    """The sides of the padded image, as far as any window covers it."""
    geometry = zip(op.output.shape[2:], op.strides, op.weights.shape[2:], op.dilations, strict=True)
    return tuple(
        dims.maximum((out - 1) * stride + (taps - 1) * gap + 1, 0) for out, stride, taps, gap in geometry
    )


def with_channel_multiple(b: ProgramBuilder, op: Conv, multiple: int) -> Conv:
    """The same convolution, with channels of zeros added to each group."""
    channels = op.weights.shape[1]
    extra = -channels % multiple
    if extra == 0:
        return op
    samples, _, *sides = op.image.shape
    grouped = b.lengthen(b.reshape(op.image, (samples, op.groups, channels, *sides)), 2, extra)
    image = b.reshape(grouped, (samples, op.groups * (channels + extra), *sides))
    return replace(op, image=image, weights=b.lengthen(op.weights, 1, extra))


def pixel_reader(op: Conv, buffers: Buffers, *, padded: bool = False) -> tuple[list[Stage], Pixel]:
    """A reader of the image, and the copy that it needs unless channels lie last and may stay unpadded."""
    samples, channels, *sides = op.image.shape

    def in_place(sample: Dim, position: Sequence[Dim], channel: Dim) -> Expr:
        inside = [p - pad for p, pad in zip(position, op.pads, strict=True)]
        return expr.if_inside(inside, sides, buffers.flatten(op.image[(sample, channel, *inside)]), 0)

    axes = axes_of(op.image.shape)
    if not padded and runs_along(buffers.flatten(op.image[index_of(axes)]), axes[1]):
        return [], in_place
    shape = (samples, *reach(op), channels)
    copy = fill_stage(shape, lambda index: in_place(index[0], index[1:-1], index[-1]))

    def from_copy(sample: Dim, position: Sequence[Dim], channel: Dim) -> Expr:
        load = Load(op.image.dtype, copy.output, (dims.ravel((sample, *position, channel), shape),))
        return load if padded else expr.if_inside(position, reach(op), load, 0)

    return [copy], from_copy
