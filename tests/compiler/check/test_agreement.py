import numpy as np
import pytest

from kiln.compiler.check.judge.agreement import Agreement, Evidence
from kiln.compiler.check.judge.budget import Budget

RANDOM = np.random.default_rng(0)
DEFAULT = Budget(min_cosine=0.99)
# As a reranker's scores do, each of these lies close to a large mean.
OUTPUTS = {
    "scores": RANDOM.normal(-11, 0.3, (64, 1)),
    "flat scores": RANDOM.normal(-11, 0.3, 64),
    "logits": RANDOM.normal([9, -9], 0.3, (64, 2)),
    "embeddings": RANDOM.normal(RANDOM.normal(0, 9, 48), 0.3, (64, 48)),
}


def in_batches(actual, expected, size):
    evidence = Evidence()
    for case, start in enumerate(range(0, len(expected), size)):
        evidence.add(case, actual[start : start + size], expected[start : start + size])
    return evidence.agreement()


def holds(budget, agreement):
    return all(each.excess <= 1 for each in budget.spending("y", agreement))


@pytest.mark.parametrize("batch", [1, 2, 64])
@pytest.mark.parametrize("kind", OUTPUTS)
def test_the_default_fails_shuffled_and_constant_outputs_and_passes_close_ones(kind, batch):
    expected, random = OUTPUTS[kind], np.random.default_rng(1)
    shuffled, constant = random.permutation(expected), np.broadcast_to(expected.mean(0), expected.shape)
    for wrong in (shuffled, constant):
        assert np.vdot(wrong, expected) / np.linalg.norm(wrong) / np.linalg.norm(expected) > 0.99
        assert not holds(DEFAULT, in_batches(wrong, expected, batch))
    assert holds(DEFAULT, in_batches(random.normal(expected, 0.01), expected, batch))


def test_the_cosine_is_pearsons_however_the_values_are_divided():
    expected = OUTPUTS["scores"] + 100
    actual = np.random.default_rng(1).normal(expected, 0.1)
    pearson = np.corrcoef(actual.ravel(), expected.ravel())[0, 1]
    assert [in_batches(actual, expected, size).cosine for size in (1, 7, 64)] == pytest.approx([pearson] * 3)


@pytest.mark.parametrize(
    ("actual", "expected", "cosine", "top1", "rank"),
    [
        ([[1.0, 2, 4, 3]], [[1.0, 2, 3, 4]], 0.8, 0.0, 0.8),
        ([[1.0, 1, 2, 2]], [[1.0, 2, 4, 3]], 0.894427, 1.0, 0.894427),
        ([[2.0, -np.inf, 4, 6, 8]], [[1.0, -np.inf, 2, 3, 4]], 1.0, 1.0, 1.0),
        ([[0.0, 0, 0, 0]], [[1.0, 2, 3, 4]], 0.0, 0.0, 0.0),
        ([[1.0, 2, 3, 4]], [[5.0, 5, 5, 5]], None, 0.0, None),
        ([[1e-7, 0, 0, 0]], [[0, 1e-7, 0, 0]], None, 0.0, -1 / 3),
        ([-0.1], [0.1], None, None, None),
        ([1, 2, 3, 4], [1, 2, 3, 5], None, 0.75, None),
    ],
)
def test_figures(actual, expected, cosine, top1, rank):
    found = Agreement.of(np.array(actual), np.array(expected))
    assert (found.cosine, found.top1, found.rank_correlation) == pytest.approx((cosine, top1, rank))


@pytest.mark.parametrize("batch", [1, 8])
def test_one_score_for_each_row_is_ranked_across_the_rows(batch):
    expected = np.arange(32.0).reshape(-1, 1)
    actual = expected.copy()
    actual[[6, 7]] = actual[[7, 6]]
    found = in_batches(actual, expected, batch)
    assert (found.top1, found.rank_correlation) == pytest.approx((3 / 4, 1 - 6 * 2 / (32 * (32**2 - 1))))
    assert holds(Budget(min_top1_agreement=0.75), found)
    assert not holds(Budget(min_top1_agreement=0.8), found)


def test_a_rank_correlation_that_passes_on_some_rows_holds_on_others():
    random, budget = np.random.default_rng(2), Budget(min_rank_correlation=0.99)

    def measured(noise, rows):
        expected = random.normal(size=rows)
        return Agreement.of(random.normal(expected, noise), expected)

    assert measured(0.15, 10_000).rank_correlation < 0.99
    lucky = [each for each in (measured(0.15, 24) for _ in range(200)) if each.rank_correlation >= 0.99]
    assert len(lucky) > 20 > 4 * sum(holds(budget, each) for each in lucky)
    assert holds(budget, measured(0.02, 64))
