import numpy as np
import pytest

from kiln.compiler.frontend.quantize.int8 import _as_bytes
from kiln.compiler.ir.short_sums import LONGEST_RUN, longest_run


def overflows(weights, steps):
    """Whether the worst activations, 255 or 0, take any lane's sum out of 16 bits."""
    lanes = {}
    for k, row in enumerate(weights.astype(int)):
        lanes.setdefault((k // (4 * steps), k % 4 // 2), []).append(row)
    extremes = (
        255 * np.clip(rows, *side).sum(0) for rows in lanes.values() for side in [(0, 127), (-128, 0)]
    )
    return any((sums != sums.astype(np.int16)).any() for sums in extremes)


@pytest.mark.parametrize("limit", [12, 24, 32, 45, 64, 70, 128])
def test_the_run_is_the_longest_that_cannot_overflow(limit):
    weights = np.random.default_rng(limit).integers(-limit, limit, (38, 9), np.int8)
    assert longest_run(weights) == next((steps for steps in (4, 2, 1) if not overflows(weights, steps)), 0)


def test_kiln_s_own_weights_allow_the_longest():
    weights = np.random.default_rng(0).standard_t(3, (3, 70, 50)).astype(np.float32)
    codes, scales = _as_bytes(weights, saturates=True)
    assert longest_run(codes) == LONGEST_RUN
    assert (abs(codes * scales - weights) <= 0.501 * scales).all()
