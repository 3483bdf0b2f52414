import hashlib
import json
import shutil
import subprocess
import sys

import numpy as np
import onnx
import pytest

from kiln import artifact
from kiln.base.errors import KilnError, VerificationError
from kiln.compiler.commands.explain import explain_model
from kiln.compiler.commands.verify import verify_artifact
from kiln.compiler.measure.stopwatch import Stopwatch
from kiln.spec.request import CompileRequest
from tests.support import compile_artifact, fixed_timer, model
from tests.support.service import save_model

GRAPH = "g (float[n, 4] x) => (float[n, 4] y) { a = Relu (x) b = Sin (a) y = Mul (b, a) }"
HINTS, OPTIONS = "n:1..8", {"keep": "all", "blocklist_ops": "Sin"}


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    return compile_artifact(
        model(GRAPH), tmp_path_factory.mktemp("built"), hints=HINTS, model_id="v7", **OPTIONS
    )


@pytest.fixture
def copy(built, tmp_path):
    return shutil.copytree(built.dir, tmp_path / "copy")


@pytest.fixture
def verify(tmp_path):
    stopwatch = Stopwatch(fixed_timer(3.0), tmp_path / "timing.lock")
    return lambda directory, **given: verify_artifact(directory, stopwatch=stopwatch, **given)


def reseal(directory, target=None):
    target = target or artifact.read_manifest(directory).requires.target
    artifact.write_manifest(directory, requires=artifact.HostRequirements(target=target), tools={})


def shift_expected_output(directory):
    path = directory / "test_vectors/test_data_set_0/output_0.pb"
    shifted = onnx.numpy_helper.to_array(onnx.load_tensor(path)) + np.float32(0.1)
    onnx.save_tensor(onnx.numpy_helper.from_array(shifted, "y"), path)


def kiln_without_tvm(*arguments):
    script = "import sys; sys.modules['tvm'] = None; from kiln.cli import main; main()"
    command = [sys.executable, "-c", script, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout


def test_explain_foretells_the_compile(built):
    foretold = explain_model(built.original, CompileRequest.parse(HINTS, None, OPTIONS))
    assert [node.op_type for node in foretold.fallback_nodes] == ["Sin"]
    untimed = [node.model_copy(update={"milliseconds": None}) for node in built.report.fallback_nodes]
    assert list(foretold.fallback_nodes) == untimed
    assert foretold.summary.compiled_share == pytest.approx(built.report.summary.compiled_share)
    for ours, real in zip(foretold.partitions, built.report.partitions, strict=True):
        assert (ours.nodes, set(ours.inputs), ours.outputs) == (real.nodes, set(real.inputs), real.outputs)


def test_explain_says_that_require_full_would_fail(built):
    request = CompileRequest.parse(HINTS, None, OPTIONS | {"require_full": True})
    assert "not_fully_compiled" in [each.code for each in explain_model(built.original, request).warnings]


def test_explain_prints_reasons_and_remedies_without_tvm(built):
    text = kiln_without_tvm("explain", built.original, "--shapes", HINTS, "--options", json.dumps(OPTIONS))
    assert "in 2 partitions" in text
    assert "1 Sin: Its op type is in blocklist_ops." in text
    assert "Remove 'Sin' from blocklist_ops." in text


def test_verify_prints_json_without_tvm(built):
    result = json.loads(kiln_without_tvm("verify", built.dir, "--json"))
    assert result["values"] == "match"
    assert result["vectors"]
    assert all(each["compiled_ms"] > 0 and each["speedup"] is None for each in result["vectors"])


def test_verify_times_beside_the_baseline(built, verify):
    result = verify(built.dir, baseline=built.original)
    assert {vector.speedup for vector in result.vectors} == {result.speedup} == {3.0}
    assert not result.warnings


def test_the_manifest_names_the_source_and_the_request(built):
    manifest = artifact.read_manifest(built.dir)
    assert manifest.source_sha256 == hashlib.sha256(built.original.read_bytes()).hexdigest()
    assert manifest.model_id == "v7"
    assert manifest.asked.model_dump() == {
        "shape_hints": {"n": "1..8"},
        "target": "cpu",
        "options": {"keep": "all", "blocklist_ops": ["Sin"]},
    }


def test_the_sources_checksum_covers_its_data_files(tmp_path):
    source, weights = save_model(tmp_path, "weights/0.bin"), tmp_path / "weights/0.bin"
    joined = source.read_bytes() + weights.read_bytes()
    assert len(joined) > source.stat().st_size
    assert artifact.source_sha256(source) == hashlib.sha256(joined).hexdigest()


@pytest.mark.slow
def test_verify_exits_with_1_for_another_baseline_even_if_its_outputs_are_alike(built, tmp_path):
    onnx.save(model(GRAPH.replace("Mul (b, a)", "Mul (a, b)")), other := tmp_path / "other.onnx")
    with pytest.raises(subprocess.CalledProcessError) as failed:
        kiln_without_tvm("verify", built.dir, "--baseline", other)
    assert failed.value.returncode == 1
    assert "not the model that was compiled ('v7')" in failed.value.stderr
    assert artifact.source_sha256(other) in failed.value.stderr


def test_without_the_sources_checksum_outputs_tell_another_baseline(built, copy, verify, tmp_path):
    reseal(copy)
    assert verify(copy, baseline=built.original).values == "match"
    onnx.save(model(GRAPH.replace("Sin", "Cos")), other := tmp_path / "other.onnx")
    with pytest.raises(VerificationError, match="its outputs differ from the test vectors"):
        verify(copy, baseline=other)
    onnx.save(model(GRAPH.replace("4]", "5]")), other)
    with pytest.raises(VerificationError, match="The baseline does not run"):
        verify(copy, baseline=other)


def test_verify_refuses_changed_files_and_wrong_values(copy, verify):
    shift_expected_output(copy)
    with pytest.raises(KilnError, match="does not match its checksum"):
        verify(copy)
    reseal(copy)
    with pytest.raises(KilnError, match="'y' differs from the original's in test_data_set_0"):
        verify(copy)


def test_a_crash_while_verifying_is_a_message(copy, verify):
    library = copy / "kernels.so"
    library.write_bytes(library.read_bytes()[:4096])  # The loader maps pages past the end of the file.
    reseal(copy)
    with pytest.raises(KilnError, match=r"does not run on this host: the process died"):
        verify(copy)


def test_verify_refuses_another_processor(copy, verify):
    reseal(copy, "riscv64")
    with pytest.raises(KilnError, match="built for 'riscv64'"):
        verify(copy)


def test_without_vectors_nothing_is_proved(copy, verify):
    shutil.rmtree(copy / "test_vectors")
    reseal(copy)
    result = verify(copy)
    assert (result.values, [each.code for each in result.warnings]) == ("unproved", ["no_test_vectors"])


def test_verify_compares_on_samples(built, copy, verify, tmp_path):
    shutil.rmtree(copy / "test_vectors")
    reseal(copy)
    np.savez(sample := tmp_path / "sample.npz", x=np.linspace(-9, 9, 12).reshape(3, 4))
    text = kiln_without_tvm("verify", copy, "--baseline", built.original, "--samples", sample)
    assert "match, on 0 test vectors and 1 sample" in text and "Warning" not in text
    onnx.save(model(GRAPH.replace("Sin", "Cos")), other := tmp_path / "other.onnx")
    with pytest.raises(KilnError, match="'y' differs from the original's in the sample 1 check"):
        verify(copy, baseline=other, samples=[sample])
    with pytest.raises(KilnError, match="needs --baseline"):
        verify(copy, samples=[sample])
    np.savez(sample, x=np.zeros((9, 4)))
    with pytest.raises(KilnError, match="does not answer the samples"):
        verify(copy, baseline=built.original, samples=[sample])
