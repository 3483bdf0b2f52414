import gc

import pytest

from kiln.target.gpu import host_gpu
from tests.support import assert_pipeline_compiles, compile_artifact
from tests.support.graphs import cases, normal
from tests.support.networks import convolutional, encoder, recurrent
from tests.support.targets import resolved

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


@pytest.mark.parametrize("network", [encoder, convolutional, recurrent, large_tiles])
def test_values_on_a_gpu(tmp_path, cuda_device, network):
    graph, feeds, hints = network()

    def test(counter):
        report = assert_pipeline_compiles(graph, tmp_path, *feeds, hints=hints, target="cuda").report
        assert (report.target, report.summary.verified) == (resolved("cuda").name, "model")
        gc.collect()
        if counter:
            assert counter("live_allocations") == 0

    cuda_device(test)
