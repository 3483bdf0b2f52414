"""What rules write programs with: ops, views of tensors, and requirements on sizes."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from kiln.compiler.ir import dims
from kiln.compiler.ir.block_weights import BlockWeights
from kiln.compiler.ir.dims import Dim, Shape
from kiln.compiler.ir.expr import Expr, Tensor, const, if_less
from kiln.compiler.ir.program import (
    Compute,
    Conv,
    MatMul,
    Op,
    Reducer,
    Requirement,
    Scatter,
    axes_of,
    broadcast_index,
    index_of,
)


class Unsupported(Exception):
    """A node cannot be lowered. The text is the reason that the report gives for leaving it on ORT."""


def constant(array: np.ndarray[Any, Any]) -> Tensor:
    return Tensor(array.shape, array.dtype.name, array)


def replaced(items: Sequence[Dim], position: int, item: Dim) -> Shape:
    return (*items[:position], item, *items[position + 1 :])


@dataclass(frozen=True)
class Quantized:
    """(values - zero) * scale. The int32 zero and the scale are scalars, or broadcast from the same rank."""

    values: Tensor
    scale: Tensor
    zero: Tensor


class ProgramBuilder:
    """Collects the ops and requirements of one program."""

    def __init__(self) -> None:
        self.ops: list[Op] = []
        self.origins: dict[Tensor, str] = {}
        self.requirements: dict[Dim, Requirement] = {}
        self.dequantized: dict[Tensor, Quantized] = {}  # see `quantized`
        self.block_weights: dict[Tensor, BlockWeights] = {}  # what a dequantised matrix stands for
        self.blocked: dict[Hashable, tuple[Tensor, ...]] = {}  # see `block_products`
        self._origin = self._op_type = ""

    def start_node(self, name: str, op_type: str) -> None:
        """Ops from here on are credited to `name`. Messages carry only `op_type`, never the model's text."""
        self._origin, self._op_type = name, op_type

    def require(self, zero: Dim, message: str) -> None:
        """Fail the call with `message` unless `zero` is 0; decline the node if it never is."""
        if zero == 0 or zero in self.requirements or -zero in self.requirements:
            return
        if dims.at_most(1, zero) or dims.at_most(zero, -1):
            raise Unsupported(f"its sizes can never fit: {message}")
        if not (dims.at_most(0, zero) and dims.at_most(zero, 0)):
            self.requirements[zero] = Requirement(zero, f"{self._op_type}: {message}")

    def require_only_if(self, flag: Dim, first: int) -> None:
        """Waive the requirements from the `first` on, in the calls in which `flag` is 0 and not 1."""
        for each in [self.requirements.pop(zero) for zero in list(self.requirements)[first:]]:
            if (zero := each.zero * flag) != 0:
                self.requirements[zero] = Requirement(zero, each.message)

    def require_at_most(self, a: Dim, b: Dim, message: str) -> None:
        self.require(dims.maximum(a - b, 0), message)

    def require_if_empty(self, size: Dim, zero: Dim, message: str) -> None:
        """Like `require`, but only for calls in which `size` is 0."""
        if dims.exact_div(zero, size) is None:
            self.require((1 - dims.minimum(size, 1)) * zero, message)

    def require_shape(self, shape: Sequence[Dim], expected: Sequence[Dim], message: str) -> None:
        self.require(len(shape) - len(expected), message)
        for size, wanted in zip(shape, expected, strict=True):
            self.require(size - wanted, message)

    def require_broadcast(self, shape: Sequence[Dim], result: Sequence[Dim]) -> None:
        message = "the operands' shapes must broadcast"
        self.require_at_most(len(shape), len(result), message)
        for size, whole in zip(reversed(shape), reversed(result), strict=False):
            must_equal = dims.interval(size)[0] > 1 or dims.is_capped(size, whole)
            self.require((size - whole) * (1 if must_equal else size - 1), message)

    def compute(self, shape: Sequence[Dim], element: Callable[[Shape], Expr]) -> Tensor:
        """The tensor that holds `element(index)` at each index."""
        body = element(index_of(axes_of(shape)))
        return self.add(Compute(Tensor(tuple(shape), body.dtype), body))

    def reduce(
        self,
        reducer: Reducer,
        shape: Sequence[Dim],
        extents: Sequence[Dim],
        element: Callable[[Shape, Shape], Expr],
    ) -> Tensor:
        """At each index, the reduction of `element(index, r)` over every r within `extents`."""
        if all(extent == 1 for extent in extents):
            return self.compute(shape, lambda i: element(i, (0,) * len(extents)))
        body = element(index_of(axes_of(shape)), index_of(axes_of(extents, "r")))
        return self.add(Compute(Tensor(tuple(shape), body.dtype), body, reducer, tuple(extents)))

    def reduce_axes(
        self, reducer: Reducer, shape: Shape, axes: Sequence[int], element: Callable[[Shape], Expr]
    ) -> Tensor:
        """Reduces `element` along `axes` of `shape`. They stay with size 1, so a full index reads it."""

        def term(i: Shape, r: Shape) -> Expr:
            inner = dict(zip(axes, r, strict=True))
            return element(tuple(inner.get(axis, position) for axis, position in enumerate(i)))

        kept = [1 if axis in axes else size for axis, size in enumerate(shape)]
        return self.reduce(reducer, kept, [shape[axis] for axis in axes], term)

    def scatter(
        self,
        base: Tensor,
        shape: Sequence[Dim],
        write: Callable[[Shape], tuple[Sequence[Dim], Expr]],
        cache: Tensor | None = None,
    ) -> Tensor:
        """`base` with the (index, value) that `write(i)` gives for each i of `shape`. No index may repeat."""
        index, value = write(index_of(axes_of(shape)))
        return self.add(
            Scatter(Tensor(base.shape, base.dtype), base, tuple(shape), (), tuple(index), value, cache=cache)
        )

    def scatter_in_order(
        self,
        output: Tensor,
        base: Tensor | None,
        shape: Sequence[Dim],
        steps: Sequence[Dim],
        write: Callable[[Shape, Shape], tuple[Sequence[Dim], Expr]],
        count: Callable[[Shape], Expr] | None = None,
        cache: Tensor | None = None,
    ) -> Tensor:
        """Like `scatter`, with `write(i, r)` for each r of `steps` in turn. It may read the new `output`."""
        index, value = write(index_of(axes_of(shape)), index_of(axes_of(steps, "r")))
        taken = count(index_of(axes_of(shape))) if count else None
        steps = () if all(size == 1 for size in steps) and not count else steps
        return self.add(Scatter(output, base, tuple(shape), tuple(steps), tuple(index), value, taken, cache))

    def map(self, function: Callable[..., Expr], *operands: Tensor, shape: Shape | None = None) -> Tensor:
        """Applies `function` element by element. Operands broadcast to `shape`, or to one another."""
        result = dims.broadcast_shapes(*(x.shape for x in operands)) if shape is None else shape
        for x in operands:
            self.require_broadcast(x.shape, result)
        return self.compute(
            result, lambda i: function(*(x[broadcast_index(i, x.shape, result)] for x in operands))
        )

    def matmul(
        self, left: Tensor, right: Tensor, batch: Shape | None = None, zeros: tuple[Tensor, ...] = ()
    ) -> Tensor:
        """[..., M, K] times [..., K, N], of any dtype. Leading axes broadcast, to `batch` if it is given."""
        lead = dims.broadcast_shapes(left.shape[:-2], right.shape[:-2]) if batch is None else batch
        self.require_broadcast(left.shape[:-2], lead)
        self.require_broadcast(right.shape[:-2], lead)
        self.require(left.shape[-1] - right.shape[-2], "the contracted sizes must be equal")
        if right.data is not None and left.shape[-1] != right.shape[-2]:  # Packing needs a fixed depth.
            left = self.compute((*left.shape[:-1], right.shape[-2]), left.__getitem__)
        shape = (*lead, left.shape[-2], right.shape[-1])
        output = Tensor(shape, "int32" if zeros else left.dtype)
        if left.size == 0 or right.size == 0:
            return self.zeros(shape, output.dtype)
        if left.dtype == "float32" or zeros:
            return self.add(MatMul(output, left, right, zeros))

        def term(i: Shape, r: Shape) -> Expr:
            a, b = (broadcast_index(i[:-2], x.shape[:-2], lead) for x in (left, right))
            return left[*a, i[-2], r[0]] * right[*b, r[0], i[-1]]

        return self.reduce("add", shape, left.shape[-1:], term)

    def conv(
        self,
        image: Tensor,
        weights: Tensor,
        spatial: Sequence[Dim],
        *,
        strides: Sequence[int],
        dilations: Sequence[int],
        pads: Sequence[Dim],
        groups: int,
        zeros: tuple[Tensor, ...] = (),
        exact: bool = False,
    ) -> Tensor:
        """A convolution whose output has these `spatial` sizes; `pads` are those before each axis."""
        self.require(image.shape[1] - weights.shape[1] * groups, "the channels must match the weights")
        self.require(weights.shape[0] % groups, "the filters must divide into the groups")
        output = Tensor((image.shape[0], weights.shape[0], *spatial), "int32" if zeros else image.dtype)
        if image.size == 0 or weights.size == 0:
            return self.zeros(output.shape, output.dtype)
        geometry = tuple(strides), tuple(dilations), tuple(pads), groups
        return self.add(Conv(output, image, weights, *geometry, zeros, exact=exact))

    def zeros(self, shape: Sequence[Dim], dtype: str) -> Tensor:
        return self.compute(shape, lambda _: const(0, dtype))

    def cast(self, x: Tensor, dtype: str) -> Tensor:
        if x.dtype == dtype:
            return x
        if x.data is not None:
            with np.errstate(all="ignore"):
                return constant(x.data.astype(dtype))
        return self.compute(x.shape, lambda i: x[i].astype(dtype))

    def transpose(self, x: Tensor, order: Sequence[int]) -> Tensor:
        if list(order) == list(range(x.rank)):
            return x
        if x.data is not None:
            return constant(x.data.transpose(order))
        shape = [x.shape[axis] for axis in order]
        return self.compute(shape, lambda i: x[[i[order.index(axis)] for axis in range(x.rank)]])

    def lengthen(self, x: Tensor, axis: int, extra: Dim) -> Tensor:
        """With `extra` zeros after the end of an axis."""
        if extra == 0:
            return x
        if x.data is not None and isinstance(extra, int):
            return constant(np.pad(x.data, [(0, extra * (each == axis)) for each in range(x.rank)]))
        size = x.shape[axis]
        return self.compute(replaced(x.shape, axis, size + extra), lambda i: if_less(i[axis], size, x[i], 0))

    def broadcast(self, x: Tensor, shape: Shape) -> Tensor:
        # A constant is folded only where it does not grow: the artifact would store every copy.
        if x.size == dims.product(shape) and (x.data is not None or x.shape == shape):
            self.require_broadcast(x.shape, shape)
            return self.reshape(x, shape)
        return self.map(lambda element: element, x, shape=shape)

    def reshape(self, x: Tensor, shape: Sequence[Dim]) -> Tensor:
        shape = tuple(shape)
        if shape == x.shape:
            return x
        self.require(x.size - dims.product(shape), "the number of elements must stay the same")
        fixed = [size for size in shape if isinstance(size, int)]
        if x.data is not None and len(fixed) == len(shape):
            return constant(x.data.reshape(fixed))
        if 0 in x.shape or 0 in shape:
            return self.zeros(shape, x.dtype)

        def element(i: Shape) -> Expr:
            index: list[Dim] = []
            for (old, new), (old_end, new_end) in pairwise(_shared_boundaries(x.shape, shape)):
                index += dims.unravel(dims.ravel(i[new:new_end], shape[new:new_end]), x.shape[old:old_end])
            return x[index]

        return self.compute(shape, element)

    def add(self, op: Op) -> Tensor:
        self.ops.append(op)
        self.origins[op.output] = self._origin
        return op.output


def _shared_boundaries(old: Shape, new: Shape) -> Iterator[tuple[int, int]]:
    """Pairs of axis positions, in order, at which two shapes of equal size split the elements alike."""
    before = [dims.product(new[:position]) for position in range(len(new))]
    after = [dims.product(new[position:]) for position in range(len(new))]
    yield 0, 0
    start = 0
    for axis in range(1, len(old)):
        head, tail = dims.product(old[:axis]), dims.product(old[axis:])
        for position in range(start, len(new)):
            if head == before[position] or tail == after[position]:
                yield axis, position
                start = position
                break
    yield len(old), len(new)
