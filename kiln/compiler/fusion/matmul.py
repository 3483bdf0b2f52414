"""Stages for matrix multiplication: the register tile, and the right operand packed into panels."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from kiln.compiler import dims
from kiln.compiler.dims import Dim, Shape
from kiln.compiler.fusion.buffers import Array, Buffers, Order, fill_stage
from kiln.compiler.fusion.machine import Machine, Tuning
from kiln.compiler.fusion.stages import Contraction, Stage, Tile, Total
from kiln.compiler.program.expr import Expr, Load, Tensor
from kiln.compiler.program.ops import Compute, MatMul, axes_of, broadcast_index, index_of

# Rows that lie a multiple of 4 KiB apart fall into one set of L1, which has eight ways.
TALLEST_TILE = 8
# Two FMA pipes with a latency of four cycles: a step with fewer sums in flight takes as long.
SUMS_IN_FLIGHT = 8


def choose_tile(rows: Dim, columns: Dim, tuning: Tuning) -> Tile:
    """The tile that fits the registers and takes the fewest cycles, counting what the edges waste."""
    machine = tuning.machine
    m, n = tuning.expect(rows), tuning.expect(columns)
    if machine.multiprocessors:
        return _block_tile(m, n, machine)
    if isinstance(rows, dims.Term):
        m = max(m, min(dims.interval(rows)[1], TALLEST_TILE))  # the panels must serve taller calls too
    spare = 1 if machine.has_fma else 2  # for the broadcast value, and the product where it is separate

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
    widths = (1, 2, 4, 8) if rows == 1 else (1, 2, 3, 4)
    ranked = sorted(map(tallest, widths), key=cost)
    return ranked[tuning.variant.tile % len(ranked)]


def _block_tile(rows: int, columns: int, machine: Machine) -> Tile:
    """On a GPU a tile belongs to a block of threads: the largest that leaves no multiprocessor idle."""
    tiles = [Tile(height, vectors, machine.lanes) for height, vectors in ((64, 2), (32, 2), (32, 1), (16, 1))]
    fitting = (tile for tile in tiles if tile.rows < 2 * rows and tile.columns < 2 * columns)
    busy = (t for t in fitting if -(-rows // t.rows) * -(-columns // t.columns) >= machine.multiprocessors)
    return next(busy, tiles[-1])


def pack_panels(weights: Array, tile: Tile) -> Array:
    """[..., K, N] to [..., panel, K, column], with zeros after the last column."""
    *batch, depth, columns = weights.shape
    whole, rest = divmod(columns, tile.columns)
    packed = np.zeros((*batch, whole + (rest > 0), depth, tile.columns), np.float32)
    body = weights[..., : columns - rest].reshape(*batch, depth, whole, tile.columns)
    packed[..., :whole, :, :] = body.swapaxes(-2, -3)
    if rest:
        packed[..., -1, :, :rest] = weights[..., -rest:]
    return packed


def packed_size(depth: Dim, columns: Dim, tile: Tile) -> Dim:
    return dims.ceil_div(columns, tile.columns) * depth * tile.columns


def pack_right(buffers: Buffers, shape: Shape, tile: Tile, value_at: Callable[[Shape], Expr]) -> Stage:
    """The stage that packs a [..., K, N] operand that is not known until the call."""
    *batch, depth, columns = shape

    def element(index: Shape) -> Expr:
        *outer, panel, k, lane = index
        # Columns past the end repeat the last one; their results are never stored.
        return buffers.flatten(value_at((*outer, k, dims.minimum(panel * tile.columns + lane, columns - 1))))

    return fill_stage((*batch, dims.ceil_div(columns, tile.columns), depth, tile.columns), element)


def runs_along(operand: Expr, axis: dims.Axis) -> bool:
    """Whether `operand` is a plain load of consecutive elements along `axis`."""
    return isinstance(operand, Load) and (axis.extent == 1 or dims.stride_of(operand.index[0], axis) == 1)


def as_reduction(op: MatMul) -> Compute:
    *batch, row, column = index_of(axes_of(op.output.shape))
    (k,) = index_of(axes_of(op.left.shape[-1:], "r"))
    left, right = (broadcast_index(batch, side.shape[:-2], op.output.shape[:-2]) for side in op.inputs)
    return Compute(
        op.output, op.left[(*left, row, k)] * op.right[(*right, k, column)], "add", op.left.shape[-1:]
    )


def is_worth_tiling(op: MatMul, tuning: Tuning) -> bool:
    """Packing at each call does not pay for a row or two, and one column would fill one lane."""
    if 0 in (op.output.size, op.left.size) or op.output.shape[-1] == 1:
        return False
    return op.right.data is not None or dims.interval(op.output.shape[-2])[1] > 2


def matmul_stages(op: MatMul, buffers: Buffers, order: Order) -> list[Stage]:
    *batch, _, columns = op.output.shape
    depth = op.left.shape[-1]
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
    k_axis = axes_of((1, depth), "r")[1]
    left_index = (*left_batch, row, *index_of([k_axis]))
    left = buffers.flatten(op.left[left_index])
    if not runs_along(left, k_axis):
        stages.append(fill_stage(op.left.shape, lambda index: buffers.flatten(op.left[index])))
        left = Load("float32", stages[-1].output, (dims.ravel(left_index, op.left.shape),))

    tile = choose_tile(rows, columns, buffers.tuning)
    if op.right.data is None:
        stages.append(pack_right(buffers, op.right.shape, tile, op.right.__getitem__))
        packed = stages[-1].output
    else:
        packed = constant_panels(buffers, op.right.data, tile)
    first = dims.ravel(right_batch, op.right.shape[:-2]) * packed_size(depth, columns, tile)
    core = Contraction((1, depth), left, Load("float32", packed, (first,)), len(outer), tile)

    buffers.place(op.output, None if shares_right else order)
    output, offset = buffers.locate(op.output, (*batch_index, row, column))
    return [*stages, Stage(output, shape, offset, Total("float32"), core)]


def constant_panels(buffers: Buffers, weights: Array, tile: Tile) -> Tensor:
    *batch, depth, columns = weights.shape
    size = buffers.tuning.expect(dims.product(batch) * packed_size(depth, columns, tile))
    return buffers.constant(weights, ("panels", tile.columns), size, lambda: pack_panels(weights, tile))
