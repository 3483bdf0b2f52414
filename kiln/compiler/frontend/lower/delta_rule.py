"""The recurrence of linear attention. For each token, a head's state S of [depth, width] becomes

    S = decay * S;  news = rate * (value - key S);  S = S + outer(key, news);  result = query S

Without rates, the news is the value. A prompt goes in chunks, as in "Gated Delta Networks" (Yang, Kautz and
Hatamizadeh, 2024): what the tokens of a chunk do to each other is solved for all chunks at once, so that the
state passes through two matmuls for each chunk.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from kiln.compiler.frontend.lower.scalars import size_as
from kiln.compiler.ir import dims
from kiln.compiler.ir.dims import Dim, Shape
from kiln.compiler.ir.expr import Expr, Tensor, if_less, lookup, select
from kiln.compiler.ir.program import ITERATION, Loop, Update, axes_of, index_of
from kiln.compiler.ir.program_builder import ProgramBuilder, constant

# The work within a chunk grows with its length, and the passes over the state shrink with it.
CHUNK = 16
# A smaller product of decays is 0, or else subnormal numbers would slow the matmuls.
LEAST_DECAY = 1e-30


@dataclass(frozen=True)
class Tokens:
    """Float32 tensors of [batch, tokens, heads, ...]. Neighbouring heads may share their queries or keys."""

    query: Tensor  # group, depth
    key: Tensor  # depth
    value: Tensor  # width
    decay: Tensor | None  # depth, or 1
    rate: Tensor | None

    def shared(self, x: Tensor, head: Dim) -> Dim:
        """Which of the heads of `x` serves this one."""
        return head // (self.value.shape[2] // x.shape[2])


def one_token(b: ProgramBuilder, tokens: Tokens, past: Tensor) -> list[Tensor]:
    """The results and the next state. That is read once, and then updated where it lies."""
    batch, count, heads, width = tokens.value.shape
    (group, depth), one = tokens.query.shape[3:], dims.minimum(count, 1)

    def of(x: Tensor, i: Shape, *rest: Dim) -> Expr:
        return x[i[0], 0, tokens.shared(x, i[2]), *rest]

    def decayed(state: Tensor, i: Shape, row: Dim) -> Expr:
        element = state[i[0], i[2], row, i[-1]].astype("float32")
        return element * of(tokens.decay, i, row) if tokens.decay else element

    def new(i: Shape) -> Expr:
        value = of(tokens.value, i, i[3])
        return of(tokens.rate, i) * (value - recalled[i]) if tokens.rate else value

    rows = (batch, one, heads, width)
    recalled = b.reduce("add", rows, [depth], lambda i, r: of(tokens.key, i, *r) * decayed(past, i, *r))
    asked = b.reduce(
        "add",
        (batch, one, heads, group, width),
        [depth],
        lambda i, r: of(tokens.query, i, i[3], *r) * decayed(past, i, *r),
    )
    overlap = b.reduce(
        "add", asked.shape[:-1], [depth], lambda i, r: of(tokens.query, i, i[3], *r) * of(tokens.key, i, *r)
    )
    news = b.compute(rows, new)
    results = b.compute(
        (batch, count, heads, group, width),
        lambda i: asked[i[0], 0, *i[2:]] + overlap[i[0], 0, *i[2:4]] * news[i[0], 0, i[2], i[4]],
    )
    state = Tensor(past.shape, past.dtype)

    def write(i: Shape, _: Shape) -> tuple[Shape, Expr]:
        updated = decayed(state, i, i[3]) + of(tokens.key, i, i[3]) * news[*i[:3], i[4]]
        return (i[0], *i[2:]), updated.astype(past.dtype)

    return [results, b.scatter_in_order(state, past, (*rows[:3], depth, width), (), write, cache=past)]


def in_chunks(b: ProgramBuilder, tokens: Tokens, past: Tensor) -> list[Tensor]:
    """As `one_token`, for two or more."""
    return _Chunks(b, tokens).run(past)


class _Chunks:
    """Its tensors start with [chunks, batch, heads]. Tokens past the last change nothing."""

    def __init__(self, b: ProgramBuilder, tokens: Tokens) -> None:
        self.b, self.tokens = b, tokens
        batch, self.count, heads, self.width = tokens.value.shape
        self.group, self.depth = tokens.query.shape[3:]
        self.lead = (dims.ceil_div(self.count, CHUNK) * dims.clamp(self.count - 1, 0, 1), batch, heads)
        self.decays = self._decays(tokens.decay) if tokens.decay else None

    def run(self, past: Tensor) -> list[Tensor]:
        b, tokens, width, group = self.b, self.tokens, self.width, self.group
        solved = self._solved()
        news, recalls, state = self._carried(past, solved)
        scores = self._overlaps(tokens.query, group)

        def term(i: Shape, r: Shape) -> Expr:
            chunk, token = self._place(i)
            # Chosen, and not multiplied by 0, so that a NaN reaches no earlier token.
            return if_less(token, r[0], 0, scores(chunk, token, i[3], r[0]) * news(chunk, r[0], i[4]))

        shape = (*tokens.value.shape[:3], group, width)
        within = b.reduce("add", shape, [CHUNK], lambda i, r: if_less(1, self.count, term(i, r), 0))

        def result(i: Shape) -> Expr:
            chunk, token = self._place(i)
            return if_less(1, self.count, within[i] + recalls(chunk, token * group + i[3], i[4]), 0)

        return [b.compute(shape, result), b.cast(state, past.dtype)]

    def _place(self, i: Shape) -> tuple[Shape, Dim]:
        return (i[1] // CHUNK, i[0], i[2]), i[1] % CHUNK

    def _read(self, x: Tensor, chunk: Shape, token: Dim, *rest: Dim, beyond: float = 0) -> Expr:
        position, head = chunk[0] * CHUNK + token, self.tokens.shared(x, chunk[2])
        return if_less(position, self.count, x[chunk[1], position, head, *rest], beyond)

    def _decays(self, decay: Tensor) -> Tensor:
        """[..., last, depth or 1, first]: the product from token `first` to token `last`, or 1 if there are
        none. Sums of logarithms would cancel, and are NaN after a gate that is shut."""
        products = Tensor((*self.lead, CHUNK, decay.shape[3], CHUNK), "float32")

        def write(i: Shape, r: Shape) -> tuple[Shape, Expr]:
            (*chunk, row, first), (last,) = i, r
            before = if_less(0, last, products[*chunk, last - 1, row, first], 1)
            product = before * self._read(decay, i[:3], last, row, beyond=1)
            is_within = size_as(first, "int32") <= size_as(last, "int32")
            return (*chunk, last, row, first), select(is_within, select(product < LEAST_DECAY, 0, product), 1)

        return self.b.scatter_in_order(products, None, (*self.lead, decay.shape[3], CHUNK), [CHUNK], write)

    def _faded(self, x: Expr, chunk: Shape, first: Dim, last: Dim, row: Dim) -> Expr:
        if self.decays is None:
            return x
        return x * if_less(first, CHUNK, self.decays[*chunk, last, row, first], 1)

    def _overlaps(self, x: Tensor, group: Dim) -> Callable[[Shape, Dim, Dim, Dim], Expr]:
        """Gives the product of a token's row of `x` with an earlier key, as that has decayed since."""
        b, key = self.b, self.tokens.key

        def member(nth: Dim) -> Shape:
            return (nth,) if x.rank == 5 else ()

        if self.decays is not None and self.decays.shape[4] != 1:

            def term(i: Shape, r: Shape) -> Expr:
                product = self._read(x, i[:3], i[3], *member(i[4]), *r) * self._read(key, i[:3], i[5], *r)
                return self._faded(product, i[:3], i[5] + 1, i[3], *r)

            sums = b.reduce("add", (*self.lead, CHUNK, group, CHUNK), [self.depth], term)
            return lambda chunk, token, nth, earlier: sums[*chunk, token, nth, earlier]

        # Heads that share both operands share the product.
        lead = (*self.lead[:2], math.lcm(*(dims.evaluate(each.shape[2], {}) for each in (x, key))))
        share = self.lead[2] // lead[2]

        def head(i: Shape) -> Shape:
            return (*i[:2], i[2] * share)

        left = b.compute(
            (*lead, CHUNK * group, self.depth),
            lambda i: self._read(x, head(i), i[3] // group, *member(i[3] % group), i[4]),
        )
        keys = b.compute((*lead, CHUNK, self.depth), lambda i: self._read(key, head(i), *i[3:]))
        products = b.matmul(left, b.transpose(keys, (0, 1, 2, 4, 3)))
        return lambda chunk, token, nth, earlier: self._faded(
            products[*chunk[:2], chunk[2] // share, token * group + nth, earlier],
            chunk,
            earlier + 1,
            token,
            0,
        )

    def _solved(self) -> Tensor:
        """[..., token, width + depth]: a token's news is the first part, less the second times the state that
        its chunk starts with. Each row takes off what its key recalls of the rows above."""
        b, tokens, width, rate = self.b, self.tokens, self.width, self.tokens.rate
        if rate is None:
            return b.compute((*self.lead, CHUNK, width), lambda i: self._read(tokens.value, i[:3], *i[3:]))

        def alone(i: Shape) -> Expr:
            chunk, token, row = i[:3], i[3], i[4] - width
            key = self._faded(self._read(tokens.key, chunk, token, row), chunk, 0, token, row)
            value = self._read(tokens.value, chunk, token, i[4])
            return if_less(row, 0, value, key) * self._read(rate, chunk, token)

        overlaps = self._overlaps(tokens.key, 1)
        factors = b.compute(
            (*self.lead, CHUNK, CHUNK),
            lambda i: overlaps(i[:3], i[3], 0, i[4]) * self._read(rate, i[:3], i[3]),
        )
        start = b.compute((*self.lead, CHUNK, width + self.depth), alone)
        solved, pairs = (
            Tensor(start.shape, start.dtype),
            constant(np.array(np.tril_indices(CHUNK, -1), np.int32)),
        )

        def write(i: Shape, r: Shape) -> tuple[Shape, Expr]:
            (*chunk, column), (token, earlier) = i, (lookup(pairs[side, *r], CHUNK) for side in (0, 1))
            recalled = factors[*chunk, token, earlier] * solved[*chunk, earlier, column]
            return (*chunk, token, column), solved[*chunk, token, column] - recalled

        return b.scatter_in_order(solved, start, (*self.lead, start.shape[-1]), pairs.shape[1:], write)

    def _carried(
        self, past: Tensor, solved: Tensor
    ) -> tuple[Callable[[Shape, Dim, Dim], Expr], Callable[[Shape, Dim, Dim], Expr], Tensor]:
        """Runs the state through the chunks. Gives each token's news, what each query recalls of the state
        that its chunk starts with, and the last state.

        The history has two states, which take turns, and then those two results of each chunk.
        """
        b, tokens, (chunks, *heads) = self.b, self.tokens, self.lead
        depth, width, group, now = self.depth, self.width, self.group, ITERATION.dim
        rows = (*self.lead, CHUNK * (1 + group), width)
        history = Tensor((2 * past.size + dims.product(rows),), "float32")

        def in_state(turn: Dim, i: Shape) -> Dim:
            return turn % 2 * past.size + dims.ravel(i, past.shape)

        def in_rows(chunk: Shape, row: Dim, column: Dim) -> Dim:
            return 2 * past.size + dims.ravel((*chunk, row, column), rows)

        def query(i: Shape) -> Expr:
            token = i[3] // group
            return self._faded(
                self._read(tokens.query, i[:3], token, i[3] % group, i[4]), i[:3], 0, token, i[4]
            )

        def key(i: Shape) -> Expr:
            return self._faded(self._read(tokens.key, i[:3], i[4], i[3]), i[:3], i[4] + 1, CHUNK - 1, i[3])

        initial = b.reshape(b.cast(past, "float32"), (past.size,))
        first = len(b.ops)
        state = b.compute(past.shape, lambda i: history[in_state(now, i)])
        recalls = b.matmul(b.compute((*heads, CHUNK * group, depth), lambda i: query((now, *i))), state)
        news = b.compute((*heads, CHUNK, width), lambda i: solved[now, *i])
        if tokens.rate:
            asking = b.compute((*heads, CHUNK, depth), lambda i: solved[now, *i[:3], width + i[3]])
            news = b.map(lambda own, recalled: own - recalled, news, b.matmul(asking, state))
        added = b.matmul(b.compute((*heads, depth, CHUNK), lambda i: key((now, *i))), news)
        after = b.compute(
            past.shape, lambda i: self._faded(state[i], (now, *i[:2]), 0, CHUNK - 1, i[2]) + added[i]
        )

        def into_rows(x: Tensor, top: Dim) -> Update:
            i = index_of(axes_of(x.shape))
            return Update(x, (in_rows((now, *i[:2]), top + i[2], i[3]),))

        turn = Update(after, (in_state(now + 1, index_of(axes_of(past.shape))),))
        body = tuple(b.ops[first:])
        del b.ops[first:]
        b.add(Loop(history, chunks, initial, body, (into_rows(news, 0), into_rows(recalls, CHUNK), turn)))
        return (
            lambda chunk, token, column: history[in_rows(chunk, token, column)],
            lambda chunk, row, column: history[in_rows(chunk, CHUNK + row, column)],
            b.compute(past.shape, lambda i: history[in_state(chunks, i)]),
        )
