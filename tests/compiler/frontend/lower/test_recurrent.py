"""LSTM, GRU and RNN run as compiled loops, with ONNX Runtime's values."""

import numpy as np
import onnx
import pytest

from kiln.compiler.commands.profile import profile_artifact
from kiln.compiler.frontend.ort.sessions import open_session
from tests.support import assert_compiles, assert_equal_values, assert_pipeline_compiles, compile_artifact
from tests.support.graphs import cases, normal
from tests.support.networks import recurrent

pytestmark = pytest.mark.kernels

GATES = {"LSTM": 4, "GRU": 3, "RNN": 1}
BOTH = 'direction = "bidirectional"'


def weights(op, hidden, directions, inputs=5):
    rows = GATES[op] * hidden
    return {
        f"w{directions}": normal(directions, rows, inputs) / 2,
        f"r{directions}": normal(directions, rows, hidden, seed=1) / hidden**0.5,
        f"bias{directions}": normal(directions, 2 * rows) / 2,
    }


def results(op, name):
    return ", ".join(f"{name}_{part}" for part in "yhc"[: 2 + (op == "LSTM")])


def lengths(*values):
    return np.array(values, np.int32)


@pytest.mark.parametrize("op", GATES)
def test_directions_lengths_and_initial_states_at_any_size(tmp_path, op):
    """40 units are one whole block and a part of another."""
    states = "h, c" if op == "LSTM" else "h"
    graph = cases(
        "float[s, b, 5] x, int32[b] lens, float[2, b, 40] h, float[2, b, 40] c",
        f"{results(op, 'both')} = {op} <hidden_size = 40, {BOTH}> (x, w2, r2, bias2, lens, {states})",
        f'{results(op, "back")} = {op} <hidden_size = 40, direction = "reverse"> (x, w1, r1)',
        **weights(op, 40, 1),
        **weights(op, 40, 2),
    )

    def feeds(steps, *lens):
        x = normal(steps, len(lens), 5)
        h, c = (normal(2, len(lens), 40, seed=seed) for seed in range(2))
        return {"x": x, "lens": lengths(*lens), "h": h, "c": c}

    given = [feeds(6, 6, 0, 3), feeds(1, 1), feeds(4, 0, 0), feeds(9, *range(10), 2)]
    artifact = assert_compiles(graph, tmp_path, *given)
    for wrong in (-1, 7, 2**31 - 1):
        with pytest.raises(Exception, match="out of bounds"):
            artifact.run(feeds(6, 2, wrong))
    # With no steps or no sequences, ONNX Runtime aborts or returns memory that it has not written.
    assert artifact.run(feeds(3))[0].shape == (3, 2, 0, 40)
    y, last, *others = artifact.run(feeds(0, 0, 0))
    assert (y.shape, last.shape) == ((0, 2, 2, 40), (2, 2, 40))
    assert not any(each.any() for each in (last, *others))


def test_the_cells_options(tmp_path):
    lstm, gru, rnn = ({f"{op}_{k}": v for k, v in weights(op, 7, 2).items()} for op in GATES)

    def node(op, attributes, more=""):
        return f"{op} <hidden_size = 7, {BOTH}, {attributes}> (x, {op}_w2, {op}_r2, {op}_bias2{more})"

    graph = cases(
        "float[5, 2, 5] x",
        node("LSTM", "clip = 0.4", ", , , , peepholes"),
        node("LSTM", "input_forget = 1", ", , , , peepholes"),
        node(
            "LSTM",
            'activations = ["HardSigmoid", "Elu", "Softsign", "Sigmoid", "LeakyRelu", "HardSigmoid"]',
        ),
        node(
            "LSTM",
            'activations = ["HardSigmoid", "Tanh", "ScaledTanh", "Sigmoid", "ThresholdedRelu", "Affine"], '
            "activation_alpha = [0.3, 0.9, 0.1, 0.4], activation_beta = [0.4, 0.7, 0.2]",
        ),
        node("GRU", "linear_before_reset = 1, clip = 0.6"),
        node("GRU", 'clip = 0.9, activations = ["HardSigmoid", "Softplus", "Sigmoid", "Relu"]'),
        node("RNN", 'clip = 1.5, activations = ["Relu", "Softsign"]'),
        node(
            "RNN",
            'activations = ["Sigmoid", "ScaledTanh"], activation_alpha = [0.8], activation_beta = [0.5]',
        ),
        node("RNN", 'activations = ["LeakyRelu", "Softplus"]'),
        peepholes=normal(2, 21),
        **lstm,
        **gru,
        **rnn,
    )
    assert_compiles(graph, tmp_path, {"x": normal(5, 2, 5)})


@pytest.mark.parametrize(("op", "batch"), [("LSTM", 1), ("GRU", 5)])
def test_weights_may_be_inputs(tmp_path, op, batch):
    feeds = {"x": normal(4, batch, 5), **weights(op, 35, 2)}
    graph = cases(
        ", ".join(f"float{list(array.shape)} {name}" for name, array in feeds.items()),
        f"_y, h = {op} <hidden_size = 35, {BOTH}{', linear_before_reset = 1' * (op == 'GRU')}> "
        "(x, w2, r2, bias2)",
    )
    assert_compiles(graph, tmp_path, feeds)


def test_a_step_is_one_kernel_that_threads_share(tmp_path):
    graph = cases(
        "float[30, 1, 5] x", "LSTM <hidden_size = 256> (x, w1, r1, bias1)", **weights("LSTM", 256, 1)
    )
    artifact = assert_pipeline_compiles(graph, tmp_path)
    calls = artifact.report.partitions[0].calls
    assert [call.family for call in calls] == ["matmul", "map", "matmul+map", "map"]
    assert [call.flops for call in calls] == [2 * 30 * 5 * 1024, 0, 2 * 30 * 256 * 1024, 0]
    kernels = profile_artifact(artifact.dir, threads=1).kernels
    (step,) = (kernel for kernel in kernels if kernel.name == calls[2].kernel)
    assert np.isclose(step.gflops * step.milliseconds * 1e6, calls[2].flops)

    ours, theirs = artifact.session(threads=3), open_session(artifact.original)
    for seed in range(40):
        feeds = {"x": normal(30, 1, 5, seed=seed)}
        assert_equal_values(ours.run(None, feeds)[0], theirs.run(None, feeds)[0])


def test_stacked_layers_compile_without_samples_and_are_listed(tmp_path):
    graph, feeds, _ = recurrent()
    artifact = compile_artifact(graph, tmp_path, debug=True, require_full=True)
    assert artifact.report.summary.verified == "model"
    for each in feeds:
        artifact.assert_matches(each)
    assert (artifact.dir / "debug" / "partition_0.txt").read_text().count("for each iteration below s") == 2


def test_an_activation_without_its_parameters_is_declined(tmp_path):
    line = 'GRU <hidden_size = 3, activations = ["Sigmoid", "ScaledTanh"]> (x, w1, r1, bias1)'
    (node,) = compile_artifact(
        cases("float[2, 1, 5] x", line, **weights("GRU", 3, 1)), tmp_path
    ).report.fallback_nodes
    assert "without its alpha and beta" in node.reason


def test_in_fp16_each_of_several_like_nodes_keeps_its_own_peepholes(tmp_path):
    """Padded to whole blocks, each is a temporary array, whose address the next one may take."""
    peepholes = {f"p{n}": normal(1, 120, seed=n) for n in range(5)}
    lines = [f"LSTM <hidden_size = 40> (x, w1, r1, bias1, , , , {name})" for name in peepholes]
    graph = cases("float[4, 2, 5] x", *lines, **peepholes, **weights("LSTM", 40, 1))
    assert len(compile_artifact(graph, tmp_path, precision="fp16").report.precision.nodes) == len(lines)


def test_generated_inputs_have_uneven_lengths_and_do_not_abort_the_original(tmp_path, capfd):
    graph = cases(
        "float[s, b, 5] x, int32[b] k", "GRU <hidden_size = 3> (x, w1, r1, bias1, k)", **weights("GRU", 3, 1)
    )
    artifact = compile_artifact(graph, tmp_path, hints="s=0..20..30,b=0..9..12")
    assert not any(check.skipped for check in artifact.report.checks)
    assert not capfd.readouterr().err
    given = onnx.numpy_helper.to_array(onnx.load_tensor(artifact.dir / "usual_inputs" / "input_1.pb"))
    assert 10 <= given.min() < given.max() == 20
