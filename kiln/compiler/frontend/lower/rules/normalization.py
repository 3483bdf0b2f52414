"""Softmax and the normalisations. Each statistic is its own small tensor, so it is computed once a row."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from kiln.compiler.frontend.lower.operation import Operation, axes_in, axis_in
from kiln.compiler.frontend.lower.registry import rule
from kiln.compiler.frontend.lower.rules.reductions import (
    centre_along,
    mean_along,
    position_of_extreme,
    reduce_l1,
    reduce_l2,
)
from kiln.compiler.ir import dims
from kiln.compiler.ir.dims import Shape
from kiln.compiler.ir.expr import FLOATS, Expr, Tensor, call, equal, if_inside, index_value, select
from kiln.compiler.ir.program_builder import ProgramBuilder, constant, replaced

_STASH_IN_FLOAT32 = {"stash_type": (1,)}


def softmax_axes(opset: int, rank: int, axis: int | None) -> range:
    """Before opset 13, every axis from `axis` on is one row."""
    if opset < 13:
        return range(axis_in(1 if axis is None else axis, rank), rank)
    only = axis_in(-1 if axis is None else axis, rank)
    return range(only, only + 1)


@rule("Softmax", dtypes=FLOATS)
def softmax(b: ProgramBuilder, op: Operation, *, axis: int | None = None) -> Tensor:
    x = op.tensor(0)
    return softmax_along(b, x, softmax_axes(op.node.opset, x.rank, axis))


def softmax_along(b: ProgramBuilder, x: Tensor, axes: Sequence[int]) -> Tensor:
    peak = b.reduce_axes("max", x.shape, axes, x.__getitem__)
    powers = b.compute(x.shape, lambda i: call("exp", x[i] - peak[i]))
    scale = b.map(lambda total: 1 / total, b.reduce_axes("add", x.shape, axes, powers.__getitem__))
    return b.compute(x.shape, lambda i: powers[i] * scale[i])


@rule("LogSoftmax", dtypes=FLOATS)
def log_softmax(b: ProgramBuilder, op: Operation, *, axis: int | None = None) -> Tensor:
    x = op.tensor(0)
    return log_softmax_along(b, x, softmax_axes(op.node.opset, x.rank, axis))


def log_softmax_along(b: ProgramBuilder, x: Tensor, axes: Sequence[int]) -> Tensor:
    peak = b.reduce_axes("max", x.shape, axes, x.__getitem__)
    total = b.reduce_axes("add", x.shape, axes, lambda i: call("exp", x[i] - peak[i]))
    logarithm = b.map(lambda element: call("log", element), total)
    return b.compute(x.shape, lambda i: x[i] - peak[i] - logarithm[i])


@rule("Hardmax", dtypes=FLOATS)
def hardmax(b: ProgramBuilder, op: Operation, *, axis: int | None = None) -> Tensor:
    x = op.tensor(0)
    axes = softmax_axes(op.node.opset, x.rank, axis)
    length = dims.product(x.shape[axes.start : axes.stop])
    rows = b.reshape(x, (*x.shape[: axes.start], length, *x.shape[axes.stop :]))
    best = position_of_extreme(b, "max", rows, axes.start)

    def hot(i: Shape) -> Expr:
        # A row that starts with NaN has no element that equals its maximum.
        return (equal(best[i], index_value(i[axes.start])) & ~call("isnan", rows[i])).astype(x.dtype)

    return b.reshape(b.compute(rows.shape, hot), x.shape)


def inverse_rms(
    b: ProgramBuilder, shape: Shape, axes: Sequence[int], element: Callable[[Shape], Expr], epsilon: float
) -> Tensor:
    total = b.reduce_axes("add", shape, axes, lambda i: element(i) * element(i))
    count = index_value(dims.product(shape[axis] for axis in axes)).astype(total.dtype)
    return b.map(lambda squares: 1 / call("sqrt", squares / count + epsilon), total)


def statistics(b: ProgramBuilder, x: Tensor, axes: Sequence[int], epsilon: float) -> tuple[Tensor, Tensor]:
    """The mean and 1 / deviation. The variance is of centred values: E[x²] - E[x]² would cancel."""
    mean = centre_along(b, x, axes)
    return mean, inverse_rms(b, x.shape, axes, lambda i: x[i] - mean[i], epsilon)


@rule("LayerNormalization", dtypes=FLOATS, attributes=_STASH_IN_FLOAT32)
def layer_normalization(
    b: ProgramBuilder, op: Operation, *, axis: int = -1, epsilon: float = 1e-5
) -> list[Tensor]:
    x, *parameters = op.tensors()
    mean, inverse = statistics(b, x, range(axis_in(axis, x.rank), x.rank), epsilon)

    def apply(element: Expr, centre: Expr, factor: Expr, scale: Expr, bias: Expr | None = None) -> Expr:
        scaled = (element - centre) * factor * scale
        return scaled if bias is None else scaled + bias

    return [b.map(apply, x, mean, inverse, *parameters, shape=x.shape), mean, inverse]


@rule("RMSNormalization", dtypes=FLOATS, attributes=_STASH_IN_FLOAT32)
def rms_normalization(b: ProgramBuilder, op: Operation, *, axis: int = -1, epsilon: float = 1e-5) -> Tensor:
    x, scale = op.tensors()
    inverse = inverse_rms(b, x.shape, range(axis_in(axis, x.rank), x.rank), x.__getitem__, epsilon)
    return b.map(lambda e, factor, s: (e * factor).astype(s.dtype) * s, x, inverse, scale, shape=x.shape)


def _require_vectors(b: ProgramBuilder, parameters: Sequence[Tensor], length: dims.Dim) -> None:
    for parameter in parameters:
        b.require_shape(parameter.shape, (length,), "each parameter must have one value for each channel")


@rule("InstanceNormalization", since=6, dtypes=FLOATS)
def instance_normalization(b: ProgramBuilder, op: Operation, *, epsilon: float = 1e-5) -> Tensor:
    x, scale, bias = op.tensors()
    _require_vectors(b, (scale, bias), x.shape[1])
    mean, inverse = statistics(b, x, range(2, x.rank), epsilon)
    return b.compute(x.shape, lambda i: (x[i] - mean[i]) * inverse[i] * scale[i[1]] + bias[i[1]])


@rule("GroupNormalization", dtypes=FLOATS, attributes=_STASH_IN_FLOAT32)
def group_normalization(
    b: ProgramBuilder, op: Operation, *, num_groups: int, epsilon: float = 1e-5
) -> Tensor:
    x, scale, bias = op.tensors()
    batch, channels, *spatial = x.shape
    width = channels // num_groups
    per_channel = op.node.opset >= 21  # before that, the parameters are per group
    _require_vectors(b, (scale, bias), channels if per_channel else num_groups)
    groups = b.reshape(x, (batch, num_groups, width, *spatial))
    mean, inverse = statistics(b, groups, range(2, groups.rank), epsilon)

    def apply(i: Shape) -> Expr:
        group = (i[0], i[1] // width, 0, *i[2:])
        parameter = i[1] if per_channel else group[1]
        return (x[i] - mean[group]) * inverse[group] * scale[parameter] + bias[parameter]

    return b.compute(x.shape, apply)


@rule(
    "BatchNormalization",
    since=7,
    dtypes=FLOATS,
    attributes={"spatial": (1,)},
)
def batch_normalization(
    b: ProgramBuilder, op: Operation, *, epsilon: float = 1e-5, momentum: float = 0.9, training_mode: int = 0
) -> list[Tensor]:
    x, *parameters = op.tensors()
    _require_vectors(b, parameters, x.shape[1] if x.rank > 1 else 1)
    parameters, running = [b.cast(parameter, x.dtype) for parameter in parameters], []
    if training_mode:
        current = _batch_statistics(b, x)
        running = [
            b.map(lambda old, new: old * momentum + new * (1 - momentum), *pair)
            for pair in zip(parameters[2:], current, strict=True)
        ]
        parameters[2:] = current
    scale, shift = _scale_and_shift(b, parameters, epsilon)

    def apply(i: Shape) -> Expr:
        channel = i[1] if x.rank > 1 else 0
        return x[i] * scale[channel] + shift[channel]

    return [b.compute(x.shape, apply), *running]


def _batch_statistics(b: ProgramBuilder, x: Tensor) -> list[Tensor]:
    """The mean and the variance of each channel."""
    axes = [axis for axis in range(x.rank) if axis != 1]
    mean = mean_along(b, x.shape, axes, x.__getitem__)
    variance = mean_along(b, x.shape, axes, lambda i: (x[i] - mean[i]) * (x[i] - mean[i]))
    return [b.reshape(each, (each.size,)) for each in (mean, variance)]


def _scale_and_shift(
    b: ProgramBuilder, parameters: Sequence[Tensor], epsilon: float
) -> tuple[Tensor, Tensor]:
    arrays = [parameter.data for parameter in parameters if parameter.data is not None]
    if len(arrays) == len(parameters):
        with np.errstate(all="ignore"):
            factor = arrays[0] / np.sqrt(arrays[3] + epsilon)
            return constant(factor), constant(arrays[1] - arrays[2] * factor)
    gain, bias, mean, variance = parameters
    scale = b.compute(gain.shape, lambda i: gain[i] / call("sqrt", variance[i] + epsilon))
    return scale, b.compute(gain.shape, lambda i: bias[i] - mean[i] * scale[i])


@rule("MeanVarianceNormalization", since=9, dtypes=FLOATS)
def mean_variance_normalization(
    b: ProgramBuilder, op: Operation, *, axes: Sequence[int] = (0, 2, 3)
) -> Tensor:
    x = op.tensor(0)
    mean, inverse = statistics(b, x, sorted(set(axes_in(axes, x.rank))), 0)
    return b.compute(x.shape, lambda i: (x[i] - mean[i]) * inverse[i])


@rule("LpNormalization", dtypes=FLOATS, attributes={"p": (1, 2)})
def lp_normalization(b: ProgramBuilder, op: Operation, *, axis: int = -1, p: int = 2) -> Tensor:
    x = op.tensor(0)
    norm = (reduce_l1 if p == 1 else reduce_l2)(b, x, [axis_in(axis, x.rank)])
    return b.compute(x.shape, lambda i: select(equal(norm[i], 0), 0, x[i] / norm[i]))


@rule("LRN", dtypes=FLOATS)
def local_response_normalization(
    b: ProgramBuilder, op: Operation, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Tensor:
    x = op.tensor(0)

    def square(i: Shape, r: Shape) -> Expr:
        channel = i[1] + r[0] - (size - 1) // 2
        neighbour = x[replaced(i, 1, channel)]
        return if_inside([channel], x.shape[1:2], neighbour * neighbour, 0)

    total = b.reduce("add", x.shape, [size], square)
    return b.compute(x.shape, lambda i: x[i] * call("pow", bias + alpha / size * total[i], -beta))
