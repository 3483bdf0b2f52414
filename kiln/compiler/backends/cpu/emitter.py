"""The emitter of one processor's kernels."""

from collections.abc import Callable, Sequence
from functools import partial

from tvm import tirx

from kiln.compiler.backends.cpu.machine import Machine
from kiln.compiler.backends.tir.builder import Tir, int64
from kiln.compiler.backends.tir.emitter import Emitter
from kiln.compiler.ir.dims import Dim


class CpuEmitter(Emitter):
    def __init__(self, machine: Machine) -> None:
        super().__init__()
        self.machine = machine

    def aligned_room(self, vectors: int) -> Tir:
        """An address on the stack. TVM aligns that to 16 bytes, where most vectors would span two lines."""
        width = 4 * self.machine.lanes
        room = self.local("uint8", (vectors + 1) * width)
        start = tirx.reinterpret("uint64", tirx.address_of(tirx.BufferLoad(room, [int64(0)])))
        return self.bind(
            tirx.BitwiseAnd(tirx.Add(tirx.Cast("int64", start), int64(width - 1)), int64(-width))
        )

    def dispatch(self, needed: Dim, sizes: Sequence[int], write: Callable[[int], None]) -> None:
        """Writes code for each size, largest first. The smallest that is at least `needed` runs."""
        size, *smaller = sizes
        margin = needed - smaller[0] - 1 if smaller else 0
        self.branch(margin, partial(write, size), partial(self.dispatch, needed, smaller, write))

    def transposed(self, vectors: Sequence[Tir]) -> list[Tir]:
        """Of a square. Each round swaps one bit of the row with that bit of the lane."""
        lanes, rows = len(vectors), list(vectors)
        for bit in (1 << n for n in range(lanes.bit_length() - 1)):
            low = [lanes + lane - bit if lane & bit else lane for lane in range(lanes)]
            for row in (row for row in range(lanes) if not row & bit):
                pair = [rows[row], rows[row + bit]]
                rows[row] = self.bind(tirx.Shuffle(pair, low))
                rows[row + bit] = self.bind(tirx.Shuffle(pair, [lane + bit for lane in low]))
        return rows
