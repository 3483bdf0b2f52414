"""What LSTM, GRU and RNN share: the hoisted input projection, directions, lengths and the loop.

The hidden units are divided into blocks, and each block's gates lie side by side in the weights. A step is
then a matmul that is batched over the blocks, whose cell reads only its own block's sums. So both fuse into
one kernel, and a thread that keeps its blocks keeps their weights in its cache.

A step's tensors are [directions, blocks, batch, width]. Sequences all run for the whole length, each
from its own start: what a short one computes after its end is never read.

The history has the states of every step only if the output of every step is read. Otherwise it has two
rows, which take turns, and a short sequence carries its last state on to the end.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence

from kiln.compiler.frontend.lower.operation import Operation
from kiln.compiler.frontend.lower.scalars import piecewise
from kiln.compiler.ir import dims
from kiln.compiler.ir.dims import Dim, Shape
from kiln.compiler.ir.expr import Expr, Tensor, const, if_less, lookup
from kiln.compiler.ir.program import ITERATION, Loop, Update, axes_of, index_of
from kiln.compiler.ir.program_builder import ProgramBuilder, Unsupported, constant

# With an LSTM's four gates, one row of a block fills the widest register tile.
BLOCK_WIDTH = 32

_X, INPUT_WEIGHTS, STATE_WEIGHTS, _BIAS, _LENGTHS, _FIRST_STATE = range(6)


class Recurrence:
    def __init__(
        self, b: ProgramBuilder, op: Operation, hidden: int, direction: str, *, gates: int, states: int = 1
    ) -> None:
        self.b, self.op, self.hidden, self.direction, self.gates = b, op, hidden, direction, gates
        x = op.tensor(_X)
        if hidden < 1 or x.rank != 3:
            raise Unsupported("it needs a hidden_size, and an input of rank 3")
        self.steps, self.batch, _ = x.shape
        self.directions = 2 if direction == "bidirectional" else 1
        self.width = min(hidden, BLOCK_WIDTH)
        self.blocks = -(-hidden // self.width)
        self.dtype = x.dtype
        state = (states, self.directions, self.batch, self.blocks * self.width)
        self.keeps_all = op.is_needed(0)
        self.history = Tensor((self.steps + 1 if self.keeps_all else 2, *state), x.dtype)
        self.lengths = self._input(_LENGTHS, (self.batch,)) if op.has(_LENGTHS) else None

    def parameter(self, position: int, parts: int, *depth: Dim) -> Tensor:
        """Input [directions, parts * hidden, depth...] as [directions, blocks, parts, width, depth...]."""
        b, x = self.b, self._input(position, (self.directions, parts * self.hidden, *depth))
        x = self._padded(b.reshape(x, (self.directions, parts, self.hidden, *depth)))
        x = b.reshape(x, (self.directions, parts, self.blocks, self.width, *depth))
        return b.transpose(x, (0, 2, 1, *range(3, x.rank)))

    def bias(self) -> Tensor | None:
        """Its parts are the input's gates, and then the state's."""
        return self.parameter(_BIAS, 2 * self.gates) if self.op.has(_BIAS) else None

    def project(self, bias: Tensor | None, biased_gates: int) -> Callable[[Shape, int], Expr]:
        """One matmul for all steps and directions. The result gives an element of a gate in this iteration.

        It takes in the input's bias, and the state's for the first `biased_gates`.
        """
        b, x = self.b, self.op.tensor(_X)
        layout = (self.directions, self.blocks, self.gates, self.width)
        weights = b.reshape(
            self.parameter(INPUT_WEIGHTS, self.gates, x.shape[2]), (dims.product(layout), x.shape[2])
        )
        sums = self._product(x, b.transpose(weights, (1, 0)))
        if bias is not None:
            sums = b.map(operator.add, sums, b.reshape(self._summed(bias, biased_gates), sums.shape[-1:]))

        def element(i: Shape, gate: int) -> Expr:
            direction, block, row, unit = i
            step = self._position(direction, row, ITERATION.dim)
            return sums[step, row, dims.ravel((direction, block, gate, unit), layout)]

        return element

    def weights(self, *spans: range) -> list[Tensor]:
        """For each span of gates, the state's weights as [directions, blocks, hidden, gates * width]."""
        b, whole = self.b, self.parameter(STATE_WEIGHTS, self.gates, self.hidden)

        def part(span: range) -> Tensor:
            shape = (self.directions, self.blocks, len(span), self.width, self.hidden)
            if whole.data is not None:
                x = constant(whole.data[:, :, span.start : span.stop])
            else:
                x = b.compute(shape, lambda i: whole[*i[:2], i[2] + span.start, *i[3:]])
            return b.transpose(b.reshape(x, (*shape[:2], len(span) * self.width, self.hidden)), (0, 1, 3, 2))

        return list(map(part, spans))

    def state(self, i: Shape, nth: int = 0) -> Expr:
        """An element of the state that this iteration starts with."""
        direction, block, row, unit = i
        return self.history[self._row(ITERATION.dim), nth, direction, row, block * self.width + unit]

    def times(
        self, weights: Tensor, factor: Callable[[Shape], Expr] | None = None
    ) -> Callable[[Shape, int], Expr]:
        """The hidden state, perhaps scaled, times `weights`. The result gives an element of a gate."""

        def element(i: Shape) -> Expr:
            at = (i[0], i[3] // self.width, i[2], i[3] % self.width)
            return self.state(at) * factor(at) if factor else self.state(at)

        sums = self.b.matmul(self.b.compute((self.directions, 1, self.batch, self.hidden), element), weights)
        return lambda i, gate: sums[*i[:3], gate * self.width + i[3]]

    def compute(self, element: Callable[[Shape], Expr]) -> Tensor:
        return self.b.compute((self.directions, self.blocks, self.batch, self.width), element)

    def run(self, step: Callable[[], Sequence[Tensor]]) -> list[Tensor]:
        """The node's outputs. `step` writes one iteration and returns the next states, hidden first."""
        b, initial = self.b, self._initial()
        first = len(b.ops)
        updates = tuple(self._update(nth, state) for nth, state in enumerate(step()))
        body = tuple(b.ops[first:])
        del b.ops[first:]
        b.add(Loop(self.history, self.steps, initial, body, updates))
        return [self._every_step(), *map(self._last, range(len(updates)))]

    def _row(self, iteration: Dim) -> Dim:
        """Where the history has the states that `iteration` starts with."""
        return iteration if self.keeps_all else iteration % 2

    def _update(self, nth: int, computed: Tensor) -> Update:
        def until_its_end(i: Shape) -> Expr:
            return if_less(ITERATION.dim, self._length(i[2]), computed[i], self.state(i, nth))

        state = computed if self.keeps_all or self.lengths is None else self.compute(until_its_end)
        direction, block, row, unit = index_of(axes_of(state.shape))
        return Update(state, (self._row(ITERATION.dim + 1), nth, direction, row, block * self.width + unit))

    def _product(self, x: Tensor, weights: Tensor) -> Tensor:
        return self.b.matmul(x, weights)

    def _input(self, position: int, shape: Shape) -> Tensor:
        b, x = self.b, self.op.tensor(position)
        b.require_shape(x.shape, shape, f"the shape of input {position} must fit the others and hidden_size")
        return x if x.shape == shape else b.compute(shape, x.__getitem__)

    def _padded(self, x: Tensor) -> Tensor:
        """Axis 2, the hidden units, filled up to whole blocks."""
        return self.b.lengthen(x, 2, self.blocks * self.width - self.hidden)

    def _summed(self, bias: Tensor, biased_gates: int) -> Tensor:
        gates = self.gates
        if bias.data is not None:
            total = bias.data[:, :, :gates].copy()
            total[:, :, :biased_gates] += bias.data[:, :, gates : gates + biased_gates]
            return constant(total)
        return self.b.compute(
            (*bias.shape[:2], gates, self.width),
            lambda i: bias[i] + if_less(i[2], biased_gates, bias[*i[:2], gates + i[2], i[3]], 0),
        )

    def _initial(self) -> Tensor:
        shape = self.history.shape[1:]
        positions = range(_FIRST_STATE, _FIRST_STATE + dims.interval(shape[0])[1])
        given = [
            self._padded(self._input(at, (*shape[1:3], self.hidden))) if self.op.has(at) else None
            for at in positions
        ]

        def element(i: Shape) -> Expr:
            states = [const(0, self.dtype) if x is None else x[i[1:]] for x in given]
            return piecewise(i[0], range(len(states)), states.__getitem__)

        return self.b.compute(shape, element)

    def _length(self, row: Dim) -> Dim:
        return self.steps if self.lengths is None else lookup(self.lengths[row], self.steps + 1)

    def _position(self, direction: Dim, row: Dim, nth: Dim) -> Dim:
        """The step that a direction takes in iteration `nth`. The mapping is its own inverse."""
        backward = self._length(row) - 1 - nth
        if self.lengths is not None:
            backward = dims.maximum(backward, 0)
        return nth + (1 if self.direction == "reverse" else direction) * (backward - nth)

    def _every_step(self) -> Tensor:
        def element(i: Shape) -> Expr:
            step, direction, row, unit = i
            value = self.history[self._position(direction, row, step) + 1, 0, direction, row, unit]
            return if_less(step, self._length(row), value, 0)

        shape = (self.steps, self.directions, self.batch, self.hidden)
        return self.b.compute(shape, element) if self.keeps_all else self.b.zeros(shape, self.dtype)

    def _last(self, nth: int) -> Tensor:
        """As in ONNX Runtime, an empty sequence ends with zeros and not with its initial state."""

        def element(i: Shape) -> Expr:
            length = self._length(i[1])
            row = self._row(length if self.keeps_all else self.steps)
            return if_less(0, length, self.history[row, nth, *i], 0)

        return self.b.compute((self.directions, self.batch, self.hidden), element)
