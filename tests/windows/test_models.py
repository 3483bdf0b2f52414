"""Whole networks under Wine, on several threads, and what a compile does with a DLL that it cannot trust."""

import numpy as np
import pytest

from kiln.base.errors import VerificationError
from kiln.compiler.search.building import ArtifactBuilder
from kiln.compiler.support import windows_onnxruntime
from tests.support import compile_artifact, model, networks, precision_models
from tests.support.decoders import quantised_decoder
from tests.support.graphs import cases, integers, normal
from tests.support.windows import assert_matches_on_windows, assert_verified_under_wine

pytestmark = [pytest.mark.slow, pytest.mark.windows, pytest.mark.usefixtures("needs_wine")]

SCALED = "g (float[64] x) => (float[64] y) <float k = {1234.5}> { y = Mul(x, k) }"


def int4_decoder():
    def step(new, past):
        caches = [f"past_{kind}{layer}" for layer in range(2) for kind in ("key", "value")]
        feeds = {name: normal(1, 1, past, 32, seed=seed) for seed, name in enumerate(caches)}
        return feeds | {"ids": integers(0, 96, 1, new), "mask": np.ones((1, past + new), np.int64)}

    return quantised_decoder(layers=2), [step(9, 0), step(1, 9)], None


@pytest.mark.parametrize("network", [networks.encoder, networks.convolutional, int4_decoder])
def test_a_network_gives_onnxruntimes_values(windows, tmp_path, network):
    graph, feeds, hints = network()
    built = compile_artifact(graph, tmp_path, hints=hints, os="windows", threads=4, require_full=True)
    assert_verified_under_wine(built)
    assert_matches_on_windows(windows, built, *feeds)
    print(f"{network.__name__}: {built.report.systems[1].max_error:.1e} of an output's peak")


def test_the_helpers_that_llvm_calls_are_there(windows, tmp_path):
    """The lowest level has no instruction for float16, fused products or rounding."""
    unary = ("Sin", "Cos", "Tan", "Exp", "Erf", "Atan", "Asinh", "Cosh", "Round")
    graph = cases(
        "float[37] x, double[37] d, float16[37] h",
        *(f"{op} (x)" for op in unary),
        *(f"{op} (d)" for op in ("Sin", "Exp", "Tanh")),
        "_positive = Abs (d)",
        "Pow (_positive, d)",
        "Mod <fmod = 1> (x, 0.3)",
        "Mul (h, h)",
        "Cast <to = 10> (x)",
        "Cast <to = 10> (d)",
        "Cast <to = 11> (h)",
    )
    built = compile_artifact(graph, tmp_path, target="x86-64-v2", os="windows", require_full=True)
    assert_verified_under_wine(built)
    feeds = {name: normal(37, dtype=dtype) for name, dtype in zip("xdh", ("f4", "f8", "f2"), strict=True)}
    assert_matches_on_windows(windows, built, feeds)


@pytest.mark.parametrize(
    "options",
    [{"precision": "auto"}, {"precision": "bf16"}, {"precision": "int8", "tune_seconds": 2}],
    ids=str,
)
def test_the_dll_is_of_the_final_state(tmp_path, options):
    assert_verified_under_wine(compile_artifact(precision_models.layers(), tmp_path, os="windows", **options))


def test_strings_pass_through_a_model_of_which_nothing_is_compiled(tmp_path):
    text = """g (string[n] words) => (string[n] same, int64[n] ids) { same = Identity(words)
        ids = ai.onnx.ml.LabelEncoder <keys_strings = ["a", "é"], values_int64s = [1, 2]> (words) }"""
    graph = model(text)
    graph.opset_import[-1].version = 2
    built = compile_artifact(graph, tmp_path, os="windows", blocklist_ops="LabelEncoder")
    assert not built.report.partitions
    assert_verified_under_wine(built)


def test_a_model_without_vectors_is_only_loaded(tmp_path):
    text = "g (float[8] x) => (float[8] y) { r = RandomUniformLike(x) s = Add(x, r) y = Tanh(s) }"
    built = compile_artifact(model(text), tmp_path, os="windows")
    _, windows = built.report.systems
    assert (windows.verified, windows.method) == (False, "wine") and "no test vectors" in windows.detail
    assert "os_not_verified" in precision_models.codes(built.report)


@pytest.mark.parametrize(
    "damage",
    [
        lambda code: code.replace(np.float32(1234.5).tobytes(), np.float32(1200).tobytes()),
        lambda code: code[:999],
    ],
    ids=["other values", "cut short"],
)
def test_a_wrong_dll_does_not_ship(tmp_path, monkeypatch, damage):
    add_library = ArtifactBuilder.add_library

    def add_damaged(builder, plan, built, os, directory):
        add_library(builder, plan, built, os, directory)
        (directory / "kernels.dll").write_bytes(damage((directory / "kernels.dll").read_bytes()))

    monkeypatch.setattr(ArtifactBuilder, "add_library", add_damaged)
    with pytest.raises(VerificationError, match=r"kernels\.dll is wrong under Wine"):
        compile_artifact(model(SCALED), tmp_path, os="windows")
    assert not list(tmp_path.glob("*/out/*"))


@pytest.mark.parametrize(
    ("file", "why"), [("bad.dll", "does not start"), ("bad.whl", "gives no onnxruntime")]
)
def test_a_bad_onnxruntime_blames_no_dll(tmp_path, monkeypatch, file, why):
    (tmp_path / file).write_text("not a library")
    monkeypatch.setenv(windows_onnxruntime.SETTING, str(tmp_path / file))
    _, windows = compile_artifact(model(SCALED), tmp_path, os="windows").report.systems
    assert not windows.verified and why in windows.detail
