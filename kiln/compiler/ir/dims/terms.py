"""The polynomials themselves: atoms, terms, their intervals, and their arithmetic.

A term's `//` simplifies by proving inequalities between terms, so division and the prover are here too.
"""

from __future__ import annotations

import hashlib
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import TypeAlias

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
        caches = ("variables", "dim") if isinstance(self, Atom) else ("variables",)
        return {name: value for name, value in vars(self).items() if name not in caches}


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
    namesake: Symbol | None = None  # an earlier axis that the model gives the same name, and is usually equal

    def spell(self) -> str:
        sizes = f"[{self.low},{self.high}{f',{self.step}' if self.step > 1 else ''}]"
        return f"{self.name!r}{sizes}{'~' if self.namesake else ''}"

    @property
    def leader(self) -> Symbol:
        """The symbol that hints, profiles and reports mean by the model's name for this one."""
        return self.namesake or self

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
class Counted(Symbol):
    """A size that the host counts in an input's data. Unless a call says less, it is `most`."""

    most: Dim = 1

    def spell(self) -> str:
        return f"{self.name}[{self.high}]"  # unlike any size of a model, whose name is quoted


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


@dataclass(frozen=True, eq=False, repr=False)
class Named(Atom):
    """A size from 1 to `high` whose formula is hidden from the algebra, which it would only slow down."""

    value: Dim
    high: int

    def spell(self) -> str:
        return f"#{hashlib.sha256(repr(self.value).encode()).hexdigest()[:20]}[{self.high}]"

    @cached_property
    def variables(self) -> frozenset[Atom]:
        return variables(self.value)

    def interval(self) -> tuple[int, int]:
        return 1, self.high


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
    def is_plain(self) -> bool:
        """Whether it follows from sizes and positions alone."""
        return all(isinstance(atom, Symbol | Axis | Binary | Named) for atom in atoms_in(self))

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
        return floor_div(self, other)

    def __rfloordiv__(self, other: Dim) -> Dim:
        return floor_div(other, self)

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


def without_atom(atoms: Monomial, atom: Atom) -> Monomial:
    position = atoms.index(atom)
    return atoms[:position] + atoms[position + 1 :]


def at_most(a: Dim, b: Dim) -> bool:
    """Whether a <= b is proved for every size and index."""
    return _nonnegative(b - a, 8)


@lru_cache(maxsize=1 << 16)
def _nonnegative(dim: Dim, depth: int) -> bool:
    low, high = interval(dim)
    if low >= 0 or high < 0 or depth == 0:
        return low >= 0
    return any(_nonnegative(bound, depth - 1) for bound in _lower_bounds(dim))


def _lower_bounds(dim: Dim) -> Iterator[Dim]:
    """Simpler dims that are negative whenever `dim` is, each with one atom replaced by its extreme."""
    candidates = [
        (atom, atoms, factor)
        for atoms, factor in parts(dim)
        for atom in atoms
        if not isinstance(atom, Symbol)
        and all(other.interval()[0] >= 0 for other in without_atom(atoms, atom))
    ]
    if not candidates:
        return
    # Compound atoms go first: the axes inside them may cancel against those outside.
    atom, atoms, factor = min(candidates, key=lambda candidate: isinstance(candidate[0], Axis))
    weight = collect([(without_atom(atoms, atom), factor)])
    rest = dim - weight * atom.dim
    if isinstance(atom, Axis) and factor < 0:
        yield rest + weight * (atom.extent - 1)
        return
    if isinstance(atom, Binary) and atom.op == ("min" if factor < 0 else "max"):
        yield rest + weight * atom.left
        yield rest + weight * atom.right
    if isinstance(atom, Binary) and atom.op == "div" and isinstance(atom.right, int):
        yield rest * atom.right + weight * (atom.left if factor < 0 else atom.left - atom.right + 1)
    yield rest + weight * atom.interval()[factor < 0]


def _divide(dim: Dim, divisor: Dim) -> tuple[Dim, Dim]:
    """(q, r) with dim == q * divisor + r, where q takes the products that are whole multiples."""
    lead_atoms, lead_factor = max(parts(divisor), key=lambda part: len(part[0]))
    quotient: Dim = 0
    for _ in range(4 * len(parts(dim))):
        for atoms, factor in parts(dim):
            if factor % lead_factor == 0 and all(atoms.count(a) >= lead_atoms.count(a) for a in lead_atoms):
                for atom in lead_atoms:
                    atoms = without_atom(atoms, atom)
                step = collect([(atoms, factor // lead_factor)])
                quotient, dim = quotient + step, dim - step * divisor
                break
        else:
            break
    return quotient, dim


def exact_div(dim: Dim, divisor: Dim) -> Dim | None:
    """The quotient, where `divisor` divides `dim` as a polynomial."""
    if divisor == 0:
        return None
    quotient, rest = _divide(dim, divisor)
    return quotient if rest == 0 else None


def floor_div(dim: Dim, divisor: Dim) -> Dim:
    """Rounds down. A symbolic divisor is taken not to be zero: `a * b // b` is `a`."""
    # Two kernels spell their lookups alike, but a remembered one would read the other's tensors.
    is_plain = isinstance(dim, int) or dim.is_plain
    return (_remembered_floor_div if is_plain else _floor_div)(dim, divisor)


def _floor_div(dim: Dim, divisor: Dim) -> Dim:
    if isinstance(divisor, int):
        if isinstance(dim, int) or divisor == 0:
            return dim // divisor if divisor else 0
        if divisor < 0:
            return floor_div(-dim, -divisor)
    quotient, rest = _divide(dim, divisor)
    if rest == 0 or (at_most(0, rest) and at_most(rest, divisor - 1)):
        return quotient
    if isinstance(divisor, Term):
        if rest == -1 and at_most(0, divisor):  # the last element of a row
            return quotient - 1
        return quotient + Binary("div", rest, divisor).dim
    low, high = interval(rest)
    if low // divisor == high // divisor:
        return quotient + low // divisor
    # (g*x + y) // (g*d) is x // d when 0 <= y < g: a vector's lanes never straddle a boundary.
    common_factors = {math.gcd(factor, divisor) for atoms, factor in parts(rest) if atoms} - {1}
    for common in sorted(common_factors, reverse=True):
        coarse, fine = _divide(rest, common)
        carry = interval(fine)[0] // common
        if carry == interval(fine)[1] // common:
            return quotient + floor_div(coarse + carry, divisor // common)
    inner = as_atom(rest)
    if isinstance(inner, Binary) and inner.op == "div" and isinstance(inner.right, int):
        return quotient + floor_div(inner.left, inner.right * divisor)
    return quotient + Binary("div", rest, divisor).dim


_remembered_floor_div = lru_cache(maxsize=1 << 16)(_floor_div)


def ceil_div(dim: Dim, divisor: Dim) -> Dim:
    return floor_div(dim + divisor - 1, divisor)
