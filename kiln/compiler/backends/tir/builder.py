"""A small builder of TIR statements, with the integer arithmetic of indices."""

from __future__ import annotations

import itertools
import math
from collections import ChainMap
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, TypeAlias

from tvm import ir, tirx

from kiln.compiler.ir import dims
from kiln.compiler.ir.dims import Atom, Axis, Dim

Tir: TypeAlias = Any  # a TIR expression, statement or buffer; TVM's classes carry no usable annotations


@dataclass(frozen=True)
class Span:
    start: Dim
    count: Dim


def nth_block(nth: Dim, size: Dim, whole: Dim) -> Span:
    # A factor that both have stays in sight, so that a loop over vectors is known to leave no remainder.
    factors = (factor for dim in (size, whole) for _, factor in dims.parts(dim))
    common = 1 if isinstance(size, int) else math.gcd(*factors)
    return Span(nth * size, common * dims.minimum(size // common, (whole - nth * size) // common))


def int64(value: int) -> Tir:
    return tirx.IntImm("int64", value)


def vector_type(dtype: str, lanes: int) -> str:
    held = "uint16" if dtype == "bfloat16" else dtype  # TVM's code generators cannot hold the real type
    return held if lanes == 1 else f"{held}x{lanes}"


def pointer_type(dtype: str) -> Tir:
    return ir.PointerType(ir.PrimType(vector_type(dtype, 1)))


def splat(value: Tir, lanes: int) -> Tir:
    return value if lanes == 1 else tirx.Broadcast(value, lanes)


def run(start: Tir, lanes: int) -> list[Tir]:
    """The index of `lanes` consecutive elements."""
    return [start if lanes == 1 else tirx.Ramp(start, int64(1), lanes)]


class TirBuilder:
    """Values that were computed in an enclosing scope are reused, so equal expressions cost once."""

    def __init__(self) -> None:
        self._blocks: list[list[Tir]] = [[]]
        self._names = itertools.count()
        self.known: ChainMap[object, Tir] = ChainMap()

    def emit(self, statement: Tir) -> None:
        self._blocks[-1].append(statement)

    def bind(self, value: Tir) -> Tir:
        """Evaluates `value` here, once.

        This is not TIR's Bind, whose range analysis takes exponential time on chains of selects and
        fails on vectors of bools. LLVM turns the variable into a register all the same.
        """
        variable = self.local(str(value.ty.dtype))
        self.set(variable, value)
        return tirx.BufferLoad(variable, [int64(0)])

    def block(self, write: Callable[[], None]) -> Tir:
        with self._scope() as statements:
            write()
        return _sequence(statements)

    def finish(self) -> Tir:
        return _sequence(self._blocks[0])

    @contextmanager
    def _scope(self) -> Iterator[list[Tir]]:
        self._blocks.append([])
        self.known = self.known.new_child()
        yield self._blocks[-1]
        self.known = self.known.parents
        self._blocks.pop()

    @contextmanager
    def loop(self, extent: Dim) -> Iterator[Dim]:
        if extent == 1:
            yield 0
            return
        dtype = self.counter_type(extent)
        count = self.integer(extent).astype(dtype)
        axis = Axis(f"n{next(self._names)}", extent)
        variable = tirx.Var(axis.name, dtype)
        with self._scope() as statements:
            self.known[axis] = variable.astype("int64")
            yield axis.dim
        self.emit(
            tirx.For(variable, tirx.IntImm(dtype, 0), count, tirx.ForKind.SERIAL, _sequence(statements))
        )

    @contextmanager
    def loops(self, axes: Sequence[Axis], spans: Sequence[Span] | None = None) -> Iterator[dict[Atom, Dim]]:
        """A nest with a loop for each axis, over its span or else its whole extent."""
        ranges = zip(axes, spans or [Span(0, axis.extent) for axis in axes], strict=False)
        with ExitStack() as nest:
            yield {axis: span.start + nest.enter_context(self.loop(span.count)) for axis, span in ranges}

    def counter_type(self, extent: Dim) -> str:
        return "int64"

    def branch(
        self, margin: Dim, then: Callable[[], None], otherwise: Callable[[], None] | None = None
    ) -> None:
        """`then` where margin >= 0. A side that is provably never taken is not written."""
        if dims.at_most(0, margin):
            then()
        elif not dims.at_most(margin, -1):
            condition = tirx.GE(self.integer(margin), int64(0))
            self.emit(
                tirx.IfThenElse(condition, self.block(then), self.block(otherwise) if otherwise else None)
            )
        elif otherwise:
            otherwise()

    def name(self, value: Dim, extent: Dim) -> Dim:
        """A new variable for `value`, which lies below `extent`: it keeps later algebra small."""
        if isinstance(value, int):
            return value
        return self.index(self.integer(value), extent)

    def index(self, value: Tir, extent: Dim) -> Dim:
        """An int64 that the kernel has computed, and that lies below `extent`."""
        axis = Axis(f"n{next(self._names)}", extent)
        self.known[axis] = value
        return axis.dim

    def array_at(self, address: Tir, dtype: str) -> Tir:
        return self.array_behind(tirx.reinterpret(pointer_type(dtype), tirx.Cast("uint64", address)), dtype)

    def array_behind(self, pointer: Tir, dtype: str) -> Tir:
        """Nothing is assumed about alignment: callers' arrays may lie anywhere."""
        dtype = vector_type(dtype, 1)
        array = tirx.decl_buffer((int64(dims.LARGEST_SIZE),), dtype, data_alignment=1, layout=None)
        self.emit(tirx.DeclBuffer(array, data=pointer))
        return array

    def local(self, dtype: str, size: int = 1, scope: str = "local") -> Tir:
        """A variable, or a small array; LLVM keeps it in registers where every index is constant."""
        if dtype.startswith("bool"):
            size *= 8  # TVM allots a bit for each, but stores a byte
        array = tirx.decl_buffer((int64(size),), vector_type(dtype, 1), scope=scope, layout=None)
        self.emit(tirx.AllocBuffer(array))
        return array

    def get(self, variable: Tir) -> Tir:
        return self.bind(tirx.BufferLoad(variable, [int64(0)]))

    def set(self, variable: Tir, value: Tir) -> None:
        self.emit(tirx.BufferStore(variable, value, [int64(0)]))

    def integer(self, dim: Dim) -> Tir:
        if isinstance(dim, int):
            return int64(dim)
        if dim not in self.known:
            total = None
            # The constant goes last, where it becomes part of an addressing mode.
            for atoms, factor in reversed(dim.parts):
                term = None if factor == 1 and atoms else int64(factor)
                for atom in atoms:
                    term = self.atom(atom) if term is None else tirx.Mul(self.atom(atom), term)
                total = term if total is None else tirx.Add(total, term)
            self.known[dim] = total if dims.as_atom(dim) else self.bind(total)
        return self.known[dim]

    def atom(self, atom: Atom) -> Tir:
        if atom not in self.known:
            self.known[atom] = self.bind(self._compute_atom(atom))
        return self.known[atom]

    def _compute_atom(self, atom: Atom) -> Tir:
        if not isinstance(atom, dims.Binary):
            raise LookupError(f"{atom} is used outside its loop")
        left, right = self.integer(atom.left), self.integer(atom.right)
        if atom.op == "stretch":
            return tirx.Select(tirx.EQ(left, int64(1)), right, left)
        if atom.op != "div":
            return {"min": tirx.Min, "max": tirx.Max}[atom.op](left, right)
        is_zero = tirx.EQ(right, int64(0))
        divisor = right if isinstance(atom.right, int) else tirx.Select(is_zero, int64(1), right)
        if dims.at_most(0, atom.left) and dims.at_most(0, atom.right):
            quotient = tirx.Cast("int64", tirx.Div(tirx.Cast("uint64", left), tirx.Cast("uint64", divisor)))
        else:
            inexact = tirx.NE(tirx.Mod(left, divisor), int64(0))
            rounded_up = tirx.And(inexact, tirx.LT(tirx.BitwiseXor(left, divisor), int64(0)))
            quotient = tirx.Sub(tirx.Div(left, divisor), tirx.Select(rounded_up, int64(1), int64(0)))
        return quotient if isinstance(atom.right, int) else tirx.Select(is_zero, int64(0), quotient)


def _sequence(statements: list[Tir]) -> Tir:
    nothing = tirx.Evaluate(tirx.IntImm("int32", 0))
    return tirx.SeqStmt(statements + [nothing] * (2 - len(statements)))
