import numpy as np
import pytest

from kiln.compiler.check import Tolerance
from kiln.compiler.check.judge import compare as rule
from kiln.compiler.check.judge.compare import Allowance, Difference, compare, judge
from kiln.compiler.check.judge.noise import overwhelms, pooled
from tests.support.graphs import normal

LOWEST = np.finfo(np.float32).min


def floats(*values):
    return np.array(values, np.float32)


def detections(rows, dtype=np.float32):
    """Four coordinates and a score in each row."""
    return (np.random.default_rng(0).uniform(0.5, 1, (rows, 5)) * [640, 640, 640, 640, 0.5]).astype(dtype)


@pytest.mark.parametrize(
    ("actual", "expected", "passes"),
    [
        (floats(100.09, 0.009), floats(100, 0), True),
        (floats(100.11, 0), floats(100, 0), False),
        (floats(100, 0.011), floats(100, 0), False),
        (floats(LOWEST, 1), floats(LOWEST, 1), True),
        (floats(LOWEST, 2), floats(LOWEST, 1), False),
        (floats(0, 1), floats(LOWEST, 1), False),
        (floats(np.nan, -np.inf), floats(np.nan, -np.inf), True),
        (floats(np.nan, 1), floats(0, 1), False),
        (floats(0, 1), floats(np.nan, 1), False),
        (floats(np.inf), floats(-np.inf), False),
        (floats(), floats(), True),
        (floats(1, 1), floats(1), False),
        (floats(1).astype(np.float64), floats(1), False),
        (np.array(2**60 + 1), np.array(2**60), False),
        ([{"cat": 0.5}], [{"cat": 0.5001}], True),
        ([{"cat": 0.5}], [{"dog": 0.5}], False),
        ([floats(1)], [floats(1), floats(1)], False),
    ],
)
def test_outputs_pass_by_the_contracts_rule(actual, expected, passes):
    assert compare(actual, expected, Tolerance()).passes == passes


def test_the_caller_sets_the_tolerance():
    difference = compare(floats(10, 1), floats(10, 0), Tolerance(rtol=0.2))
    assert difference.passes and difference.error == pytest.approx(0.1)


@pytest.mark.parametrize(
    ("rows", "dtype", "share"),
    [(1, "float32", 0), (300, "float32", 0), (300, "float32", 0.99), (300, "float16", 0)],
)
@pytest.mark.parametrize("arrange", [np.asarray, np.transpose])
def test_scores_are_not_held_to_the_scale_of_boxes(rows, dtype, share, arrange):
    expected = detections(rows, dtype)
    actual = (expected * [1, 1, 1, 1, share]).astype(dtype)
    difference = compare(arrange(actual), arrange(expected), Tolerance())
    assert difference.inexact == rows
    assert difference.error == pytest.approx(abs(actual - expected).max() / expected.max(), rel=1e-2)


@pytest.mark.parametrize("masks", [(-1e9,), (-1e4,), (-1e9, -1e4), (-1e9,) * 90, (LOWEST, -1e9)])
@pytest.mark.parametrize("rows", [1, 20])
def test_a_mask_does_not_loosen_the_logits_beside_it(masks, rows):
    expected = normal(rows, 100)
    expected[:, : len(masks)] += floats(*masks)
    actual = expected * np.float32(1 - 1e-5)
    assert compare(actual, expected, Tolerance()).passes
    actual[-1, -1] += 0.01
    assert compare(actual, expected, Tolerance()).inexact == 1


@pytest.mark.parametrize("rows", [1, 3, 64])
@pytest.mark.parametrize("scale", [1, 1e4, 1e9])
def test_cancellation_in_a_right_product_passes_even_in_a_channel_that_is_nearly_all_clipped(rows, scale):
    x, w = normal(rows, 2048) * np.float32(scale), normal(2048, 500)
    exact, rounded = (x.astype(np.float64) @ w).astype(np.float32), x @ w
    assert compare(rounded, exact, Tolerance()).passes
    bias = exact.max(axis=0) * (np.arange(500) % 2) * np.float32(1 - 1e-6)
    assert compare(np.maximum(rounded - bias, 0), np.maximum(exact - bias, 0), Tolerance()).passes


@pytest.mark.parametrize("shape", [(4000,), (3, 1, 40, 50), (2, 2000), (2000, 2), (20, 3, 70)])
def test_the_size_of_the_chunks_changes_nothing(monkeypatch, shape):
    expected = normal(*shape) * np.exp(2 * normal(shape[-1]))
    expected.flat[::97], expected.flat[5::301] = -1e9, np.nan
    actual = expected + np.float32(0.01) * normal(*shape, seed=1)
    whole = compare(actual, expected, Tolerance(rtol=1e-6))
    monkeypatch.setattr(rule, "_CHUNK", 64)
    assert compare(actual, expected, Tolerance(rtol=1e-6)) == whole and whole.inexact and not whole.unequal


def test_flips_among_many_labels_do_not_excuse_a_small_case():
    large, small = Difference(unequal=2, size=10_000), Difference(size=8)
    assert not Difference(unequal=1, size=8).is_within(pooled(small, [large, small]))
    other = Difference(size=10_000)
    assert Difference(unequal=2, size=10_000).is_within(pooled(other, [large, other]))


def test_noise_in_the_boxes_does_not_excuse_the_scores():
    expected = detections(300)
    noise = compare(expected * floats(1.002, 1.002, 1.002, 1.002, 1), expected, Tolerance())
    assert noise.inexact
    assert not compare(expected * floats(1, 1, 1, 1, 0), expected, Tolerance()).is_within(noise)


def test_noise_that_would_pass_zeros_overwhelms():
    sparse = (np.arange(1000) < 10).astype(np.int64)
    assert overwhelms(Difference(unequal=3, size=1000), sparse, Tolerance())
    assert not overwhelms(Difference(unequal=2, size=1000), sparse, Tolerance())


@pytest.mark.parametrize(
    ("factor", "verdict"), [(1, "pass"), (-1, "unproved"), (0, "fail"), (np.nan, "fail")]
)
def test_rounding_explains_neither_nan_nor_zeros(factor, verdict):
    expected = normal(100)
    assert Allowance([100], is_comparable=False).judge(expected * factor, expected)[0] == verdict


@pytest.mark.parametrize(
    ("error", "noise", "verdict"),
    [
        (0, None, "pass"),
        (0.02, 0.01, "pass"),
        (0.2, 0.01, "fail"),
        (0.02, 0, "fail"),
        (0.02, None, "unproved"),
    ],
)
def test_a_verdict_follows_from_the_difference_and_the_noise(error, noise, verdict):
    def off_by(share):
        return compare(np.full(8, 1 + share, np.float32), np.ones(8, np.float32), Tolerance())

    assert judge(off_by(error), None if noise is None else off_by(noise)) == verdict
