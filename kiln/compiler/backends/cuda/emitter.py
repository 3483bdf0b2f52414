"""Writes expressions as the TIR of one CUDA thread.

A GPU has no vector arithmetic, so a vector is a tuple of scalars, and only its loads and stores are wide.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np
from tvm import tirx

from kiln.compiler.backends.cuda import operations as device_operations
from kiln.compiler.backends.cuda.indices import IndexBuilder
from kiln.compiler.backends.cuda.instructions import CHUNK_BYTES
from kiln.compiler.backends.tir.builder import Tir, int64, pointer_type
from kiln.compiler.backends.tir.emitter import Emitter, Held, lane_axis
from kiln.compiler.ir import dims, expr
from kiln.compiler.ir.dims import Axis, Dim
from kiln.compiler.ir.expr import Call, Expr, Load, Tensor, When


class DeviceEmitter(IndexBuilder, Emitter):
    approximates = False  # CUDA's own functions are fast

    def __init__(self, threads: int, *, converts_bfloat16: bool) -> None:
        super().__init__()
        self.threads, self.converts_bfloat16 = threads, converts_bfloat16
        self.thread_axis = Axis("thread", threads)
        self.unchanging: set[Tensor] = set()  # may be read before the previous kernel has ended

    @property
    def thread(self) -> Dim:
        return self.thread_axis.dim

    def call(self, function: str, *arguments: Tir) -> None:
        self.emit(tirx.Evaluate(tirx.call_extern("void", function, *arguments)))

    @contextmanager
    def pragma_loop(self, extent: Dim, *, unrolled: bool) -> Iterator[Dim]:
        """A loop that nvcc unrolls whole, so that it may index registers, or else not at all."""
        with self.loop(extent) as index:
            yield index
        if extent != 1:
            loop = self._blocks[-1].pop()
            kind, notes = (tirx.ForKind.UNROLLED, {}) if unrolled else (loop.kind, {"disable_unroll": True})
            self.emit(tirx.For(loop.loop_var, loop.min, loop.extent, kind, loop.body, annotations=notes))

    def instance(self, cpp_type: str) -> Tir:
        """An object of an empty type, which picks an overload."""
        return tirx.call_pure_extern("int32", cpp_type)

    def pointer(self, array: Tir, index: int = 0) -> Tir:
        return tirx.address_of(tirx.BufferLoad(array, [int64(index)]))

    def address(self, tensor: Tensor, offset: Dim) -> Tir:
        return tirx.address_of(tirx.BufferLoad(self.arrays[tensor], [self.integer(offset)]))

    def declare_shared(self, tensor: Tensor, offset: Dim) -> None:
        """The tensor lies this many bytes into the block's dynamic shared memory."""
        pointer = tirx.call_pure_extern("handle", "kiln::shared_at", self.int32(offset))
        self.arrays[tensor] = self.array_behind(
            tirx.reinterpret(pointer_type(tensor.dtype), pointer), tensor.dtype
        )

    def zeros(self, dtype: str, size: int) -> Tir:
        array = self.local(dtype, size)
        self.call(f"kiln::clear<{size}>", self.pointer(array))
        return array

    def hoist(self, elements: Iterable[Expr], varying: Collection[Axis]) -> None:
        """Works out here the divisions in their indices that are the same all through a loop."""
        for node in expr.walk(*elements):
            for atom in (atom for index in node.indices for atom in dims.atoms_in(index)):
                if atom.variables.isdisjoint(varying):
                    self.atom(atom)

    def across_warp(self, reducer: str, value: Tir, dtype: str) -> Tir:
        """Every lane gets the result."""
        for distance in (16, 8, 4, 2, 1):
            value = self.bind(
                self.operate(reducer, dtype, [value, self._from_lane(value, dtype, distance)], 1)
            )
        return value

    def _from_lane(self, value: Tir, dtype: str, distance: int) -> Tir:
        """`value` as the lane holds it whose number differs from this one's in the bit `distance`."""
        carried = dtype if np.dtype(dtype).itemsize >= 4 else "int32"
        everyone = tirx.const(0xFFFFFFFF, "uint32")
        moved = tirx.call_extern(carried, "__shfl_xor_sync", everyone, tirx.Cast(carried, value), distance)
        return self.bind(tirx.Cast(dtype, moved))

    def save_faults(self, flags: Tir) -> None:
        faults = self.get(self.faults)
        # Threads may overwrite each other's flags, but any one of them is a true cause.
        report = self.block(lambda: self.set(self.array_behind(flags, "int32"), faults))
        self.emit(tirx.IfThenElse(tirx.NE(faults, tirx.IntImm("int32", 0)), report, None))

    def operate(self, op: str, dtype: str, args: Sequence[Tir], lanes: int) -> Tir:
        return device_operations.operate(op, dtype, args)

    def local(self, dtype: str, size: int = 1, scope: str = "local") -> Tir:
        element, _, lanes = dtype.partition("x")
        if lanes:
            return tuple(self.local(element) for _ in range(int(lanes)))
        return super().local(dtype, size, scope)

    def bind(self, value: Tir) -> Tir:
        return value if isinstance(value, tuple) else super().bind(value)

    def get(self, variable: Tir) -> Tir:
        return tuple(map(self.get, variable)) if isinstance(variable, tuple) else super().get(variable)

    def set(self, variable: Tir, value: Tir) -> None:
        for each, lane in (
            zip(variable, value, strict=True) if isinstance(variable, tuple) else [(variable, value)]
        ):
            super().set(each, lane)

    def value(self, node: Expr, lanes: int) -> Tir:
        if lanes > 1 and lane_axis(lanes) not in node.variables:
            return (self.value(node, 1),) * lanes
        return super().value(node, lanes)

    def store(self, tensor: Tensor, offset: Dim, value: Tir, lanes: int) -> None:
        if lanes == 1:
            return super().store(tensor, offset, value, 1)
        together = _aligned_run(tensor, offset, lanes)
        for first in range(0, lanes, together):
            at = dims.substitute(offset, {lane_axis(lanes): first})
            if together == 1:
                super().store(tensor, at, value[first], 1)
                continue
            registers = self.local(tensor.dtype, together)
            for nth in range(together):
                self.emit(tirx.BufferStore(registers, value[first + nth], [int64(nth)]))
            size = together * np.dtype(tensor.dtype).itemsize
            self.call(f"kiln::store<{size}>", self.address(tensor, at), self.pointer(registers))

    def _compute(self, node: Expr, lanes: int) -> Tir:
        if lanes == 1 or isinstance(node, When):
            return super()._compute(node, lanes)
        if isinstance(node, Call):
            args = [[self._held(each, arg.dtype) for each in self.value(arg, lanes)] for arg in node.args]
            return tuple(self.value(Call(node.dtype, node.op, each), 1) for each in zip(*args, strict=True))
        if not isinstance(node, Load) or (together := _aligned_run(node.tensor, node.index[0], lanes)) == 1:
            return self._lane_by_lane(node, lanes)
        registers, size = self.local(node.dtype, lanes), together * np.dtype(node.dtype).itemsize
        for first in range(0, lanes, together):
            at = dims.substitute(node.index[0], {lane_axis(lanes): first})
            self.call(f"kiln::load<{size}>", self.pointer(registers, first), self.address(node.tensor, at))
        return tuple(tirx.BufferLoad(registers, [int64(lane)]) for lane in range(lanes))

    def _call(self, node: Call, lanes: int) -> Tir:
        is_rounding = node.op == "cast" and (node.args[0].dtype, node.dtype) == ("float32", "bfloat16")
        if is_rounding and self.converts_bfloat16:
            return tirx.call_pure_extern("uint16", "kiln::to_bfloat16", self.value(node.args[0], 1))
        return super()._call(node, lanes)

    def _lane_by_lane(self, node: Expr, lanes: int) -> Tir:
        def in_lane(lane: int) -> Tir:
            def scalar(part: Expr) -> Expr:
                is_vector = isinstance(part, Held) and isinstance(part.variable, tuple)
                return self._held(self.value(part, lanes)[lane], part.dtype) if is_vector else part

            return self.value(expr.substitute(expr.transform(node, scalar), {lane_axis(lanes): lane}), 1)

        return tuple(map(in_lane, range(lanes)))

    def _held(self, value: Tir, dtype: str) -> Expr:
        """For a value that is bound already."""
        return Held(dtype, value, lane_axis(1), next(self._names))


def _aligned_run(tensor: Tensor, offset: Dim, lanes: int) -> int:
    """How many lanes one access can take. Every buffer starts on a multiple of 16 bytes."""
    if dims.stride_of(offset, lane_axis(lanes)) != 1:
        return 1
    start = dims.substitute(offset, {lane_axis(lanes): 0})
    together = min(lanes, CHUNK_BYTES // np.dtype(tensor.dtype).itemsize)
    while dims.exact_div(start, together) is None:
        together //= 2
    return together
