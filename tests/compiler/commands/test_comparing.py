"""`kiln compare`, on models whose outputs differ by a known amount."""

import json
import subprocess

import numpy as np
import pytest

from kiln import artifact
from kiln.base.errors import KilnError
from kiln.compiler.commands.compare import compare_artifacts
from kiln.compiler.measure.stopwatch import Stopwatch
from tests.support import compile_artifact, fixed_timer, model
from tests.support.service import KILN

pytestmark = pytest.mark.slow

GRAPH = "g (float[n, 4] x) => (float[n, 4] y) { inner = Relu (x) y = Mul (inner, scale) }"
ROWS = np.array([[4, 3, 0, 0], [0, 0, 0, 1], [0, 1, 0, 0], [0, 0, 2, 0]], np.float32)


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    def build(hints, scale=(1, 1, 1, 1), graph=GRAPH, **options):
        network = model(graph, initializers={"scale": np.array(scale, np.float32)})
        built = compile_artifact(network, tmp_path_factory.mktemp("built"), hints=hints, **options)
        return artifact.Artifact(built.dir)

    return build


@pytest.fixture(scope="module")
def first(build):
    return build("n:1..8", model_id="v1")


@pytest.fixture(scope="module")
def retrained(build):
    return build("n:4..16", (1, 2, 1, 1), model_id="v2", min_ops=2)


@pytest.fixture
def compare(tmp_path):
    stopwatch = Stopwatch(fixed_timer(3.0), tmp_path / "timing.lock")
    return lambda a, b, **given: compare_artifacts(a, b, stopwatch=stopwatch, **given)


@pytest.fixture
def sample(tmp_path):
    np.savez(tmp_path / "sample.npz", x=ROWS)
    return tmp_path / "sample.npz"


def kiln(*arguments, status=0):
    result = subprocess.run([*KILN, *arguments], capture_output=True, text=True, timeout=300, check=False)
    assert result.returncode == status, result.stderr
    return result.stdout + result.stderr


def test_two_models_on_a_sample(compare, first, retrained, sample):
    result = compare(first, retrained, samples=[sample])
    ((race,), (output,)) = result.races, result.outputs
    assert (race.speedup, race.speedup_interval, race.verdict, race.a_ms) == (
        3,
        (3, 3),
        "faster",
        3 * race.b_ms,
    )
    assert (output.name, output.max_error, output.top1_agreement) == ("y", 0.75, 0.75)
    assert 0.5 < output.cosine < 0.99
    assert (result.a.model_id, result.b.model_id, result.same_source) == ("v1", "v2", False)
    assert [(each.name, each.a, each.b) for each in result.differences] == [
        ("shape_hints", {"n": "1..8"}, {"n": "4..16"}),
        ("min_ops", None, 2),
    ]
    assert result.a.size_bytes == sum((first / file).stat().st_size for file in ("model.onnx", "kernels.so"))


def test_generated_inputs_are_those_that_fit_both(compare, first, retrained):
    result = compare(first, retrained)
    assert result.inputs == "generated" and result.outputs[0].max_error > 0
    assert result.races and all(4 <= race.input_shapes["x"][0] <= 8 for race in result.races)


def test_a_sample_must_fit_both_unless_it_may_be_skipped(compare, first, retrained, sample, tmp_path):
    np.savez(short := tmp_path / "short.npz", x=ROWS[:2])
    with pytest.raises(KilnError, match=r"short\.npz.*the shape \[2, 4\].*4\.\.8"):
        compare(first, retrained, samples=[sample, short])
    assert compare(first, retrained, samples=[sample, short], skips_unfit_samples=True).cases == 1


def test_float16_inputs_and_outputs_meet_float32_ones(build, compare, first):
    result = compare(first, build("n:1..8", precision="fp16", low_precision_io=True))
    assert result.same_source and result.outputs[0].max_error == 0


def test_a_gpus_artifact_beside_a_cpus(build, compare, first, sample, cuda_device):
    def test(_):
        result = compare(first, build("n:4", (1, 2, 1, 1), target="cuda", tune_seconds=0), samples=[sample])
        assert result.b.target.startswith("cuda-sm_") and result.environment.gpu
        assert result.outputs[0].max_error == 0.75

    cuda_device(test)


def test_a_pinned_input_is_fed_to_the_other_and_an_extra_output_is_named(build, compare):
    graph = GRAPH.replace("4] x)", "4] x, float k)").replace(
        "y = Mul (inner, scale)", "z = Mul (inner, scale) y = Add (z, k)"
    )
    result = compare(
        build("n:2", graph=graph), build("n:2", graph=graph, constants={"k": 5}, outputs=["y", "inner"])
    )
    assert [(each.name, each.max_error) for each in result.outputs] == [("y", 0)]
    assert [each.code for each in result.warnings] == ["outputs_differ"]


def test_outputs_of_other_shapes_are_not_measured(build, compare, first):
    graph = "g (float[n, 4] x) => (float[n] y) { y = MatMul (x, scale) }"
    (output,) = compare(first, build("n:3", graph=graph)).outputs
    assert (output.max_error, output.mismatch) == (None, "In B, it is float32[3] in place of float32[3, 4].")


@pytest.mark.parametrize(
    ("hints", "old", "new", "words"),
    [
        ("n:9", "", "", r"on axis 0 of 'x', A takes 1\.\.8 and B takes 9\."),
        ("n:2", "x)", "other)", r"A takes the inputs \['x'\], and B takes \['other'\]"),
        ("n:2", "n, 4]", "n, 1, 4]", r"A takes 'x' as float32 \['n', 4\], and B as float32 \[2, 1, 4\]"),
        ("n:2", " y", " other", r"A gives the outputs \['y'\], and B gives \['other'\]"),
    ],
    ids=["ranges", "inputs", "ranks", "outputs"],
)
def test_what_does_not_meet_is_named(build, compare, first, hints, old, new, words):
    with pytest.raises(KilnError, match=words) as failure:
        compare(first, build(hints, graph=GRAPH.replace(old, new)))
    assert failure.value.code == "not_comparable"


def test_without_stored_inputs_that_fit_it_asks_for_samples(compare, first, tmp_path):
    bare = tmp_path / "bare"
    bare.mkdir()
    for file in ("model.onnx", "kernels.so", "report.json"):
        (bare / file).write_bytes((first / file).read_bytes())
    manifest = artifact.read_manifest(first.directory)
    artifact.write_manifest(bare, requires=manifest.requires, tools={}, shape_ranges=manifest.shape_ranges)
    with pytest.raises(KilnError, match=r"Give samples that fit 'x \[1\.\.8, 4\]'"):
        compare(artifact.Artifact(bare), artifact.Artifact(bare))


def test_the_command_takes_a_folder_a_zip_and_a_model(first, retrained, sample, tmp_path):
    artifact.pack(retrained.directory, archive := tmp_path / "b.zip")
    text = kiln("compare", first.directory, archive, "--samples", sample)
    for words in ("(v2): fp32", "different models", "min_ops: the default in A, 2 in B", "y: error 7.5e-01"):
        assert words in text
    same = json.loads(kiln("compare", first / "model.onnx", first.directory, "--json"))
    assert (same["same_source"], same["differences"], same["outputs"][0]["max_error"]) == (True, [], 0)
    low, high = same["races"][0]["speedup_interval"]
    assert low <= same["races"][0]["speedup"] <= high
    assert "does not exist" in kiln("compare", first.directory, tmp_path / "absent", status=2)
    assert "sample.npz: The zip is not a whole artifact" in kiln("compare", sample, archive, status=1)
