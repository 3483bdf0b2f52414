"""Stages for 1-D convolution by Winograd's F(m, r) on eight points, with m + r = 9.

A long window is cut into chunks of r taps, which become part of the product's depth, and a dilated one is a
dense one on each strand of the signal. Each tile transforms all that it reads, so that the three stages share
their rows and run as one kernel.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from kiln.compiler.backends.cpu.conv.winograd import BYTES_PER_CYCLE, TRANSFORM_CYCLES, pick
from kiln.compiler.backends.cpu.kernel import CACHE_LINE
from kiln.compiler.backends.cpu.machine import machine_of
from kiln.compiler.backends.cpu.matmul.products import Product
from kiln.compiler.fusion.buffers import Array, Buffers, fill_stage, flat_buffer
from kiln.compiler.fusion.contractions.windows import pixel_reader
from kiln.compiler.fusion.tuning import Tuning
from kiln.compiler.ir import dims
from kiln.compiler.ir.expr import Expr, Load, Total, fma
from kiln.compiler.ir.program import Conv, axes_of, index_of
from kiln.compiler.ir.stages import Contraction, Reduction, Stage

# With 0 and infinity. Their powers are exact, and these pairs magnify rounding least.
_FINITE = np.array([0, 1, -1, 2, -2, 0.5, -0.5])
POINTS = len(_FINITE) + 1
# Row i has the coefficients of the polynomial that is 0 at every other finite point.
_IMAGE = np.array(
    [np.pad(np.poly(np.delete(_FINITE, i))[::-1], (0, 1)) for i in range(POINTS - 1)]
    + [np.poly(_FINITE)[::-1]]
)


@dataclass(frozen=True)
class Chunking:
    chunks: int
    taps: int  # in each chunk

    @property
    def results(self) -> int:
        """Of one tile."""
        return POINTS + 1 - self.taps


def choose_chunking(op: Conv, product: Product, tuning: Tuning) -> Chunking | None:
    """The one that is expected to be fastest; None for direct convolution."""
    filters, channels, *window = map(tuning.expect, op.weights.shape)
    fits = len(window) == 1 and window[0] > 1 and op.strides == (1,) and op.groups == 1
    if not fits or op.exact or op.weights.data is None or "winograd" in tuning.disabled_passes:
        return None
    lanes = machine_of(tuning).lanes
    if product != Product() or min(filters, channels) < 2 * lanes:
        return None
    (length,), (gap,), pairs = window, op.dilations, filters * channels
    samples, _, width = map(tuning.expect, op.output.shape)

    def cycles(way: Chunking | None) -> float:
        rows = samples * (-(-width // (way.results * gap)) * gap if way else width)
        products = POINTS * way.chunks if way else length
        multiplying = max(max(rows, 4) * pairs / (2 * lanes), 4 * pairs / BYTES_PER_CYCLE)
        vectors = POINTS * (way.chunks * channels + filters) / lanes if way else 0
        return products * multiplying + rows * vectors * TRANSFORM_CYCLES

    ways = [Chunking(-(-length // taps), taps) for taps in range(2, min(length, POINTS - 2) + 1)]
    ranked = sorted((None, *ways), key=cycles)
    return ranked[tuning.variant.algorithm % len(ranked)]


def _powers(count: int) -> Array:
    """Evaluates a polynomial with this many coefficients at each point."""
    return np.vstack([np.vander(_FINITE, count, increasing=True), np.eye(count)[-1]])


def _weighted(factors: Array, terms: Sequence[Expr]) -> Expr:
    pairs = [(float(factor), term) for factor, term in zip(factors, terms, strict=True) if factor]
    (factor, total), *rest = sorted(pairs, key=lambda pair: pair[0] != 1)
    total = total if factor == 1 else total * factor
    for factor, term in rest:
        total = total + term if factor == 1 else fma(term, factor, total)
    return total


def _transform_image(pixels: Sequence[Expr]) -> list[Expr]:
    """Opposite points share the sums over the even and the odd pixels."""
    points = [_weighted(_IMAGE[0], pixels)]
    for row in _IMAGE[1:-1:2]:
        even, odd = (_weighted(row[parity::2], pixels[parity::2]) for parity in (0, 1))
        points += [even + odd, even - odd]
    return [*points, _weighted(_IMAGE[-1], pixels)]


def _transform_products(products: Sequence[Expr], count: int) -> list[Expr]:
    pairs = list(zip(products[1:-1:2], products[2:-1:2], strict=True))
    by_parity = [a + b for a, b in pairs], [a - b for a, b in pairs]
    return [
        _weighted(column[[0, 1, 3, 5, 7]], [products[0], *by_parity[power % 2], products[-1]])
        for power, column in enumerate(_powers(count).T)
    ]


def winograd_1d_stages(op: Conv, buffers: Buffers, way: Chunking) -> list[Stage]:
    weights, (gap,), m = op.weights.data, op.dilations, way.results
    assert weights is not None
    filters, channels, length = weights.shape
    samples, _, width = op.output.shape
    grid, depth = (samples, dims.ceil_div(width, m * gap), gap), way.chunks * channels
    tiles = dims.product(grid)
    pitch = POINTS * depth + CACHE_LINE // 4  # so that a tile's rows do not fall into one set of L1
    stages, pixel = pixel_reader(op, buffers)

    shape = (tiles, way.chunks, POINTS, channels)
    row, chunk, point, channel = index_of(axes_of(shape))
    sample, block, strand = dims.unravel(row, grid)
    start = block * m + chunk * way.taps
    pixels = [pixel(sample, ((start + n) * gap + strand,), channel) for n in range(POINTS)]
    offset = row * pitch + point * depth + chunk * channels + channel
    spread = Stage(
        flat_buffer(tiles * pitch), shape, offset, pick(_transform_image(pixels), point), unrolled=1
    )

    def as_matrices() -> Array:
        padded = np.pad(
            np.asarray(weights, np.float64), [(0, 0), (0, 0), (0, way.chunks * way.taps - length)]
        )
        scales = np.append(np.diag(_IMAGE[:-1] @ _powers(POINTS)[:-1].T), 1)
        taps = padded.reshape(filters, channels, way.chunks, way.taps).transpose(3, 2, 1, 0)
        return np.tensordot(_powers(way.taps) / scales[:, None], taps, 1)

    matrices = buffers.constant(weights, ("winograd", way), POINTS * depth * filters, as_matrices)
    products = fill_stage((tiles, POINTS, filters), lambda _: Total("float32"))
    row, point, column = index_of(products.axes)
    k = index_of(axes_of((1, depth), "r"))[1]
    left = Load("float32", spread.output, (row * pitch + point * depth + k,))
    right = Load("float32", matrices, (dims.ravel((point, k, column), (POINTS, depth, filters)),))
    products = replace(products, core=Contraction((1, depth), left, right, 0, op.precision))

    row, step, column = index_of(axes_of((tiles, m, filters)))
    sample, block, strand = dims.unravel(row, grid)
    sums = [products.output[(row * POINTS + n) * filters + column] for n in range(POINTS)]
    place = (block * m + step) * gap + strand
    output, offset = buffers.locate(op.output, (sample, column, place))
    result = Reduction("add", (), pick(_transform_products(sums, m), step))
    guards = (width - 1 - place,) if width % (m * gap) != 0 else ()
    gathered = Stage(output, (tiles, m, filters), offset, Total("float32"), result, guards, unrolled=1)
    return [*stages, spread, products, gathered]
