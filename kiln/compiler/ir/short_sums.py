"""How many products of bytes x86 can add in 16 bits, where it has no VNNI.

A step takes four neighbours along the depth, and `pmaddubsw` adds them in two pairs. Each pair's sum may go
on to take those of the next steps before it is widened. That is exact for any activations if the positive
weights in it add up to 128 at most, and so do the negative ones.
"""

from __future__ import annotations

from typing import Any

import numpy as np

LARGEST_WEIGHT_SUM = (2**15 - 1) // 255
LONGEST_RUN = 4  # steps


def peak_sums(weights: np.ndarray[Any, Any], steps: int) -> np.ndarray[Any, Any]:
    """For each column of [..., K, N], the largest sum of like signs in a run of `steps`."""
    *batch, depth, columns = weights.shape
    if extra := -depth % (4 * steps):
        weights = np.pad(weights, [*[(0, 0)] * len(batch), (0, extra), (0, 0)])
    runs = weights.reshape(-1, steps, 2, 2, columns)
    dtype = np.promote_types(weights.dtype, np.int16)
    totals = runs.sum((1, 3), dtype)
    positive = np.maximum(runs, 0).sum((1, 3), dtype)
    return np.asarray(np.maximum(positive, positive - totals).max((0, 1), initial=0))


def longest_run(weights: np.ndarray[Any, Any]) -> int:
    """The steps over which these int8 weights cannot overflow, or 0 if even one pair can."""
    steps = LONGEST_RUN
    while steps and peak_sums(weights, steps).max(initial=0) > LARGEST_WEIGHT_SUM:
        steps //= 2
    return steps
