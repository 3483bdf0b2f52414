"""The emitter of one processor's kernels."""

from collections.abc import Callable, Sequence
from functools import partial

from tvm import tirx

from kiln.compiler.backends.cpu.instructions import fence
from kiln.compiler.backends.cpu.machine import Machine
from kiln.compiler.backends.tir.builder import Tir, int64
from kiln.compiler.backends.tir.emitter import Emitter, lane_axis
from kiln.compiler.ir import dims
from kiln.compiler.ir.dims import Dim
from kiln.compiler.ir.expr import Expr


class CpuEmitter(Emitter):
    def __init__(self, machine: Machine) -> None:
        super().__init__()
        self.machine = machine

    def gather(self, node: Expr, lanes: int) -> Tir:
        """Lanes that repeat a few floats, as a group's filters do, are blended from their broadcasts."""
        places = [dims.substitute(node.indices[0], {lane_axis(lanes): lane}) for lane in range(lanes)]
        distinct = list(dict.fromkeys(places))
        if node.dtype != "float32" or 2 * len(distinct) > lanes:
            return super().gather(node, lanes)
        first, *others = (fence(self.value(node.rebuild((), (place,)), lanes), lanes) for place in distinct)
        for place, other in zip(distinct[1:], others, strict=True):
            picks = [lane + lanes * (places[lane] == place) for lane in range(lanes)]
            first = self.bind(tirx.Shuffle([first, other], picks))
        return first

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
