import math

import numpy as np
import pytest

from benchmarks.measure import relative_error, time_pairs
from benchmarks.zoo import ZOO
from kiln.spec.hints import parse_hints


def test_error_is_a_share_of_each_outputs_own_peak():
    expected = [np.array([100.0, -200.0]), np.array([0.5, 0.25])]
    actual = [np.array([102.0, -200.0]), np.array([0.5, 0.3])]
    assert relative_error(actual, expected) == pytest.approx(0.1)


@pytest.mark.parametrize("actual", [[np.array([1.0, np.nan])], [np.ones(1)], [np.ones(2, np.float32)], []])
def test_nan_or_another_shape_or_type_never_passes(actual):
    assert relative_error(actual, [np.ones(2)]) == math.inf


def test_ratio_survives_a_machine_that_slows_down():
    now, calls = 0.0, 0

    def work(cost):
        nonlocal now, calls
        now += cost * (1 if calls < 15 else 3)
        calls += 1

    speed = time_pairs(lambda: work(0.004), lambda: work(0.002), pairs=11, clock=lambda: now)
    assert speed.ratio == pytest.approx(2)
    assert speed.original_ms == pytest.approx(12)


@pytest.mark.parametrize("model", ZOO.values(), ids=ZOO)
def test_ranged_hints_are_tuned_for_the_fixed_shape(model):
    usual = {name: extent.opt for name, extent in parse_hints(model.ranged_hints).items()}
    assert usual == model.fixed_hints


@pytest.mark.parametrize("length", [1, 2, 37])
def test_text_inputs_attend_to_the_first_token_and_pad_the_last(length):
    feeds = ZOO["minilm"].inputs(batch_size=3, sequence_length=length)
    assert {array.shape for array in feeds.values()} == {(3, length)}
    assert feeds["attention_mask"][:, 0].all()
    assert feeds["attention_mask"][:, -1].any() == (length == 1)
