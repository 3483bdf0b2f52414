"""A compile's checks include sequences that are longer than an attention's window."""

import onnx
import pytest

from kiln.compiler.check.cases.inputs import InputGenerator
from kiln.compiler.check.cases.windows import WINDOW_LABELS, window_sizes
from kiln.compiler.check.original.runner import Runner
from kiln.compiler.frontend.load import load_graph
from kiln.spec.request import CompileRequest
from tests.support import model
from tests.support.decoders import grouped_attention

PROMPT, STEP = WINDOW_LABELS


def calls_of(original, folder, hints=None):
    """By label, feeds that the original has answered."""
    onnx.save(original, path := folder / "original.onnx")
    request = CompileRequest.parse(hints)
    graph = load_graph(path, request.shape_hints, request.options)
    calls = {label: InputGenerator(graph).feeds(sizes) for label, (sizes,) in window_sizes(graph).items()}
    for feeds in calls.values():
        Runner(path, 1).run(feeds)
    return calls


def test_a_decoder_passes_its_window_in_a_padded_prompt_and_in_a_step(tmp_path):
    calls = calls_of(grouped_attention(", local_window_size = 256"), tmp_path)
    assert calls[PROMPT]["x"].shape[1] > 256 and calls[STEP]["x"].shape[1] == 1
    for feeds in calls.values():
        longest, shortest = feeds["mask"].sum(1)
        assert shortest < 256 < longest


def test_so_does_a_model_without_a_cache(tmp_path):
    graph = model(
        """g (float[B, 2, S, 8] x) => (float[B, 2, S, 8] y) {
        y = Attention <left_window_size = 300> (x, x, x) }""",
        opset=25,
    )
    assert calls_of(graph, tmp_path)[PROMPT]["x"].shape[2] > 300


@pytest.mark.parametrize(
    ("window", "hints", "labels"),
    [(-1, None, []), (4096, None, [STEP]), (256, "batch=1..2,new=1..16,past=0..64,total=1..80", [])],
)
def test_the_hints_and_the_cost_set_limits(tmp_path, window, hints, labels):
    assert list(calls_of(grouped_attention(f", local_window_size = {window}"), tmp_path, hints)) == labels
