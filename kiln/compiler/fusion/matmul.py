"""Stages for matrix multiplication: the register tile, and the right operand packed into panels."""

from __future__ import annotations

from collections.abc import Callable, Hashable

import numpy as np

from kiln.compiler import dims
from kiln.compiler.dims import Dim, Shape
from kiln.compiler.fusion.buffers import Array, Buffers, Order, fill_stage
from kiln.compiler.fusion.machine import Machine, Tuning
from kiln.compiler.fusion.products import Product, product_for
from kiln.compiler.fusion.stages import Contraction, Stage, Tile, Total
from kiln.compiler.program.expr import Expr, Load, Tensor, call, substitute
from kiln.compiler.program.ops import Compute, MatMul, axes_of, broadcast_index, index_of

# Rows that lie a multiple of 4 KiB apart fall into one set of L1, which has eight ways.
TALLEST_TILE = 8
# Two FMA pipes with a latency of four cycles: a step with fewer sums in flight takes as long.
SUMS_IN_FLIGHT = 8


def choose_tile(rows: Dim, columns: Dim, product: Product, tuning: Tuning) -> Tile:
    """The tile that fits the registers and takes the fewest cycles, counting what the edges waste."""
    machine = tuning.machine
    m, n = tuning.expect(rows), tuning.expect(columns)
    if machine.multiprocessors:
        return _block_tile(m, n, machine)
    if isinstance(rows, dims.Term):
        m = max(m, min(dims.interval(rows)[1], TALLEST_TILE))  # the panels must serve taller calls too
    spare = product.spare_registers(machine)

    def tallest(vectors: int) -> Tile:
        fit = (machine.registers - spare) // vectors - 1
        return Tile(max(min(fit, TALLEST_TILE, dims.interval(rows)[1]), 1), vectors, machine.lanes)

    def cost(tile: Tile) -> float:
        count = -(-m // tile.rows)
        height = m / count
        sums, loads = height * tile.vectors, height + tile.vectors
        # Panels stream from L2, where a vector costs about twice what a broadcast from L1 does.
        return count * -(-n // tile.columns) * (max(sums, loads, SUMS_IN_FLIGHT) + (loads + tile.vectors) / 8)

    # One row takes each weight straight from memory, and needs the width to keep enough sums in flight.
    widths = (1, 2, 3, 4, 6, 8) if rows == 1 else (1, 2, 3, 4)
    ranked = sorted(map(tallest, widths), key=cost)
    return ranked[tuning.variant.tile % len(ranked)]


def _block_tile(rows: int, columns: int, machine: Machine) -> Tile:
    """On a GPU a tile belongs to a block of threads: the largest that leaves no multiprocessor idle."""
    tiles = [Tile(height, vectors, machine.lanes) for height, vectors in ((64, 2), (32, 2), (32, 1), (16, 1))]
    fitting = (tile for tile in tiles if tile.rows < 2 * rows and tile.columns < 2 * columns)
    busy = (t for t in fitting if -(-rows // t.rows) * -(-columns // t.columns) >= machine.multiprocessors)
    return next(busy, tiles[-1])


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
    return packed


def packed_size(depth: Dim, columns: Dim, tile: Tile) -> Dim:
    return dims.ceil_div(columns, tile.columns) * depth * tile.columns


def pack_right(
    buffers: Buffers, shape: Shape, tile: Tile, product: Product, value_at: Callable[[Shape], Expr]
) -> Stage:
    """The stage that packs a [..., K, N] operand that is not known until the call."""
    *batch, depth, columns = shape

    def element(index: Shape) -> Expr:
        *outer, panel, k, lane = index
        # Columns past the end repeat the last one; their results are never stored.
        column = dims.minimum(panel * tile.columns + lane, columns - 1)
        if product.group == 1:
            return buffers.flatten(value_at((*outer, k, column)))
        low, high = (buffers.flatten(value_at((*outer, 2 * k + n, column))).astype("int32") for n in (0, 1))
        return (low & 0xFFFF) | call("shl", high, 16)

    steps = depth // product.group
    return fill_stage((*batch, dims.ceil_div(columns, tile.columns), steps, tile.columns), element)


def runs_along(operand: Expr, axis: dims.Axis) -> bool:
    """Whether `operand` is a plain load of consecutive elements along `axis`."""
    return isinstance(operand, Load) and (axis.extent == 1 or dims.stride_of(operand.index[0], axis) == 1)


def as_reduction(op: MatMul) -> Compute:
    *batch, row, column = index_of(axes_of(op.output.shape))
    (k,) = index_of(axes_of(op.left.shape[-1:], "r"))

    def factor(side: int, *place: Dim) -> Expr:
        x = op.inputs[side]
        index = (*broadcast_index(batch, x.shape[:-2], op.output.shape[:-2]), *place)
        if not op.zeros:
            return x[index]
        zero = op.zeros[side]
        return x[index].astype("int32") - zero[broadcast_index(index, zero.shape, x.shape)]

    return Compute(op.output, factor(0, row, k) * factor(1, k, column), "add", op.left.shape[-1:])


def is_worth_tiling(op: MatMul) -> bool:
    """Packing at each call does not pay for a row or two, and one column would fill one lane."""
    if 0 in (op.output.size, op.left.size) or op.output.shape[-1] == 1:
        return False
    return op.right.data is not None or dims.interval(op.output.shape[-2])[1] > 2


def matmul_stages(op: MatMul, buffers: Buffers, order: Order) -> list[Stage]:
    *batch, _, columns = op.output.shape
    product = product_for(op.left.dtype, buffers.tuning.machine, op.precision)
    depth = op.left.shape[-1] // product.group
    shares_right = all(size == 1 for size in op.right.shape[:-2])
    # With one right operand for the whole batch, the batch is just more rows.
    outer = () if shares_right else tuple(size for size in batch if size != 1)
    rows = dims.product(op.output.shape[:-1]) if shares_right else op.output.shape[-2]
    shape = (*outer, rows, columns)
    *outer_index, row, column = index_of(axes_of(shape))
    if shares_right:
        *batch_index, row = dims.unravel(row, op.output.shape[:-1])
    else:
        batch_index = [0 if size == 1 else outer_index.pop(0) for size in batch]
    left_batch, right_batch = (broadcast_index(batch_index, side.shape[:-2], batch) for side in op.inputs)

    stages = []
    k_axis, step_axis = (axes_of((1, extent), "r")[1] for extent in (op.left.shape[-1], depth))
    left_index = (*left_batch, row, *index_of([k_axis]))
    left = buffers.flatten(op.left[left_index])
    if not runs_along(left, k_axis):
        stages.append(fill_stage(op.left.shape, lambda index: buffers.flatten(op.left[index])))
        left = Load(product.left, stages[-1].output, (dims.ravel(left_index, op.left.shape),))
    if product.group > 1:
        left = substitute(left, {k_axis: product.group * index_of([step_axis])[0]})

    tile = choose_tile(rows, columns, product, buffers.tuning)
    if op.right.data is None:
        stages.append(pack_right(buffers, op.right.shape, tile, product, op.right.__getitem__))
        packed = stages[-1].output
    else:
        size = dims.product(op.right.shape[:-2]) * packed_size(depth, columns, tile)
        packed = constant_panels(buffers, op.right.data, "panels", size, tile, product)
    first = dims.ravel(right_batch, op.right.shape[:-2]) * packed_size(depth, columns, tile)
    core = Contraction((1, depth), left, Load(packed.dtype, packed, (first,)), len(outer), tile, product)

    buffers.place(op.output, None if shares_right else order)
    output, offset = buffers.locate(op.output, (*batch_index, row, column))
    return [*stages, Stage(output, shape, offset, Total(product.total), core)]


def constant_panels(
    buffers: Buffers,
    weights: Array,
    form: Hashable,
    size: Dim,
    tile: Tile,
    product: Product,
    as_matrices: Callable[[Array], Array] = np.asarray,
) -> Tensor:
    """`form` names `as_matrices`, which turns the weights into [..., K, N]."""
    return buffers.constant(
        weights,
        (form, tile.columns, product),
        buffers.tuning.expect(size),
        lambda: pack_panels(as_matrices(weights), tile, product),
        product.panel_dtype,
    )
