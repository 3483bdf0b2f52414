"""Translate TIR expressions: into a Dim where they depend only on position, and otherwise into an Expr."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from kiln.compiler.ir import dims
from kiln.compiler.ir.dims import Dim
from kiln.compiler.ir.expr import Expr, Tensor, call, const, if_less, index_value, lookup, select
from kiln.compiler.ir.program_builder import ProgramBuilder, Unsupported

Tir: TypeAlias = Any  # TVM's classes carry no usable annotations

_ON_DIMS: dict[str, Callable[[Dim, Dim], Dim]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "FloorDiv": dims.floor_div,
    "FloorMod": lambda a, b: a - dims.floor_div(a, b) * b,
    "Min": dims.minimum,
    "Max": dims.maximum,
}
_ON_VALUES = frozenset({"Add", "Sub", "Mul", "Div", "Min", "Max", "And", "Or", "EQ", "LT", "LE"})
_MIRRORED = {"GT": "lt", "GE": "le"}
_FUNCTIONS = frozenset({"ceil", "erf", "exp", "floor", "log", "sqrt", "tanh"})


def kind_of(node: Tir) -> str:
    return type(node).__name__


def dtype_of(node: Tir) -> str:
    return str(node.ty.dtype)


@dataclass(frozen=True)
class Scope:
    """What the variables and buffers of a block stand for."""

    builder: ProgramBuilder
    variables: Mapping[Tir, Dim]
    buffers: Mapping[Tir, Tensor]
    elements: Dim = 1  # how many the block computes
    guard: Expr | None = None  # the condition on data under which TIR would evaluate this at all

    def size(self, node: Tir) -> Dim:
        if (size := self._dim(node)) is None:
            raise Unsupported("TVM's loops for it have a length that depends on data")
        return size

    def value(self, node: Tir) -> Expr:
        kind, dtype = kind_of(node), dtype_of(node)
        if kind in ("IntImm", "FloatImm"):
            return const(node.value, dtype)
        if (position := self._dim(node)) is not None:
            return index_value(position).astype(dtype)
        if kind in _ON_VALUES:
            return call(kind.lower(), self.value(node.a), self.value(node.b))
        if kind in _MIRRORED:
            return call(_MIRRORED[kind], self.value(node.b), self.value(node.a))
        if kind == "Cast":
            return self.value(node.value).astype(dtype)
        if kind == "TensorLoad" and node.source in self.buffers:
            tensor = self.buffers[node.source]
            return tensor[[self._index(i, n) for i, n in zip(node.indices, tensor.shape, strict=True)]]
        if kind == "Call":
            return self._call(node.op.name.rpartition(".")[2], list(node.args))
        raise Unsupported(f"TVM's code for it has an expression that is not translated ({kind})")

    def _dim(self, node: Tir) -> Dim | None:
        kind = kind_of(node)
        if dtype_of(node) not in ("int32", "int64"):
            return None
        if kind == "IntImm":
            return int(node.value)
        if kind == "Cast":
            return self._dim(node.value)
        if kind in _ON_DIMS:
            a, b = self._dim(node.a), self._dim(node.b)
            return None if a is None or b is None else _ON_DIMS[kind](a, b)
        return self.variables.get(node)

    def _index(self, node: Tir, extent: Dim) -> Dim:
        position = self._dim(node)
        if position is not None and (
            self.guard is None or (dims.at_most(0, position) and dims.at_most(position, extent - 1))
        ):
            return position
        self.builder.require_if_empty(extent, self.elements, "an empty axis cannot be indexed")
        # Both sides of a `select` are evaluated, so the side not taken has to read somewhere harmless.
        index = self.value(node)
        return lookup(index if self.guard is None else select(self.guard, index, 0), extent)

    def _call(self, name: str, args: list[Tir]) -> Expr:
        if name == "if_then_else":
            return self._choose(*args)
        if name == "rsqrt":
            return 1 / call("sqrt", self.value(args[0]))
        if name in _FUNCTIONS:
            return call(name, self.value(args[0]))
        raise Unsupported(f"TVM's code for it calls {name}, which is not translated")

    def _choose(self, condition: Tir, then: Tir, otherwise: Tir) -> Expr:
        if (kind := kind_of(condition)) in ("LT", "LE"):
            a, b = self._dim(condition.a), self._dim(condition.b)
            if a is not None and b is not None:
                return if_less(a, b + int(kind == "LE"), self.value(then), self.value(otherwise))
        chosen = self.value(condition)
        return select(chosen, self._under(chosen).value(then), self._under(~chosen).value(otherwise))

    def _under(self, condition: Expr) -> Scope:
        return replace(self, guard=condition if self.guard is None else self.guard & condition)
