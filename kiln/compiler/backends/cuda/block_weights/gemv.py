"""The schedule of a few float16 rows times weights in blocks, which reads each code once, where it lies.

The weights are the tensor cores' left operand, so a block takes 16 columns and 8 rows. Its warps divide the
depth. In a step, each of a column's four lanes takes a piece of codes that share a scale.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial
from typing import Self

from tvm import tirx

from kiln.compiler.backends.cuda.architecture import WARP, architecture_of
from kiln.compiler.backends.cuda.emitter import DeviceEmitter
from kiln.compiler.backends.cuda.instructions import CHUNK_BYTES, FRAGMENT_COLUMNS, FRAGMENT_ROWS
from kiln.compiler.backends.tir.builder import Tir, int64
from kiln.compiler.backends.tir.emitter import lanes_from
from kiln.compiler.backends.tir.results import Point, finish
from kiln.compiler.fusion.buffers import Buffers, flat_buffer
from kiln.compiler.fusion.contractions.block_matmul import BlockContraction
from kiln.compiler.ir import dims, expr
from kiln.compiler.ir.dims import Axis, Dim
from kiln.compiler.ir.expr import Expr, Load
from kiln.compiler.ir.program import axes_of, index_of
from kiln.compiler.ir.stages import Contraction, Rewriter, Stage

ROWS, COLUMNS = FRAGMENT_COLUMNS, FRAGMENT_ROWS
PIECES_IN_A_STEP = 4
# With 1 KiB in a warp's step, 16 warps then have four times what hides the latency of a multiprocessor.
STEPS_IN_FLIGHT, BUSY_WARPS = 4, 16
_HALVES_IN_A_CHUNK = CHUNK_BYTES // 2


@dataclass(frozen=True)
class BlockGemv(Contraction):
    """`right` is the byte that holds a weight's code. It, `scale` and `zero` are in (column, r1)."""

    scale: Expr
    zero: Expr
    bits: int
    piece: int  # in codes
    warps: int

    @property
    def threads(self) -> int:
        return self.warps * WARP

    @property
    def shared_bytes(self) -> int:
        return 4 * self.warps * ROWS * COLUMNS

    @property
    def exprs(self) -> tuple[Expr, ...]:
        return self.left, self.right, self.scale, self.zero

    def map(self, rewrite: Rewriter) -> Self:
        return replace(super().map(rewrite), scale=rewrite(self.scale), zero=rewrite(self.zero))


def with_block_gemv(stage: Stage, buffers: Buffers) -> list[Stage]:
    core, tuning = stage.core, buffers.tuning.at(stage.site)
    if not isinstance(core, BlockContraction):
        return [stage]
    weights, column, k = core.weights, index_of(stage.axes)[-1], axes_of(core.extents, "r")[1].dim
    block = column, k // weights.block
    zero = expr.const(weights.middle, "float32") if weights.zeros is None else weights.zeros[block]
    operands = weights.codes[column, k // (8 // weights.bits)], weights.scales[block], zero
    codes, scale, zero = map(buffers.flatten, operands)

    piece = min(weights.block, 8 * CHUNK_BYTES // weights.bits)
    steps = -(-tuning.expect(weights.depth) // (piece * PIECES_IN_A_STEP))
    blocks = tuning.expect(dims.product(gemv_grid(stage).values()))
    wanted = min(steps, BUSY_WARPS * architecture_of(tuning).multiprocessors // blocks)
    ranked = sorted((4, 8, 16), key=lambda warps: abs(warps - wanted))
    warps = ranked[tuning.variant.tile % len(ranked)]
    gemv = BlockGemv(core.extents, core.left, codes, 0, "float16", scale, zero, weights.bits, piece, warps)
    return [replace(stage, core=gemv)]


def gemv_grid(stage: Stage) -> dict[Axis, Dim]:
    """Neighbouring blocks share their weights."""
    rows, columns = stage.axes
    return {columns: dims.ceil_div(columns.extent, COLUMNS), rows: dims.ceil_div(rows.extent, ROWS)}


@dataclass(frozen=True)
class _Piece:
    """The registers that a lane fetches into, for one of its two columns."""

    codes: Tir
    scale: Tir
    zero: Tir


class GemvWriter:
    def __init__(self, code: DeviceEmitter, stage: Stage, core: BlockGemv, point: Point) -> None:
        """`point` is the block's place in `gemv_grid`."""
        self.code, self.stage, self.core = code, stage, core
        self.row_axis, self.column_axis = stage.axes
        self.depth_axis = axes_of(core.extents, "r")[1]
        self.top, self.leftmost = point[self.row_axis] * ROWS, point[self.column_axis] * COLUMNS
        self.warp = code.name(code.thread // WARP, core.warps)
        self.member = code.name(code.thread % PIECES_IN_A_STEP, PIECES_IN_A_STEP)
        group = code.name(code.thread % WARP // PIECES_IN_A_STEP, WARP // PIECES_IN_A_STEP)

        def clamped(position: Dim, axis: Axis) -> Dim:
            """Past the end the last one repeats, and its results are never stored."""
            return code.name(dims.minimum(position, axis.extent - 1), axis.extent)

        self.row = clamped(self.top + group, self.row_axis)
        self.columns = [clamped(self.leftmost + group + below, self.column_axis) for below in (0, 8)]
        self.pieces = dims.evaluate(core.extents[1], {}) // core.piece
        self.words = core.piece * core.bits // 32
        self.sums = code.zeros("float32", 4)

    def write(self) -> None:
        code, core = self.code, self.core
        steps = -(-self.pieces // (PIECES_IN_A_STEP * core.warps))  # of each warp
        slots = [
            [
                _Piece(code.local("uint32", self.words), code.local(core.scale.dtype), code.local("float32"))
                for _ in self.columns
            ]
            for _ in range(min(steps, STEPS_IN_FLIGHT))
        ]
        for nth, slot in enumerate(slots):
            self._fetch(nth, slot)
        code.call("kiln::await_previous_kernel")
        with code.loop(-(-steps // len(slots))) as turn:
            for nth, slot in enumerate(slots):
                step = turn * len(slots) + nth
                code.branch(self._pieces_after(step), partial(self._multiply, step, slot))
                ahead = step + len(slots)
                code.branch(self._pieces_after(ahead), partial(self._fetch, ahead, slot))
        self._finish()

    def _pieces_after(self, step: Dim) -> Dim:
        """Those after the first of the warp's step."""
        return self.pieces - 1 - (step * self.core.warps + self.warp) * PIECES_IN_A_STEP

    def _depth_at(self, step: Dim) -> Dim:
        """Where the lane's piece starts. Past the end the last one repeats, and is multiplied by zeros."""
        nth = self.pieces - 1 - dims.maximum(self._pieces_after(step) - self.member, 0)
        return self.code.name(nth, self.pieces) * self.core.piece

    def _fetch(self, step: Dim, slot: list[_Piece]) -> None:
        code, core, k = self.code, self.core, self._depth_at(step)
        for column, piece in zip(self.columns, slot, strict=True):
            at: Point = {self.column_axis: column, self.depth_axis: k}
            assert isinstance(core.right, Load)
            source = code.address(core.right.tensor, dims.substitute(core.right.index[0], at))
            code.call(f"kiln::load<{4 * self.words}>", code.pointer(piece.codes), source)
            code.set(piece.scale, code.value(expr.substitute(core.scale, at), 1))
            code.set(piece.zero, code.value(expr.substitute(core.zero, at), 1))

    def _multiply(self, step: Dim, slot: list[_Piece]) -> None:
        code, core = self.code, self.core
        activations = code.zeros("float16", core.piece)

        def read() -> None:
            k = self._depth_at(step)
            for first in range(0, core.piece, _HALVES_IN_A_CHUNK):
                at: Point = {
                    self.row_axis: self.row,
                    self.depth_axis: lanes_from(k + first, _HALVES_IN_A_CHUNK),
                }
                for nth, value in enumerate(code.value(expr.substitute(core.left, at), _HALVES_IN_A_CHUNK)):
                    code.emit(tirx.BufferStore(activations, value, [int64(first + nth)]))

        code.branch(self._pieces_after(step) - self.member if self.pieces % PIECES_IN_A_STEP else 0, read)
        weights = [
            each
            for piece in slot
            for each in (
                code.pointer(piece.codes),
                tirx.Cast("float32", code.get(piece.scale)),
                code.get(piece.zero),
            )
        ]
        name = f"kiln::multiply_codes<{core.bits}, {self.words}>"
        code.call(name, code.pointer(self.sums), code.pointer(activations), *weights)

    def _finish(self) -> None:
        """The warps' sums are added in a fixed order."""
        code, warps = self.code, self.core.warps
        sums = flat_buffer(warps * ROWS * COLUMNS)
        code.declare_shared(sums, 0)
        corner = code.int32(4 * self.warp * ROWS * COLUMNS)
        code.call(f"kiln::store_accumulators<1, 1, {ROWS}>", code.pointer(self.sums), corner)
        code.call("__syncthreads")
        row, column = code.thread // COLUMNS, code.thread % COLUMNS
        parts = [Load("float32", sums, ((warp * COLUMNS + column) * ROWS + row,)) for warp in range(warps)]
        at: Point = {self.row_axis: self.top + row, self.column_axis: self.leftmost + column}
        rows_left = dims.minimum(self.row_axis.extent - self.top, ROWS) - 1 - row
        room = dims.minimum(rows_left, self.column_axis.extent - 1 - at[self.column_axis])
        code.branch(room, lambda: finish(code, self.stage, at, sum(parts[1:], parts[0]), 1))
