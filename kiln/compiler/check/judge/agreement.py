"""The measures by which people judge a model in a lower precision."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from kiln.compiler.check.judge.compare import arrays_in


@dataclass(frozen=True)
class Agreement:
    cosine: float | None = None  # the lowest, of a whole output in one case
    rows: int = 0  # along the last axis of floats, or labels
    agreeing: int = 0  # rows with their largest value in the same place, or equal labels

    @classmethod
    def of(cls, actual: Any, expected: Any) -> "Agreement":
        pairs = zip(arrays_in(actual), arrays_in(expected), strict=False)
        return cls.over(_of_arrays(a, b) for a, b in pairs if a.shape == b.shape and b.size)

    @classmethod
    def over(cls, parts: Iterable["Agreement"]) -> "Agreement":
        parts = list(parts)
        cosine = min((each.cosine for each in parts if each.cosine is not None), default=None)
        return cls(cosine, sum(each.rows for each in parts), sum(each.agreeing for each in parts))

    @property
    def top1(self) -> float | None:
        return self.agreeing / self.rows if self.rows else None

    def excess(self, min_cosine: float) -> float:
        """The angle as a multiple of what is allowed, which adds in quadrature as other errors do."""
        return 0.0 if self.cosine is None else math.sqrt((1 - self.cosine) / (1 - min_cosine))


def _of_arrays(actual: np.ndarray, expected: np.ndarray) -> Agreement:
    if expected.dtype.kind != "f":
        return Agreement(None, expected.size, int(np.count_nonzero(actual == expected)))
    if expected.size == 1:  # One value has no direction.
        return Agreement()
    if expected.shape[-1] == 1:
        return Agreement(_cosine(actual, expected))
    agrees = actual.argmax(-1) == expected.argmax(-1)
    return Agreement(_cosine(actual, expected), agrees.size, int(np.count_nonzero(agrees)))


def _cosine(actual: np.ndarray, expected: np.ndarray) -> float | None:
    """Over the finite values; the tolerance holds the others to be equal."""
    products = np.zeros((2, 2))
    flags: Any = ["buffered", "external_loop"]
    for pair in np.nditer([actual, expected], flags, op_dtypes=[np.float64] * 2, buffersize=1 << 16):
        both = np.array(pair)
        both[:, ~np.isfinite(both).all(0)] = 0
        with np.errstate(over="ignore", invalid="ignore"):
            products += np.einsum("ik,jk->ij", both, both)
    lengths = np.sqrt(products.diagonal())
    if not lengths[1] or not np.isfinite(products).all():
        return None
    return min(float(products[0, 1] / lengths.prod()), 1.0) if lengths[0] else 0.0
