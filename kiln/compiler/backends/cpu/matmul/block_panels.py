"""Gives a product with block-quantised weights its tile, and packs the codes and scales into panels.

A panel is [word][column], as any other. A word has the codes of consecutive steps: a step is one weight, or
with int8 activations the four bytes of a dot product. Codes never widen in the artifact.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np

from kiln.compiler.backends.cpu.machine import machine_of
from kiln.compiler.backends.cpu.matmul.panels import (
    PanelContraction,
    Tile,
    choose_tile,
    in_panel,
    pack_panels,
    packed_size,
)
from kiln.compiler.backends.cpu.matmul.products import Product, lossless_type
from kiln.compiler.fusion.buffers import Array, Buffers
from kiln.compiler.fusion.contractions.block_matmul import BlockContraction
from kiln.compiler.fusion.tuning import Tuning
from kiln.compiler.ir import dims, expr
from kiln.compiler.ir.dims import Dim
from kiln.compiler.ir.expr import Expr, Load, Tensor
from kiln.compiler.ir.program import axes_of
from kiln.compiler.ir.stages import Rewriter, Stage

BYTES_IN_A_STEP = 4


@dataclass(frozen=True)
class BlockPanels(PanelContraction):
    """`column_factors` are the first elements of the scales' panels, and of the zero points' if there are
    any."""

    bits: int
    block_steps: int
    run_steps: int  # an integer sum is scaled after this many
    column_factors: tuple[Load, ...]
    row_factors: tuple[Expr, ...]

    @property
    def is_integer(self) -> bool:
        return bool(self.row_factors)

    @property
    def step(self) -> int:
        return BYTES_IN_A_STEP if self.is_integer else 1

    @property
    def steps_in_a_word(self) -> int:
        return 32 // (self.bits * self.step)

    @property
    def packed(self) -> tuple[Load, ...]:
        return self.right, *self.column_factors

    @property
    def depth_multiple(self) -> int:
        return self.run_steps

    @property
    def is_narrow(self) -> bool:
        return self.steps_in_a_word > 1

    @property
    def dtype(self) -> str:
        return "float32"

    @property
    def exprs(self) -> tuple[Expr, ...]:
        return self.left, self.right, *self.column_factors, *self.row_factors

    def map(self, rewrite: Rewriter) -> Self:
        columns = tuple(load for load in map(rewrite, self.column_factors) if isinstance(load, Load))
        rows = tuple(map(rewrite, self.row_factors))
        return replace(super().map(rewrite), column_factors=columns, row_factors=rows)


def with_block_panels(stage: Stage, buffers: Buffers) -> list[Stage]:
    core = stage.core
    if not isinstance(core, BlockContraction):
        return [stage]
    weights, tuning, columns = core.weights, buffers.tuning.at(stage.site), stage.shape[-1]
    matrices = tuning.expect(weights.matrices(columns))
    step = BYTES_IN_A_STEP if core.row_factors else 1
    tile = (
        _integer_tile(stage.shape[0], columns, tuning)
        if step > 1
        else choose_tile(stage.shape[0], columns, Product(), tuning)
    )

    def in_panels(source: Tensor, height: Dim, dtype: str, rows: partial[Array]) -> Load:
        data, size = source.data, matrices * tuning.expect(packed_size(height, columns, tile))
        assert data is not None
        packed = buffers.constant(
            data,
            (tile.columns, step, matrices),
            size,
            lambda: pack_panels(
                rows(data).reshape(matrices, len(data) // matrices, -1).swapaxes(1, 2),
                tile,
                Product(right=dtype),
            ),
            dtype,
        )
        return Load(dtype, packed, (0,))

    words = weights.codes.shape[1] // 4
    interleaves = (weights.bits, step) == (4, 4)
    codes = in_panels(weights.codes, words, "int32", partial(_words, interleaves=interleaves))
    factors = []
    for factor in filter(None, (weights.scales, weights.zeros)):
        assert factor.data is not None
        dtype = lossless_type(factor.data, machine_of(tuning))
        factors.append(in_panels(factor, factor.shape[1], dtype, partial(np.asarray)))
        if matrices == 1:
            buffers.offer(
                factor.data, partial(in_panel, factors[-1].tensor, factor.shape[1], tile, "float32")
            )
    if matrices == 1 and weights.codes.data is not None:
        buffers.offer(weights.codes.data, partial(_byte, codes.tensor, words, tile, interleaves))
    extents = (1, core.extents[1] // step)
    codes = replace(codes, index=(expr.as_dim(core.right) * packed_size(extents[1], columns, tile),))
    left = expr.substitute(core.left, {axes_of(core.extents, "r")[1]: step * axes_of(extents, "r")[1].dim})
    sizes = weights.bits, weights.block // step, weights.run // step
    packed = BlockPanels(
        extents, left, codes, 0, "float32", tile, Product(), *sizes, tuple(factors), core.row_factors
    )
    return [replace(stage, core=packed)]


def _integer_tile(rows: Dim, columns: Dim, tuning: Tuning) -> Tile:
    """With 32 registers integer and float accumulators both fit. With 16 the float ones wait in L1."""
    machine = machine_of(tuning)
    shapes = [(4, 3), (6, 2)] if machine.registers > 16 else [(4, 2), (3, 3)]
    count = tuning.expect(columns)
    shapes.sort(key=lambda shape: 16 * (-count % (shape[1] * machine.lanes)) // count)  # by sixteenths wasted
    height, vectors = shapes[tuning.variant.tile % len(shapes)]
    return Tile(max(min(height, dims.interval(rows)[1]), 1), vectors, machine.lanes)


def _words(codes: Array, *, interleaves: bool) -> Array:
    """Interleaved, a word's low nibbles are its first four codes and its high nibbles the next four."""
    words = np.ascontiguousarray(codes).view(np.uint32)
    if interleaves:
        for mask, shift in ((0x0000FF00, 8), (0x00F000F0, 4)):  # a perfect shuffle of the nibbles
            swapped = (words ^ words >> shift) & mask
            words = (words ^ swapped ^ swapped << shift).view(np.uint32)
    return words.view(np.int32)


def _byte(panels: Tensor, words: Dim, tile: Tile, interleaves: bool, offset: Dim) -> Expr:
    word, nth = in_panel(panels, words, tile, "int32", offset // 4), offset % 4

    def shifted(bits: Dim) -> Expr:
        return expr.call("shr", word, expr.index_value(bits).astype("int32"))

    if not interleaves:
        return shifted(8 * nth).astype("uint8")
    low = nth % 2 * 16 + nth // 2 * 4
    return (shifted(low) & 0x0F | shifted(low + 4) & 0xF0).astype("uint8")
