"""The tree ensembles of ai.onnx.ml. What becomes of the votes follows ONNX Runtime, case by case."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from kiln.compiler.frontend.graph.trees import Ensemble, floats_of, read_ensemble
from kiln.compiler.frontend.lower.forests import packed_forest, sole_targets
from kiln.compiler.frontend.lower.operation import Operation
from kiln.compiler.frontend.lower.registry import ANY_VALUE, ML, rule
from kiln.compiler.frontend.lower.rules.classical import FEATURES, as_examples
from kiln.compiler.frontend.lower.rules.normalization import softmax_along
from kiln.compiler.frontend.lower.rules.reductions import position_of_extreme
from kiln.compiler.ir.dims import Shape
from kiln.compiler.ir.expr import Expr, Tensor, call, const, if_less, lookup, select
from kiln.compiler.ir.program import ForestVotes, Reducer
from kiln.compiler.ir.program_builder import ProgramBuilder, Unsupported, constant

# In the order in which ORT numbers them for TreeEnsemble. The standard has SOFTMAX before LOGISTIC.
_AGGREGATES: dict[str, Reducer] = {"AVERAGE": "add", "SUM": "add", "MIN": "min", "MAX": "max"}
_TRANSFORMS = ("NONE", "LOGISTIC", "SOFTMAX", "SOFTMAX_ZERO", "PROBIT")
_SOFTMAX_ZERO = 1e-7  # A score within this of 0 is left out.
_WINITZKI = 0.147  # The constant in his approximation of the inverse error function.

# These are read by `read_ensemble`, but for the hit rates, which change no result.
_NODES = ("falsenodeids", "featureids", "hitrates", "missing_value_tracks_true", "modes", "truenodeids")
_NODES_BY_ID = (*_NODES, "hitrates_as_tensor", "nodeids", "treeids", "values", "values_as_tensor")
_VOTES = ("ids", "nodeids", "treeids", "weights", "weights_as_tensor")


def _any(prefix: str, *names: str) -> dict[str, None]:
    return dict.fromkeys((prefix + name for name in names), ANY_VALUE)


_BY_ID = {
    **_any("nodes_", *_NODES_BY_ID),
    **_any("base_", "values", "values_as_tensor"),
    "post_transform": _TRANSFORMS,
}
_BY_POSITION = {
    **_any("nodes_", *_NODES, "falseleafs", "splits", "trueleafs"),
    **_any("", "leaf_targetids", "leaf_weights", "membership_values", "n_targets", "tree_roots"),
    "aggregate_function": tuple(range(len(_AGGREGATES))),
    "post_transform": tuple(range(len(_TRANSFORMS))),
}
_REGRESSOR = {**_any("target_", *_VOTES), "n_targets": ANY_VALUE, "aggregate_function": tuple(_AGGREGATES)}


@rule("TreeEnsemble", domain=ML, since=5, dtypes=("float32", "float64"), attributes=_BY_POSITION)
def tree_ensemble(
    b: ProgramBuilder, op: Operation, *, aggregate_function: int = 1, post_transform: int = 0
) -> Tensor:
    aggregate = list(_AGGREGATES)[aggregate_function]
    return regressor(b, op, aggregate_function=aggregate, post_transform=_TRANSFORMS[post_transform])


@rule("TreeEnsembleRegressor", domain=ML, dtypes=FEATURES, attributes=_BY_ID | _REGRESSOR)
def regressor(
    b: ProgramBuilder, op: Operation, *, aggregate_function: str = "SUM", post_transform: str = "NONE"
) -> Tensor:
    ensemble, reducer = read_ensemble(op.node), _AGGREGATES[aggregate_function]
    x, base = _examples_and_base(b, op, ensemble)
    scores = _votes(b, x, ensemble, reducer)
    if aggregate_function == "AVERAGE":
        scores = b.map(lambda total: total / len(ensemble.roots), scores)
    scores = _with_base(b, scores, base)
    if base.size or reducer != "add":  # A target without a vote is 0, whatever its base value.
        scores = _where_voted(b, x, ensemble, scores, 0)
    return _transformed(b, scores, post_transform)


@rule("TreeEnsembleClassifier", domain=ML, dtypes=FEATURES, attributes=_BY_ID | _any("class_", *_VOTES))
def classifier(
    b: ProgramBuilder, op: Operation, *, classlabels_int64s: Sequence[int] = (), post_transform: str = "NONE"
) -> list[Tensor]:
    ensemble, classes = read_ensemble(op.node), len(classlabels_int64s)
    x, base = _examples_and_base(b, op, ensemble)
    totals = _votes(b, x, ensemble, "add")
    if classes == 2:
        return _TwoClasses(b, x, ensemble, totals, base).results(classlabels_int64s, post_transform)
    scores = contenders = _with_base(b, totals, base)
    if classes == 1:
        labels = b.compute(op.shape, lambda i: (scores[i[0], 0] > 0).astype("int64"))
        return [labels, _transformed(b, scores, post_transform)]
    if not base.size:
        contenders = _where_voted(b, x, ensemble, scores, -math.inf)
    best, names = (
        position_of_extreme(b, "max", contenders, 1),
        constant(np.array(classlabels_int64s, np.int64)),
    )
    labels = b.compute(op.shape, lambda i: names[lookup(best[i[0], 0], classes)])
    return [labels, _transformed(b, scores, post_transform)]


class _TwoClasses:
    """Converters give all votes to class 0, as the score of class 1. ORT derives the other score from it."""

    def __init__(
        self, b: ProgramBuilder, x: Tensor, ensemble: Ensemble, totals: Tensor, base: np.ndarray
    ) -> None:
        self.b, self.totals, self.base = b, totals, base.tolist()
        self.has_votes = _has_votes(b, x, ensemble)
        self.is_one_sided = len(np.unique(ensemble.votes.targets)) == 1
        self.are_probabilities = self.is_one_sided and not np.any(ensemble.votes.weights < 0)

    def results(self, names: Sequence[int], transform: str) -> list[Tensor]:
        b, shape = self.b, self.totals.shape
        negative, positive = names if self.is_one_sided else (0, 1)

        def label(i: Shape) -> Expr:
            has_second, (first, second) = self._has(i, 1), self._pair(i)
            wins = select(has_second, second, first) > (0.5 if self.are_probabilities else 0)
            return select(wins, const(positive, "int64"), negative)

        def score(i: Shape) -> Expr:
            return if_less(i[1], 1, *self._pair(i))

        def complemented(i: Shape) -> Expr:
            lone = self._pair(i)[0]
            if transform == "LOGISTIC":
                return call("sigmoid", if_less(i[1], 1, -lone, lone))
            return if_less(i[1], 1, 1 - lone if self.are_probabilities else -lone, lone)

        labels, scores = b.compute(shape[:1], label), _transformed(b, b.compute(shape, score), transform)
        known = self.has_votes.data
        if len(self.base) == 2 or (known is not None and known[0, 1]):
            return [labels, scores]
        if transform == "PROBIT" or (self.base and not self.is_one_sided):
            raise Unsupported("ONNX Runtime leaves the second class's score undefined where it gets no vote")
        return [labels, b.compute(shape, lambda i: select(self._has(i, 1), scores[i], complemented(i)))]

    def _has(self, i: Shape, target: int) -> Expr:
        return self.has_votes[i[0], target]

    def _pair(self, i: Shape) -> tuple[Expr, Expr]:
        """The scores with their base values. A class without a vote has 0."""
        first, second = self.totals[i[0], 0], self.totals[i[0], 1]
        based = first + self.base[0] if self.base else first
        if len(self.base) == 2:
            second = select(self._has(i, 1), first + self.base[1], 0)
            based = select(self._has(i, 1), -second, based)
        return select(self._has(i, 0), based, 0), second


def _examples_and_base(b: ProgramBuilder, op: Operation, ensemble: Ensemble) -> tuple[Tensor, np.ndarray]:
    x = as_examples(b, op, ensemble.votes.weights.dtype.name)
    last_feature = int(ensemble.splits.features.max(initial=0))
    b.require_at_most(last_feature + 1, x.shape[1], "the input must have every feature that the trees read")
    base, targets = floats_of(op.node.attributes, "base_values", x.dtype), ensemble.target_count
    if base.size not in (0, targets, 1 if targets == 2 and op.wants(1) else 0):
        raise Unsupported("it needs a base value for each target, or none")
    if targets == 1 and not np.array_equal(np.sort(ensemble.votes.leaves), np.arange(ensemble.leaf_count)):
        raise Unsupported("with one target, it needs one weight for each leaf")
    return x, base


def _votes(b: ProgramBuilder, x: Tensor, ensemble: Ensemble, reducer: Reducer) -> Tensor:
    output = Tensor((x.shape[0], ensemble.target_count), x.dtype)
    return b.add(ForestVotes(output, x, packed_forest(ensemble, reducer), reducer))


def _has_votes(b: ProgramBuilder, x: Tensor, ensemble: Ensemble) -> Tensor:
    """Whether a row's leaves vote for a target at all. Where the trees do not show it, a second walk does."""
    votes, targets = ensemble.votes, ensemble.target_count
    pairs = np.sort(votes.leaves * targets + votes.targets)
    voters = np.bincount(pairs[np.diff(pairs, prepend=-1) > 0] % targets, minlength=targets)
    always = (voters == ensemble.leaf_count) | np.isin(np.arange(targets), sole_targets(ensemble))
    if np.all(always | (voters == 0)):
        return constant(always[None])
    ones = replace(ensemble, votes=replace(votes, weights=np.ones_like(votes.weights)))
    return b.map(lambda count: count > 0, _votes(b, x, ones, "add"))


def _where_voted(
    b: ProgramBuilder, x: Tensor, ensemble: Ensemble, scores: Tensor, otherwise: float
) -> Tensor:
    has_votes = _has_votes(b, x, ensemble)
    if has_votes.data is not None and has_votes.data.all():
        return scores
    return b.map(lambda has, score: select(has, score, otherwise), has_votes, scores)


def _with_base(b: ProgramBuilder, scores: Tensor, base: np.ndarray) -> Tensor:
    return b.map(operator.add, scores, constant(base)) if base.size else scores


def _transformed(b: ProgramBuilder, scores: Tensor, transform: str) -> Tensor:
    """Of a single score, ORT takes only the probit."""
    if transform == "PROBIT":
        return b.map(_probit, scores)
    if transform == "NONE" or scores.shape[1] == 1:
        return scores
    if transform == "LOGISTIC":
        return b.map(partial(call, "sigmoid"), scores)
    if transform == "SOFTMAX":
        return softmax_along(b, scores, [1])
    peak = b.reduce_axes("max", scores.shape, [1], scores.__getitem__)
    counts = b.map(lambda score: call("abs", score) > _SOFTMAX_ZERO, scores)
    powers = b.compute(
        scores.shape,
        lambda i: select(counts[i], call("exp", scores[i] - peak[i]), scores[i] * call("exp", -peak[i])),
    )
    total = b.reduce_axes("add", scores.shape, [1], lambda i: select(counts[i], powers[i], 0))
    return b.map(operator.truediv, powers, total)


def _probit(probability: Expr) -> Expr:
    x = 2 * probability.astype("float32") - 1
    logarithm = call("log", (1 - x) * (1 + x))
    middle = 2 / (math.pi * _WINITZKI) + 0.5 * logarithm
    size = call("sqrt", call("sqrt", middle * middle - (1 / _WINITZKI) * logarithm) - middle)
    return (math.sqrt(2) * select(x < 0, -size, size)).astype(probability.dtype)
