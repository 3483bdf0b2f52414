"""ONNX Runtime's Fourier transforms err more than Kiln's, unless the length is a power of two."""

import numpy as np
import pytest

from kiln.compiler.check.original.perturbation import perturbed
from kiln.compiler.frontend.ort.sessions import open_session
from tests.support import build, compile_artifact, model
from tests.support.graph_loading import load
from tests.support.graphs import normal


def stft(window, element="float"):
    text = f"g ({element}[B, L] x) => ({element}[B, ?, ?, 2] y) <int64 s = {{160}}> {{ y = STFT(x, s, w) }}"
    return model(text, opset=17, initializers={"w": window})


def dft(length):
    return model(f"g (float[2, {length}, 1] x) => (float[2, {length}, 2] y) {{ y = DFT(x) }}", opset=17)


def error_against_numpy(spectrum, x):
    true = np.fft.fft(x[..., 0].astype(float))
    return abs(spectrum[..., 0] + 1j * spectrum[..., 1] - true).max() / abs(true).max()


def test_a_trial_shows_the_true_transform_and_so_does_kiln(tmp_path):
    graph, x = dft(2000), normal(2, 2000, 1)
    (trial := tmp_path / "trial.onnx").write_bytes(
        perturbed(graph, load(graph, tmp_path), 0).SerializeToString()
    )
    assert error_against_numpy(open_session(trial).run(None, {"x": x})[0], x) < 2e-6
    assert error_against_numpy(build(graph, tmp_path).run({"x": x})[0], x) < 2e-6


@pytest.mark.slow
@pytest.mark.parametrize(
    ("graph", "profiles"),
    [
        (stft(np.hanning(400).astype(np.float32)), [{"L": 1000}]),
        (stft(np.blackman(1200).astype(np.float16), "float16"), [{"L": 2000}]),
        (dft(6000), []),
    ],
    ids=["hann", "float16", "long"],
)
def test_a_right_transform_is_kept(tmp_path, graph, profiles):
    report = compile_artifact(graph, tmp_path, profiles=profiles).report
    assert not report.repairs and not report.fallback_nodes


def test_bins_past_the_range_of_float16_cancel(tmp_path):
    graph = model("""g (float16[1, 50, 1] x) => (float16[?, ?, ?, ?] y)
        <int64 hop = {3}, int64 length = {6}, int64[2] axes = {-2, -3}> {
        s = STFT<onesided = 0>(x, hop, "", length) y = ReduceSum(s, axes) }""", opset=17)  # fmt: skip
    x = np.ones((1, 50, 1), np.float16)
    x[0, [38, 41]] = -65504
    (sums,) = build(graph, tmp_path).run({"x": x})
    assert abs(sums[0, 0, 0, 1]) < 0.02  # A real signal's imaginary parts sum to 0. ORT gives -0.24.
