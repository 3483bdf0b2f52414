"""The classification losses."""

from __future__ import annotations

from kiln.compiler.frontend.lower.operation import Operation
from kiln.compiler.frontend.lower.registry import rule
from kiln.compiler.frontend.lower.rules.gathering import fetch
from kiln.compiler.frontend.lower.rules.normalization import log_softmax_along
from kiln.compiler.frontend.lower.scalars import at_least
from kiln.compiler.ir.dims import Shape
from kiln.compiler.ir.expr import FLOATS, Expr, Tensor, const, equal, select
from kiln.compiler.ir.program_builder import ProgramBuilder

_REDUCTIONS = {"reduction": ("none", "sum", "mean")}


@rule("NegativeLogLikelihoodLoss", dtypes=FLOATS, attributes=_REDUCTIONS)
def negative_log_likelihood(
    b: ProgramBuilder, op: Operation, *, reduction: str = "mean", ignore_index: int | None = None
) -> Tensor:
    return _loss(b, op, op.tensor(0), reduction, ignore_index)


@rule("SoftmaxCrossEntropyLoss", dtypes=FLOATS, attributes=_REDUCTIONS)
def softmax_cross_entropy(
    b: ProgramBuilder, op: Operation, *, reduction: str = "mean", ignore_index: int | None = None
) -> list[Tensor]:
    scores = log_softmax_along(b, op.tensor(0), [1])
    return [_loss(b, op, scores, reduction, ignore_index), scores]


def _loss(
    b: ProgramBuilder, op: Operation, scores: Tensor, reduction: str, ignore_index: int | None
) -> Tensor:
    labels = b.cast(op.tensor(1), "int64")
    weights = op.tensor(2) if op.has(2) else None
    batch, classes, *others = scores.shape
    b.require_shape(labels.shape, (batch, *others), "there must be one label for each row of scores")
    b.require_if_empty(classes, labels.size, "there must be a class")
    if weights is not None:
        b.require_shape(weights.shape, (classes,), "there must be one weight for each class")

    def unless_ignored(i: Shape, value: Expr) -> Expr:
        return value if ignore_index is None else select(equal(labels[i], ignore_index), 0, value)

    def weight(i: Shape) -> Expr:
        if weights is None:
            return unless_ignored(i, const(1, scores.dtype))
        return unless_ignored(i, fetch(weights, (0,), {0: unless_ignored(i, labels[i])}))

    def loss(i: Shape) -> Expr:
        score = fetch(scores, (i[0], 0, *i[1:]), {1: unless_ignored(i, labels[i])})
        return -unless_ignored(i, score) * weight(i)

    if reduction == "none":
        return b.compute(labels.shape, loss)
    total = b.reduce("add", (), labels.shape, lambda _, r: loss(r))
    if reduction == "sum":
        return total
    count = b.reduce("add", (), labels.shape, lambda _, r: weight(r))
    if weights is None and ignore_index is None:  # ORT takes a plain mean, which is 0 for no labels.
        count = b.map(lambda labelled: at_least(labelled, 1), count)
    return b.map(lambda x, y: x / y, total, count)
