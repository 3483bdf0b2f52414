"""What `kiln verify` and check.py make of an artifact whose outputs are not those of its vectors."""

import json
import shutil
import subprocess
import sys

import numpy as np
import onnx
import pytest

from kiln import artifact
from kiln.base.errors import VerificationError
from kiln.compiler.commands.verify import verify_artifact
from kiln.compiler.measure.stopwatch import Stopwatch
from kiln.compiler.output.portable_check import DTYPES, read_tensor
from kiln.compiler.output.sealing import add_portable_check
from tests.support import compile_artifact, fixed_timer, model

# Floor turns the last bits of Tanh into whole steps, but only in `steps`.
TWO_OUTPUTS = """g (float[n, 1000] x) => (float[n, 1000] steps, float[n, 1000] smooth) <float k = {200}> {
    smooth = Tanh (x)  b = Mul (smooth, k)  steps = Floor (b) }"""
SMALL, LARGE = "test_vectors/test_data_set_0", "sampled_vectors/sampled_1"


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    hints = {"n": {"min": 1, "opt": 300, "max": 1000}}
    return compile_artifact(model(TWO_OUTPUTS), tmp_path_factory.mktemp("built"), hints=hints)


@pytest.fixture
def copy(built, tmp_path):
    return shutil.copytree(built.dir, tmp_path / "copy")


def verify(directory):
    artifact.write_manifest(directory, requires=artifact.read_manifest(directory).requires, tools={})
    return verify_artifact(directory, stopwatch=Stopwatch(fixed_timer(2.0), directory.parent / "timing.lock"))


def change(path, function):
    tensor = onnx.load_tensor(path)
    array = function(onnx.numpy_helper.to_array(tensor)).astype(np.float32)
    onnx.save_tensor(onnx.numpy_helper.from_array(array, tensor.name), path)


def portable_check(directory):
    add_portable_check(directory)
    command = [sys.executable, "-I", directory / "check.py"]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def as_the_first_release_wrote_it(directory, *, amplifies, errors):
    """It stored no allowances and no sampled vectors, and its report had each check's errors."""
    shutil.rmtree(directory / "sampled_vectors")
    for path in directory.rglob("allowances.json"):
        path.unlink()
    check = {"label": "smallest", "input_shapes": {"x": [1, 1000]}, "output_errors": errors}
    report = {
        "summary": {"verified": "model", "max_error": max(errors.values())},
        "warnings": [{"code": "amplifies_rounding", "message": ""}] * amplifies,
        "checks": [check | {"max_error": max(errors.values())}],
    }
    (directory / "report.json").write_text(json.dumps(report))


def test_the_usual_and_the_largest_case_ship_with_sampled_outputs(built, copy):
    result = verify(copy)
    assert [vector.input_shapes["x"][0] for vector in result.vectors] == [1, 300, 1000]
    assert result.values == "match" and "amplifies_rounding" in [each.code for each in built.report.warnings]
    assert (copy / LARGE / "output_1.pb").stat().st_size < 200_000
    change(copy / LARGE / "output_1.pb", lambda y: np.vstack([y[:-1], 0.99 * y[-1:]]))
    with pytest.raises(VerificationError, match="'smooth' differs from the original's in sampled_1"):
        verify(copy)


def test_the_allowance_of_one_output_does_not_loosen_another(copy):
    change(copy / LARGE / "output_0.pb", lambda y: y + (np.arange(y.size) == 7).reshape(y.shape))
    assert verify(copy).values == "match"
    change(copy / LARGE / "output_1.pb", lambda y: y + (np.arange(y.size) == 7).reshape(y.shape) / 200)
    with pytest.raises(VerificationError, match="'smooth' differs"):
        verify(copy)


def test_nan_is_wrong_although_the_model_amplifies_rounding(copy):
    change(copy / SMALL / "input_0.pb", lambda x: x * np.nan)
    with pytest.raises(VerificationError, match="'steps' differs"):
        verify(copy)


def test_both_checks_follow_the_rtol_of_the_compile(tmp_path):
    text = "g (float[3, 40] x) => (float[3, 40] y) { y = Tanh (x) }"
    directory = compile_artifact(model(text), tmp_path, rtol=0.1).dir
    change(directory / SMALL / "output_0.pb", lambda y: 1.05 * y)
    assert verify(directory).values == "match" and portable_check(directory).returncode == 0
    change(directory / SMALL / "output_0.pb", lambda y: 1.2 * y)
    failed = portable_check(directory)
    assert (failed.returncode, "WRONG" in failed.stdout) == (1, True)


@pytest.mark.parametrize("shape", [(), (0, 3), (2, 300)])
@pytest.mark.parametrize("dtype", DTYPES.values())
def test_a_tensor_is_read_as_onnx_wrote_it(tmp_path, dtype, shape):
    numbers = np.random.default_rng(0).integers(0, 200, shape)
    array = np.asarray(np.strings.add("é", numbers.astype(str)) if dtype == "object" else numbers).astype(
        dtype
    )
    onnx.save_tensor(onnx.numpy_helper.from_array(array, "größe"), tmp_path / "input_0.pb")
    name, found = read_tensor(tmp_path / "input_0.pb")
    assert name == "größe"
    np.testing.assert_array_equal(found, array, strict=True)


def test_an_artifact_of_the_first_release_is_allowed_each_outputs_recorded_error(copy):
    as_the_first_release_wrote_it(copy, amplifies=False, errors={"steps": 0.005, "smooth": 1e-7})
    change(copy / SMALL / "output_0.pb", lambda y: y + 1)
    assert verify(copy).values == "match"
    change(copy / SMALL / "output_1.pb", lambda y: y + 0.005)
    with pytest.raises(VerificationError, match="'smooth' differs"):
        verify(copy)


def test_an_artifact_of_the_first_release_that_amplifies_rounding_is_unproved_unless_it_gives_nan(copy):
    as_the_first_release_wrote_it(copy, amplifies=True, errors={"steps": 0.005, "smooth": 1e-7})
    change(copy / SMALL / "output_0.pb", lambda y: y + 50)
    assert verify(copy).values == "unproved"
    change(copy / SMALL / "input_0.pb", lambda x: x * np.nan)
    with pytest.raises(VerificationError, match="'steps' differs"):
        verify(copy)
