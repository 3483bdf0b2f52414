"""What it excuses, that the original differs from itself when last bits change."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from kiln.compiler.check.judge.compare import NOISE_MARGIN, Difference, Tolerance, arrays_in, compare, worst

_UNLIKELY = 0.01  # Where fewer values than this are expected to miss, none may.


def pooled(own: Difference, every: Sequence[Difference]) -> Difference:
    """The noise of one output in one case, given that in `every` case.

    Whether a value lands on a rounding boundary is luck, so cases pool their evidence: as rates, since two
    flips among thousands of labels say nothing of a case with eight.
    """
    every = [each for each in every if not each.misfit]
    share = own.size / max(sum(each.size for each in every), 1)

    def expected(count: int) -> int:
        return math.ceil(share * count) if share * count >= _UNLIKELY else 0

    inexact, unequal = sum(each.inexact for each in every), sum(each.unequal for each in every)
    others = replace(worst(every), inexact=expected(inexact), unequal=expected(unequal), size=own.size)
    return worst([own, others])


def bounded(noise: Difference, expected: Any, tolerance: Tolerance) -> Difference | None:
    """The noise as `judge` takes it: None where it would excuse any output."""
    return None if overwhelms(noise, expected, tolerance) else noise


def overwhelms(noise: Difference, expected: Any, tolerance: Tolerance) -> bool:
    """Whether noise of this size, with its margin, would pass any output at all, or one of zeros."""
    far_off = noise.unequal + (noise.inexact if noise.error * NOISE_MARGIN > 1 else 0)
    if noise.misfit or far_off * NOISE_MARGIN > noise.size:
        return True
    if not far_off:
        return False
    arrays = list(arrays_in(expected))
    zeros = [np.broadcast_to(np.zeros((), array.dtype), array.shape) for array in arrays]
    blank = compare(zeros, arrays, tolerance)
    return not blank.passes and blank.is_within(noise)
