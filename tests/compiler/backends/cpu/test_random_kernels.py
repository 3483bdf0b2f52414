"""Kernels equal ORT at random sizes. KERNEL_EXAMPLES=200 runs a longer search."""

import os

import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from tests.support import assert_compiles
from tests.support.random_kernels import convolution, matmul, views_and_reductions

quick = settings(
    max_examples=int(os.environ.get("KERNEL_EXAMPLES", "8")),
    derandomize=True,
    deadline=None,
    phases=[Phase.generate],  # each example is a build, so shrinking would take minutes
    suppress_health_check=list(HealthCheck),
)
seeds = st.integers(0, 2**32)


@pytest.mark.parametrize("kind", [matmul, convolution, views_and_reductions])
@quick
@given(seed=seeds)
def test_kernels_equal_onnxruntime(tmp_path, kind, seed):
    graph, feeds, hints = kind(seed)
    assert_compiles(graph, tmp_path, *feeds, hints=hints)
