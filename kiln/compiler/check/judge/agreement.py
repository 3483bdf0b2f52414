"""The measures by which people judge a model in a lower precision."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import numpy as np

from kiln.compiler.check.judge.compare import arrays_in
from kiln.compiler.check.judge.moments import Moments

FEWEST_SCORES = 8  # Fewer rows say nothing of an order, or of a channel's mean.
_FEWEST_FOR_A_CASE, _FEWEST_FOR_A_COSINE = 32, 4  # values
_MOST_RANKED = 1 << 14  # values of one case
# Fisher's z of a rank correlation has this standard error, over the root of three less than the count.
_FISHER_ERROR, _DEVIATIONS = 1.06, 2


@dataclass(frozen=True)
class Agreement:
    """Of several outputs, each figure is the lowest."""

    cosine: float | None = None  # less the output's mean
    top1: float | None = None
    rank_correlation: float | None = None
    assured_rank_correlation: float | None = None  # the lower end of its confidence interval
    cosine_between_rows: float | None = None  # less each channel's mean: 0 for rows shuffled, or all alike
    worst_case: int | None = None  # the one that gave `cosine`, unless several did together

    @classmethod
    def of(cls, actual: Any, expected: Any) -> "Agreement":
        evidence = Evidence()
        evidence.add(0, actual, expected)
        return evidence.agreement()

    @classmethod
    def over(cls, parts: Iterable["Agreement"]) -> "Agreement":
        parts = list(parts)
        return cls(
            _lowest(each.cosine for each in parts),
            _lowest(each.top1 for each in parts),
            _lowest(each.rank_correlation for each in parts),
            _lowest(each.assured_rank_correlation for each in parts),
            _lowest(each.cosine_between_rows for each in parts),
        )


class Evidence:
    """What the cases show of one output. Rows lie along its last axis, unless each has one score."""

    def __init__(self, *, ranks: bool = True) -> None:
        self._ranks = ranks  # whether the order of its values means anything
        self._cosines: list[tuple[float, int | None]] = []  # with the case
        self._small: list[Moments] = []  # of the cases that have too few values for a cosine of their own
        self._channels: dict[int, Moments] = {}  # by their number
        self._rows = self._agreeing = 0
        self._row_correlations: list[float] = []
        self._scores: list[np.ndarray] = []  # [actual or expected, row], for each case

    def add(self, case: int, actual: Any, expected: Any) -> None:
        for ours, theirs in zip(arrays_in(actual), arrays_in(expected), strict=False):
            if ours.shape != theirs.shape or not theirs.size:
                continue
            if theirs.dtype.kind != "f":
                self._count(ours == theirs)
                continue
            width = next((size for size in reversed(theirs.shape[1:]) if size > 1), 1)
            self._add_rows(case, ours.reshape(-1, width), theirs.reshape(-1, width))

    def agreement(self) -> Agreement:
        cosines = list(self._cosines)
        pooled = sum(self._small[1:], self._small[0]) if self._small else None
        if pooled and pooled.count[0] >= _FEWEST_FOR_A_COSINE and pooled.cosine is not None:
            cosines.append((pooled.cosine, None))
        cosine, case = min(cosines, key=lambda each: each[0], default=(None, None))
        between = (each.cosine for each in self._channels.values() if each.count.max() >= FEWEST_SCORES)
        return Agreement(cosine, self._top1(), *self._rank_correlation(), _lowest(between), case)

    def _add_rows(self, case: int, actual: np.ndarray, expected: np.ndarray) -> None:
        moments, width = Moments.of(actual, expected), expected.shape[1]
        self._channels[width] = self._channels[width] + moments if width in self._channels else moments
        whole = moments.as_one_channel()
        if width == 1 or expected.size < _FEWEST_FOR_A_CASE:
            self._small.append(whole)
        elif whole.cosine is not None:
            self._cosines.append((whole.cosine, case))
        if not self._ranks:
            return
        step = math.ceil(expected.size / max(_MOST_RANKED, width))
        if width == 1:
            self._scores.append(np.array([actual[::step, 0], expected[::step, 0]], np.float64))
        else:
            self._count(actual.argmax(1) == expected.argmax(1))
            found = _spearman(actual[::step], expected[::step])
            self._row_correlations += found[np.isfinite(found)].tolist()

    def _count(self, agrees: np.ndarray) -> None:
        self._rows += np.size(agrees)
        self._agreeing += int(np.count_nonzero(agrees))

    def _top1(self) -> float | None:
        """Of scores, it is how often a batch keeps its best row. Lone rows make up batches."""
        batches = [each for each in self._scores if each.shape[1] > 1]
        lone = [each for each in self._scores if each.shape[1] == 1]
        batches += (np.hstack(lone[n : n + FEWEST_SCORES]) for n in range(0, len(lone) - 1, FEWEST_SCORES))
        agreeing = self._agreeing + sum(int(ours.argmax() == theirs.argmax()) for ours, theirs in batches)
        return agreeing / rows if (rows := self._rows + len(batches)) else None

    def _rank_correlation(self) -> tuple[float | None, float | None]:
        """With the least that other inputs are likely to show."""
        if self._row_correlations:
            return (mean := fmean(self._row_correlations)), mean
        if (count := sum(each.shape[1] for each in self._scores)) < FEWEST_SCORES:
            return None, None
        if math.isnan(found := float(_spearman(*np.hstack(self._scores)[:, None])[0])):
            return None, None
        margin = math.tanh(_DEVIATIONS * _FISHER_ERROR / math.sqrt(count - 3))
        return found, (found - margin) / (1 - found * margin)


def _lowest(values: Iterable[float | None]) -> float | None:
    return min((each for each in values if each is not None), default=None)


def _spearman(actual: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """For each row; NaN where all its expected values are equal."""
    ours, theirs = _centred_ranks(actual), _centred_ranks(expected)
    own, spread = (ours * ours).sum(1), (theirs * theirs).sum(1)
    correlation = (ours * theirs).sum(1) / np.maximum(np.sqrt(own * spread), np.finfo(float).tiny)
    return np.where(spread > 0, correlation.clip(-1, 1), np.nan)


def _centred_ranks(rows: np.ndarray) -> np.ndarray:
    """Ties share the mean of their ranks, which is that of their places from the front and from the back."""
    forward = rows.argsort(1, kind="stable").argsort(1)
    backward = rows[:, ::-1].argsort(1, kind="stable").argsort(1)[:, ::-1]
    return np.asarray(forward + backward - (rows.shape[1] - 1), np.float64)
