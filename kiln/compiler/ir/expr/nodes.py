"""Tensors, the nodes of an expression, and the constructors that check and fold them."""

from __future__ import annotations

import hashlib
import itertools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np

from kiln.compiler.ir import dims
from kiln.compiler.ir.dims import Atom, Dim, Keyed, Shape, Substitution, Term
from kiln.compiler.ir.expr.vocabulary import ARITHMETIC, FLOATS, FUNCTIONS, HALVES, PREDICATES

Operand: TypeAlias = "Expr | bool | int | float"

_serials = itertools.count()


@dataclass(frozen=True, eq=False)
class Tensor:
    """An array in a program. `data` is set when it is known at compile time."""

    shape: Shape
    dtype: str
    data: np.ndarray[Any, Any] | None = field(default=None, repr=False)
    serial: int = field(default_factory=lambda: next(_serials))

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Dim:
        return dims.product(self.shape)

    def __getitem__(self, index: Dim | Sequence[Dim]) -> Expr:
        """One element. The index must be in bounds wherever the load is reached."""
        position = tuple(index) if isinstance(index, Sequence) else (index,)
        if len(position) != self.rank:
            raise IndexError(f"{len(position)} indices into a tensor of rank {self.rank}")
        position = tuple(0 if size == 1 else i for i, size in zip(position, self.shape, strict=True))
        fixed = tuple(i for i in position if isinstance(i, int))
        if self.data is not None and len(fixed) == self.rank:
            inside = all(0 <= i < size for i, size in zip(fixed, self.data.shape, strict=True))
            return const(self.data[fixed].item() if inside else 0, self.dtype)
        return Load(self.dtype, self, position)


def array_identity(array: np.ndarray[Any, Any]) -> Hashable:
    """Equal for equal views of the same memory, for as long as that memory lives."""
    return array.__array_interface__["data"][0], array.shape, array.strides, array.dtype


@dataclass(frozen=True, eq=False, repr=False)
class Expr(Keyed):
    """Python numbers beside an Expr take its dtype. `==` is structural: use `equal` for values."""

    dtype: str

    @property
    def operands(self) -> tuple[Expr, ...]:
        return ()

    @property
    def indices(self) -> Shape:
        return ()

    def rebuild(self, operands: Sequence[Expr], indices: Shape) -> Expr:
        return self

    @cached_property
    def variables(self) -> frozenset[Atom]:
        return frozenset().union(*(e.variables for e in self.operands), *map(dims.variables, self.indices))

    def astype(self, dtype: str) -> Expr:
        """Converts as C does; to bool, anything but zero is true."""
        if dtype == self.dtype:
            return self
        if isinstance(self, Const):
            with np.errstate(all="ignore"):
                return const(np.array(self.value, self.dtype).astype(dtype).item(), dtype)
        return Call(dtype, "cast", (self,))

    def __add__(self, other: Operand) -> Expr:
        return call("add", self, other)

    def __radd__(self, other: Operand) -> Expr:
        return call("add", other, self)

    def __sub__(self, other: Operand) -> Expr:
        return call("sub", self, other)

    def __rsub__(self, other: Operand) -> Expr:
        return call("sub", other, self)

    def __mul__(self, other: Operand) -> Expr:
        return call("mul", self, other)

    def __rmul__(self, other: Operand) -> Expr:
        return call("mul", other, self)

    def __truediv__(self, other: Operand) -> Expr:
        return call("div", self, other)

    def __rtruediv__(self, other: Operand) -> Expr:
        return call("div", other, self)

    def __neg__(self) -> Expr:
        return call("neg", self)

    def __lt__(self, other: Operand) -> Expr:
        return call("lt", self, other)

    def __le__(self, other: Operand) -> Expr:
        return call("le", self, other)

    def __gt__(self, other: Operand) -> Expr:
        return call("lt", other, self)

    def __ge__(self, other: Operand) -> Expr:
        return call("le", other, self)

    def __and__(self, other: Operand) -> Expr:
        return call("and", self, other)

    def __or__(self, other: Operand) -> Expr:
        return call("or", self, other)

    def __invert__(self) -> Expr:
        return call("not", self)

    def __bool__(self) -> bool:
        raise TypeError("an Expr has no truth value at compile time; use select()")


def _digest(*items: object) -> str:
    # Shared operands would make a spelled-out key exponentially long.
    return hashlib.blake2b(repr(items).encode(), digest_size=12).hexdigest()


@dataclass(frozen=True, eq=False, repr=False)
class Const(Expr):
    value: bool | int | float

    def spell(self) -> str:
        return f"{self.dtype}({self.value!r})"


@dataclass(frozen=True, eq=False, repr=False)
class Index(Expr):
    """A size or an index as an int64 value."""

    dim: Term

    def spell(self) -> str:
        return f"index({self.dim!r})"

    @property
    def indices(self) -> Shape:
        return (self.dim,)

    def rebuild(self, operands: Sequence[Expr], indices: Shape) -> Expr:
        return index_value(indices[0])


@dataclass(frozen=True, eq=False, repr=False)
class Load(Expr):
    tensor: Tensor
    index: Shape

    def spell(self) -> str:
        return _digest("load", self.tensor.serial, self.index)

    @property
    def indices(self) -> Shape:
        return self.index

    def rebuild(self, operands: Sequence[Expr], indices: Shape) -> Expr:
        return self.tensor[indices]


@dataclass(frozen=True, eq=False, repr=False)
class Call(Expr):
    op: str
    args: tuple[Expr, ...]

    def spell(self) -> str:
        return _digest(self.op, self.dtype, self.args)

    @property
    def operands(self) -> tuple[Expr, ...]:
        return self.args

    def rebuild(self, operands: Sequence[Expr], indices: Shape) -> Expr:
        if self.op == "cast":
            return operands[0].astype(self.dtype)
        return select(*operands) if self.op == "select" else Call(self.dtype, self.op, tuple(operands))


@dataclass(frozen=True, eq=False, repr=False)
class When(Expr):
    """`then` where margin >= 0, else `otherwise`. Only the chosen side is evaluated."""

    margin: Term
    then: Expr
    otherwise: Expr

    def spell(self) -> str:
        return _digest("when", self.margin, self.then, self.otherwise)

    @property
    def operands(self) -> tuple[Expr, ...]:
        return self.then, self.otherwise

    @property
    def indices(self) -> Shape:
        return (self.margin,)

    def rebuild(self, operands: Sequence[Expr], indices: Shape) -> Expr:
        return if_less(-1, indices[0], *operands)


@dataclass(frozen=True, eq=False, repr=False)
class Total(Expr):
    """Stands for a result: in a stage's value, its core's; in an attention's score, the dot product."""

    def spell(self) -> str:
        return f"total({self.dtype})"


@dataclass(frozen=True, eq=False, repr=False)
class Lookup(Atom):
    """An index that comes from data. Outside 0..extent-1 the call fails with "index out of bounds"."""

    value: Expr
    extent: Dim

    def spell(self) -> str:
        return f"lookup({self.value!r},{self.extent!r})"

    @cached_property
    def variables(self) -> frozenset[Atom]:
        return self.value.variables | dims.variables(self.extent)

    def interval(self) -> tuple[int, int]:
        return 0, max(dims.interval(self.extent)[1] - 1, 0)

    def substitute(self, values: Substitution) -> Dim:
        return lookup(substitute(self.value, values), dims.substitute(self.extent, values))


def const(value: bool | int | float, dtype: str) -> Expr:
    with np.errstate(over="ignore"):
        return Const(dtype, np.array(value, dtype).item())


def index_value(dim: Dim) -> Expr:
    return Index("int64", dim) if isinstance(dim, Term) else const(dim, "int64")


def as_dim(value: Expr) -> Dim:
    """The inverse of `index_value`."""
    assert isinstance(value, Index | Const)
    return value.dim if isinstance(value, Index) else int(value.value)


def lookup(value: Expr, extent: Dim) -> Dim:
    """Use an integer value as an index. The caller must `require` that an empty axis is never looked into."""
    value = value.astype("int64")
    known = value.dim if isinstance(value, Index) else int(value.value) if isinstance(value, Const) else None
    if known is not None and dims.at_most(0, known) and dims.at_most(known, extent - 1):
        return known
    return Lookup(value, extent).dim


def _unify(operands: Sequence[Operand]) -> tuple[Expr, ...]:
    dtypes = {operand.dtype for operand in operands if isinstance(operand, Expr)}
    if len(dtypes) != 1:
        raise TypeError(f"operands need one dtype, not {sorted(dtypes)}")
    (dtype,) = dtypes
    return tuple(operand if isinstance(operand, Expr) else const(operand, dtype) for operand in operands)


def call(op: str, *operands: Operand) -> Expr:
    args = _unify(operands)
    dtype = args[0].dtype
    if dtype in HALVES or op not in ARITHMETIC | PREDICATES | (FUNCTIONS if dtype in FLOATS else frozenset()):
        raise TypeError(f"there is no {op} on {dtype}")
    return Call("bool" if op in PREDICATES else dtype, op, args)


def fma(a: Expr, b: Operand, c: Operand) -> Expr:
    """a * b + c, rounded once where the target can."""
    return Call(a.dtype, "fma", _unify((a, b, c)))


def equal(a: Operand, b: Operand) -> Expr:
    return call("eq", a, b)


def select(condition: Expr, then: Operand, otherwise: Operand) -> Expr:
    """Chooses by value. Both sides are evaluated, so neither may load out of bounds."""
    a, b = _unify((then, otherwise))
    if isinstance(condition, Const):
        return a if condition.value else b
    return Call(a.dtype, "select", (condition, a, b))


def if_less(a: Dim, b: Dim, then: Operand, otherwise: Operand) -> Expr:
    """Chooses by position: `then` where a < b. The other side is not evaluated."""
    yes, no = _unify((then, otherwise))
    margin = b - a - 1
    if dims.at_most(0, margin):
        return yes
    return no if isinstance(margin, int) or dims.at_most(margin, -1) else When(yes.dtype, margin, yes, no)


def if_inside(index: Sequence[Dim], shape: Sequence[Dim], then: Expr, otherwise: Operand) -> Expr:
    """`then` where the index lies within the shape."""
    for position, size in zip(reversed(index), reversed(shape), strict=True):
        then = if_less(-1, position, if_less(position, size, then, otherwise), otherwise)
    return then


def substitute(expr: Expr, values: Substitution) -> Expr:
    done: dict[Expr, Expr] = {}

    def visit(node: Expr) -> Expr:
        if node.variables.isdisjoint(values):
            return node
        if node not in done:
            indices = tuple(dims.substitute(dim, values) for dim in node.indices)
            if isinstance(node, When) and isinstance(indices[0], int):
                done[node] = visit(node.then if indices[0] >= 0 else node.otherwise)
            else:
                done[node] = node.rebuild([visit(e) for e in node.operands], indices)
        return done[node]

    return visit(expr)
