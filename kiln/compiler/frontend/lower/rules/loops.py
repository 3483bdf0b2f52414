"""Scan, and Loop with a known trip count, as one loop over the kernels of their body.

A row of the loop's history holds every carried value and every result of one iteration, end to end.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import accumulate

import numpy as np

from kiln.compiler.frontend.graph.control_flow import scan_setting, state_count, trip_count
from kiln.compiler.frontend.graph.model import Body, Value
from kiln.compiler.frontend.lower.operation import Operation, axis_in, type_of
from kiln.compiler.frontend.lower.registry import ANY_VALUE, rule
from kiln.compiler.frontend.lower.scalars import piecewise, size_as
from kiln.compiler.ir import dims
from kiln.compiler.ir.dims import Dim, Shape
from kiln.compiler.ir.expr import Expr, Tensor, const
from kiln.compiler.ir.program import ITERATION, Loop, Op, Scatter, Update, axes_of, index_of, live_ops
from kiln.compiler.ir.program_builder import ProgramBuilder, Unsupported, constant

# ONNX Runtime keeps only the latest state. Beyond this, all the earlier ones may not outweigh the results.
_MOST_HISTORY_BYTES = 64 << 20
_SETTINGS = (
    "num_scan_inputs",
    "scan_input_axes",
    "scan_input_directions",
    "scan_output_axes",
    "scan_output_directions",
)


@rule("Scan", since=9, attributes=dict.fromkeys(_SETTINGS, ANY_VALUE), widens=False)
def scan(b: ProgramBuilder, op: Operation) -> list[Tensor]:
    body, trips = _fixed_body(op)
    states, operands = state_count(op.node), op.tensors()
    history = _History(b, op, trips, operands[:states], body.outputs[states:])

    def step_of(nth: int, x: Tensor) -> Tensor:
        axis = axis_in(scan_setting(op.node, "scan_input_axes", nth), x.rank)
        b.require(x.shape[axis] - trips, "its sequences must have the same length")
        at = (
            trips - 1 - ITERATION.dim
            if scan_setting(op.node, "scan_input_directions", nth)
            else ITERATION.dim
        )
        return history.varying((*x.shape[:axis], *x.shape[axis + 1 :]), lambda i: x[*i[:axis], at, *i[axis:]])

    steps = [step_of(nth, x) for nth, x in enumerate(operands[states:])]
    return history.run(op.lower_body(body, [*history.states(), *steps]))


@rule("Loop", widens=False)
def loop(b: ProgramBuilder, op: Operation) -> list[Tensor]:
    body, trips = _fixed_body(op)
    states = state_count(op.node)
    history = _History(
        b, op, trips, [op.tensor(2 + nth) for nth in range(states)], body.outputs[1 + states :]
    )
    counter = history.varying(type_of(body.inputs[0])[0], lambda _: size_as(ITERATION.dim, "int64"))
    goes_on = constant(np.ones((1,) * len(type_of(body.inputs[1])[0]), np.bool_))
    return history.run(op.lower_body(body, [counter, goes_on, *history.states()])[1:])


def _fixed_body(op: Operation) -> tuple[Body, Dim]:
    if not op.node.bodies or (trips := trip_count(op.node)) is None:
        raise Unsupported("its trip count is not known before it runs")
    if op.node.bodies[0].symbols:
        raise Unsupported("sizes in its body can change from one iteration to the next")
    return op.node.bodies[0], trips


class _History:
    def __init__(
        self,
        b: ProgramBuilder,
        op: Operation,
        trips: Dim,
        initial: Sequence[Tensor],
        stacked: Sequence[Value],
    ) -> None:
        self.b, self.op, self.trips, self.initial = b, op, trips, initial
        types = [*((x.shape, x.dtype) for x in initial), *map(type_of, stacked)]
        dtypes = {dtype for _, dtype in types}
        if len(dtypes) != 1 or "float16" in dtypes:
            raise Unsupported("its states and results must have one type, other than float16")
        self.shapes = [shape for shape, _ in types]
        sizes: list[Dim] = [0, *map(dims.product, self.shapes)]
        *self.starts, width = accumulate(sizes)
        self.tensor = Tensor((trips + 1, width), dtypes.pop())
        self._varying = {self.tensor}
        self._first = len(b.ops)
        self._check_memory()

    def varying(self, shape: Shape, element: Callable[[Shape], Expr]) -> Tensor:
        self._varying.add(tensor := self.b.compute(shape, element))
        return tensor

    def states(self) -> list[Tensor]:
        """As this iteration finds them."""
        return [self._row(ITERATION.dim, nth) for nth in range(len(self.initial))]

    def run(self, results: Sequence[Tensor]) -> list[Tensor]:
        """The node's outputs, given those of one iteration."""
        b, states, updates = self.b, len(self.initial), []
        for start, shape, result in zip(self.starts, self.shapes, results, strict=True):
            b.require_shape(result.shape, shape, "a state must keep its shape")
            if result.size != 0:
                updates.append(Update(result, (start + dims.ravel(index_of(axes_of(result.shape)), shape),)))
        if not updates:
            raise Unsupported("its results are empty")
        body = live_ops(self._take_varying_ops(), results)
        if any(isinstance(each, Loop | Scatter) for each in body):
            raise Unsupported("its body holds a loop, a recurrent op or a scatter")
        b.add(Loop(self.tensor, self._first_row(), tuple(body), tuple(updates)))
        last = [self._row(self.trips, nth) for nth in range(states)]
        return [*last, *map(self._stacked, range(states, min(len(results), len(self.op.node.outputs))))]

    def _check_memory(self) -> None:
        usual, states = self.op.graph.usual, sum(x.size for x in self.initial)
        kept, whole = (dims.evaluate(size, usual) for size in (states * self.trips, self.tensor.size))
        if kept * np.dtype(self.tensor.dtype).itemsize > _MOST_HISTORY_BYTES and 2 * kept > whole:
            raise Unsupported("the states of all its iterations would take too much memory")

    def _element(self, row: Dim, nth: int, i: Shape) -> Expr:
        return self.tensor[row, self.starts[nth] + dims.ravel(i, self.shapes[nth])]

    def _row(self, row: Dim, nth: int) -> Tensor:
        return self.b.compute(self.shapes[nth], lambda i: self._element(row, nth, i))

    def _take_varying_ops(self) -> list[Op]:
        """What is the same in every iteration stays behind, to run once."""
        made = self.b.ops[self._first :]
        for op in made:
            if not self._varying.isdisjoint(op.inputs):
                self._varying.add(op.output)
        self.b.ops[self._first :] = [op for op in made if op.output not in self._varying]
        return [op for op in made if op.output in self._varying]

    def _first_row(self) -> Tensor:
        flat = [self.b.reshape(x, (x.size,)) for x in self.initial]

        def element(i: Shape) -> Expr:
            def part(nth: int) -> Expr:
                is_state = nth < len(flat) and flat[nth].size != 0
                return flat[nth][(i[0] - self.starts[nth],)] if is_state else const(0, self.tensor.dtype)

            return piecewise(i[0], self.starts[: len(flat) + 1], part)

        return self.b.compute(self.tensor.shape[1:], element)

    def _stacked(self, nth: int) -> Tensor:
        node, number = self.op.node, nth - len(self.initial)
        if not self.op.wants(nth):
            return self.tensor
        shape, _ = self.op.output_type(nth)
        axis = axis_in(scan_setting(node, "scan_output_axes", number), len(shape))
        backwards = scan_setting(node, "scan_output_directions", number)

        def element(i: Shape) -> Expr:
            row = self.trips - i[axis] if backwards else i[axis] + 1
            return self._element(row, nth, (*i[:axis], *i[axis + 1 :]))

        return self.b.compute(shape, element)
