"""The host's use of the driver, and what a compile makes of a GPU host, behind a stand-in for the driver."""

import ctypes
import gc
import json
import os
import platform
import shutil
import subprocess
import sys
from dataclasses import replace
from importlib import metadata
from pathlib import Path
from unittest.mock import patch

import numpy as np
import onnx
import onnxruntime
import pytest
import tvm

from kiln.artifact import read_manifest
from kiln.base.errors import KilnError
from kiln.base.versions import package_version
from kiln.compiler.backends import cuda
from kiln.compiler.commands.profile import profile_artifact
from kiln.compiler.commands.verify import verify_artifact
from kiln.compiler.link.toolchain import HOST_SOURCES
from kiln.compiler.output.portable_check import read_tensor
from kiln.compiler.support import nvcc
from kiln.target import gpu
from kiln_worker import app
from tests import support
from tests.support import assert_compiles, assert_pipeline_compiles, compile_artifact
from tests.support.emulated_gpu import build_driver, emulated
from tests.support.graphs import cases, normal

pytestmark = pytest.mark.kernels

SOFTMAX = cases("float[3, 40] x", "Softmax (x)")
TABLE = normal(1000, 8)
LOOKUP = cases("int64[n] ids", "Gather (table, ids)", table=TABLE)


def set_in_driver(name, value):
    ctypes.c_int.in_dll(ctypes.CDLL("libcuda.so.1"), name).value = value


def counts_during(counter, names, action):
    before = [counter(name) for name in names]
    action()
    return [counter(name) - count for name, count in zip(names, before, strict=True)]


def assert_nothing_leaked(counter):
    gc.collect()
    assert (counter("live_allocations"), counter("overruns")) == (0, 0)


@pytest.mark.usefixtures("needs_nvcc")
def test_the_declarations_agree_with_nvidias_header(tmp_path):
    source = tmp_path / "interface.cpp"
    source.write_text(
        Path(support.__file__).with_name("driver_interface.cpp").read_text()
        + "".join(f"static_assert(CU_DEVICE_ATTRIBUTE_{key} == {n});\n" for key, n in gpu.ATTRIBUTES.items())
    )
    command = [nvcc.find_nvcc(), "-std=c++17", "-I", HOST_SOURCES, "-c", source, "-o", tmp_path / "out.o"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr


def test_graphs_are_kept_for_recent_shapes(tmp_path):
    def test(counter):
        session = assert_compiles(LOOKUP, tmp_path, target="cuda", hints="n=1..100").session()

        def look_up(*lengths):
            for call, length in enumerate(lengths):
                ids = np.arange(length) + call
                np.testing.assert_array_equal(session.run(None, {"ids": ids})[0], TABLE[ids])

        def built_and_replayed(*lengths):
            return counts_during(counter, ["graphs_built", "graph_launches"], lambda: look_up(*lengths))

        assert built_and_replayed(50, 2, 3) == [1, 2], "new shapes share a graph, from the second on"
        assert built_and_replayed(50, 2, 3, 2, 50, 3) == [3, 6]
        assert counts_during(counter, ["node_updates"], lambda: look_up(2, 50, 3)) == [0]
        assert built_and_replayed(100, 2, 2) == [0, 3], "graphs follow memory that has moved"
        assert built_and_replayed(*np.repeat(range(4, 44), 2), 43, 12, 2) == [40, 83]
        assert counter("live_graphs") == 32
        set_in_driver("instantiate_error", 2)  # out of memory
        assert built_and_replayed(60, 60, 60) == [0, 1]

        with pytest.raises(Exception, match="out of bounds"):
            session.run(None, {"ids": np.int64([1000])})
        assert counts_during(counter, ["bytes_uploaded"], lambda: look_up(1))[0] < TABLE.nbytes / 100
        session = None
        assert_nothing_leaked(counter)

    emulated(tmp_path, test)


def test_tensors_travel_through_pinned_memory(tmp_path):
    graph = cases("float[n] x, int64[m] ids, int8[k] tag", "Gather (x, ids)", "Neg (tag)", "Neg (ids)")
    wide = cases("int64[n] ids", "Gather (table, ids)", table=normal(7, 5000))

    def test(counter):
        def transfers(artifact, session, feeds):
            found = []
            names = ["uploads", "downloads", "pageable_copies"]
            counts = counts_during(counter, names, lambda: found.extend(session.run(None, feeds)))
            expected = onnxruntime.InferenceSession(artifact.original).run(None, feeds)
            for ours, theirs in zip(found, expected, strict=True):
                np.testing.assert_array_equal(ours, theirs)
            return counts

        def feeds(length):
            ids = np.linspace(0, length - 1, 300).astype(np.int64)
            return {"x": np.arange(length, dtype=np.float32), "ids": ids, "tag": np.int8([1, 2, 3])}

        artifacts = [compile_artifact(each, tmp_path, target="cuda", verify=False) for each in (graph, wide)]
        assert [each.report.summary.compiled_share for each in artifacts] == [1, 1]
        gather, rows = ((each, each.session(threads=2)) for each in artifacts)
        assert transfers(*gather, feeds(5)) == [2, 1, 1], "the first call uploads the weights"
        assert transfers(*gather, feeds(1000)) == [1, 1, 0]
        assert transfers(*gather, feeds(70 << 18)) == [18, 1, 0]
        assert counter("pinned_bytes") == 64 << 20
        assert transfers(*rows, {"ids": np.arange(230) % 7}) == [2, 2, 1]
        gather = rows = None
        assert_nothing_leaked(counter)

    emulated(tmp_path, test)


def test_a_long_loop_is_launched_without_a_graph_and_timed_in_parts(tmp_path):
    graph = cases(
        "float[s, 1, 2] x", "RNN <hidden_size = 2> (x, w, r)", w=normal(1, 2, 2), r=normal(1, 2, 2) / 4
    )

    def test(counter):
        artifact = assert_pipeline_compiles(graph, tmp_path, {"x": normal(3, 1, 2)}, target="cuda")
        feeds, session = {"x": normal(2100, 1, 2)}, artifact.session()
        expected = onnxruntime.InferenceSession(artifact.original).run(None, feeds)[0]
        for _ in range(2):
            np.testing.assert_allclose(session.run(None, feeds)[0], expected, atol=1e-4)
        assert counter("graphs_built") <= 1

        os.environ["KILN_PROFILE_FILE"] = str(tmp_path / "times")
        np.testing.assert_allclose(artifact.run(feeds)[0], expected, atol=1e-4)
        assert counter("graphs_built") >= 3 and counter("largest_graph") <= 2049
        (_, *times), (_, *calls) = map(str.split, (tmp_path / "times").read_text().splitlines())
        assert max(map(int, calls)) == 2100
        assert len(times) == len(artifact.report.partitions[0].calls) and min(map(int, times)) > 0
        session = None
        assert_nothing_leaked(counter)

    emulated(tmp_path, test)


def test_an_artifact_is_timed_profiled_and_checked_by_itself(tmp_path):
    def test(_):
        artifact = compile_artifact(SOFTMAX, tmp_path, target="cuda")
        report = artifact.report
        assert (report.environment.gpu, report.timings[0].provider) == (
            "Emulated GPU",
            "CPUExecutionProvider",
        )
        assert all(call.milliseconds > 0 for call in report.partitions[0].calls)
        profile = profile_artifact(artifact.dir)
        assert (profile.gpu, profile.kernels[0].op_types) == ("Emulated GPU", ("Softmax",))
        # An A100's data sheet gives 19.5 TFLOP/s and 1,555 GB/s.
        assert (round(profile.peak_gflops, -2), round(profile.memory_gigabytes_per_second)) == (19_500, 1555)

        command = [sys.executable, "-I", artifact.dir / "check.py", artifact.original]
        assert "; right; artifact" in subprocess.check_output(command, text=True)
        name, array = read_tensor(path := artifact.dir / "test_vectors/test_data_set_0/output_0.pb")
        onnx.save_tensor(onnx.numpy_helper.from_array(array * 1.1, name), path)
        failed = subprocess.run(command, capture_output=True, text=True, check=False)
        assert (failed.returncode, "WRONG" in failed.stdout) == (1, True)

    emulated(tmp_path, test)


def test_a_fault_that_only_a_replayed_graph_has_is_found(tmp_path):
    def test(_):
        artifact = compile_artifact(SOFTMAX, tmp_path, target="cuda")
        assert verify_artifact(artifact.dir).values == "match"
        set_in_driver("graphs_do_nothing", 1)
        with pytest.raises(KilnError, match="differs from the original's"):
            verify_artifact(artifact.dir)
        [node] = compile_artifact(SOFTMAX, tmp_path, target="cuda").report.fallback_nodes
        assert node.code == "wrong_values"

    emulated(tmp_path, test)


@pytest.mark.parametrize("options", [{}, {"precision": "fp16", "precision_allow": "MatMul"}])
def test_a_wrong_partition_is_rebuilt_without_tensor_cores(tmp_path, cuda_device, options):
    graph = cases("float[3, 8] x", "_a = MatMul (x, w)", "_b = Sin (_a)", "Softmax (_b)", w=normal(8, 8))
    schedule_program = cuda.schedule_program

    def loses_a_matmul(program, settings):
        schedule = schedule_program(program, settings)
        is_spared = "tensor_cores" in settings.disabled_passes or not schedule.constants
        is_spared |= bool(options) and "float16" not in {buffer.dtype for buffer in schedule.constants}
        return schedule if is_spared else replace(schedule, runs=schedule.runs[:-1])

    def test(_):
        with patch.object(cuda, "schedule_program", loses_a_matmul):
            artifact = compile_artifact(graph, tmp_path, target="cuda", blocklist_ops="Sin", **options)
        report = artifact.report
        [repair] = report.repairs
        assert ([node.op_type for node in repair.nodes], repair.outcome) == (["MatMul"], "plain_schedule")
        assert [node.op_type for node in report.fallback_nodes] == ["Sin"]
        # The other warning depends on which build of ONNX Runtime is installed.
        assert [each.code for each in report.warnings if each.code != "raced_cpu_only"] == ["plain_schedule"]
        assert report.summary.verified == "model"

    cuda_device(test)


@pytest.mark.parametrize(("precision", "narrow"), [("tf32", ["MatMul"]), ("int8", ["Gather", "MatMul"])])
def test_precisions_of_a_gpu(tmp_path, cuda_device, precision, narrow):
    graph = cases(
        "int64[20] ids", "_x = Gather (t, ids)", "MatMul (_x, w)", t=normal(50, 64), w=normal(64, 24)
    )

    def test(_):
        report = compile_artifact(
            graph, tmp_path, target="cuda", precision=precision, require_full=True
        ).report
        assert [node.op_type for node in report.precision.nodes] == narrow
        assert not report.repairs and 1e-5 < report.summary.max_error < report.precision.rtol / 4

    cuda_device(test, architecture=80)


def test_an_unusable_gpu_fails_the_job(tmp_path):
    def test(_):
        for name, error, function in [
            ("module_error", 222, "ModuleLoad"),
            ("context_error", 46, "CtxRetain"),
        ]:
            set_in_driver(name, error)
            with pytest.raises(KilnError, match=rf"{function}.*\({error}\).*as new as the nvcc") as raised:
                compile_artifact(SOFTMAX, tmp_path, target="cuda")
            assert raised.value.code == "gpu_unusable"
        os.environ["KILN_CUDA_DEVICE"] = "1"
        with pytest.raises(KilnError, match="KILN_CUDA_DEVICE must be a number below 1"):
            compile_artifact(SOFTMAX, tmp_path, target="cuda")

    emulated(tmp_path, test)


def test_only_targets_that_the_driver_loads_are_offered(tmp_path):
    answers = {"--version": "release 13.5, V13.5.37", "--list-gpu-arch": "compute_75\ncompute_80\ncompute_86"}

    def announced_with(driver):
        os.environ["EMULATED_DRIVER_VERSION"] = driver
        gpu.host_gpu.cache_clear()
        return [target for target in app._describe_host("w").targets if target.startswith("cuda")]

    def test(_):
        nvcc._ask = answers.get
        assert announced_with("13050") == ["cuda", "cuda-sm_80", "cuda-sm_75"]
        assert announced_with("13000") == ["cuda", "cuda-sm_80"], "sm_75 would need its PTX compiled"
        assert announced_with("12080") == []
        with pytest.raises(KilnError, match=r"driver is for CUDA 12\.8.*needs one for CUDA 13\.0"):
            compile_artifact(SOFTMAX, tmp_path, target="cuda")

        folder = compile_artifact(SOFTMAX, tmp_path, target="cuda", verify=False).dir
        requires = read_manifest(folder).requires
        assert (requires.cuda_driver, requires.cuda_driver_for_ptx) == ("13.0", "13.5")
        assert requires.processor == platform.machine()
        with pytest.raises(KilnError, match="Upgrade the driver"):
            verify_artifact(folder)

        def require(**fields):
            manifest = json.loads((folder / "manifest.json").read_bytes())
            manifest["requires"] = {"target": "cuda-sm_80", "glibc": "2.17", "onnxruntime": "1.17", **fields}
            (folder / "manifest.json").write_text(json.dumps(manifest))

        require(processor="riscv64")
        with pytest.raises(KilnError, match="'riscv64' processor"):
            verify_artifact(folder)
        require()  # as releases without these fields wrote it
        assert verify_artifact(folder).values == "match"

    emulated(tmp_path, test)


@pytest.mark.usefixtures("needs_nvcc")
def test_kernels_are_printed_where_tvm_loads_its_cuda_runtime(tmp_path):
    script = """
import sys
from pathlib import Path
import onnx
from tests.support import compile_artifact
import tvm
if "tvm_runtime_cuda" not in tvm.base._LOADED_LIBS:
    sys.exit("TVM has not loaded its CUDA runtime")
folder = Path(sys.argv[1])
compile_artifact(onnx.load(folder / "m.onnx"), folder, target="cuda-sm_90", verify=False, require_full=True)
"""
    if not list(Path(tvm.__file__).parent.glob("lib/libtvm_runtime_cuda.so")):
        pytest.skip("this build of TVM has no CUDA runtime")
    onnx.save(SOFTMAX, tmp_path / "m.onnx")
    toolkit = nvcc.find_nvcc().resolve().parents[1]
    folders = [build_driver(tmp_path).parent, toolkit / "lib", toolkit / "lib64"]
    # With a flag of its own, the kernel cannot come from the cache.
    settings = {
        "LD_LIBRARY_PATH": os.pathsep.join(map(str, folders)),
        "NVCC_APPEND_FLAGS": f"-DRUN={os.getpid()}",
    }
    environment = {k: v for k, v in os.environ.items() if not k.startswith("TVM_")} | settings
    command, root = [sys.executable, "-c", script, tmp_path], Path(__file__).parents[3]
    done = subprocess.run(command, env=environment, cwd=root, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr


def test_a_workers_compiles_get_its_gpu_and_nvcc_settings(monkeypatch):
    settings = {"KILN_CUDA_DEVICE": "3", "NVCC_CCBIN": "g++-13"}
    for name, value in (settings | {"KILN_API_KEY": "secret"}).items():
        monkeypatch.setenv(name, value)
    passed = app.compile_environment()
    assert settings.items() <= passed.items() and "KILN_API_KEY" not in passed


def test_onnxruntime_is_found_in_its_gpu_package(tmp_path, monkeypatch):
    record = tmp_path / "onnxruntime_gpu-1.99.dist-info"
    record.mkdir()
    (record / "METADATA").write_text("Name: onnxruntime-gpu\nVersion: 1.99\n")
    (record / "RECORD").write_text("onnxruntime/__init__.py,,\n")
    (tmp_path / "onnxruntime").mkdir()
    (tmp_path / "onnxruntime" / "__init__.py").touch()
    monkeypatch.setattr(sys, "path", [str(tmp_path), str(Path(os.__file__).parent)])
    assert package_version("onnxruntime") == "1.99"
    with pytest.raises(metadata.PackageNotFoundError):
        package_version("apache-tvm")


@pytest.mark.parametrize(
    ("target", "verify", "message"),
    [
        ("cuda", False, "no NVIDIA GPU.*cuda-sm_90"),
        ("cuda-sm_90", True, "cannot run cuda-sm_90.*verify to false"),
    ],
)
def test_a_missing_gpu_says_what_to_do(tmp_path, monkeypatch, request, target, verify, message):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    gpu.host_gpu.cache_clear()
    request.addfinalizer(gpu.host_gpu.cache_clear)
    with pytest.raises(KilnError, match=message):
        compile_artifact(SOFTMAX, tmp_path, target=target, verify=verify)


def test_a_missing_nvcc_says_what_to_install(tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "which", lambda *_, **__: None)
    with pytest.raises(KilnError, match=r"need nvcc.*cuda extra"):
        compile_artifact(SOFTMAX, tmp_path, target="cuda-sm_90", verify=False)
