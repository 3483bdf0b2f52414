import gc

import pytest

from kiln.gpu import host_gpu
from tests.support import assert_pipeline_compiles, compile_artifact
from tests.support.emulated_gpu import emulated, without_gpu
from tests.support.graphs import cases, normal
from tests.support.networks import convolutional, encoder, recurrent

pytestmark = pytest.mark.kernels


def large_tiles():
    graph = cases("float[700, 33] x", "MatMul (x, w)", "MatMul (x, v)", w=normal(33, 650), v=normal(33, 300))
    return graph, [{"x": normal(700, 33)}], None


@pytest.mark.parametrize("target", ["cuda-sm_80", "cuda-sm_90"])
@pytest.mark.parametrize("network", [encoder, convolutional])
def test_nvcc_builds_whole_networks(tmp_path, needs_nvcc, network, target):
    graph, _, hints = network()
    artifact = compile_artifact(graph, tmp_path, hints=hints, target=target, verify=False, require_full=True)
    library = (artifact.dir / "kernels.so").read_bytes()
    assert (0xBA55ED50).to_bytes(4, "little") in library  # a fat binary's mark
    assert (artifact.report.target, artifact.report.summary.verified) == (target, "no")
    if host_gpu() is None:
        with pytest.raises(Exception, match=r"no driver .* Install the driver"):
            artifact.session()


@pytest.mark.gpu
@pytest.mark.skipif(host_gpu() is None, reason="needs an NVIDIA GPU")
@pytest.mark.parametrize("network", [encoder, convolutional, recurrent, large_tiles])
def test_values_on_a_gpu(tmp_path, network):
    graph, _, hints = network()
    report = compile_artifact(graph, tmp_path, hints=hints, target="cuda", require_full=True).report
    assert report.summary.verified == "model"


@without_gpu
@pytest.mark.parametrize("network", [encoder, convolutional, recurrent, large_tiles])
def test_values_on_an_emulated_gpu(tmp_path, network):
    graph, feeds, hints = network()

    def test(counter):
        assert (
            assert_pipeline_compiles(graph, tmp_path, *feeds, hints=hints, target="cuda").report.target
            == "cuda-sm_80"
        )
        gc.collect()
        assert (counter("live_allocations"), counter("overruns")) == (0, 0)

    emulated(tmp_path, test)
