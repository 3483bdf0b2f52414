import numpy as np
import pytest

from kiln.compiler.check.judge.agreement import Agreement


@pytest.mark.parametrize(
    ("actual", "expected", "cosine", "top1"),
    [
        ([[3.0, 4.0]], [[4.0, 3.0]], 0.96, 0.0),
        ([[2.0, 0.0], [0.0, 2.0]], [[1.0, 0.0], [1.0, 0.0]], 0.5, 0.5),
        ([1.0, -np.inf, 0.0], [5.0, -np.inf, 0.0], 1.0, 1.0),
        ([0.0, 0.0], [1.0, 0.0], 0.0, 1.0),
        ([1.0, 0.0], [0.0, 0.0], None, 1.0),
        ([[1.0], [1.0]], [[1.0], [-1.0]], 0.0, None),
        ([-0.1], [0.1], None, None),
        ([1, 2, 3, 4], [1, 2, 3, 5], None, 0.75),
    ],
)
def test_cosine_and_top1(actual, expected, cosine, top1):
    agreement = Agreement.of(np.array(actual), np.array(expected))
    assert (agreement.cosine, agreement.top1) == (pytest.approx(cosine), top1)
