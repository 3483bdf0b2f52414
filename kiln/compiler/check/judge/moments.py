"""Means and covariances of two tensors by channel, which add up over cases without keeping the tensors."""

from dataclasses import dataclass
from functools import reduce

import numpy as np

_CHUNK = 1 << 18
# Values that differ by less than fp32's tolerance are one value.
_RESOLUTION, _ABSOLUTE_RESOLUTION = 1e-3, 1e-5


@dataclass(frozen=True)
class Moments:
    count: np.ndarray  # [channel]
    means: np.ndarray  # [actual or expected, channel]
    products: np.ndarray  # [2, 2, channel]: summed, of the distances from those means

    @classmethod
    def of(cls, actual: np.ndarray, expected: np.ndarray) -> "Moments":
        """Of two matrices, over the finite values; the tolerance holds the others to be equal."""
        step = max(_CHUNK // expected.shape[1], 1)
        chunks = ([actual[n : n + step], expected[n : n + step]] for n in range(0, len(expected), step))
        return reduce(cls.__add__, (cls._of_pair(np.array(pair, np.float64)) for pair in chunks))

    @classmethod
    @np.errstate(over="ignore", invalid="ignore")
    def _of_pair(cls, pair: np.ndarray) -> "Moments":
        is_finite = np.isfinite(pair).all(0)
        count = is_finite.sum(0)
        means = pair.sum(1, where=is_finite) / np.maximum(count, 1)
        centred = np.where(is_finite, pair - means[:, None], 0)
        return cls(count, means, np.einsum("irc,jrc->ijc", centred, centred))

    @np.errstate(over="ignore", invalid="ignore")
    def __add__(self, other: "Moments") -> "Moments":
        """Chan's update, which a large mean does not spoil."""
        count, gap = self.count + other.count, other.means - self.means
        share = other.count / np.maximum(count, 1)
        between = gap[:, None] * gap * (self.count * share)
        return Moments(count, self.means + gap * share, self.products + other.products + between)

    @np.errstate(over="ignore", invalid="ignore")
    def as_one_channel(self) -> "Moments":
        count = self.count.sum(keepdims=True)
        means = (self.means * self.count).sum(1, keepdims=True) / np.maximum(count, 1)
        gaps = self.means - means
        products = self.products + gaps[:, None] * gaps * self.count
        return Moments(count, means, products.sum(2, keepdims=True))

    @property
    @np.errstate(over="ignore", invalid="ignore")
    def cosine(self) -> float | None:
        """Once each channel has lost its mean. None if the expected values do not vary."""
        (own, shared), (_, expected) = sums = self.products.sum(2)
        unresolved = self.count * (_RESOLUTION * abs(self.means[1]) + _ABSOLUTE_RESOLUTION) ** 2
        if not np.isfinite(sums).all() or expected <= unresolved.sum():
            return None
        return float(np.clip(shared / np.sqrt(own) / np.sqrt(expected), -1, 1)) if own else 0.0
