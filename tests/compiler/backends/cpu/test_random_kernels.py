"""Kernels equal ORT at random sizes. KERNEL_EXAMPLES=200 with `make test-kernels` runs a longer search."""

import os

import pytest

from tests.support import assert_compiles
from tests.support.random_kernels import convolution, matmul, views_and_reductions
from tests.support.seeds import seeds

FEW, MANY = 3, int(os.environ.get("KERNEL_EXAMPLES", "40"))
SEEDS = [*seeds(0, FEW), *(pytest.param(seed, marks=pytest.mark.kernels) for seed in seeds(FEW, MANY))]


@pytest.mark.parametrize("kind", [matmul, convolution, views_and_reductions])
@pytest.mark.parametrize("seed", SEEDS)
def test_kernels_equal_onnxruntime(tmp_path, kind, seed):
    graph, feeds, hints = kind(seed)
    assert_compiles(graph, tmp_path, *feeds, hints=hints)
