"""Where a tensor has the rows and the positions of a padded batch."""

from __future__ import annotations

import enum
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import permutations, product

from kiln.compiler.ir import dims
from kiln.compiler.ir.dims import Dim, Shape


class Role(enum.Enum):
    ROW = enum.auto()
    POSITION = enum.auto()
    REST = enum.auto()


Factor = tuple[Role, Dim]  # with its size


@dataclass(frozen=True)
class Place:
    """An element, by its token."""

    row: Dim
    position: Dim
    rest: Shape = ()

    @property
    def token(self) -> tuple[Dim, Dim]:
        return self.row, self.position


@dataclass(frozen=True)
class TokenLayout:
    """Each axis is its factors, flattened, as [rows * heads, positions, width] has rows and heads in one."""

    axes: tuple[tuple[Factor, ...], ...]

    @property
    def rest(self) -> Shape:
        """The shape of one token's part."""
        return tuple(size for axis in self.axes for role, size in axis if role is Role.REST)

    def is_only(self, axis: int, role: Role) -> bool:
        return [each for each, _ in self.axes[axis]] == [role]

    def index(self, place: Place) -> Shape:
        values = {
            Role.ROW: iter([place.row]),
            Role.POSITION: iter([place.position]),
            Role.REST: iter(place.rest),
        }
        return tuple(
            dims.ravel([next(values[role]) for role, _ in axis], [size for _, size in axis])
            for axis in self.axes
        )

    def place(self, index: Sequence[Dim]) -> Place:
        found: dict[Role, list[Dim]] = {role: [] for role in Role}
        for axis, flat in zip(self.axes, index, strict=True):
            for (role, _), part in zip(axis, dims.unravel(flat, [size for _, size in axis]), strict=True):
                found[role].append(part)
        return Place(sum(found[Role.ROW]), sum(found[Role.POSITION]), tuple(found[Role.REST]))


def token_layouts(
    shape: Shape, rows: Dim, length: Dim, row_axes: Iterable[int], position_axes: Iterable[int]
) -> Iterator[TokenLayout]:
    """Those with the rows on one of these axes, and the positions on one of those. One row has no axis."""
    for row_axis, position_axis in product([None] if rows == 1 else row_axes, position_axes):
        choices = []
        for axis, size in enumerate(shape):
            factors = [(Role.ROW, rows)] * (axis == row_axis) + [(Role.POSITION, length)] * (
                axis == position_axis
            )
            rest = dims.exact_div(size, dims.product(each for _, each in factors))
            if rest is not None and (rest != 1 or not factors):
                factors.append((Role.REST, rest))
            choices.append([] if rest is None else list(permutations(factors)))
        yield from map(TokenLayout, product(*choices))
