"""Einsum, as a chain of batched matrix products from left to right."""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from kiln.compiler.frontend.lower.operation import Operation
from kiln.compiler.frontend.lower.registry import NUMBERS, rule
from kiln.compiler.frontend.lower.scalars import truncated_into
from kiln.compiler.ir import dims
from kiln.compiler.ir.dims import Dim, Shape
from kiln.compiler.ir.expr import FLOATS, Expr, Tensor, if_less
from kiln.compiler.ir.program_builder import ProgramBuilder, Unsupported


@dataclass(frozen=True)
class _Term:
    tensor: Tensor
    labels: tuple[str, ...]  # a letter, or a negative number for an axis of the ellipsis

    @property
    def sizes(self) -> Mapping[str, Dim]:
        return dict(zip(self.labels, self.tensor.shape, strict=True))


@rule("Einsum", dtypes=NUMBERS)
def einsum(b: ProgramBuilder, op: Operation, *, equation: str) -> Tensor:
    left, arrow, right = equation.replace(" ", "").partition("->")
    terms = [_Term(x, _labels(text, x.rank)) for text, x in zip(left.split(","), op.tensors(), strict=True)]
    if not arrow:
        right = "..." + "".join(sorted(x for x, uses in Counter(left).items() if uses == 1 and x.isalpha()))
    wanted = _labels(right, len(op.shape))
    needed = Counter(wanted) + Counter(label for term in terms for label in set(term.labels))
    lone = {label for label, uses in needed.items() if uses == 1}
    result, *others = (_summed(b, term, lone) for term in terms)
    needed -= Counter(result.labels)
    for term in others:
        needed -= Counter(term.labels)
        result = _product(b, result, term, needed)
    total = b.transpose(result.tensor, [result.labels.index(label) for label in wanted])
    count = dims.product(size for term in terms for label, size in term.sizes.items() if label in lone)
    if not others or not lone:
        return total
    # A sum of nothing is 0, even where that 0 was multiplied by an infinity.
    return b.compute(total.shape, lambda i: if_less(0, count, total[i], 0))


def _labels(text: str, rank: int) -> tuple[str, ...]:
    before, ellipsis, after = text.partition("...")
    spare = rank - len(before) - len(after)
    if spare < 0 or (spare and not ellipsis):
        raise Unsupported("its equation does not fit the ranks of its operands")
    return (*before, *map(str, range(-spare, 0)), *after)


def _summed(b: ProgramBuilder, term: _Term, dropped: Collection[str]) -> _Term:
    """Takes the diagonal where a label repeats, and sums over the `dropped` labels."""
    sizes = term.sizes
    kept = tuple(label for label in sizes if label not in dropped)
    if kept == term.labels:
        return term
    summed = tuple(label for label in sizes if label in dropped)
    b.require_shape(term.tensor.shape, [sizes[x] for x in term.labels], "a diagonal needs equal sizes")
    saturates = bool(summed) and term.tensor.dtype not in FLOATS  # as in ReduceSum

    def element(i: Shape, r: Shape) -> Expr:
        positions = dict(zip(kept + summed, i + r, strict=True))
        value = term.tensor[[positions[label] for label in term.labels]]
        return value.astype("float64") if saturates else value

    total = b.reduce("add", [sizes[x] for x in kept], [sizes[x] for x in summed], element)
    return _Term(b.map(lambda x: truncated_into(x, term.tensor.dtype), total) if saturates else total, kept)


def _product(b: ProgramBuilder, left: _Term, right: _Term, needed: Collection[str]) -> _Term:
    shared = [label for label in left.labels if label in right.labels]
    batch, inner = [x for x in shared if x in needed], [x for x in shared if x not in needed]
    rows, columns = ([x for x in term.labels if x not in shared] for term in (left, right))
    lead = [[label] for label in batch]
    depth = {label: dims.stretch(left.sizes[label], right.sizes[label]) for label in inner}
    first = _arranged(b, left, [*lead, rows, inner], depth)
    second = _arranged(b, right, [*lead, inner, columns], depth)
    result = b.matmul(first, second) if inner else b.map(operator.mul, first, second)
    shape = (*result.shape[:-2], *(left.sizes[x] for x in rows), *(right.sizes[x] for x in columns))
    return _Term(b.reshape(result, shape), (*batch, *rows, *columns))


def _arranged(
    b: ProgramBuilder, term: _Term, groups: Sequence[Sequence[str]], depth: Mapping[str, Dim]
) -> Tensor:
    """One axis for each group of labels. A contracted axis of size 1 stretches to its size in `depth`."""
    order = [label for group in groups for label in group]
    sizes = {**term.sizes, **depth}
    x = b.transpose(term.tensor, [term.labels.index(label) for label in order])
    x = b.broadcast(x, tuple(sizes[label] for label in order))
    return b.reshape(x, [dims.product(sizes[label] for label in group) for group in groups])
