"""Size arithmetic that shape rules and lowering rules share. Where ORT departs from ONNX, ORT wins."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from kiln.compiler.frontend.graph.model import Node
from kiln.compiler.ir.dims import Dim, Shape, at_most, ceil_div, clamp, floor_div, maximum, minimum

# ORT reads these as "to the end, whichever way the step goes".
_OPEN_ENDS = (2**31 - 1, 2**63 - 1)


@dataclass(frozen=True)
class Window:
    """How a kernel slides over the spatial axes. Pads may be negative; ceil_mode may pass `pads_after`."""

    output: Shape
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    pads_before: Shape
    pads_after: Shape


def window(node: Node, spatial_shape: Sequence[Dim], kernel_shape: Sequence[Dim]) -> Window:
    """The window of a convolution or a pooling."""
    rank = len(spatial_shape)
    strides, dilations, pads, auto_pad = _window_attributes(node, rank)
    is_pool = "Pool" in node.op_type
    output: list[Dim] = []
    for axis, (size, kernel) in enumerate(zip(spatial_shape, kernel_shape, strict=True)):
        stride, reach = strides[axis], dilations[axis] * (kernel - 1) + 1
        if auto_pad.startswith("SAME"):
            # ORT ignores the dilation of a pooling here, and crops where the total is negative.
            total = (ceil_div(size, stride) - 1) * stride + (kernel if is_pool else reach) - size
            if not is_pool:
                total = maximum(total, minimum(total + 1, 0))  # A convolution crops by one less.
            pads[axis], pads[rank + axis] = _halves(total, auto_pad)
        room = size + pads[axis] + pads[rank + axis] - reach
        if node.attributes.get("ceil_mode"):
            # The last window must start inside the input or its leading padding.
            count = ceil_div(room, stride) + 1
            output.append(maximum(minimum(count, ceil_div(size + pads[axis], stride)), count - 1))
        elif is_pool:
            output.append(_pool_steps(room, size, stride) + 1)
        else:
            output.append(floor_div(room, stride) + 1)
    return Window(tuple(output), strides, dilations, tuple(pads[:rank]), tuple(pads[rank:]))


def _pool_steps(room: Dim, size: Dim, stride: int) -> Dim:
    """ORT rounds towards zero, so an input slightly smaller than the kernel still gives a window."""
    least_room = room - size + 1  # ORT refuses an empty spatial axis.
    if at_most(0, least_room):
        return floor_div(room, stride)
    if at_most(1 - stride, least_room):
        return floor_div(maximum(room, 0), stride)
    return truncated_div(room, stride)


def transposed_window(node: Node, spatial_shape: Sequence[Dim], kernel_shape: Sequence[Dim]) -> Window:
    """The window of a ConvTranspose: input i and tap k meet at i * stride + k * dilation - pads_before."""
    rank = len(spatial_shape)
    strides, dilations, pads, auto_pad = _window_attributes(node, rank)
    extra = node.attributes.get("output_padding") or (0,) * rank
    wanted = node.attributes.get("output_shape", ())[-rank:]
    output: list[Dim] = []
    for axis, (size, kernel) in enumerate(zip(spatial_shape, kernel_shape, strict=True)):
        full = (size - 1) * strides[axis] + extra[axis] + dilations[axis] * (kernel - 1) + 1
        if wanted or auto_pad.startswith("SAME"):
            total = full - (wanted[axis] if wanted else size * strides[axis])
            pads[axis], pads[rank + axis] = _halves(maximum(total, 0), auto_pad)
        output.append(wanted[axis] if wanted else full - pads[axis] - pads[rank + axis])
    return Window(tuple(output), strides, dilations, tuple(pads[:rank]), tuple(pads[rank:]))


def _window_attributes(node: Node, rank: int) -> tuple[tuple[int, ...], tuple[int, ...], list[Dim], str]:
    auto_pad = node.attributes.get("auto_pad") or "NOTSET"
    pads = node.attributes.get("pads") if auto_pad == "NOTSET" else None
    strides = tuple(node.attributes.get("strides") or (1,) * rank)
    dilations = tuple(node.attributes.get("dilations") or (1,) * rank)
    return strides, dilations, list(pads or (0,) * (2 * rank)), auto_pad


def _halves(total: Dim, auto_pad: str) -> tuple[Dim, Dim]:
    before = truncated_div(total if auto_pad == "SAME_UPPER" else total + 1, 2)
    return before, total - before


def truncated_div(dim: Dim, divisor: Dim) -> Dim:
    """Division by a positive number that rounds towards zero, as in C."""
    if divisor == 1:
        return dim
    return floor_div(maximum(dim, 0), divisor) - floor_div(maximum(-dim, 0), divisor)


def slice_range(size: Dim, start: Dim, end: Dim, step: int) -> tuple[Dim, Dim]:
    """The first index that Slice takes from an axis, and how many it takes."""
    start = _from_the_front(start, size)
    if step > 0:
        first = clamp(start, 0, size)
        stop = size if end in _OPEN_ENDS else clamp(_from_the_front(end, size), 0, size)
        return first, ceil_div(maximum(stop - first, 0), step)
    first = clamp(start, 0, size - 1)
    stop = -1 if end in _OPEN_ENDS else clamp(_from_the_front(end, size), -1, size - 1)
    return first, ceil_div(maximum(first - stop, 0), -step)


def _from_the_front(index: Dim, size: Dim) -> Dim:
    if at_most(0, index):
        return index
    if at_most(index, -1):
        return index + size
    return index + size * clamp(-index, 0, 1)
