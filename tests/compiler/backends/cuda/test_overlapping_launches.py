"""From Hopper on, a kernel starts before the last has ended, and fetches its weights before it waits."""

import re

import pytest

from tests.support import build
from tests.support.emulated_gpu import emulated
from tests.support.graphs import cases, normal
from tests.support.ptx import ptx_of

pytestmark = pytest.mark.kernels

X = {"x": normal(40, 72)}


def layers():
    nodes = [
        "_a = MatMul (x, w)",
        "_n = LayerNormalization (_a, g)",
        "_t = Transpose (_n)",
        "_s = MatMul (_t, _n)",
    ]
    return cases("float[40, 72] x", *nodes, "MatMul (_s, w)", opset=17, w=normal(72, 72) / 9, g=normal(72))


@pytest.mark.parametrize("architecture", [80, 90])
def test_a_graph_overlaps_launches_only_where_kernels_wait(tmp_path, architecture):
    def test(counter):
        built = build(layers(), tmp_path, target=f"cuda-sm_{architecture}")
        built.assert_matches(X, X)
        assert counter("graph_launches") == 1
        assert counter("overlapped_launches") == (len(built.kernels) - 1) * (architecture == 90)
        assert counter("early_reads") == (architecture == 90)

    emulated(tmp_path, test, architecture=90)


@pytest.mark.usefixtures("needs_nvcc")
def test_nvcc_moves_no_load_of_an_activation_above_the_wait(tmp_path):
    ptx = ptx_of(lambda: build(layers(), tmp_path, target="cuda-sm_90"), tmp_path)
    kernels = ptx.split(".entry ")[1:]
    before = [kernel.partition("griddepcontrol.wait")[0] for kernel in kernels]
    assert len(kernels) >= 4 and all("griddepcontrol.wait" in kernel for kernel in kernels)
    assert not any(re.search(r"\b(st\.global|ld\.global(?!\.nc))", text) for text in before)
    assert any("cp.async" in text for text in before)
    # The read-only path is for weights, which only the normalisation reads without cp.async.
    assert [".nc" in kernel for kernel in kernels].count(True) == 1
