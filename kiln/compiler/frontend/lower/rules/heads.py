"""What the attention ops share: operands split into heads, their two products, and the cache."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

from kiln.compiler.frontend.lower.operation import Operation
from kiln.compiler.frontend.lower.rules.linear import scaled
from kiln.compiler.frontend.lower.scalars import finite_range, size_as
from kiln.compiler.ir import dims
from kiln.compiler.ir.dims import Shape
from kiln.compiler.ir.expr import Expr, Tensor, call, if_less
from kiln.compiler.ir.program import broadcast_index
from kiln.compiler.ir.program_builder import ProgramBuilder, Unsupported, replaced

LOWEST = finite_range("float32")[0]


@dataclass(frozen=True)
class Heads:
    """Query, key and value as [batch, heads, length, width]. Several query heads may share a key head."""

    b: ProgramBuilder
    query: Tensor
    key: Tensor
    value: Tensor

    @property
    def shape(self) -> Shape:
        """That of the scores."""
        return (*self.query.shape[:3], self.key.shape[2])

    def scores(self, scale: float | None) -> Tensor:
        self.b.require_shape(self.key.shape[:3], self.value.shape[:3], "each key needs one value")
        self.b.require(self.query.shape[0] - self.key.shape[0], "the batch sizes must be equal")
        product = self._product(self.query, self.b.transpose(self.key, (0, 1, 3, 2)))
        width = self.query.shape[3]
        if scale or isinstance(width, int):
            return scaled(self.b, product, scale or 1 / math.sqrt(max(dims.evaluate(width, {}), 1)))
        return self.b.map(lambda x: x / call("sqrt", size_as(width, x.dtype)), product)

    def blend(self, weights: Tensor) -> Tensor:
        return self._product(weights, self.value)

    def bias(self, x: Tensor) -> Callable[[Shape], Expr]:
        """Reads a tensor that broadcasts to the scores."""
        self.b.require_broadcast(x.shape, self.shape)
        return lambda i: x[broadcast_index(i, x.shape, self.shape)]

    def _product(self, left: Tensor, right: Tensor) -> Tensor:
        b, (batch, heads, length, width), shared = self.b, left.shape, right.shape[1]
        if heads == shared:
            return b.matmul(left, right, (batch, heads))
        groups = b.reshape(left, (batch, shared, heads // shared * length, width))
        return b.reshape(b.matmul(groups, right, (batch, shared)), (batch, heads, length, right.shape[3]))


def split_heads(b: ProgramBuilder, x: Tensor, heads: int) -> Tensor:
    if x.rank == 4:
        return x
    if x.rank != 3 or heads < 1:
        raise Unsupported("it needs 4-D operands, or 3-D ones and a number of heads")
    return b.transpose(b.reshape(x, (*x.shape[:2], heads, x.shape[2] // heads)), (0, 2, 1, 3))


def merge_heads(b: ProgramBuilder, x: Tensor) -> Tensor:
    batch, heads, length, width = x.shape
    return b.reshape(b.transpose(x, (0, 2, 1, 3)), (batch, length, heads * width))


def after_past(b: ProgramBuilder, op: Operation, position: int, x: Tensor) -> Tensor:
    if not op.has(position):
        return x
    past = op.tensor(position)
    length = past.shape[2]
    b.require_shape(past.shape, replaced(x.shape, 2, length), "the cache must fit the new keys and values")
    return b.compute(
        replaced(x.shape, 2, length + x.shape[2]),
        lambda i: if_less(i[2], length, past[i], x[replaced(i, 2, i[2] - length)]),
    )
