"""The ops of a tensor program, and the program itself."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np

from kiln.compiler.ir import dims
from kiln.compiler.ir.block_weights import BlockWeights
from kiln.compiler.ir.dims import Axis, Dim, Shape, Symbol
from kiln.compiler.ir.expr import FLOATS, Expr, Tensor, const, index_value, loads, substitute
from kiln.compiler.ir.forest import Forest

Reducer: TypeAlias = Literal["add", "mul", "min", "max"]


def neutral(reducer: Reducer, dtype: str) -> Expr:
    """The result of reducing nothing."""
    if reducer in ("add", "mul"):
        return const(int(reducer == "mul"), dtype)
    if dtype == "bool":
        return const(reducer == "min", dtype)
    low, high = (-math.inf, math.inf) if dtype in FLOATS else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return const(low if reducer == "max" else high, dtype)


def axes_of(shape: Sequence[Dim], prefix: str = "i") -> tuple[Axis, ...]:
    """The loop variables that a body over `shape` is written in: `i` for outputs, `r` for reductions."""
    return tuple(Axis(f"{prefix}{position}", size) for position, size in enumerate(shape))


def index_of(axes: Sequence[Axis]) -> Shape:
    return tuple(0 if axis.extent == 1 else axis.dim for axis in axes)


def broadcast_index(index: Sequence[Dim], shape: Sequence[Dim], result: Sequence[Dim]) -> Shape:
    """Where element `index` of a broadcast `result` lies in an operand of this `shape`."""

    def position(i: Dim, size: Dim, whole: Dim) -> Dim:
        if size == whole or dims.interval(size)[0] > 1 or dims.is_capped(size, whole):
            return i
        return i * dims.clamp(size - 1, 0, 1)  # a stride of 0 or 1, settled at the call

    skip = len(result) - len(shape)
    return tuple(map(position, index[skip:], shape, result[skip:]))


@dataclass(frozen=True)
class Compute:
    """output[i...] = body, or the reduction of body over r...; min and max pass NaN on."""

    output: Tensor
    body: Expr
    reducer: Reducer | None = None
    extents: Shape = ()
    is_view: bool = False  # It is never worth storing, although its index has a lookup.

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        return tuple(dict.fromkeys(load.tensor for load in loads(self.body)))

    def at(self, index: Sequence[Dim]) -> Expr:
        """The body for one element of the output."""
        return substitute(self.body, dict(zip(axes_of(self.output.shape), index, strict=True)))


@dataclass(frozen=True)
class MatMul:
    """[..., M, K] times [..., K, N]. Leading axes broadcast.

    The operands are float32, or 8-bit integers that give int32 sums. Those come with `zeros`, int32 values
    to subtract from them first, which broadcast to each operand and do not vary along K. `precision` is
    the type that float operands may be rounded to. `declared` is the one that the model computes in.
    """

    output: Tensor
    left: Tensor
    right: Tensor
    zeros: tuple[Tensor, ...] = ()
    precision: str = "float32"
    declared: str = "float32"

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        return self.left, self.right, *self.zeros


@dataclass(frozen=True)
class BlockMatMul:
    """[..., K] times constant weights. `left` is one float32 tensor, or three: int8 codes, the scale of each
    block of them, and minus the sum of each run of them times its scale. If the weights have no `zeros`, that
    sum is also times their `middle`."""

    output: Tensor
    left: tuple[Tensor, ...]
    weights: BlockWeights
    halves: BlockWeights | None = None  # with float16 scales, where the operands may be rounded to that

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        return self.left


@dataclass(frozen=True)
class SortedRows:
    """Rows in the order of their matrices: matrix m has `order[starts[m] : starts[m + 1]]`."""

    starts: Tensor
    order: Tensor


@dataclass(frozen=True)
class StackedMatMul:
    """Each row of [..., K] times the matrix that `choices` [...] picks for it from a constant stack.

    The weights are floats of [matrices, N, K], or blocks with the N columns of each matrix in turn. `left` is
    as in `BlockMatMul`. A backend sets the last two fields.
    """

    output: Tensor
    left: tuple[Tensor, ...]
    choices: Tensor
    weights: Tensor | BlockWeights
    precision: str = "float32"  # a type that holds float weights exactly
    sorted_rows: SortedRows | None = None

    @property
    def matrices(self) -> int:
        weights = self.weights
        count = weights.shape[0] if isinstance(weights, Tensor) else weights.matrices(self.output.shape[-1])
        return dims.evaluate(count, {})

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        rows = self.sorted_rows
        return *self.left, self.choices, *((rows.starts, rows.order) if rows else ())


@dataclass(frozen=True)
class Conv:
    """[N, C, spatial...] by [O, C / groups, window...], with zeros outside the image.

    `pads` are those before each spatial axis; the output's shape implies the ones after. Types are as in
    `MatMul`; the image has one zero, and the weights one for each filter or one in all.
    """

    output: Tensor
    image: Tensor
    weights: Tensor
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    pads: Shape
    groups: int
    zeros: tuple[Tensor, ...] = ()
    precision: str = "float32"
    exact: bool = False  # a result must be the sum of its own products, so that zeros stay zeros

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        return self.image, self.weights, *self.zeros


@dataclass(frozen=True)
class Attention:
    """softmax(score) times value, for query [..., M, D], key [..., N, D] and value [..., N, W].

    All are float32 and have the output's leading axes. `score` is written in the axes of `score_shape`,
    with `Total` for the dot product of a query and a key, and holds the scale, masks and biases.
    A row is zeros where there are no keys, where its largest score is at most `hidden`, and, with
    `zeroes_nan`, where its softmax is NaN. `precision` and `declared` are as in `MatMul`, for both products.
    A row's `sink` is one more score in the softmax, which has no key or value.
    """

    output: Tensor
    query: Tensor
    key: Tensor
    value: Tensor
    score: Expr
    hidden: float | None = None
    zeroes_nan: bool = False
    precision: str = "float32"
    absorbed: tuple[str, ...] = ()  # the nodes whose work it does, for the report
    declared: str = "float32"
    sink: Expr | None = None

    @property
    def terms(self) -> tuple[Expr, ...]:
        return (self.score,) if self.sink is None else (self.score, self.sink)

    @property
    def score_shape(self) -> Shape:
        return (*self.output.shape[:-1], self.key.shape[-2])

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        return self.query, self.key, self.value, *dict.fromkeys(load.tensor for load in loads(*self.terms))


@dataclass(frozen=True)
class ForestVotes:
    """[rows, targets]: the votes of the leaves that each row of `examples` reaches, reduced in tree order."""

    output: Tensor
    examples: Tensor
    forest: Forest
    reducer: Reducer

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        return (self.examples,)


class _FromHost(Symbol):
    def spell(self) -> str:
        return self.name  # unlike any size of a model, whose name is quoted


# Counts a loop's iterations from 0. It may be part of an index, but not of a shape.
ITERATION: Symbol = _FromHost("iteration")
# The threads that take part in a call on a CPU. Only the sizes of tasks depend on it.
THREADS: Symbol = _FromHost("threads", low=1, high=1024)


@dataclass(frozen=True)
class Update:
    """What an iteration leaves in its loop's output: output[index] = source[i...]."""

    source: Tensor
    index: Shape


@dataclass(frozen=True)
class Loop:
    """A recurrence. `output` is its history: the states and results that are still wanted.

    `initial` fills the start of the history. In each iteration the ops of `body` run, whose results are not
    visible outside, and then the `updates`. The body may read the history, but not where the same iteration
    writes it, so a state takes at least two places, in turn. Loops do not nest.
    """

    output: Tensor
    iterations: Dim
    initial: Tensor
    body: tuple[Op, ...]
    updates: tuple[Update, ...]
    hoisted: tuple[Tensor, ...] = ()  # results of earlier ops that must not run if the loop does not

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        own = {self.output, *(op.output for op in self.body)}
        read = [tensor for op in self.body for tensor in op.inputs]
        read += [self.initial, *(update.source for update in self.updates)]
        return tuple(tensor for tensor in dict.fromkeys(read) if tensor not in own)


@dataclass(frozen=True)
class Scatter:
    """A copy of `base`; then output[index] = value for each i... of `shape`, and each r... of `steps` in
    order.

    The index may hold lookups. No two i write one element, so they run in parallel, and `value` may read
    those elements of the output that no other i writes. Without a base, the writes must fill the output.
    """

    output: Tensor
    base: Tensor | None
    shape: Shape
    steps: Shape
    index: Shape
    value: Expr
    count: Expr | None = None  # for each i, how many of the last axis of `steps` are taken, if not all
    cache: Tensor | None = None  # an input; the base is not copied where that is the output's buffer too

    @property
    def exprs(self) -> tuple[Expr, ...]:
        return self.value, *map(index_value, self.index), *(() if self.count is None else (self.count,))

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        read = (self.base, *(load.tensor for load in loads(*self.exprs)))
        return tuple(tensor for tensor in dict.fromkeys(read) if tensor and tensor is not self.output)


Op: TypeAlias = (
    Compute | MatMul | BlockMatMul | StackedMatMul | Conv | Attention | ForestVotes | Loop | Scatter
)


def live_ops(ops: Sequence[Op], outputs: Iterable[Tensor]) -> list[Op]:
    """The ops that the outputs depend on."""
    live = set(outputs)
    kept = []
    for op in reversed(ops):
        if op.output in live:
            kept.append(op)
            live.update(op.inputs)
    return kept[::-1]


@dataclass(frozen=True)
class Requirement:
    """What lowering assumed about sizes: the call fails with `message` unless `zero` is 0."""

    zero: Dim
    message: str


@dataclass(frozen=True)
class Program:
    """One partition. Its inputs and outputs are those of its node in the artifact, by name and in order.

    Every symbol in it but ITERATION is a whole dimension of some input. An input that no op reads is there
    for its shape alone, and may be of any dtype. An output may be an input, a constant or another output.
    """

    inputs: Mapping[str, Tensor]
    outputs: Mapping[str, Tensor]
    ops: tuple[Op, ...]
    requirements: tuple[Requirement, ...]
    origins: Mapping[Tensor, str]  # the name of the node that each op came from, for the report
    new_tokens: Symbol | None = None  # in a decoder: 1 while decoding, and more in prefill
