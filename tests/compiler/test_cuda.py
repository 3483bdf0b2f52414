import gc
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest

from kiln.compiler import nvcc
from kiln.errors import KilnError
from kiln.gpu import host_gpu
from tests.compiler.emulated_gpu import emulated
from tests.compiler.lower_support import cases, normal
from tests.compiler.networks import convolutional, encoder, recurrent
from tests.support import assert_compiles, compile_artifact

without_gpu = pytest.mark.skipif(host_gpu() is not None, reason="this host has a GPU")


def large_tiles():
    graph = cases("float[700, 33] x", "MatMul (x, w)", "MatMul (x, v)", w=normal(33, 650), v=normal(33, 300))
    return graph, [{"x": normal(700, 33)}], None


@pytest.fixture
def needs_nvcc():
    try:
        nvcc.find_nvcc()
    except KilnError:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("nvcc is not installed: pip install '.[cuda]'")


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
            assert_compiles(graph, tmp_path, *feeds, hints=hints, target="cuda").report.target == "cuda-sm_80"
        )
        gc.collect()
        assert (counter("live_allocations"), counter("overruns")) == (0, 0)

    emulated(tmp_path, test)


@without_gpu
def test_the_artifacts_own_check_passes_and_can_fail(tmp_path):
    graph = cases("float[3, 40] x", "Softmax (x)")

    def test(counter):
        artifact = compile_artifact(graph, tmp_path, target="cuda")
        command = [sys.executable, "-I", artifact.dir / "check.py", artifact.original]
        assert "; right; artifact" in subprocess.check_output(command, text=True)
        arrays = np.load(artifact.dir / "check_0.npz")
        np.savez(artifact.dir / "check_0.npz", **{name: array * 1.1 for name, array in arrays.items()})
        failed = subprocess.run(command, capture_output=True, text=True, check=False)
        assert (failed.returncode, "WRONG" in failed.stdout) == (1, True)

    emulated(tmp_path, test)


@without_gpu
def test_the_host_keeps_weights_on_the_device_replays_graphs_and_reports_faults(tmp_path):
    table = normal(1000, 8)
    graph = cases("int64[n] ids", "Gather (table, ids)", table=table)

    def test(counter):
        artifact = assert_compiles(graph, tmp_path, target="cuda", hints="n=1..4")
        session = artifact.session()
        session.run(None, {"ids": np.int64([1, 2])})
        uploaded, launches = counter("bytes_uploaded"), counter("graph_launches")
        for ids in ([3, 4], [5, 6], [7], [8]):
            np.testing.assert_array_equal(session.run(None, {"ids": np.int64(ids)})[0], table[ids])
        assert (counter("bytes_uploaded") - uploaded, counter("graph_launches") - launches) == (6 * 8, 3)
        with pytest.raises(Exception, match="out of bounds"):
            session.run(None, {"ids": np.int64([1000])})
        np.testing.assert_array_equal(session.run(None, {"ids": np.int64([9])})[0], table[[9]])
        os.environ["KILN_CUDA_DEVICE"] = "1"
        with pytest.raises(Exception, match="KILN_CUDA_DEVICE must be a number below 1"):
            artifact.session()

    emulated(tmp_path, test)


@without_gpu
@pytest.mark.parametrize(
    ("target", "verify", "message"),
    [
        ("cuda", False, "no NVIDIA GPU.*cuda-sm_90"),
        ("cuda-sm_90", True, "cannot run cuda-sm_90.*verify to false"),
    ],
)
def test_a_missing_gpu_says_what_to_do(tmp_path, target, verify, message):
    with pytest.raises(KilnError, match=message):
        compile_artifact(convolutional()[0], tmp_path, target=target, verify=verify)


def test_a_missing_nvcc_says_what_to_install(tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "which", lambda *_, **__: None)
    with pytest.raises(KilnError, match=r"need nvcc.*cuda extra"):
        compile_artifact(convolutional()[0], tmp_path, target="cuda-sm_90", verify=False)
