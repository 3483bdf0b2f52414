"""Gives a contraction its instruction and register tile, and packs its right operand into panels."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from kiln.compiler.backends.cpu.machine import Machine, machine_of
from kiln.compiler.backends.cpu.matmul.products import Product, lossless_type, product_for
from kiln.compiler.fusion.buffers import Array, Buffers, fill_stage
from kiln.compiler.fusion.contractions.right_operand import constant_matrices, matrix_axes, right_element
from kiln.compiler.fusion.tuning import Tuning
from kiln.compiler.ir import dims
from kiln.compiler.ir.dims import Dim, Shape
from kiln.compiler.ir.expr import Expr, Load, Tensor, call, substitute
from kiln.compiler.ir.program import axes_of, index_of
from kiln.compiler.ir.short_sums import longest_run
from kiln.compiler.ir.stages import Contraction, Stage

# Rows that lie a multiple of 4 KiB apart fall into one set of L1, which has eight ways.
TALLEST_TILE = 8
# Two FMA pipes with a latency of four cycles: a step with fewer accumulators takes as long.
FEWEST_ACCUMULATORS = 8
# Steps of the sum in one iteration of the loop: enough to hide its counter and the prefetch.
UNROLL = 4


@dataclass(frozen=True)
class Tile:
    """The block of results that a contraction keeps in registers."""

    rows: int
    vectors: int
    lanes: int

    @property
    def columns(self) -> int:
        return self.vectors * self.lanes


@dataclass(frozen=True)
class PanelContraction(Contraction):
    """`right` is the first element of an operand that is packed as [panel][tap][depth][column].

    The depth counts steps of the `product`, and `left` is a step's first element.
    """

    right: Load
    tile: Tile
    product: Product

    @property
    def step(self) -> int:
        return self.product.group

    @property
    def packed(self) -> tuple[Load, ...]:
        """All that lies in panels."""
        return (self.right,)

    @property
    def depth_multiple(self) -> int:
        """The depth is cut into blocks only at multiples of this."""
        return UNROLL

    @property
    def is_narrow(self) -> bool:
        """Whether the weights have to be widened before they are multiplied."""
        return self.product.left == "float32" != self.product.right


def with_panels(stage: Stage, buffers: Buffers) -> list[Stage]:
    """A contraction's stage, after the one that packs its right operand if that is not constant."""
    core = stage.core
    if not isinstance(core, Contraction) or isinstance(core, PanelContraction):
        return [stage]
    tuning = buffers.tuning.at(stage.site)
    product = product_for(core.left.dtype, machine_of(tuning), core.precision)
    columns, extents = stage.shape[-1], (core.extents[0], core.extents[1] // product.group)
    weights = constant_matrices(stage, core, buffers)
    if weights and product.instruction and product.instruction.saturates:
        by_tap = buffers.constants[weights.buffer]().reshape(
            -1, tuning.expect(core.extents[1]), weights.shape[-1]
        )
        product = replace(product, run=longest_run(by_tap))
    tile = choose_tile(stage.shape[core.row_axis], columns, product, tuning)
    each = packed_size(dims.product(extents), columns, tile)
    packing = []
    if weights:
        pack, size = partial(pack_panels, tile=tile, product=product), weights.shape[0] * tuning.expect(each)
        packed = weights.packed(buffers, (tile.columns, product), size, pack, product.panel_dtype)
        number = weights.number
        source = buffers.sources.get(weights.buffer)
        if (
            source is not None
            and source.shape == weights.shape[1:]
            and product.left == "float32"
            and product.right in ("float32", lossless_type(source, machine_of(tuning)))
        ):
            buffers.offer(source.T, partial(in_panel, packed, extents[1], tile, "float32"))
    else:
        axes = matrix_axes(stage, core)
        shape = (*(axis.extent for axis in axes), dims.product(core.extents), columns)
        packing = [pack_right(shape, tile, product, lambda i: right_element(stage, core, i[:-2], *i[-2:]))]
        packed, number = packing[0].output, dims.ravel(index_of(axes), shape[:-2])
    left = core.left
    if product.group > 1:
        step = index_of(axes_of(extents, "r"))[1]
        left = substitute(left, {axes_of(core.extents, "r")[1]: product.group * step})
    panels = Load(packed.dtype, packed, (number * each,))
    tiled = PanelContraction(extents, left, panels, core.row_axis, core.precision, tile, product)
    return [*packing, replace(stage, core=tiled)]


def panel_count(stage: Stage) -> Dim:
    assert isinstance(stage.core, PanelContraction)
    inner = stage.shape[stage.core.row_axis + 1 : -1]
    return dims.product(inner) * dims.ceil_div(stage.shape[-1], stage.core.tile.columns)


def tile_of(vectors: int, machine: Machine, product: Product, rows: int = TALLEST_TILE) -> Tile:
    """The tallest of this width that fits the registers, up to `rows`."""
    fitting = (machine.registers - product.spare_registers(machine)) // vectors - 1
    return Tile(max(min(fitting, TALLEST_TILE, rows), 1), vectors, machine.lanes)


def step_cycles(height: float, vectors: int) -> float:
    """Panels stream from L2, where a vector costs about twice what a broadcast from L1 does."""
    products, loads = height * vectors, height + vectors
    return max(products, loads, FEWEST_ACCUMULATORS) + (loads + vectors) / 8


def choose_tile(rows: Dim, columns: Dim, product: Product, tuning: Tuning) -> Tile:
    """The tile that fits the registers and takes the fewest cycles, counting what the edges waste."""
    machine = machine_of(tuning)
    m, n = tuning.packing.expect(rows), tuning.expect(columns)
    if isinstance(rows, dims.Term):
        m = max(m, min(dims.interval(rows)[1], TALLEST_TILE))  # the panels must serve taller calls too

    def cost(tile: Tile) -> float:
        count = -(-m // tile.rows)
        return count * -(-n // tile.columns) * step_cycles(m / count, tile.vectors)

    # One row takes each weight straight from memory, and needs the width to have enough accumulators.
    widths = (1, 2, 3, 4, 6, 8) if rows == 1 else (1, 2, 3, 4)
    ranked = sorted((tile_of(width, machine, product, dims.interval(rows)[1]) for width in widths), key=cost)
    return ranked[tuning.variant.tile % len(ranked)]


@np.errstate(over="ignore")  # A weight too large for float16 becomes infinite, and the check finds it.
def pack_panels(weights: Array, tile: Tile, product: Product) -> Array:
    """[..., K, N] to [..., panel, step, column], with zeros after the last column."""
    weights = product.steps(weights)
    *batch, depth, columns = weights.shape
    whole, rest = divmod(columns, tile.columns)
    packed = np.zeros((*batch, whole + (rest > 0), depth, tile.columns), product.panel_dtype)
    body = weights[..., : columns - rest].reshape(*batch, depth, whole, tile.columns)
    packed[..., :whole, :, :] = body.swapaxes(-2, -3)
    if rest:
        packed[..., -1, :, :rest] = weights[..., -rest:]
    if product.steps_at_once == 2:  # A column's two steps lie side by side.
        return packed.reshape(-1, 2, tile.columns).swapaxes(1, 2).reshape(packed.shape)
    return packed


def packed_size(depth: Dim, columns: Dim, tile: Tile) -> Dim:
    return dims.ceil_div(columns, tile.columns) * depth * tile.columns


def in_panel(panels: Tensor, height: Dim, tile: Tile, dtype: str, offset: Dim) -> Expr:
    """The element at `offset` of the [N, height] array whose transpose was packed."""
    column, row = offset // height, offset % height
    return panels[(column // tile.columns * height + row) * tile.columns + column % tile.columns].astype(
        dtype
    )


def pack_right(shape: Shape, tile: Tile, product: Product, value_at: Callable[[Shape], Expr]) -> Stage:
    """The stage that packs a [..., K, N] operand that is not known until the call."""
    *batch, depth, columns = shape

    def element(index: Shape) -> Expr:
        *outer, panel, k, lane = index
        # Columns past the end repeat the last one; their results are never stored.
        column = dims.minimum(panel * tile.columns + lane, columns - 1)
        if product.group == 1:
            return value_at((*outer, k, column))
        low, high = (value_at((*outer, 2 * k + n, column)).astype("int32") for n in (0, 1))
        return (low & 0xFFFF) | call("shl", high, 16)

    steps = depth // product.group
    return fill_stage((*batch, dims.ceil_div(columns, tile.columns), steps, tile.columns), element)
