"""A node as its rule sees it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from kiln.compiler.frontend.graph.model import Body, Graph, Node, Value
from kiln.compiler.ir.dims import Shape
from kiln.compiler.ir.expr import DTYPES, Tensor
from kiln.compiler.ir.program_builder import Unsupported


def type_of(value: Value) -> tuple[Shape, str]:
    """The shape and dtype of a value that a program can hold."""
    if value.dtype is None:
        raise Unsupported(f"{value.name!r} is not a tensor of a known type")
    if value.dtype not in DTYPES:
        raise Unsupported(f"{value.dtype} tensors are not compiled")
    if value.shape is None:
        raise Unsupported(f"the rank of {value.name!r} is unknown")
    return value.shape, value.dtype


def axis_in(axis: int, rank: int) -> int:
    """Counts a negative axis from the end."""
    if not -rank <= axis < rank:
        raise Unsupported(f"axis {axis} is outside a tensor of rank {rank}")
    return axis % rank


def axes_in(axes: Iterable[int], rank: int) -> tuple[int, ...]:
    return tuple(axis_in(axis, rank) for axis in axes)


@dataclass(frozen=True)
class Operation:
    """Inputs are read by position: as data (`tensor`), or at compile time (`sizes`, `integers`, `array`)."""

    node: Node
    read: Callable[[Value], Tensor]
    graph: Graph
    lower_body: Callable[[Body, Sequence[Tensor]], list[Tensor]]  # from its inputs to its outputs
    needed: Collection[Value]  # what the program reads or returns

    @property
    def shape(self) -> Shape:
        """The first output's."""
        return self.output_type(0)[0]

    @property
    def dtype(self) -> str:
        """The first output's."""
        return self.output_type(0)[1]

    def output_type(self, position: int) -> tuple[Shape, str]:
        value = self.node.outputs[position]
        if value is None:
            raise Unsupported(f"its output {position} is left out")
        return type_of(value)

    def wants(self, position: int) -> bool:
        """Whether the node has this optional output."""
        return position < len(self.node.outputs) and self.node.outputs[position] is not None

    def is_needed(self, position: int) -> bool:
        """Whether anything reads this output. A rule may give any values for one that nothing does."""
        return position < len(self.node.outputs) and self.node.outputs[position] in self.needed

    def has(self, position: int) -> bool:
        """Whether the node has this optional input."""
        return position < len(self.node.inputs) and self.node.inputs[position] is not None

    def value(self, position: int) -> Value:
        value = self.node.inputs[position] if self.has(position) else None
        if value is None:
            raise Unsupported(f"its input {position} is missing")
        return value

    def tensor(self, position: int) -> Tensor:
        return self.read(self.value(position))

    def tensors(self) -> list[Tensor]:
        """Every input that is present."""
        return [self.read(value) for value in self.node.inputs if value is not None]

    def array(self, position: int) -> np.ndarray[Any, Any]:
        value = self.value(position)
        if value.constant is None:
            raise Unsupported(f"its input {value.name!r} is not a constant")
        return value.constant

    def integers(self, position: int) -> tuple[int, ...]:
        return tuple(int(item) for item in self.array(position).flat)

    def sizes(self, position: int) -> Shape:
        """The elements of an integer input that is constant or follows from the model's input sizes."""
        value = self.value(position)
        if not value.is_known:
            raise Unsupported(f"its sizes depend on the data in {value.name!r}")
        return self.integers(position) if value.sizes is None else tuple(value.sizes.flat)
