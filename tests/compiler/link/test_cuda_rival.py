"""What a CUDA job says of the provider that it raced."""

import onnxruntime
import pytest

from kiln.cli.summary import summary_rows
from kiln.compiler.frontend.ort import sessions
from kiln.target import CPU, CUDA
from tests.support import compile_artifact, fixed_timer
from tests.support.emulated_gpu import emulated
from tests.support.graphs import cases, normal

SOFTMAX = cases("float[3, 40] x", "Softmax (x)")


def install_gpu_build(has_libraries, starts=True):
    """As in the real one, the CUDA provider loads only after its libraries, or else the CPU's is used."""
    loaded = []

    class Session(onnxruntime.InferenceSession):
        def __init__(self, model, options, providers, **more):
            names = [each if isinstance(each, str) else each[0] for each in providers]
            assert starts or len(names) == 1
            self.names = names if loaded else names[-1:]
            super().__init__(model, options, names[-1:], **more)

        def get_providers(self):
            return self.names

    on_host = onnxruntime.OrtValue.ortvalue_from_numpy
    onnxruntime.OrtValue.ortvalue_from_numpy = lambda array, *_: on_host(array)
    onnxruntime.InferenceSession = Session
    onnxruntime.get_available_providers = lambda: [CUDA.provider, CPU.provider]
    onnxruntime.preload_dlls = lambda: loaded.extend(["libcublas"] if has_libraries else [])


@pytest.mark.kernels
@pytest.mark.parametrize(
    ("build", "remedy"),
    [
        ("cpu", "pip uninstall -y onnxruntime"),
        ("bare gpu", "lacks NVIDIA's libraries"),
        ("broken gpu", "did not load"),
        ("gpu", None),
    ],
)
def test_a_cuda_job_says_when_it_could_only_race_the_cpu(tmp_path, build, remedy):
    def test(_):
        if build == "cpu":
            onnxruntime.get_available_providers = lambda: [CPU.provider]
        else:
            install_gpu_build(has_libraries=build != "bare gpu", starts=build != "broken gpu")
        report = compile_artifact(
            SOFTMAX, tmp_path, target="cuda", keep="faster", timer=fixed_timer(2)
        ).report
        rows = dict(summary_rows(report))
        assert report.summary.raced_cpu_only == bool(remedy)
        assert [warning.code for warning in report.warnings] == (["raced_cpu_only"] if remedy else [])
        if remedy:
            assert rows["Speed-up"].startswith("2.00x ONNX Runtime on the CPU only")
            assert remedy in rows["Warning"]
        else:
            assert rows["Speed-up"].startswith("2.00x ONNX Runtime's CUDAExecutionProvider")
            slow = compile_artifact(SOFTMAX, tmp_path, target="cuda", keep="faster", timer=fixed_timer(0.5))
            assert "0.50x ONNX Runtime's speed on its CUDA provider" in slow.report.fallback_nodes[0].reason

    emulated(tmp_path, test)


@pytest.mark.kernels
def test_tf32_is_advised_where_float32_products_are_why_nothing_is_kept(tmp_path):
    product = cases("float[3, 40] x", "MatMul (x, w)", w=normal(40, 8))

    def advice(graph, seconds, **options):
        """The artifact takes so long, and the original half of that."""

        def timer(side, run):
            return seconds / 2 if side == "original" else seconds

        report = compile_artifact(
            graph, tmp_path, target="cuda", keep="faster", timer=timer, **options
        ).report
        [warning] = [each for each in report.warnings if each.code == "not_faster"]
        assert not report.partitions and warning.message.endswith(report.fallback_nodes[0].remedy)
        return report.fallback_nodes[0].remedy

    def test(_):
        install_gpu_build(has_libraries=True)
        assert advice(product, 1e-7) == 'Set precision to "tf32".'
        assert advice(product, 100) == 'Set keep to "all".', "its products are not what takes the time"
        assert advice(product, 1e-7, precision="tf32") == advice(SOFTMAX, 1e-7) == 'Set keep to "all".'
        onnxruntime.get_available_providers = lambda: [CPU.provider]
        assert advice(product, 1e-7) == 'Set keep to "all".', "the CPU provider has no tf32"

    emulated(tmp_path, test)


def test_a_cpu_job_has_no_such_warning(tmp_path):
    report = compile_artifact(SOFTMAX, tmp_path, keep="faster", timer=fixed_timer(2)).report
    assert report.timings
    assert (report.summary.raced_cpu_only, report.warnings) == (False, ())


def test_missing_libraries_are_logged_and_not_printed(monkeypatch, capsys, caplog):
    monkeypatch.setattr(onnxruntime, "preload_dlls", lambda: print("Failed to load libcublas.so.13"))
    monkeypatch.setattr(onnxruntime, "InferenceSession", lambda *_, **__: None)
    sessions.open_session(b"", device=CUDA)
    assert capsys.readouterr().out == ""
    assert "libcublas.so.13" in caplog.text
