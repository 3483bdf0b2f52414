"""Scan, and Loop with a known trip count, as one loop over the kernels of their body.

The loop's history is flat. It starts with two rows of all the states, one that an iteration reads and one
that it writes, in turn. After them comes a stack for each result that is read.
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
from kiln.compiler.ir.program import (
    ITERATION,
    Compute,
    Loop,
    Op,
    Scatter,
    StackedMatMul,
    Update,
    axes_of,
    index_of,
    live_ops,
)
from kiln.compiler.ir.program_builder import ProgramBuilder, Unsupported, constant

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
    return history.run(body, [*history.states(), *steps])


@rule("Loop", widens=False)
def loop(b: ProgramBuilder, op: Operation) -> list[Tensor]:
    body, trips = _fixed_body(op)
    states = state_count(op.node)
    history = _History(
        b, op, trips, [op.tensor(2 + nth) for nth in range(states)], body.outputs[1 + states :]
    )
    counter = history.varying(type_of(body.inputs[0])[0], lambda _: size_as(ITERATION.dim, "int64"))
    goes_on = constant(np.ones((1,) * len(type_of(body.inputs[1])[0]), np.bool_))
    return history.run(body, [counter, goes_on, *history.states()])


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
        sizes: list[Dim] = [0, *(x.size for x in initial)]
        *self.starts, self.width = accumulate(sizes)
        end = 2 * self.width
        for nth in range(len(initial), len(types)):
            self.starts.append(end)
            end += trips * dims.product(self.shapes[nth]) if op.is_needed(nth) else 0
        self.tensor = Tensor((end,), dtypes.pop())
        self._varying = {self.tensor}
        self._first = len(b.ops)

    def varying(self, shape: Shape, element: Callable[[Shape], Expr]) -> Tensor:
        self._varying.add(tensor := self.b.compute(shape, element))
        return tensor

    def states(self) -> list[Tensor]:
        """As this iteration finds them."""
        return [self._state(ITERATION.dim, nth) for nth in range(len(self.initial))]

    def run(self, body: Body, inputs: Sequence[Tensor]) -> list[Tensor]:
        """The node's outputs, given the inputs of one iteration."""
        b, states, first_requirement = self.b, len(self.initial), len(self.b.requirements)
        results = self.op.lower_body(body, inputs)[len(body.outputs) - len(self.shapes) :]
        for shape, result in zip(self.shapes, results, strict=True):
            b.require_shape(result.shape, shape, "a state must keep its shape")
        b.require_only_if(dims.minimum(self.trips, 1), first_requirement)
        if all(result.size == 0 for result in results):
            raise Unsupported("its results are empty")
        updates = tuple(
            self._update(nth, result)
            for nth, result in enumerate(results)
            if result.size != 0 and (nth < states or self.op.is_needed(nth))
        )
        ops = tuple(live_ops(self._take_varying_ops(), (update.source for update in updates)))
        if any(isinstance(each, Loop | Scatter) for each in ops):
            raise Unsupported("its body holds a loop, a recurrent op or a scatter")
        if any(isinstance(each, StackedMatMul) for each in ops):  # Sorting its rows takes a scatter.
            raise Unsupported("its body holds a mixture of experts")
        hoisted = tuple(op.output for op in b.ops[self._first :])
        if updates:
            b.add(Loop(self.tensor, self.trips, self._first_row(), ops, updates, hoisted))
        else:
            b.add(Compute(self.tensor, const(0, self.tensor.dtype)))
        last = [self._state(self.trips, nth) for nth in range(states)]
        return [*last, *map(self._stacked, range(states, min(len(results), len(self.op.node.outputs))))]

    def _offset(self, iteration: Dim, nth: int, i: Shape) -> Dim:
        """Of an element of the state that `iteration` starts with, or of the result that it gives."""
        shape = self.shapes[nth]
        row = iteration % 2 * self.width if nth < len(self.initial) else iteration * dims.product(shape)
        return self.starts[nth] + row + dims.ravel(i, shape)

    def _update(self, nth: int, result: Tensor) -> Update:
        iteration = ITERATION.dim + 1 if nth < len(self.initial) else ITERATION.dim
        return Update(result, (self._offset(iteration, nth, index_of(axes_of(result.shape))),))

    def _state(self, iteration: Dim, nth: int) -> Tensor:
        return self.b.compute(self.shapes[nth], lambda i: self.tensor[self._offset(iteration, nth, i)])

    def _take_varying_ops(self) -> list[Op]:
        """What is the same in every iteration stays behind, to run once."""
        made = self.b.ops[self._first :]
        for op in made:
            if not self._varying.isdisjoint(op.inputs):
                self._varying.add(op.output)
        self.b.ops[self._first :] = [op for op in made if op.output not in self._varying]
        return [op for op in made if op.output in self._varying]

    def _first_row(self) -> Tensor:
        starts = self.starts[: len(self.initial)]
        flat = [self.b.reshape(x, (x.size,)) for x in self.initial]
        if self.width == 0:
            return self.b.zeros((0,), self.tensor.dtype)

        def element(i: Shape) -> Expr:
            def part(nth: int) -> Expr:
                return flat[nth][(i[0] - starts[nth],)] if flat[nth].size != 0 else const(0, flat[nth].dtype)

            return piecewise(i[0], starts, part)

        return self.b.compute((self.width,), element)

    def _stacked(self, nth: int) -> Tensor:
        node, number = self.op.node, nth - len(self.initial)
        if not self.op.wants(nth):
            return self.tensor
        shape, dtype = self.op.output_type(nth)
        if not self.op.is_needed(nth):
            return self.b.zeros(shape, dtype)
        axis = axis_in(scan_setting(node, "scan_output_axes", number), len(shape))
        backwards = scan_setting(node, "scan_output_directions", number)

        def element(i: Shape) -> Expr:
            iteration = self.trips - 1 - i[axis] if backwards else i[axis]
            return self.tensor[self._offset(iteration, nth, (*i[:axis], *i[axis + 1 :]))]

        return self.b.compute(shape, element)
