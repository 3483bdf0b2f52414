"""What a shape rule or a value rule sees of a node."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, TypeAlias, TypeVar

import numpy as np

from kiln.compiler.frontend.graph.model import Body, Node, Value
from kiln.compiler.frontend.graph.tensors import Array
from kiln.compiler.ir.dims import Dim, Shape, at_most, stretch

PartialShape: TypeAlias = "Sequence[Dim | None] | None"  # None for a size, or a rank, that is not known

MAX_FOLLOWED = 64  # elements; the pads of the highest rank in use are far fewer

_Result = TypeVar("_Result")


class Undecided(Exception):
    """The rule needs something that is not known until the call."""


class Contradiction(Exception):
    """The node fails on every input of these shapes."""


@dataclass
class Facts:
    """What holds in every run that succeeds."""

    equalities: dict[tuple[Dim, Dim], None] = field(default_factory=dict)  # an ordered set
    required: set[tuple[Dim, Dim]] = field(default_factory=set)  # those of them that no size of 1 excuses
    sizes: set[Dim] = field(default_factory=set)  # the size of some axis, and so never negative
    # For a mask and a scope, the result of the first NonZero.
    selections: dict[tuple[Value, Body | None], Value] = field(default_factory=dict)


@dataclass(frozen=True)
class NodeView:
    """Each accessor raises Undecided where the answer is not known."""

    node: Node
    facts: Facts

    def attribute(self, name: str, default: Any = None) -> Any:
        return self.node.attributes.get(name, default)

    def has(self, position: int) -> bool:
        return position < len(self.node.inputs) and self.node.inputs[position] is not None

    @property
    def present(self) -> list[int]:
        return [position for position, value in enumerate(self.node.inputs) if value is not None]

    def value(self, position: int) -> Value:
        value = self.node.inputs[position] if position < len(self.node.inputs) else None
        if value is None:
            raise Undecided
        return value

    def shape(self, position: int = 0) -> Shape:
        shape = self.value(position).shape
        if shape is None:
            raise Undecided
        return shape

    def constant(self, position: int) -> Array:
        constant = self.value(position).constant
        if constant is None:
            raise Undecided
        return constant

    def sizes(self, position: int = 0) -> Array:
        """A small integer or bool input as an object array of Dims."""
        value = self.value(position)
        if value.sizes is not None:
            return value.sizes
        constant = self.constant(position)
        if constant.dtype.kind not in "iub" or constant.size > MAX_FOLLOWED:
            raise Undecided
        return np.array([int(entry) for entry in constant.flat], dtype=object).reshape(constant.shape)

    def dims(self, position: int, attribute: str = "") -> list[Dim]:
        """A list that old opsets give as an attribute and new ones as an input; empty if it is absent."""
        if not self.has(position):
            return list(self.attribute(attribute, ()))
        value = self.value(position)
        if value.constant is not None and value.constant.dtype.kind in "iu":
            return list(value.constant.ravel().tolist())
        return list(self.sizes(position).flat)

    def ints(self, position: int, attribute: str = "") -> list[int]:
        return [fixed(dim) for dim in self.dims(position, attribute)]

    def dims_or_unknown(self, position: int, attribute: str = "") -> list[Dim | None]:
        """Like `dims`, with None for entries that depend on data. Only their number must be known."""
        try:
            return list(self.dims(position, attribute))
        except Undecided:
            producer = self.value(position).producer
        if (
            producer
            and producer.op_type == "Concat"
            and not producer.domain
            and len(self.shape(position)) == 1
        ):
            pieces = NodeView(producer, self.facts)
            return [entry for piece in pieces.present for entry in pieces._entries(piece)]
        return self._entries(position)

    def _entries(self, position: int) -> list[Dim | None]:
        if self.value(position).is_known:
            return list(self.dims(position))
        shape = self.shape(position)
        if len(shape) != 1 or fixed(shape[0]) > MAX_FOLLOWED:
            raise Undecided
        return [None] * fixed(shape[0])

    def same(self, a: Dim, b: Dim) -> Dim:
        """Note that the node needs two sizes to be equal, and return the simpler one."""
        if a == b:
            return a
        if _differ(a, b):
            raise Contradiction(f"the sizes {a} and {b} must be equal")
        self.facts.equalities[a, b] = None
        self.facts.required.add((a, b))
        return min(a, b, key=lambda dim: (not isinstance(dim, int), len(repr(dim))))

    def broadcast(self, *shapes: Sequence[Dim]) -> Shape:
        result: list[Dim] = [1] * max(map(len, shapes))
        for shape in shapes:
            for axis in range(-len(shape), 0):
                a, b = result[axis], shape[axis]
                if a != b and a != 1 and b != 1:
                    if not _differ(a, b):
                        self.facts.equalities[a, b] = None
                        if _differ(a, 1) and _differ(b, 1):
                            self.facts.required.add((a, b))
                    elif _differ(a, 1) and _differ(b, 1):
                        raise Contradiction(f"the sizes {a} and {b} do not broadcast")
                result[axis] = stretch(a, b)
        return tuple(result)


def _differ(a: Dim, b: Dim) -> bool:
    return at_most(a + 1, b) or at_most(b + 1, a)


def fixed(dim: Dim) -> int:
    if not isinstance(dim, int):
        raise Undecided
    return dim


def axis_in(axis: int, rank: int) -> int:
    """The axis counted from the front."""
    if not -rank <= axis < rank:
        raise Contradiction(f"a tensor of rank {rank} has no axis {axis}")
    return axis % rank


class Registry(Generic[_Result]):
    """Rules by operator. `@registry("Add Sub")` adds one."""

    def __init__(self) -> None:
        self._rules: dict[tuple[str, str], Callable[[NodeView], _Result]] = {}

    def __call__(
        self, op_types: str, domain: str = ""
    ) -> Callable[[Callable[[NodeView], _Result]], Callable[[NodeView], _Result]]:
        def register(rule: Callable[[NodeView], _Result]) -> Callable[[NodeView], _Result]:
            self._rules.update({(domain, op_type): rule for op_type in op_types.split()})
            return rule

        return register

    def find(self, node: Node) -> Callable[[NodeView], _Result] | None:
        return self._rules.get((node.domain, node.op_type))
