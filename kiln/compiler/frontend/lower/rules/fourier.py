"""Fourier transforms as products with a constant basis. A long one is factored, as Cooley and Tukey do."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from kiln.compiler.frontend.infer.shapes.signals import default_dft_axis
from kiln.compiler.frontend.lower.operation import Operation, axis_in
from kiln.compiler.frontend.lower.registry import ANY_VALUE, rule
from kiln.compiler.ir.dims import Dim, Shape
from kiln.compiler.ir.expr import FLOATS, Expr, Tensor, if_less
from kiln.compiler.ir.program_builder import ProgramBuilder, Unsupported, constant

# Up to this length, one product is faster than two and the turn between them.
LONGEST_DIRECT = 128
# So short a float32 sum often cancels to exactly 0, where ORT's has noise, and a phase would then be 0 / 0.
LONGEST_IN_DOUBLE = 64
LONGEST_PRIME = 2048  # its basis has 16 million elements


@rule("DFT", since=17, dtypes=FLOATS)
def dft(
    b: ProgramBuilder, op: Operation, *, axis: int | None = None, inverse: int = 0, onesided: int = 0
) -> Tensor:
    if inverse and onesided:
        raise Unsupported("a one-sided inverse DFT is not implemented")
    x = op.tensor(0)
    axis = op.integers(2)[0] if op.has(2) else default_dft_axis(op.node) if axis is None else axis
    axis = axis_in(axis, x.rank)
    if axis == x.rank - 1 or x.shape[-1] not in (1, 2):
        raise Unsupported("its last axis must hold a real number, or the two parts of a complex one")
    length = _fixed(op.sizes(1)[0] if op.has(1) else x.shape[axis])
    order = [*(each for each in range(x.rank - 1) if each != axis), axis, x.rank - 1]
    rows = b.transpose(x, order)
    signal = b.compute(
        (*rows.shape[:-2], length, x.shape[-1]), lambda i: if_less(i[-2], x.shape[axis], rows[i], 0)
    )
    spectrum = _transform(b, signal, length // 2 + 1 if onesided else length, 1 if inverse else -1)
    if inverse:
        spectrum = b.map(lambda value: value / length, spectrum)
    return b.transpose(spectrum, [order.index(each) for each in range(x.rank)])


@rule("STFT", since=17, dtypes=FLOATS, attributes={"onesided": ANY_VALUE})
def stft(b: ProgramBuilder, op: Operation) -> Tensor:
    x, (step,) = op.tensor(0), op.integers(1)
    if x.shape[2:] not in ((), (1,)):
        raise Unsupported("STFT of a complex signal is not implemented")
    signal, window = b.reshape(x, x.shape[:2]), op.tensor(2) if op.has(2) else None
    length = _fixed(window.size if window else op.sizes(3)[0])
    b.require(length - op.sizes(3)[0] if op.has(3) else 0, "the window must be as long as a frame")
    b.require_at_most(length, x.shape[1], "the signal must be at least as long as a frame")
    dtype = "float64" if length <= LONGEST_IN_DOUBLE else x.dtype

    def sample(i: Shape) -> Expr:
        value = signal[i[0], i[1] * step + i[2]].astype(dtype)
        return value * window[i[2]].astype(dtype) if window else value

    spectrum = _transform(b, b.compute((*op.shape[:2], length, 1), sample), _fixed(op.shape[2]), -1)
    return b.cast(spectrum, x.dtype)


def _fixed(length: Dim) -> int:
    if not isinstance(length, int) or length < 1:
        raise Unsupported("the length of its transform is not fixed")
    return length


def _transform(b: ProgramBuilder, x: Tensor, bins: int, sign: int) -> Tensor:
    """From [..., length, 1 or 2] to the first `bins` frequencies, [..., bins, 2]."""
    lead, length, parts = x.shape[:-2], _fixed(x.shape[-2]), _fixed(x.shape[-1])
    short = max(
        factor for factor in range(1, min(math.isqrt(length), LONGEST_DIRECT) + 1) if length % factor == 0
    )
    if length <= LONGEST_DIRECT or short == 1:
        if length > LONGEST_PRIME:
            raise Unsupported(f"its length has a factor of {length} that does not split into small ones")
        basis = _rotations(length, bins, length, sign)[:, :, :parts].transpose(0, 2, 1, 3)
        matrix = constant(basis.reshape(length * parts, bins * 2).astype(x.dtype))
        rows = b.reshape(x, (x.size // (length * parts), length * parts))
        return b.reshape(b.matmul(rows, matrix), (*lead, bins, 2))
    long = length // short
    combs = b.compute((*lead, long, short, parts), lambda i: x[*i[:-3], i[-2] * long + i[-3], i[-1]])
    inner = _transform(b, combs, short, sign)
    turns = constant(_rotations(short, long, length, sign).transpose(2, 0, 1, 3).astype(x.dtype))

    def turned(i: Shape) -> Expr:
        real, imaginary = (inner[*i[:-3], i[-2], i[-3], part] * turns[part, *i[-3:]] for part in range(2))
        return real + imaginary

    outer = _transform(b, b.compute((*lead, short, long, 2), turned), -(-bins // short), sign)
    return b.compute((*lead, bins, 2), lambda i: outer[*i[:-2], i[-2] % short, i[-2] // short, i[-1]])


def _rotations(rows: int, columns: int, period: int, sign: int) -> np.ndarray[Any, Any]:
    """At [m, n], the 2x2 matrix that turns a row vector by m * n / period of a circle."""
    steps = np.outer(np.arange(rows), np.arange(columns)) % period
    angles = sign * 2 * np.pi / period * steps
    # Quarter turns are exact, so that the first bin of a real signal is real.
    cos, sin = (
        np.where(4 * steps % period, each, np.round(each)) for each in (np.cos(angles), np.sin(angles))
    )
    return np.stack([cos, sin, -sin, cos], axis=-1).reshape(rows, columns, 2, 2)
