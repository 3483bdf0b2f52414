"""Writes expressions as vector TIR.

A vector is an expression in the axis `lane_axis`. A load whose address is linear in it is one vector load;
whatever else differs between lanes, such as a lookup or a call to libm, is computed lane by lane.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tvm import tirx

from kiln.compiler.backends.tir import operations
from kiln.compiler.backends.tir.approximations import APPROXIMATIONS, LARGEST_ARGUMENTS
from kiln.compiler.backends.tir.builder import Tir, TirBuilder, int64, run, splat, vector_type
from kiln.compiler.ir import dims, expr
from kiln.compiler.ir.dims import Atom, Axis, Dim
from kiln.compiler.ir.expr import Call, Const, Expr, Index, Load, Lookup, Tensor, When


class FaultFlag(enum.IntFlag):
    """What a kernel can report; the host has the messages."""

    INDEX_OUT_OF_BOUNDS = 1
    DIVISION_BY_ZERO = 2


@dataclass(frozen=True, eq=False, repr=False)
class Held(Expr):
    """A value that is already in a TIR variable, with as many lanes as its user."""

    variable: Tir
    lane: Axis
    serial: int

    def spell(self) -> str:
        return f"held({self.serial})"

    @property
    def variables(self) -> frozenset[Atom]:
        return frozenset((self.lane,))


def lane_axis(lanes: int) -> Axis:
    return Axis("lane", lanes)


def lanes_from(start: Dim, lanes: int) -> Dim:
    return start if lanes == 1 else start + lane_axis(lanes).dim


class Emitter(TirBuilder):
    approximates = True

    def __init__(self) -> None:
        super().__init__()
        self.addresses: dict[Tensor, Tir] = {}
        self.arrays: dict[Tensor, Tir] = {}
        self.faults = self.local("int32")
        self.set(self.faults, tirx.IntImm("int32", 0))

    def declare(self, tensor: Tensor, address: Tir) -> None:
        self.addresses[tensor] = self.bind(address)
        self.arrays[tensor] = self.array_at(self.addresses[tensor], tensor.dtype)

    def operate(self, op: str, dtype: str, args: Sequence[Tir], lanes: int) -> Tir:
        return operations.operate(op, dtype, args, lanes)

    def hold(self, value: Tir, dtype: str, lanes: int) -> Expr:
        return Held(dtype, self.bind(value), lane_axis(lanes), next(self._names))

    def value(self, node: Expr, lanes: int) -> Tir:
        if isinstance(node, Held):
            return node.variable if node.lane.extent == lanes else self._one_lane(node)
        if isinstance(node, Const):
            return operations.constant(node.value, node.dtype, lanes)
        if (node, lanes) not in self.known:
            uniform = lanes > 1 and lane_axis(lanes) not in node.variables
            computed = splat(self.value(node, 1), lanes) if uniform else self._compute(node, lanes)
            self.known[node, lanes] = self.bind(computed)
        return self.known[node, lanes]

    def store(self, tensor: Tensor, offset: Dim, value: Tir, lanes: int) -> None:
        index = self.vector_index(offset, lanes)
        if index is not None:
            self.emit(tirx.BufferStore(self.arrays[tensor], value, index))
            return
        for lane in range(lanes):
            place = self.integer(dims.substitute(offset, {lane_axis(lanes): lane}))
            self.emit(tirx.BufferStore(self.arrays[tensor], tirx.Shuffle([value], [lane]), [place]))

    def vector_index(self, offset: Dim, lanes: int) -> list[Tir] | None:
        if lanes == 1:  # even if it looks up a held value, which counts as differing between lanes
            return [self.integer(offset)]
        stride = dims.stride_of(offset, lane_axis(lanes))
        if stride is None:
            return None
        start = self.integer(dims.substitute(offset, {lane_axis(lanes): 0}))
        return [tirx.Ramp(start, self.integer(stride), lanes)]

    def _compute(self, node: Expr, lanes: int) -> Tir:
        if isinstance(node, When):
            return self._choose(node, lanes)
        if isinstance(node, Call):
            return self._call(node, lanes)
        index = self.vector_index(node.indices[0], lanes)
        if index is None:
            return self.gather(node, lanes)
        if isinstance(node, Index):
            return index[0]
        assert isinstance(node, Load)
        return tirx.BufferLoad(self.arrays[node.tensor], index)

    def gather(self, node: Expr, lanes: int) -> Tir:
        """A load or an index whose lanes are no stride apart."""
        return self._lane_by_lane(node, lanes)

    def _call(self, node: Call, lanes: int) -> Tir:
        dtype = node.args[-1].dtype
        # The operands come first, so that the depth of an approximation does not add to theirs.
        args = [self.value(arg, lanes) for arg in node.args]
        if self.approximates and dtype == "float32" and node.op in APPROXIMATIONS:
            return self._approximate(node, args[0], lanes)
        if node.op == "cast":
            return operations.convert(args[0], dtype, node.dtype, lanes)
        if node.op == "bits":
            return tirx.reinterpret(vector_type(node.dtype, lanes), args[0])
        if not operations.is_scalar_only(node.op, dtype):
            return self.operate(node.op, dtype, args, lanes)
        return self._scalar_calls(node.op, dtype, args, lanes)

    def _approximate(self, node: Call, argument: Tir, lanes: int) -> Tir:
        value = self.value(APPROXIMATIONS[node.op](node.args[0]), lanes)
        if node.op not in LARGEST_ARGUMENTS:
            return value
        result = self.local(vector_type(node.dtype, lanes))
        self.set(result, value)
        is_large = self.value(expr.call("abs", node.args[0]) > LARGEST_ARGUMENTS[node.op], lanes)
        has_large = is_large
        if lanes > 1:
            has_large = tirx.call_llvm_pure_intrin("bool", "llvm.vector.reduce.or", is_large)

        def from_libm() -> None:
            exact = self._scalar_calls(node.op, node.dtype, [argument], lanes)
            self.set(result, tirx.Select(is_large, exact, value))

        self.emit(tirx.IfThenElse(has_large, self.block(from_libm), None))
        return self.get(result)

    def _scalar_calls(self, op: str, dtype: str, args: list[Tir], lanes: int) -> Tir:
        if lanes == 1:
            return self._scalar_call(op, dtype, args)
        each = ([self.bind(tirx.Shuffle([arg], [lane])) for arg in args] for lane in range(lanes))
        return tirx.Shuffle(
            [self.bind(self._scalar_call(op, dtype, one)) for one in each], list(range(lanes))
        )

    def _scalar_call(self, op: str, dtype: str, args: list[Tir]) -> Tir:
        if dtype in expr.FLOATS:
            return self.operate(op, dtype, args, 1)
        dividend, divisor = args
        is_zero = tirx.EQ(divisor, operations.constant(0, dtype))
        self._report(is_zero, FaultFlag.DIVISION_BY_ZERO)
        if dtype in expr.SIGNED:
            # The smallest integer divided by -1 traps too.
            negates = tirx.EQ(divisor, operations.constant(-1, dtype))
            dividend = tirx.Select(negates, self.operate("neg", dtype, [dividend], 1), dividend)
            is_zero = tirx.Or(is_zero, negates)
        safe = tirx.Select(is_zero, operations.constant(1, dtype), divisor)
        return self.operate(op, dtype, [dividend, safe], 1)

    def _report(self, happened: Tir, fault: FaultFlag) -> None:
        flag = tirx.Select(happened, tirx.IntImm("int32", int(fault)), tirx.IntImm("int32", 0))
        self.set(self.faults, tirx.BitwiseOr(self.get(self.faults), flag))

    def save_faults(self, address: Tir) -> None:
        flags = self.array_at(address, "int32")
        self.set(flags, tirx.BitwiseOr(self.get(flags), self.get(self.faults)))

    def _compute_atom(self, atom: Atom) -> Tir:
        if not isinstance(atom, Lookup):
            return super()._compute_atom(atom)
        index = self.value(atom.value, 1)
        outside = self.bind(
            tirx.GE(tirx.Cast("uint64", index), tirx.Cast("uint64", self.integer(atom.extent)))
        )
        self._report(outside, FaultFlag.INDEX_OUT_OF_BOUNDS)
        return tirx.Select(outside, int64(0), index)

    def _choose(self, node: When, lanes: int) -> Tir:
        result = self.local(vector_type(node.dtype, lanes))

        def take(side: Expr) -> Callable[[], None]:
            return lambda: self.set(result, self.value(side, lanes))

        lane = lane_axis(lanes)
        # The same sign, and free of the lane where vectors are aligned to the edge.
        margin = node.margin // lanes
        step = 0 if lanes == 1 else dims.stride_of(node.margin, lane)
        if step == 0 or lane not in dims.variables(margin):
            self.branch(node.margin if step == 0 else margin, take(node.then), take(node.otherwise))
        elif step is None:
            return self._lane_by_lane(node, lanes)
        else:
            ends = [dims.substitute(node.margin, {lane: end}) for end in (0, lanes - 1)]

            def not_all() -> None:
                self.branch(
                    dims.maximum(*ends),
                    lambda: self.set(result, self._lane_by_lane(node, lanes)),
                    take(node.otherwise),
                )

            self.branch(dims.minimum(*ends), take(node.then), not_all)
        return self.get(result)

    def _lane_by_lane(self, node: Expr, lanes: int) -> Tir:
        gathered = self.local(node.dtype, lanes)
        with self.loop(lanes) as lane:
            self.known["lane"] = self.integer(lane)
            one = self.value(expr.substitute(node, {lane_axis(lanes): lane}), 1)
            self.emit(tirx.BufferStore(gathered, one, [self.integer(lane)]))
        return self.bind(tirx.BufferLoad(gathered, run(int64(0), lanes)))

    def _one_lane(self, held: Held) -> Tir:
        lanes = held.lane.extent
        assert isinstance(lanes, int)
        if lanes == 1:
            return held.variable
        spilled = self.local(held.dtype, lanes)
        self.emit(tirx.BufferStore(spilled, held.variable, run(int64(0), lanes)))
        return self.bind(tirx.BufferLoad(spilled, [self.known["lane"]]))
