"""The epilogue of a warpgroup's tile, straight from its accumulators.

A thread holds two neighbours of each eight columns of the right slab. The slab's rows are fetched in such
an order that these are a whole vector of the result's columns, so stores coalesce with no shuffle.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
from tvm import tirx

from kiln.compiler.backends.cuda.architecture import REGISTERS, WARP
from kiln.compiler.backends.cuda.emitter import DeviceEmitter
from kiln.compiler.backends.cuda.instructions import CHUNK_BYTES, FRAGMENT_COLUMNS, FRAGMENT_ROWS
from kiln.compiler.backends.cuda.matmul.tiling import Gemm
from kiln.compiler.backends.cuda.vectors import lanes_along
from kiln.compiler.backends.tir.builder import Tir
from kiln.compiler.backends.tir.emitter import lanes_from
from kiln.compiler.backends.tir.results import Point, with_total
from kiln.compiler.ir import dims, expr
from kiln.compiler.ir.dims import Dim
from kiln.compiler.ir.expr import Call, Expr, Load
from kiln.compiler.ir.stages import Stage

QUAD = 4  # the threads that share a row


@dataclass(frozen=True)
class RegisterEpilogue:
    stage: Stage
    core: Gemm

    @cached_property
    def lanes(self) -> int:
        """No more than one store takes, or the quad's stores would leave gaps."""
        widest = CHUNK_BYTES // np.dtype(self.stage.output.dtype).itemsize
        return min(lanes_along(self.stage, self.stage.axes[-1]), widest, self.core.tile.columns // QUAD)

    @property
    def run(self) -> int:
        """The neighbouring columns that a thread holds."""
        return max(self.lanes, 2)

    @property
    def columns_in_flight(self) -> int:
        """Their loads are issued together, and take registers beside the accumulators."""
        tile = self.core.tile
        is_alone = 2 * tile.registers > REGISTERS
        return math.gcd(tile.columns, 64 if is_alone and REGISTERS // tile.threads > 255 else 32)

    def column_of(self, slab_row: Dim) -> Dim:
        """The tile's column that this row of the right slab is to hold."""
        span = QUAD * self.run
        fragment, thread = slab_row % span // FRAGMENT_COLUMNS, slab_row % FRAGMENT_COLUMNS // 2
        return slab_row // span * span + thread * self.run + 2 * fragment + slab_row % 2

    def write(self, code: DeviceEmitter, sums: Tir, point: Point, top: Dim, leftmost: Dim) -> None:
        stage, tile, lanes, run = self.stage, self.core.tile, self.lanes, self.run
        row_axis, column_axis = stage.axes[self.core.row_axis], stage.axes[-1]
        warp, quad = code.name(code.thread // WARP, code.threads // WARP), code.thread % WARP // QUAD
        first_row = top + warp * FRAGMENT_ROWS + code.name(quad, WARP // QUAD)
        first_column = leftmost + run * code.name(code.thread % QUAD, QUAD)
        vectors = column_axis.extent // lanes

        def result(start: Dim, nth: int, half: int) -> tuple[Expr, Dim, Dim]:
            """A vector's value and offset, and the room past it. It lies `nth` into the run after `start`."""
            row, vector = first_row + 8 * half, (first_column + start + nth) // lanes
            places = (start // 2 + i // 2 * 4 + 2 * half + i % 2 for i in range(nth, nth + lanes))
            held = tuple(code.bind(tirx.BufferLoad(sums, [code.integer(place)])) for place in places)
            total = code.hold(held if lanes > 1 else held[0], self.core.dtype, lanes)
            # Clamped, so that only the store is conditional.
            at = point | {
                row_axis: dims.minimum(row, row_axis.extent - 1),
                column_axis: lanes_from(dims.minimum(vector, vectors - 1) * lanes, lanes),
            }
            room = dims.minimum(row_axis.extent - 1 - row, vectors - 1 - vector)
            return (
                with_total(expr.substitute(stage.value, at), total),
                dims.substitute(stage.offset, at),
                room,
            )

        together = self.columns_in_flight
        with code.pragma_loop(tile.columns // together, unrolled=True) as batch:
            starts = (batch * together + start for start in range(0, together, QUAD * run))
            results = [result(*place) for place in itertools.product(starts, range(0, run, lanes), range(2))]
            # nvcc moves no load above a store, nor above a branch within a function such as erf.
            for load in (load for value, _, _ in results for load in _certain_loads(value)):
                code.value(load, lanes)
            for value, offset, room in results:
                code.branch(room, partial(code.store, stage.output, offset, code.value(value, lanes), lanes))


def _certain_loads(value: Expr) -> Iterator[Load]:
    """Those that are under no condition."""
    seen, pending = {value}, [value]
    while pending:
        node = pending.pop()
        if isinstance(node, Load):
            yield node
        elif isinstance(node, Call):
            pending += [arg for arg in node.args if arg not in seen]
            seen.update(node.args)
