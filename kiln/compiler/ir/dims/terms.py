"""The polynomials themselves: atoms, terms, their intervals, and substitution.

Division and the extremes need the prover, which needs terms, so they are called through the package.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TypeAlias, cast

from kiln.compiler.ir import dims

Dim: TypeAlias = "int | Term"
Shape: TypeAlias = "tuple[int | Term, ...]"
Monomial: TypeAlias = "tuple[Atom, ...]"
Substitution: TypeAlias = "Mapping[Atom, int | Term]"

LARGEST_SIZE = 2**40


class Keyed:
    """Equal when the canonical spelling is; the spelling is computed once."""

    @cached_property
    def key(self) -> str:
        return self.spell()

    def spell(self) -> str:
        raise NotImplementedError

    def __eq__(self, other: object) -> bool:
        return self is other or (
            isinstance(other, Keyed) and type(self) is type(other) and self.key == other.key
        )

    def __hash__(self) -> int:
        return hash(self.key)

    def __repr__(self) -> str:
        return self.key

    def __getstate__(self) -> dict[str, object]:
        # These caches hold the object itself, which cannot be hashed while it is unpickled.
        return {name: value for name, value in vars(self).items() if name not in ("variables", "dim")}


class Atom(Keyed):
    """An integer that the polynomial cannot see into."""

    @cached_property
    def dim(self) -> Term:
        return Term((((self,), 1),))

    @cached_property
    def variables(self) -> frozenset[Atom]:
        return frozenset((self,))

    def interval(self) -> tuple[int, int]:
        raise NotImplementedError

    def substitute(self, values: Substitution) -> Dim:
        return values.get(self, self.dim)


@dataclass(frozen=True, eq=False, repr=False)
class Symbol(Atom):
    """A size that is read from a tensor's shape at each call."""

    name: str
    low: int = 0
    high: int = LARGEST_SIZE
    step: int = 1  # It is a multiple of this, as `low` is.

    def spell(self) -> str:
        return f"{self.name!r}[{self.low},{self.high}{f',{self.step}' if self.step > 1 else ''}]"

    def allows(self, size: int) -> bool:
        return self.low <= size <= self.high and size % self.step == 0

    def nearest(self, size: int) -> int:
        """The size that it allows which is closest to this one."""
        rounded = (size + self.step // 2) // self.step * self.step
        return min(max(rounded, self.low), self.high - self.high % self.step)

    @property
    def steps_text(self) -> str:
        """What a message adds to its range."""
        return f" in multiples of {self.step}" if self.step > 1 else ""

    def __str__(self) -> str:
        return self.name

    def interval(self) -> tuple[int, int]:
        return self.low, self.high


@dataclass(frozen=True, eq=False, repr=False)
class Axis(Atom):
    """A loop variable, from 0 up to `extent`."""

    name: str
    extent: Dim

    def spell(self) -> str:
        return f"{self.name}<{self.extent!r}>"

    def __str__(self) -> str:
        return self.name

    def interval(self) -> tuple[int, int]:
        return 0, max(interval(self.extent)[1] - 1, 0)


@dataclass(frozen=True, eq=False, repr=False)
class Binary(Atom):
    """`div` (floored; 0 for a zero divisor), `min`, `max`, or `stretch` (right if left is 1, else left)."""

    op: str
    left: Dim
    right: Dim

    def spell(self) -> str:
        return f"{self.op}({self.left!r},{self.right!r})"

    def __str__(self) -> str:
        return f"{self.op}({self.left}, {self.right})"

    @cached_property
    def variables(self) -> frozenset[Atom]:
        return variables(self.left) | variables(self.right)

    def interval(self) -> tuple[int, int]:
        (a, b), (c, d) = interval(self.left), interval(self.right)
        if self.op == "min":
            return min(a, c), min(b, d)
        if self.op == "max":
            return max(a, c), max(b, d)
        if self.op == "stretch":
            return min(a, c), max(b, d)
        if c < 0:
            return -max(-a, b), max(-a, b)
        corners = [x // max(y, 1) for x in (a, b) for y in (c, d)] + [0] * (c == 0)
        return min(corners), max(corners)

    def substitute(self, values: Substitution) -> Dim:
        builders: dict[str, Callable[[Dim, Dim], Dim]]
        builders = {"div": dims.floor_div, "min": dims.minimum, "max": dims.maximum, "stretch": dims.stretch}
        return builders[self.op](substitute(self.left, values), substitute(self.right, values))


@dataclass(frozen=True, eq=False, repr=False)
class Term(Keyed):
    """A sum of products of atoms that is not a constant."""

    parts: tuple[tuple[Monomial, int], ...]

    def spell(self) -> str:
        return "+".join(
            "*".join([str(factor), *(atom.key for atom in atoms)]) for atoms, factor in self.parts
        )

    def __str__(self) -> str:
        products = (
            "*".join([str(factor)] * (factor != 1 or not atoms) + [str(atom) for atom in atoms])
            for atoms, factor in reversed(self.parts)
        )
        return " + ".join(products).replace("+ -1*", "- ").replace("+ -", "- ")

    @cached_property
    def variables(self) -> frozenset[Atom]:
        return frozenset().union(*(atom.variables for atoms, _ in self.parts for atom in atoms))

    @cached_property
    def interval(self) -> tuple[int, int]:
        low = high = 0
        for atoms, factor in self.parts:
            corners = [factor]
            for atom in atoms:
                corners = [x * y for x in (min(corners), max(corners)) for y in atom.interval()]
            low, high = low + min(corners), high + max(corners)
        return low, high

    def __add__(self, other: Dim) -> Dim:
        if type(other) is int:  # The commonest case, which leaves the order as it is.
            has_constant = not self.parts[0][0]
            constant = other + self.parts[0][1] * has_constant
            return Term((*parts(constant), *self.parts[has_constant:])) if other else self
        return collect([*self.parts, *parts(other)])

    def __mul__(self, other: Dim) -> Dim:
        if type(other) is int and other:
            return self if other == 1 else Term(tuple((atoms, x * other) for atoms, x in self.parts))
        return collect(
            (tuple(sorted(a + b, key=repr)), x * y) for a, x in self.parts for b, y in parts(other)
        )

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + -other

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    def __floordiv__(self, other: Dim) -> Dim:
        return dims.floor_div(self, other)

    def __rfloordiv__(self, other: Dim) -> Dim:
        return dims.floor_div(other, self)

    def __mod__(self, other: Dim) -> Dim:
        return self - self // other * other

    def __rmod__(self, other: Dim) -> Dim:
        return other - other // self * self


def parts(dim: Dim) -> tuple[tuple[Monomial, int], ...]:
    """Its products, each as its atoms and their factor. A constant is a product of no atoms."""
    if isinstance(dim, Term):
        return dim.parts
    return (((), int(dim)),) if dim else ()


def collect(products: Iterable[tuple[Monomial, int]]) -> Dim:
    sums: dict[Monomial, int] = {}
    for atoms, factor in products:
        sums[atoms] = sums.get(atoms, 0) + factor
    kept = sorted(
        ((atoms, factor) for atoms, factor in sums.items() if factor), key=lambda part: repr(part[0])[1:-1]
    )
    has_atoms = kept and kept[-1][0]  # The constant sorts first.
    return Term(tuple(kept)) if has_atoms else sums.get((), 0)


def variables(dim: Dim) -> frozenset[Atom]:
    """The symbols and axes that `dim` depends on."""
    return dim.variables if isinstance(dim, Term) else frozenset()


def symbols(sizes: Iterable[Dim]) -> list[Symbol]:
    found = {atom for dim in sizes for atom in variables(dim) if isinstance(atom, Symbol)}
    return sorted(found, key=repr)


def atoms_in(dim: Dim) -> Iterator[Atom]:
    """Every atom, those nested in others included."""
    for atoms, _ in parts(dim):
        for atom in atoms:
            yield atom
            if isinstance(atom, Binary):
                yield from atoms_in(atom.left)
                yield from atoms_in(atom.right)


def as_atom(dim: Dim) -> Atom | None:
    match parts(dim):
        case (((atom,), 1),):
            return atom
    return None


def interval(dim: Dim) -> tuple[int, int]:
    return dim.interval if isinstance(dim, Term) else (dim, dim)


def product(factors: Iterable[Dim]) -> Dim:
    total: Dim = 1
    for dim in factors:
        total = total * dim
    return total


def substitute(dim: Dim, values: Substitution) -> Dim:
    """Replace symbols or axes, all at once."""
    if not isinstance(dim, Term) or dim.variables.isdisjoint(values):
        return dim
    products: list[tuple[Monomial, int]] = []
    for atoms, factor in dim.parts:
        replaced = (
            atom.dim if atom.variables.isdisjoint(values) else atom.substitute(values) for atom in atoms
        )
        products += parts(product(replaced) * factor)
    return collect(products)


def evaluate(dim: Dim, sizes: Mapping[Symbol, int]) -> int:
    value = substitute(dim, cast("Substitution", sizes))
    if isinstance(value, Term):
        raise KeyError(f"no size is given for {value}")
    return value


def without_atom(atoms: Monomial, atom: Atom) -> Monomial:
    position = atoms.index(atom)
    return atoms[:position] + atoms[position + 1 :]
