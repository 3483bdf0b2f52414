"""TfIdfVectorizer on integer tokens. Each n-gram is found from its prefix, by bisection in a sorted table."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from itertools import pairwise

import numpy as np

from kiln.compiler.frontend.lower.operation import Operation
from kiln.compiler.frontend.lower.registry import rule
from kiln.compiler.ir.dims import Dim, Shape
from kiln.compiler.ir.expr import Expr, Tensor, call, equal, if_less, index_value, lookup, select
from kiln.compiler.ir.program_builder import ProgramBuilder, Unsupported, constant

Gram = tuple[int, ...]


@rule("TfIdfVectorizer", since=9, dtypes=("int32", "int64"), attributes={"mode": ("TF", "IDF", "TFIDF")})
def tf_idf(
    b: ProgramBuilder,
    op: Operation,
    *,
    mode: str,
    min_gram_length: int,
    max_gram_length: int,
    max_skip_count: int,
    ngram_counts: Sequence[int],
    ngram_indexes: Sequence[int],
    pool_int64s: Sequence[int] = (),
    weights: Sequence[float] = (),
) -> Tensor:
    x, width = op.tensor(0), max(ngram_indexes) + 1
    if x.rank not in (1, 2) or (
        weights and not len(weights) == len(ngram_indexes) == len(set(ngram_indexes))
    ):
        raise Unsupported("it needs a vector or a matrix of tokens, and a weight for each n-gram or none")
    pool = [
        tuple(pool_int64s[at : at + size])
        for size, (start, end) in enumerate(pairwise([*ngram_counts, len(pool_int64s)]), 1)
        for at in range(start, end, size)
    ]
    columns = {
        gram: column
        for gram, column in zip(pool, ngram_indexes, strict=False)
        if min_gram_length <= len(gram) <= max_gram_length
    }
    counts = _counts(b, b.cast(b.reshape(x, (1, *x.shape)[-2:]), "int64"), columns, max_skip_count + 1, width)
    if mode == "IDF":
        counts = b.map(lambda count: call("min", count, 1), counts)
    if mode != "TF" and weights:
        by_column = np.ones(width, np.float32)
        by_column[list(ngram_indexes)] = weights  # They are in the order of the pool.
        counts = b.map(operator.mul, counts, constant(by_column))
    return b.reshape(counts, op.shape)


def _counts(b: ProgramBuilder, x: Tensor, columns: dict[Gram, int], strides: int, width: int) -> Tensor:
    """How often each row has each gram. One spare column takes what is no gram."""
    rows, length = x.shape
    words = sorted({word for gram in columns for word in gram})
    numbers = {word: number for number, word in enumerate(words)}
    tokens = _position_in(b, words, (rows, 1, length), lambda i: x[i[0], i[2]])
    counts = b.zeros((rows, width + 1), "float32")
    found = tokens
    prefixes: list[Gram] = [(word,) for word in words]
    for size in range(1, max(map(len, columns), default=0) + 1):
        if size > 1:
            before = {prefix: number for number, prefix in enumerate(prefixes)}
            prefixes = sorted({gram[:size] for gram in columns if len(gram) >= size})
            keys = [before[prefix[:-1]] * (len(words) + 1) + numbers[prefix[-1]] for prefix in prefixes]
            found = _position_in(b, keys, (rows, strides, length), _extended(found, tokens, size, len(words)))
        counts = _counted(b, counts, found, [*(columns.get(prefix, width) for prefix in prefixes), width])
    return b.compute((rows, width), counts.__getitem__)


def _extended(prefixes: Tensor, tokens: Tensor, size: int, words: int) -> Callable[[Shape], Expr]:
    """The key of the gram of this size at each (row, stride, start). The number `words` is no word's."""

    def key(i: Shape) -> Expr:
        last = i[2] + (size - 1) * (i[1] + 1)
        return prefixes[i] * (words + 1) + if_less(last, tokens.shape[2], tokens[i[0], 0, last], words)

    return key


def _counted(b: ProgramBuilder, counts: Tensor, found: Tensor, columns: Sequence[int]) -> Tensor:
    table, more = constant(np.array(columns, np.int64)), Tensor(counts.shape, counts.dtype)

    def write(i: Shape, r: Shape) -> tuple[Shape, Expr]:
        target = (*i, lookup(table[lookup(found[*i, *r], len(columns))], counts.shape[1]))
        return target, more[target] + 1

    return b.scatter_in_order(more, counts, counts.shape[:1], found.shape[1:], write)


def _position_in(
    b: ProgramBuilder, keys: Sequence[int], shape: Shape, key: Callable[[Shape], Expr]
) -> Tensor:
    """Where each key lies among the sorted `keys`, or their number if it is none of them."""
    table, bits = constant(np.array(keys or [0], np.int64)), len(keys).bit_length()
    wanted, floors = b.compute(shape, key), Tensor(shape, "int64")
    last = max(len(keys) - 1, 0)

    def entry(position: Expr) -> Expr:
        return table[lookup(position, last + 1)]

    def halve(i: Shape, r: Shape) -> tuple[Sequence[Dim], Expr]:
        middle = call("min", floors[i] + call("shl", 1, index_value(bits - 1 - r[0])), last)
        return i, select(entry(middle) <= wanted[i], middle, floors[i])

    b.scatter_in_order(floors, b.zeros(shape, "int64"), shape, (bits,), halve)
    return b.map(lambda floor, value: select(equal(entry(floor), value), floor, len(keys)), floors, wanted)
