"""The epilogue of a block's tile. Accumulators pass through shared memory, to store whole vectors."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial

from kiln.compiler.backends.cuda.emitter import DeviceEmitter
from kiln.compiler.backends.cuda.matmul.tiling import sums_pitch
from kiln.compiler.backends.cuda.vectors import lanes_along
from kiln.compiler.backends.tir.emitter import lanes_from
from kiln.compiler.backends.tir.results import Point, with_total
from kiln.compiler.fusion.buffers import flat_buffer
from kiln.compiler.ir import dims, expr
from kiln.compiler.ir.dims import Axis, Dim
from kiln.compiler.ir.expr import Load
from kiln.compiler.ir.stages import Stage, operation_count

# An epilogue that loads for each row, as a residual does, has this many rows' loads in flight.
ROWS_IN_FLIGHT = 8
# Operations: from about one exp on, fewer rows keep the code short.
LONG_EPILOGUE = 16


def write_epilogue(
    code: DeviceEmitter, stage: Stage, point: Point, place: Mapping[Axis, tuple[Dim, int]], dtype: str
) -> None:
    """`place` has the tile's start and size along the rows and then the columns. The tile is stored."""
    (row_axis, (top, height)), (column_axis, (leftmost, width)) = place.items()
    pitch = sums_pitch(width)
    accumulators = flat_buffer(height * pitch, dtype)
    code.declare_shared(accumulators, 0)
    code.call("__syncthreads")

    lanes = lanes_along(stage, column_axis)
    across = 1 << (width // lanes - 1).bit_length()  # threads in a row
    stride = code.threads // across
    first_row, vector = code.name(code.thread // across, stride), code.name(code.thread % across, across)
    column = lanes_from(vector * lanes, lanes)
    passes = -(-height // stride)
    together = 1
    if any(row_axis in load.variables for load in expr.loads(stage.value)):
        together = min(passes, ROWS_IN_FLIGHT if operation_count(stage.value) < LONG_EPILOGUE else 2)

    def rows() -> None:
        with code.loop(passes // together) as iteration:
            stores = []
            for nth in range(together):
                row = first_row + (iteration * together + nth) * stride
                # Only the store is conditional, so that the loads of all rows can be issued first.
                clamped = code.name(dims.minimum(top + row, row_axis.extent - 1), row_axis.extent)
                at = point | {row_axis: clamped, column_axis: leftmost + column}
                total = Load(dtype, accumulators, (dims.minimum(row, height - 1) * pitch + column,))
                value = code.value(with_total(expr.substitute(stage.value, at), total), lanes)
                room = dims.minimum(row_axis.extent - top, height) - 1 - row
                stores.append(
                    (room, partial(code.store, stage.output, dims.substitute(stage.offset, at), value, lanes))
                )
            for room, store in stores:
                code.branch(room, store)

    code.branch(dims.minimum(column_axis.extent - leftmost, width) - 1 - vector * lanes, rows)
