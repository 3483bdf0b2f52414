"""TopK as a knockout tournament: n matches find the winner, and log n more find each of the next."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from kiln.compiler.frontend.lower.operation import Operation, axis_in
from kiln.compiler.frontend.lower.registry import ANY_VALUE, NUMBERS, rule
from kiln.compiler.frontend.lower.scalars import finite_range, sort_key
from kiln.compiler.ir import dims
from kiln.compiler.ir.dims import Dim, Shape
from kiln.compiler.ir.expr import (
    Expr,
    Tensor,
    call,
    equal,
    if_less,
    index_value,
    lookup,
    select,
)
from kiln.compiler.ir.program import Reducer, neutral
from kiln.compiler.ir.program_builder import ProgramBuilder

# Matches are scalar code, so a long axis is first cut into blocks of whole vectors. Only the best k play.
BLOCK_STEP = 16
NOBODY = -1
LOW_WORD = 2**32 - 1


@rule("TopK", dtypes=NUMBERS, attributes={"k": ANY_VALUE, "sorted": (1,)})
def top_k(b: ProgramBuilder, op: Operation, *, axis: int = -1, largest: int = 1) -> list[Tensor]:
    x = op.tensor(0)
    axis = axis_in(axis, x.rank)
    length, k = x.shape[axis], op.shape[axis]
    b.require_at_most(k, length, "k must not be larger than the axis")
    order = [*(each for each in range(x.rank) if each != axis), axis]
    rows = b.transpose(x, order)
    reducer: Reducer = "max" if largest else "min"
    keys = b.map(sort_key, rows)
    usual_length, usual_k = (dims.evaluate(size, op.graph.usual) for size in (length, k))
    block = math.isqrt(usual_length // max(usual_k, 1)) // BLOCK_STEP * BLOCK_STEP
    if block:
        positions = _best_by_blocks(b, keys, k, reducer, block)
    elif np.dtype(keys.dtype).itemsize <= 4:
        positions = _best_of_short_keys(b, keys, k, reducer)
    else:
        positions = _best(b, keys, k, reducer)
    back = [order.index(each) for each in range(x.rank)]
    return [b.transpose(_picked(b, rows, positions), back), b.transpose(positions, back)]


def _picked(b: ProgramBuilder, rows: Tensor, positions: Tensor) -> Tensor:
    return b.compute(positions.shape, lambda i: rows[*i[:-1], lookup(positions[i], rows.shape[-1])])


def _best_by_blocks(b: ProgramBuilder, keys: Tensor, k: Dim, reducer: Reducer, block: int) -> Tensor:
    *lead, length = keys.shape
    blocks = dims.ceil_div(length, block)

    def key(row: Shape, position: Dim) -> Expr:
        return if_less(position, length, keys[*row, position], neutral(reducer, keys.dtype))

    peaks = b.reduce(reducer, (*lead, blocks), (block,), lambda i, r: key(i[:-1], i[-1] * block + r[0]))
    chosen = _best(b, peaks, dims.minimum(k, blocks), reducer)
    shape = (*lead, chosen.shape[-1] * block)
    positions = b.compute(
        shape, lambda i: chosen[*i[:-1], i[-1] // block] * block + index_value(i[-1] % block)
    )
    # What lies past the end has the worst key and a later position than any element, so it never wins.
    finalists = b.compute(shape, lambda i: key(i[:-1], lookup(positions[i], blocks * block)))
    return _picked(b, positions, _best(b, finalists, k, reducer, positions))


def _best(b: ProgramBuilder, keys: Tensor, k: Dim, reducer: Reducer, ranks: Tensor | None = None) -> Tensor:
    """The positions of each row's best k keys, in order. A tie goes to the lower rank, or position.

    Node n of the tree holds the winner of nodes 2n and 2n + 1. The leaves follow, and then the results.
    """
    *lead, length = keys.shape
    leaves = dims.maximum(length, 2)

    def winner(row: Shape, child: Callable[[int], Expr]) -> Expr:
        players = [child(0), child(1)]
        places = [(*row, lookup(call("max", player, 0), length)) for player in players]
        first, second = (keys[place] for place in places)
        earlier, later = (ranks[place] for place in places) if ranks else players
        wins = (first > second if reducer == "max" else first < second) | (
            equal(first, second) & (earlier < later)
        )
        return select((players[1] < 0) | ((players[0] >= 0) & wins), *players)

    tree = Tensor((*lead, 2 * leaves), "int64")

    def play(row: Shape, r: Shape) -> tuple[Shape, Expr]:
        node = 2 * leaves - 1 - r[0]
        match = if_less(0, node * length, winner(row, lambda side: tree[*row, 2 * node + side]), NOBODY)
        leaf = if_less(node - leaves, length, index_value(node - leaves), NOBODY)
        return (*row, node), if_less(node, leaves, match, leaf)

    b.scatter_in_order(tree, None, lead, (2 * leaves,), play)
    room = 2 * leaves + k
    state = Tensor((*lead, room), "int64")

    def replay(row: Shape, r: Shape) -> tuple[Shape, Expr]:
        """Notes the winner, empties its leaf, and plays the matches above that again."""
        result, step = 2 * leaves + r[0], r[1]
        node = call("max", call("shr", state[*row, result] + index_value(leaves), index_value(step - 1)), 1)
        match = winner(row, lambda side: state[*row, lookup(2 * node + side, room)])
        target = lookup(if_less(0, step, node, index_value(result)), room)
        return (*row, target), if_less(1, step, match, if_less(0, step, NOBODY, state[*row, 1]))

    b.scatter_in_order(state, b.lengthen(tree, len(lead), k), lead, (k, 2 + _height(leaves)), replay)
    return b.compute((*lead, k), lambda i: state[*i[:-1], 2 * leaves + i[-1]])


def _best_of_short_keys(b: ProgramBuilder, keys: Tensor, k: Dim, reducer: Reducer) -> Tensor:
    """As `_best`, where a key and its position fit in one word, so that a match is a plain maximum."""
    *lead, length = keys.shape
    b.require_at_most(length, LOW_WORD, "the axis of TopK is too long")
    leaves, nobody = dims.maximum(length, 2), finite_range("int64")[0]
    room = 2 * leaves + k

    def leaf(row: Shape, position: Dim) -> Expr:
        key = keys[*row, position].astype("int64") - 2**31 * (keys.dtype == "uint32")
        high = key if reducer == "max" else call("not", key)
        return if_less(position, length, call("shl", high, 32) | index_value(LOW_WORD - position), nobody)

    def position_of(player: Expr) -> Expr:
        return call("not", player) & LOW_WORD

    tree, state = (Tensor((*lead, room), "int64") for _ in range(2))

    def play(row: Shape, r: Shape) -> tuple[Shape, Expr]:
        node = leaves - 1 - r[0]
        return (*row, node), call("max", tree[*row, 2 * node], tree[*row, 2 * node + 1])

    def replay(row: Shape, r: Shape) -> tuple[Shape, Expr]:
        result, step = 2 * leaves + r[0], r[1]
        emptied = position_of(state[*row, result]) + index_value(leaves)
        node = call("max", call("shr", emptied, index_value(step - 1)), 1)
        match = call("max", *(state[*row, lookup(2 * node + side, room)] for side in (0, 1)))
        target = lookup(if_less(0, step, node, index_value(result)), room)
        return (*row, target), if_less(1, step, match, if_less(0, step, nobody, state[*row, 1]))

    start = b.compute(tree.shape, lambda i: if_less(i[-1], leaves, nobody, leaf(i[:-1], i[-1] - leaves)))
    b.scatter_in_order(tree, start, lead, (leaves - 1,), play)
    b.scatter_in_order(state, tree, lead, (k, 2 + _height(leaves)), replay)
    return b.compute((*lead, k), lambda i: position_of(state[*i[:-1], 2 * leaves + i[-1]]))


def _height(leaves: Dim) -> Dim:
    """At least the matches on the way from any leaf to the root. The final may be played twice."""
    most = dims.interval(leaves)[1].bit_length()
    if isinstance(leaves, int):
        return most
    return sum(4 * dims.minimum(leaves // 2**bits, 1) for bits in range(0, most, 4))
