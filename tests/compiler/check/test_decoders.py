"""Decoders are checked on calls that could occur, with no hint or sample."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import onnx
import pytest

from kiln.cli.summary import summary_rows
from kiln.compiler.check import Checker, Tolerance, run_reference
from kiln.compiler.check.cases.inputs import InPlace
from kiln.compiler.check.original.runner import Runner
from kiln.compiler.frontend.load import load_graph
from kiln.spec.request import CompileRequest
from tests.support import compile_artifact, model
from tests.support.decoders import grouped_attention, quantised_decoder

STEPS = ["padded prompt", "step 1", "step 2", "step 3"]
IN_PLACE = [f"{label} in place" for label in STEPS]
ROWS = "float[batch, 2, new, 8] q, float[batch, 2, new, 8] k, float[batch, 2, new, 8] v"
CACHES = "float[batch, 2, past, 8] past_key, float[batch, 2, past, 8] past_value"
RESULTS = "float[?, ?, ?, ?] y, float[?, ?, ?, ?] key, float[?, ?, ?, ?] value"
SPELLINGS = {
    "grouped": grouped_attention(rotated=16),
    "lengths_as_inputs": model(
        f"""g (float[batch, new, 48] x, {CACHES}, int32[batch] a, int32[1] b)
        => (float[?, ?, ?] y, float[?, ?, ?, ?] key, float[?, ?, ?, ?] value) {{
        y, key, value = com.microsoft.GroupQueryAttention <num_heads = 2, kv_num_heads = 2>
            (x, , , past_key, past_value, a, b) }}"""
    ),
    "scattered": model(
        f"""g ({ROWS}, {CACHES}, int64[batch] a, int64[batch] b) => ({RESULTS}) {{
        key = TensorScatter (past_key, k, a) value = TensorScatter (past_value, v, a)
        y = Attention (q, key, value, , , , b) }}""",
        opset=24,
    ),
    "with_a_past": model(
        f"""g ({ROWS}, {CACHES}, bool[batch, 1, new, total] mask) => ({RESULTS}) {{
        y, key, value = Attention (q, k, v, mask, past_key, past_value) }}""",
        opset=23,
    ),
}


def checker_of(original, folder, hints=None):
    onnx.save(original, path := folder / "original.onnx")
    request = CompileRequest.parse(hints)
    graph = load_graph(path, request.shape_hints, request.options)
    return Checker(graph, run_reference(graph, path, folder / "loaded", request.options, (), 1), Tolerance())


@pytest.mark.parametrize("name", SPELLINGS)
def test_the_original_takes_every_call_and_each_step_gets_the_cache_before_it(tmp_path, name):
    reference = checker_of(SPELLINGS[name], tmp_path).reference
    assert reference.skipped.keys() <= {"empty"}
    answers = {answer.case.label: answer for answer in reference.answers}
    assert "decode" in answers
    for labels in (STEPS,) if name == "with_a_past" else (STEPS, IN_PLACE):
        for before, after in pairwise(labels):
            np.testing.assert_array_equal(
                answers[after].case.feeds["past_key"], answers[before].outputs["key"]
            )
            assert not np.array_equal(answers[after].outputs["key"], answers[before].outputs["key"])
            assert isinstance(answers[after].case.feeds, InPlace) == (labels is IN_PLACE)


@pytest.mark.parametrize("hints", ["batch=1,new=1,past=1..40", "batch=1..4,new=1..16,past=64,total=1..64"])
def test_the_calls_stay_within_the_hints(tmp_path, hints):
    reference = checker_of(grouped_attention(), tmp_path, hints).reference
    assert not reference.skipped and "step 3 in place" in [each.case.label for each in reference.answers]


def test_a_decoder_compiles_whole_and_reports_both_phases(tmp_path):
    artifact = compile_artifact(quantised_decoder(layers=1), tmp_path, keep="faster")
    report = artifact.report
    assert (len(report.partitions), report.fallback_nodes, report.summary.verified) == (1, (), "model")
    assert {*STEPS, *IN_PLACE} <= {check.label for check in report.checks if not check.skipped}
    assert [(each.phase, each.tokens) for each in report.throughput] == [("prefill", 128), ("decode", 1)]
    prefill, timing = report.throughput[0], report.timings[0]
    assert prefill.compiled_tokens_per_second == pytest.approx(128_000 / timing.compiled_ms)
    assert {"Prefill", "Decode"} <= dict(summary_rows(report)).keys()
    calls = report.partitions[0].calls
    assert {call.idle for call in calls} == {False, True}
    assert all((call.milliseconds is None) == call.idle for call in calls)


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    return checker_of(quantised_decoder(layers=4), tmp_path_factory.mktemp("deep"))


def outcome_of(checker, folder, stand_in):
    onnx.save(stand_in, folder / "stand_in.onnx")
    return checker.outputs_of(lambda: Runner(folder / "stand_in.onnx", 1).run)


def changed(name, change, **settings):
    result = quantised_decoder(layers=4, **settings)
    tensor = next(each for each in result.graph.initializer if each.name == name)
    tensor.CopyFrom(onnx.numpy_helper.from_array(change(onnx.numpy_helper.to_array(tensor)), name))
    return result


@pytest.mark.parametrize("opset", [20, 22, 23])  # The noise is drawn in another way in each.
def test_flipped_activation_codes_are_excused(tmp_path, opset):
    deep = checker_of(quantised_decoder(layers=4, opset=opset), tmp_path)
    jitter = (1 + 2e-5 * np.random.default_rng(0).standard_normal(64)).astype(np.float32)
    stand_in = changed("gain", lambda gain: gain * jitter, opset=opset)
    assert outcome_of(replace(deep, allows_noise=False), tmp_path, stand_in).fault
    outcome = outcome_of(deep, tmp_path, stand_in)
    assert (outcome.fault, outcome.amplifies, outcome.comparable) == (None, True, True)


def without_last_block(scales):
    return np.concatenate([scales[:, :-1], 0 * scales[:, -1:]], axis=1)


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("qkv0_scales", lambda scales: scales * np.float32(1.03)),
        ("down3_scales", without_last_block),
        ("head_scales", lambda scales: scales * np.float32(1.2)),
        ("sin", lambda table: np.roll(table, 1, axis=0)),
    ],
)
def test_that_allowance_lets_no_broken_kernel_pass(deep, tmp_path, name, change):
    outcome = outcome_of(deep, tmp_path, changed(name, change))
    assert outcome.comparable and "differs" in str(outcome.fault)


def test_a_fault_that_needs_one_buffer_for_past_and_present_is_caught(tmp_path):
    checker = checker_of(grouped_attention(), tmp_path)

    def copies_first():
        runner = Runner(tmp_path / "original.onnx", 1)
        return lambda feeds: runner.run(dict(feeds))  # which clears the unused slots

    assert "in place" in str(checker.outputs_of(copies_first).fault)


def test_a_mask_whose_length_is_named_as_a_sum_gets_that_length(tmp_path):
    """As in Optimum's exports, the mask is only indexed, so no broadcast says how long it is."""
    decoder = model(
        """g (float[batch, 2, new, 8] k, float[batch, 2, past, 8] past_key, float[batch, total] mask)
        => (float[?, ?, ?, ?] key, float[?, ?] seen) <int64 zero = {0}, int64 one = {1}, int64 two = {2}> {
        key = Concat <axis = 2> (past_key, k)  shape = Shape (key)  length = Gather (shape, two)
        places = Range (zero, length, one)  seen = Gather <axis = 1> (mask, places) }"""
    )
    decoder.graph.input[2].type.tensor_type.shape.dim[1].dim_param = "past + new"
    answers = checker_of(decoder, tmp_path).reference.answers
    sizes = {each.case.label: each.case.dimensions for each in answers}
    assert {"usual", "smallest", "prefill", "decode"} <= sizes.keys()
    assert all(each["past + new"] == each["past"] + each["new"] for each in sizes.values())
