"""The graph as the later stages see it: flat, in order, with a shape on every tensor that has one."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
import onnx_ir as ir

from kiln.compiler.ir.dims import Dim, Shape, Symbol
from kiln.spec.report import ReportWarning

Sizes: TypeAlias = Mapping[Symbol, int]
Observed: TypeAlias = Mapping[str, tuple[str, int]]  # by name, the type and rank that runs gave a tensor


def by_name(sizes: Sizes) -> dict[str, int]:
    """An axis that shares its name is listed only where its size differs."""
    return {s.name: size for s, size in sizes.items() if not s.namesake or sizes.get(s.namesake) != size}


@dataclass(eq=False)
class Value:
    """An edge. `graph/` fills in what it knows; later stages only read."""

    name: str
    dtype: str | None = None  # numpy's name, or "string"; None for sequences, maps, optionals and unknowns
    shape: Shape | None = None  # None where even the rank is unknown
    constant: np.ndarray[Any, Any] | None = field(default=None, repr=False)
    # For a small integer or bool tensor that follows from the input sizes: an object array of Dims.
    sizes: np.ndarray[Any, Any] | None = field(default=None, repr=False)
    producer: Node | None = field(default=None, repr=False)

    @property
    def is_known(self) -> bool:
        """Whether a partition can make this value itself, so that reading it is no dependency."""
        return self.constant is not None or self.sizes is not None


@dataclass(frozen=True, eq=False)
class Node:
    name: str  # unique, and never empty
    op_type: str
    domain: str  # "" for ONNX's own
    opset: int  # the model's version of that domain
    inputs: tuple[Value | None, ...]
    outputs: tuple[Value | None, ...]
    attributes: Mapping[str, Any]  # ints, floats, strs, tuples of them, arrays; defaults are not filled in
    captured: tuple[Value, ...]  # what its If, Loop or Scan bodies read from outside
    origin: int  # the position, in the uploaded graph, of the node that it is or was inlined from
    source: ir.Node = field(repr=False)
    scope: Body | None = field(default=None, repr=False)  # None in the model's own graph
    bodies: list[Body] = field(default_factory=list, repr=False)  # for an If, its then branch first
    is_from_branch: bool = False  # of an If that was decided, and replaced by it

    @property
    def position(self) -> int | None:
        """None where its `origin` would name a whole If, Loop or Scan."""
        return None if self.scope or self.is_from_branch else self.origin


@dataclass(eq=False)
class Body:
    """A subgraph of an If, Loop or Scan. No name is used in two bodies."""

    name: str
    attribute: str
    owner: Node = field(repr=False)
    source: ir.Graph = field(repr=False)
    inputs: tuple[Value, ...] = ()
    outputs: tuple[Value, ...] = ()
    nodes: tuple[Node, ...] = field(default=(), repr=False)  # without those of the bodies inside it
    symbols: frozenset[Symbol] = frozenset()  # the sizes that mean nothing outside it
    equalities: tuple[tuple[Dim, Dim], ...] = ()  # what holds in the runs that enter it

    @property
    def path(self) -> list[Body]:
        """The bodies around it, from the outermost, and then itself."""
        return [*(self.owner.scope.path if self.owner.scope else ()), self]


def at_any_depth(nodes: Iterable[Node]) -> Iterator[Node]:
    """Each node after those in its bodies."""
    for node in nodes:
        for body in node.bodies:
            yield from at_any_depth(body.nodes)
        yield node


@dataclass(frozen=True)
class SymbolSource:
    """Where a symbol is read: a graph input, or the first tensor with that data-dependent size."""

    value: Value
    axis: int


@dataclass(frozen=True)
class UploadedNode:
    """A node as the caller knows it, before inlining and pruning."""

    name: str  # may be empty
    op_type: str


@dataclass(frozen=True)
class Lineage:
    """Where a model that Kiln derived from a loaded graph comes from."""

    parent: Graph
    origins: tuple[int, ...]  # for each of its nodes, a position in the uploaded graph


@dataclass(frozen=True)
class PaddingMask:
    """An input that hides the padding of a batch from attention."""

    name: str
    pad: float
    live: float | None  # None where any other value is, as among ids
    token_outputs: Mapping[str, int]  # the rank of each that has a value for every token
    share_for_padding: float = 0.0  # of the products, what runs on padding only for those outputs' sake
    zeroes_outputs: bool = False


@dataclass(frozen=True, eq=False)
class Graph:
    nodes: tuple[Node, ...]  # in the order of `at_any_depth`, nodes with known outputs included
    inputs: tuple[Value, ...]  # overridable initializers included
    outputs: tuple[Value, ...]
    symbols: Mapping[Symbol, SymbolSource]
    # The sizes to tune and time for (guesses if data-dependent). A symbol without one follows its namesake.
    usual: Mapping[Symbol, int]
    # Sizes that broadcasting or a contraction expects to be equal; generated inputs should satisfy them.
    equalities: tuple[tuple[Dim, Dim], ...]
    source: ir.Model = field(repr=False)  # inlined and pruned, with hinted sizes; ORT runs it as it is
    uploaded: tuple[UploadedNode, ...] = field(default=(), repr=False)  # indexed by `Node.origin`
    overridable: frozenset[str] = frozenset()  # the inputs that have an initializer, and so need no feed
    free: frozenset[Symbol] = frozenset()  # input sizes whose usual size is Kiln's guess, with no upper bound
    fixed: Mapping[str, int] = field(default_factory=dict)  # the named dimensions that a hint gave one size
    hinted_usual: Mapping[str, int] = field(default_factory=dict)  # those whose range came with a usual size
    # For each dimension that the original leaves open, the inputs and axes that have it.
    open_axes: Mapping[str, Sequence[tuple[str, int]]] = field(default_factory=dict, repr=False)
    constants: Mapping[str, np.ndarray[Any, Any]] = field(default_factory=dict)  # inputs that were pinned
    observed: Observed = field(default_factory=dict)
    falls_back: bool = False  # Outside the hints the original runs, so `source` keeps its declared sizes.
    # The shapes of the inputs and outputs before any hint.
    declared: Mapping[str, ir.Shape | None] = field(default_factory=dict, repr=False)
    warnings: tuple[ReportWarning, ...] = ()
    padding: PaddingMask | None = None
    # Where axes that share a name may differ: the same nodes as they are when those axes are equal.
    tied: Graph | None = field(default=None, repr=False)
    # As `equalities`, but without taking such axes to be equal. Each says whether a size of 1 does too.
    demands: Mapping[tuple[Dim, Dim], bool] = field(default_factory=dict, repr=False)

    @cached_property
    def required_inputs(self) -> tuple[Value, ...]:
        return tuple(value for value in self.inputs if value.name not in self.overridable)

    @cached_property
    def input_symbols(self) -> tuple[Symbol, ...]:
        """Without the `namesakes`."""
        inputs = set(self.inputs)
        return tuple(s for s, source in self.symbols.items() if source.value in inputs and not s.namesake)

    @cached_property
    def namesakes(self) -> tuple[Symbol, ...]:
        """The input sizes that have an earlier one's name, but that no op holds equal to it."""
        return tuple(symbol for symbol in self.symbols if symbol.namesake)

    def input_sizes(self, named: Mapping[str, int]) -> dict[Symbol, int]:
        """The usual ones, except for those that are named."""
        return {symbol: named.get(symbol.name, self.usual[symbol]) for symbol in self.input_symbols}

    @cached_property
    def outer_nodes(self) -> tuple[Node, ...]:
        """Those that are in no body."""
        return tuple(node for node in self.nodes if node.scope is None)

    @cached_property
    def bodies(self) -> tuple[Body, ...]:
        """The outermost first."""
        found = (body for node in self.nodes for body in node.bodies)
        return tuple(sorted(found, key=lambda body: len(body.path)))

    @cached_property
    def readers(self) -> Mapping[Value, list[Node]]:
        """Empty for a value that no node reads."""
        found: defaultdict[Value, list[Node]] = defaultdict(list)
        for node in self.nodes:
            results = (value for body in node.bodies for value in body.outputs)
            for value in dict.fromkeys(filter(None, (*node.inputs, *node.captured, *results))):
                found[value].append(node)
        return found
