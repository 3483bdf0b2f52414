"""Rotary position embeddings."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from kiln.compiler.frontend.lower.operation import Operation
from kiln.compiler.frontend.lower.registry import MICROSOFT, rule
from kiln.compiler.frontend.lower.rules.heads import merge_heads, split_heads
from kiln.compiler.ir.dims import Dim, Shape
from kiln.compiler.ir.expr import Expr, Tensor, if_less, index_value, lookup, select
from kiln.compiler.ir.program_builder import ProgramBuilder, Unsupported, constant


@rule("RotaryEmbedding", since=23, dtypes=("float16", "float32"))
def rotary_embedding(
    b: ProgramBuilder,
    op: Operation,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Tensor:
    x, cosines, sines = split_heads(b, op.tensor(0), num_heads), op.tensor(1), op.tensor(2)
    batch, _, length, width = x.shape
    turned = rotary_embedding_dim or width
    b.require(turned % 2, "the rotated width must be even")
    b.require(cosines.shape[-1] - turned // 2, "the tables must have one angle for each pair")
    if op.has(3):
        positions = op.tensor(3)
        b.require_shape(positions.shape, (batch, length), "each token needs one position")
        y = rotated_at(b, x, cosines, sines, lambda *token: positions[token], interleaved)
    else:
        b.require_shape(cosines.shape[:-1], (batch, length), "the tables must have a row for each token")
        y = _rotated(b, x, cosines, sines, lambda *token: token, interleaved)
    return merge_heads(b, y) if len(op.shape) == 3 else y


@rule(
    "RotaryEmbedding",
    domain=MICROSOFT,
    dtypes=("float16", "float32"),
    attributes={"is_packed_batching": (0,), "scale": (1.0,)},
)
def rotary_embedding_from_caches(
    b: ProgramBuilder,
    op: Operation,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Tensor:
    x, positions, cosines, sines = op.tensors()
    turned = 2 * cosines.shape[-1]
    heads = num_heads if rotary_embedding_dim or x.rank == 4 else x.shape[-1] // turned
    if not isinstance(heads, int):
        raise Unsupported("the number of heads is not fixed")
    x = split_heads(b, x, heads)
    b.require(turned - (rotary_embedding_dim or x.shape[3]), "the tables must have one angle for each pair")
    if positions.rank == 2:
        b.require_shape(positions.shape, (x.shape[0], x.shape[2]), "each token needs one position")

    def position(sample: Dim, token: Dim) -> Expr:
        if positions.rank == 2:
            return positions[sample, token]
        return b.reshape(positions, ())[()] + index_value(token)

    y = rotated_at(b, x, cosines, sines, position, interleaved)
    return merge_heads(b, y) if len(op.shape) == 3 else y


@rule(
    "MRotaryEmbedding",
    domain=MICROSOFT,
    dtypes=("float16", "float32"),
    attributes={"is_packed_batching": (0,), "scale": (1.0,), "mrope_layout": (0, 1)},
)
def multimodal_rotary_embedding(
    b: ProgramBuilder,
    op: Operation,
    *,
    mrope_section: Sequence[int],
    mrope_layout: int = 0,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Tensor:
    """A token has a time, a height and a width, and each pair turns by one of them."""
    x, positions, cosines, sines = op.tensors()
    x, half = split_heads(b, x, num_heads), sum(mrope_section)
    batch, _, length, width = x.shape
    b.require(2 * half - (rotary_embedding_dim or width), "the sections must have one angle for each pair")
    b.require_shape(positions.shape, (3, batch, length), "each token needs three positions")
    b.require_shape(sines.shape, cosines.shape, "the tables must have one shape")
    b.require(cosines.rank - 2, "the tables must have a row for each position")
    b.require_at_most(half, cosines.shape[-1], "the tables must have one angle for each pair")
    b.require_if_empty(cosines.shape[0], x.size, "the tables must not be empty")
    streams = np.repeat(np.arange(3, dtype=np.int32), mrope_section)
    if mrope_layout:
        turn = np.arange(half, dtype=np.int32) % 3
        streams = turn * (np.arange(half) // 3 < np.take(mrope_section, turn))
    stream = constant(streams)

    def for_each_token(table: Tensor) -> Tensor:
        def angle(i: Shape) -> Expr:
            time, height, across = (
                table[lookup(positions[n, *i[:2]], table.shape[0]), i[2]] for n in range(3)
            )
            return select(stream[i[2]] < 1, time, select(stream[i[2]] < 2, height, across))

        return b.compute((batch, length, half), angle)

    y = _rotated(b, x, for_each_token(cosines), for_each_token(sines), lambda *token: token, interleaved)
    return merge_heads(b, y) if len(op.shape) == 3 else y


def rotated_at(
    b: ProgramBuilder,
    x: Tensor,
    cosines: Tensor,
    sines: Tensor,
    position: Callable[[Dim, Dim], Expr],
    interleaved: int,
) -> Tensor:
    """[batch, heads, length, width], turned by the tables' row at each token's position."""
    b.require(cosines.rank - 2, "the tables must have a row for each position")
    b.require_if_empty(cosines.shape[0], x.size, "the tables must not be empty")
    return _rotated(
        b, x, cosines, sines, lambda *token: (lookup(position(*token), cosines.shape[0]),), interleaved
    )


def _rotated(
    b: ProgramBuilder,
    x: Tensor,
    cosines: Tensor,
    sines: Tensor,
    row_of: Callable[[Dim, Dim], Shape],
    interleaved: int,
) -> Tensor:
    half = cosines.shape[-1]
    b.require_shape(sines.shape, cosines.shape, "the tables must have one shape")
    b.require_at_most(2 * half, x.shape[3], "the rotated width must fit in a head")

    def element(i: Shape) -> Expr:
        row = row_of(i[0], i[2])

        def rotated(pair: Dim, partner: Dim, sign: int) -> Expr:
            return x[i] * cosines[*row, pair] + x[*i[:3], partner] * sines[*row, pair] * sign

        at = i[3]
        if interleaved:
            result = if_less(at % 2, 1, rotated(at // 2, at + 1, -1), rotated(at // 2, at - 1, 1))
        else:
            result = if_less(at, half, rotated(at, at + half, -1), rotated(at - half, at - half, 1))
        return if_less(at, 2 * half, result, x[i])

    return b.compute(x.shape, element)
