"""Pad, in every mode. A negative pad crops."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from kiln.compiler.frontend.lower.operation import Operation, axes_in
from kiln.compiler.frontend.lower.registry import rule
from kiln.compiler.ir import dims
from kiln.compiler.ir.dims import Dim, Shape
from kiln.compiler.ir.expr import Expr, Tensor, const, if_inside
from kiln.compiler.ir.program_builder import ProgramBuilder, replaced

_MODES: dict[str, tuple[Any, ...]] = {"mode": ("constant", "edge", "reflect", "wrap")}


@rule("Pad", since=2, until=10, attributes=_MODES, widens=False)
def pad_by_attributes(
    b: ProgramBuilder, op: Operation, *, pads: Sequence[int], mode: str = "constant", value: float = 0.0
) -> Tensor:
    x = op.tensor(0)
    return _pad(b, x, range(x.rank), pads, mode, const(value, x.dtype))


@rule("Pad", since=11, attributes=_MODES, widens=False)
def pad_by_inputs(b: ProgramBuilder, op: Operation, *, mode: str = "constant") -> Tensor:
    x = op.tensor(0)
    fill = b.reshape(op.tensor(2), ())[()] if op.has(2) else const(0, x.dtype)
    return _pad(
        b, x, axes_in(op.integers(3), x.rank) if op.has(3) else range(x.rank), op.sizes(1), mode, fill
    )


@rule("CenterCropPad", widens=False)
def center_crop_pad(b: ProgramBuilder, op: Operation, *, axes: Sequence[int] = ()) -> Tensor:
    x = op.tensor(0)
    axes = axes_in(axes or range(x.rank), x.rank)
    growth = [size - x.shape[axis] for axis, size in zip(axes, op.sizes(1), strict=True)]
    before = [dims.maximum(change, 0) // 2 - dims.maximum(-change, 0) // 2 for change in growth]
    after = [change - first for change, first in zip(growth, before, strict=True)]
    return _pad(b, x, axes, before + after, "constant", const(0, x.dtype))


def _pad(
    b: ProgramBuilder, x: Tensor, axes: Sequence[int], pads: Sequence[Dim], mode: str, fill: Expr
) -> Tensor:
    margins = {axis: (pads[n], pads[len(axes) + n]) for n, axis in enumerate(axes)}
    if mode != "constant":
        for axis, (before, after) in margins.items():
            x = x if before == after == 0 else _extend(b, x, axis, before, after, mode)
        return x

    def element(i: Shape) -> Expr:
        index = [position - margins.get(axis, (0, 0))[0] for axis, position in enumerate(i)]
        return if_inside(index, x.shape, x[index], fill)

    return b.compute([size + sum(margins.get(axis, ())) for axis, size in enumerate(x.shape)], element)


def _extend(b: ProgramBuilder, x: Tensor, axis: int, before: Dim, after: Dim, mode: str) -> Tensor:
    """Pads one axis with its own elements, after cropping it."""
    first = dims.maximum(-before, 0)
    kept = x.shape[axis] - first - dims.maximum(-after, 0)
    shape = replaced(x.shape, axis, x.shape[axis] + before + after)
    # The fewest elements that the mode needs; an empty result needs none.
    needed = dims.maximum(dims.maximum(before, after), 0) + 1 if mode == "reflect" else 1
    shortfall = dims.maximum(needed - kept, 0) * dims.minimum(dims.product(shape), 1)
    b.require(shortfall, f"the axis is too short for these pads in {mode} mode")

    def source(position: Dim) -> Dim:
        if mode == "edge":
            return dims.clamp(position, 0, kept - 1)
        if mode == "wrap":
            return position % kept
        return dims.minimum(dims.maximum(position, -position), 2 * (kept - 1) - position)

    return b.compute(shape, lambda i: x[replaced(i, axis, first + source(i[axis] - before - first))])
