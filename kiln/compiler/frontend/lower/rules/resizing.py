"""Resize, one axis at a time. Coordinates are float32, as in ORT, so that ties round the same way."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce

from kiln.compiler.frontend.infer.shapes.arithmetic import common_scale
from kiln.compiler.frontend.lower.operation import Operation, axes_in
from kiln.compiler.frontend.lower.registry import NUMBERS, rule
from kiln.compiler.frontend.lower.scalars import clip, size_as
from kiln.compiler.ir import dims
from kiln.compiler.ir.dims import Dim, Shape
from kiln.compiler.ir.expr import (
    FLOATS,
    Expr,
    Tensor,
    call,
    const,
    equal,
    if_less,
    index_value,
    lookup,
    select,
)
from kiln.compiler.ir.program_builder import ProgramBuilder, Unsupported, replaced

_TIE = 1e-6  # ORT takes a coordinate this close to a half for one.
_TRANSFORMS = (
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_half_pixel_for_nn",
    "tf_crop_and_resize",
)


@dataclass(frozen=True)
class _ResizedAxis:
    """How one axis changes."""

    axis: int
    old: Dim
    new: Dim
    scale: float | None  # None where the node gives sizes
    transform: str
    region: tuple[float, float] = (0.0, 1.0)  # what tf_crop_and_resize keeps of the axis

    def coordinate(self, position: Dim) -> Expr:
        """Where an output position lies in the input."""
        at, old, new = (size_as(size, "float32") for size in (position, self.old, self.new))
        scale = new / old if self.scale is None else const(self.scale, "float32")
        centred = (at + 0.5) / scale - 0.5
        match self.transform:
            case "asymmetric":
                return at / scale
            case "align_corners":
                return if_less(1, self.new, at * (old - 1) / (new - 1), 0)
            case "pytorch_half_pixel":
                return if_less(1, self.new, centred, 0)
            case "half_pixel_symmetric":
                offset = (old / 2 * (1 - new / (scale * old))).astype(
                    "float64"
                )  # ORT ends this one in double
                return (offset + (at.astype("float64") + 0.5) / scale.astype("float64") - 0.5).astype(
                    "float32"
                )
            case "tf_half_pixel_for_nn":
                return (at + 0.5) / scale
            case "tf_crop_and_resize":
                start, end = (const(edge, "float32") for edge in self.region)
                spread = start * (old - 1) + at * (end - start) * (old - 1) / (new - 1)
                return if_less(1, self.new, spread, 0.5 * (start + end) * (old - 1))
        return centred

    def clamped(self, position: Expr) -> Expr:
        return clip(position.astype("int64"), 0, index_value(self.old - 1))


@rule("Upsample", since=7, until=9, dtypes=NUMBERS, attributes={"mode": ("nearest", "linear")})
@rule("Resize", since=10, until=10, dtypes=NUMBERS, attributes={"mode": ("nearest", "linear")})
def upsample(
    b: ProgramBuilder, op: Operation, *, mode: str = "nearest", scales: Sequence[float] = ()
) -> Tensor:
    x = op.tensor(0)
    for resized in _resized_axes(
        b, x, op.shape, dict(enumerate(scales or op.array(1).tolist())), "asymmetric"
    ):
        rounding = "ceil" if resized.scale is not None and resized.scale < 1 else "floor"
        x = _nearest(b, x, resized, rounding) if mode == "nearest" else _linear(b, x, resized)
    return _unless_same_shape(b, op.tensor(0), x)


@rule(
    "Resize",
    since=11,
    dtypes=NUMBERS,
    attributes={
        "mode": ("nearest", "linear", "cubic"),
        "nearest_mode": ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil"),
        "coordinate_transformation_mode": _TRANSFORMS,
        "keep_aspect_ratio_policy": ("stretch", "not_larger", "not_smaller"),
    },
)
def resize(
    b: ProgramBuilder,
    op: Operation,
    *,
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
    coordinate_transformation_mode: str = "half_pixel",
    antialias: int = 0,
    axes: Sequence[int] = (),
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
) -> Tensor:
    x = op.tensor(0)
    axes = axes_in(axes or range(x.rank), x.rank)
    scales = {}
    if not (op.has(3) and op.sizes(3)):
        scales = dict(zip(axes, op.array(2).tolist(), strict=True))
    elif keep_aspect_ratio_policy != "stretch":
        scale = common_scale([x.shape[axis] for axis in axes], op.sizes(3), keep_aspect_ratio_policy)
        if scale is None:
            raise Unsupported("keeping the aspect ratio needs fixed sizes")
        scales = dict.fromkeys(axes, scale)
    resized_axes = _resized_axes(b, x, op.shape, scales, coordinate_transformation_mode)
    crops = coordinate_transformation_mode == "tf_crop_and_resize"
    if crops:
        resized_axes = _with_regions(resized_axes, axes, op.array(1).tolist())
    if antialias and (crops or mode == "nearest" or x.dtype != "float32"):
        raise Unsupported("antialiasing is implemented for interpolating whole images of floats")
    for resized in resized_axes:
        if antialias:
            x = _antialiased(b, x, resized, cubic_coeff_a if mode == "cubic" else None, bool(exclude_outside))
        elif mode == "nearest":
            x = _nearest(b, x, resized, nearest_mode)
        elif mode == "linear":
            x = _linear(b, x, resized)
        else:
            x = _cubic(b, x, resized, cubic_coeff_a, bool(exclude_outside))
    for resized in resized_axes if crops else ():
        x = _extrapolated(b, x, resized, extrapolation_value)
    return _unless_same_shape(b, op.tensor(0), x)


def _unless_same_shape(b: ProgramBuilder, x: Tensor, resized: Tensor) -> Tensor:
    """ORT copies an input whose shape does not change, whatever the scales are."""
    gaps = [(new - old, old) for old, new in zip(x.shape, resized.shape, strict=True) if new != old]
    if not gaps:
        return x
    if any(isinstance(gap, int) or isinstance(dims.exact_div(gap, old), int) for gap, old in gaps):
        return resized
    change = sum(dims.maximum(gap, -gap) for gap, _ in gaps)
    return b.compute(resized.shape, lambda i: if_less(0, change, resized[i], x[i]))


def _with_regions(
    resized_axes: Sequence[_ResizedAxis], axes: Sequence[int], roi: Sequence[float]
) -> list[_ResizedAxis]:
    regions = {axis: (roi[n], roi[len(axes) + n]) for n, axis in enumerate(axes)}
    cropped = {axis for axis, region in regions.items() if region != (0, 1)}
    if not cropped <= {s.axis for s in resized_axes if isinstance(s.new - s.old, int) and s.new != s.old}:
        raise Unsupported("ORT may ignore the region of an axis that keeps its size")
    return [replace(resized, region=regions.get(resized.axis, resized.region)) for resized in resized_axes]


def _extrapolated(b: ProgramBuilder, x: Tensor, resized: _ResizedAxis, value: float) -> Tensor:
    def element(i: Shape) -> Expr:
        at = resized.coordinate(i[resized.axis])
        outside = (at < 0) | (at > size_as(resized.old - 1, "float32"))
        return select(outside, const(value, "float32").astype(x.dtype), x[i])

    return b.compute(x.shape, element)


def _resized_axes(
    b: ProgramBuilder, x: Tensor, shape: Shape, scales: dict[int, float], transform: str
) -> list[_ResizedAxis]:
    if shape == x.shape:
        return []
    resized_axes = []
    for axis, (old, new) in enumerate(zip(x.shape, shape, strict=True)):
        if old != new or scales.get(axis, 1) != 1:
            b.require_if_empty(old, new, "an empty axis cannot be stretched")
            resized_axes.append(_ResizedAxis(axis, old, new, scales.get(axis), transform))
    return resized_axes


def _nearest(b: ProgramBuilder, x: Tensor, resized: _ResizedAxis, rounding: str) -> Tensor:
    axis, shape = resized.axis, replaced(x.shape, resized.axis, resized.new)
    factor = dims.exact_div(resized.new, resized.old)
    repeats = (resized.transform, rounding) == ("asymmetric", "floor") or (
        resized.transform == "half_pixel" and rounding.startswith("round")
    )
    if repeats and isinstance(factor, int) and factor > 0 and resized.scale in (None, factor):
        return b.compute(shape, lambda i: x[replaced(i, axis, i[axis] // factor)])

    def source(i: Shape) -> Expr:
        at = resized.coordinate(i[0])
        if not rounding.startswith("round"):
            return resized.clamped(call(rounding, at))
        below = call("floor", at)
        past_half = at - below - 0.5
        rounds_up = past_half > _TIE if rounding == "round_prefer_floor" else past_half >= -_TIE
        return resized.clamped(select(rounds_up, below + 1, below))

    sources = b.compute([resized.new], source)
    return b.compute(shape, lambda i: x[replaced(i, axis, lookup(sources[i[axis]], resized.old))])


def _linear(b: ProgramBuilder, x: Tensor, resized: _ResizedAxis) -> Tensor:
    last = size_as(resized.old - 1, "float32")
    at = b.compute([resized.new], lambda i: clip(resized.coordinate(i[0]), 0, last))
    # On the last element both taps coincide, and a weight of 0 would turn an infinity into NaN.
    fraction = b.map(lambda element: select(element < last, element - call("floor", element), 0.5), at)
    return _blend(b, x, resized, at, {0: b.map(lambda f: 1 - f, fraction), 1: fraction})


def cubic_weight(d: Expr, offset: int, a: float) -> Expr:
    """Keys' kernel at distance `d`, for the tap that lies `offset` past the floor of the coordinate."""
    return ((a + 2) * d - (a + 3)) * d * d + 1 if offset in (0, 1) else (((d - 5) * d + 8) * d - 4) * a


def _cubic(b: ProgramBuilder, x: Tensor, resized: _ResizedAxis, a: float, exclude_outside: bool) -> Tensor:
    at = b.compute([resized.new], lambda i: resized.coordinate(i[0]))

    def weight(coordinate: Expr, offset: int) -> Expr:
        tap = call("floor", coordinate) + offset
        value = cubic_weight(call("abs", coordinate - tap), offset, a)
        if exclude_outside:
            return select((tap < 0) | (tap >= size_as(resized.old, "float32")), 0, value)
        return value

    weights = {offset: b.map(partial(weight, offset=offset), at) for offset in (-1, 0, 1, 2)}
    if exclude_outside:
        total = b.map(lambda *terms: reduce(operator.add, terms), *weights.values())
        weights = {offset: b.map(operator.truediv, share, total) for offset, share in weights.items()}
    return _blend(b, x, resized, at, weights)


def _antialiased(
    b: ProgramBuilder, x: Tensor, resized: _ResizedAxis, cubic: float | None, exclude_outside: bool
) -> Tensor:
    """Shrinking widens the filter, which is Keys' with the coefficient `cubic`, or else a triangle."""
    axis, old, new, radius = resized.axis, resized.old, resized.new, 1 if cubic is None else 2
    if resized.scale is None:
        reach = dims.ceil_div(radius * old, dims.maximum(new, 1))
        scale = size_as(new, "float32") / size_as(old, "float32")
    else:
        reach, scale = math.ceil(radius / resized.scale), const(resized.scale, "float32")
    reach = dims.maximum(reach, radius)
    shape = (new, 2 * reach + 1)

    def tap(i: Shape) -> Expr:
        return call("floor", resized.coordinate(i[0])) + size_as(i[1] - reach + 1, "float32")

    def weight(i: Shape) -> Expr:
        d = call("abs", tap(i) - resized.coordinate(i[0])) * call("min", scale, 1)
        value = (
            1 - d if cubic is None else select(d < 1, cubic_weight(d, 0, cubic), cubic_weight(d, 2, cubic))
        )
        if exclude_outside:
            value = select((tap(i) < 0) | (tap(i) >= size_as(old, "float32")), 0, value)
        return select(d < radius, value, 0)

    weights, sources = b.compute(shape, weight), b.compute(shape, lambda i: resized.clamped(tap(i)))
    shares = b.map(operator.truediv, weights, b.reduce_axes("add", shape, [1], weights.__getitem__))

    def term(i: Shape, r: Shape) -> Expr:
        share = shares[i[axis], r[0]]
        return select(equal(share, 0), 0, x[replaced(i, axis, lookup(sources[i[axis], r[0]], old))] * share)

    return b.reduce("add", replaced(x.shape, axis, new), shape[1:], term)


def _blend(
    b: ProgramBuilder, x: Tensor, resized: _ResizedAxis, at: Tensor, weights: dict[int, Tensor]
) -> Tensor:
    """Sums the elements at floor(at) + offset, each times its weight."""
    if x.dtype not in FLOATS:
        raise Unsupported(f"interpolating {x.dtype} is not implemented")
    axis = resized.axis

    def sources(offset: int) -> Tensor:
        return b.map(lambda coordinate: resized.clamped(call("floor", coordinate) + offset), at)

    taps = [(sources(offset), weight) for offset, weight in weights.items()]

    def element(i: Shape) -> Expr:
        terms = (
            x[replaced(i, axis, lookup(source[i[axis]], resized.old))] * weight[i[axis]].astype(x.dtype)
            for source, weight in taps
        )
        return reduce(operator.add, terms)

    return b.compute(replaced(x.shape, axis, resized.new), element)
