"""Ops that write at positions given by data, or in order."""

import numpy as np
import pytest

from tests.support import assert_compiles, build, model

SCATTERS = """
g (float[n, 20] x, int64[m, 1] rows, float[m, 20] u, int64[m, 20] at)
    => (float[n, 20] last, float[n, 20] summed, float[n, 20] most, float[3, 20] fixed)
<int64[2, 1] places = {2, 0}, int64[2] two = {2, 20}, int64[2] three = {3, 20}> {
    base = Relu(x)
    twice = Add(u, u)
    placed = ScatterElements(base, at, twice)
    last = Neg(placed)
    summed = ScatterND<reduction="add">(x, rows, u)
    most = ScatterElements<reduction="max">(summed, at, u)
    mean = ReduceSum(x, first)
    wide = Expand(mean, three)
    negated = Neg(mean)
    pair = Expand(negated, two)
    fixed = ScatterND(wide, places, pair)
}""".replace("<int64[2, 1]", "<int64[1] first = {0}, int64[2, 1]")


def scatter_feed(n, m):
    random = np.random.default_rng(n)
    return {
        "x": random.standard_normal((n, 20), np.float32),
        "u": random.standard_normal((m, 20), np.float32),
        "rows": random.integers(-n, n, (m, 1)),
        "at": random.integers(-n, n, (m, 20)),
    }


def test_scatters_apply_repeated_positions_in_order(tmp_path):
    built = assert_compiles(
        model(SCATTERS), tmp_path, scatter_feed(5, 9), scatter_feed(1, 2), scatter_feed(3, 0)
    )
    with pytest.raises(Exception, match="out of bounds"):
        built.run(scatter_feed(5, 9) | {"rows": np.full((9, 1), 5)})


def test_scatters_on_a_gpu(tmp_path, cuda_device):
    def test(_):
        build(model(SCATTERS), tmp_path, target="cuda").assert_matches(scatter_feed(5, 9), scatter_feed(3, 0))

    cuda_device(test)
