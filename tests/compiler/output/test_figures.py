"""The report's figures and the command's summary say what was measured, and of what."""

import itertools

import numpy as np
import onnx
import pytest

from kiln.cli.explain_command import explain
from kiln.cli.summary import summary_rows
from kiln.compiler.check.cases import sizes
from kiln.compiler.check.judge.compare import Tolerance, compare
from kiln.compiler.commands.explain import explain_model
from kiln.compiler.commands.profile import profile_artifact
from kiln.compiler.frontend.ort.error_text import without_ort_text
from kiln.compiler.measure import races
from kiln.compiler.measure.stopwatch import Stopwatch
from kiln.spec.report import Report, Timing
from kiln.spec.request import CompileRequest
from tests.support import compile_artifact, model
from tests.support.graphs import normal
from tests.support.precision_models import error_of, save_samples
from tests.support.telling_reports import branches_model, loop_model, with_candidates

ROWS = "g (float[n, m] x) => (float[n, m] y) { y = Exp (x) }"
slow = pytest.mark.slow


def rows(report, label):
    return [text for each, text in summary_rows(report) if each == label]


def warnings(report):
    return {warning.code: warning.message for warning in report.warnings}


def amend_timings(monkeypatch, **fields):
    race = Stopwatch.race
    monkeypatch.setattr(
        Stopwatch, "race", lambda *given, **more: race(*given, **more).model_copy(update=fields)
    )


def profiled(artifact):
    return profile_artifact(artifact.dir, 1, Stopwatch(lock=artifact.original.with_name("timing.lock")))


def explained(proto, tmp_path, **options):
    onnx.save(proto, tmp_path / "m.onnx")
    return explain_model(tmp_path / "m.onnx", CompileRequest.parse(None, None, {"keep": "all", **options}))


@slow
def test_a_quantised_models_checks_say_what_they_are_against(quantised):
    report = quantised.report
    errors = {
        rival: max(check.max_error for check in report.checks if check.against == rival and not check.skipped)
        for rival in ("original", "quantised")
    }
    assert errors["original"] == report.summary.max_error
    assert errors["original"] == pytest.approx(error_of(quantised, {"h0": normal(8, 64)}), rel=0.7)
    assert errors["quantised"] < errors["original"] and report.checks[0].against == "original"
    assert report.summary.precision == "int8"


@slow
def test_the_summary_gives_the_whole_models_error_where_only_partitions_are_verified(chaotic):
    summary = chaotic.report.summary
    assert summary.verified == "partitions" and summary.max_error > 0.5
    assert (summary.margin.verdict, summary.partitions_margin.verdict) == ("unproved", "pass")
    [error], [partitions] = rows(chaotic.report, "Error"), rows(chaotic.report, "Partitions")
    assert error.startswith("unproved") and f"{summary.max_error:.1e}" in error
    assert partitions.startswith("passed")


@slow
def test_an_error_in_an_output_near_zero_is_shown_against_what_was_allowed(near_zero):
    summary = near_zero.report.summary
    assert summary.max_error > 0.05 and summary.precision == "fp32"
    assert summary.margin.error < 1e-6 and summary.margin.allowed == pytest.approx(1e-5, rel=0.01)
    assert rows(near_zero.report, "Error")[0].startswith(
        f"passed: {summary.margin.error:.2g} in 'y', where 1e-05"
    )


def test_the_margin_is_that_of_the_value_nearest_its_limit_and_not_of_the_largest_error():
    expected = np.stack([np.full(32, 1000.0), np.ones(32)], 1).astype(np.float32)
    actual = expected.copy()
    actual[3, 0] += 0.01
    actual[5, 1] += 0.0005
    difference = compare(actual, expected, Tolerance(atol=0))
    assert (difference.gap, difference.limit) == pytest.approx((0.0005, 0.001), rel=0.01)
    labels = compare(np.arange(100) % 97, np.arange(100), Tolerance(precision="int8"))
    assert (labels.gap, labels.limit) == (3, 20)


@slow
def test_an_if_is_not_charged_for_its_bodies(branched):
    times = {node.op_type: node.milliseconds for node in branched.report.fallback_nodes}
    assert times["If"] is None and times["Cos"] is not None
    assert "If" not in [node.op_type for node in profiled(branched).onnxruntime_nodes]


@slow
def test_nodes_on_onnx_runtime_take_no_longer_than_a_run_of_the_original(tmp_path, monkeypatch):
    amend_timings(monkeypatch, original_ms=1e-3)
    proto = model("g (float[256, 256] x) => (float[256, 256] y) { a = Relu (x)  y = MatMul (a, a) }")
    report = compile_artifact(proto, tmp_path, blocklist_ops="MatMul").report
    assert 0 < report.fallback_nodes[0].milliseconds <= report.timings[0].original_ms


@slow
def test_a_kernel_in_a_loop_counts_for_every_trip(looped):
    outer, inner = sorted(looped.report.partitions, key=lambda partition: partition.runs)
    assert (outer.runs, inner.runs) == (1, 50)
    assert [[call.count for call in each.calls if "step" in call.nodes] for each in (outer, inner)] == [
        [],
        [50],
    ]
    assert inner.compiled_share == pytest.approx(50 * outer.compiled_share, rel=0.01)
    assert looped.report.summary.compiled_share_known
    kernels = profiled(looped).kernels
    assert sum(kernel.calls for kernel in kernels if "MatMul" in kernel.op_types) == 51


@slow
def test_so_does_one_in_a_loop_that_is_compiled_whole(tmp_path):
    artifact = compile_artifact(loop_model(), tmp_path, require_full=True)
    [partition] = artifact.report.partitions
    assert [call.count for call in partition.calls if "matmul" in call.family] == [1, 50]
    assert max(kernel.calls for kernel in profiled(artifact).kernels) >= 50


@slow
def test_sizes_that_no_check_reached_are_warned_of_and_a_sample_leaves_the_usual_ones(tmp_path, monkeypatch):
    monkeypatch.setattr(sizes, "MOST_ELEMENTS", 16 * 128)
    hints, small = "n=1..4..32,m=1..64..512", {"x": normal(2, 9)}
    report = compile_artifact(
        model(ROWS), tmp_path, hints=hints, samples=save_samples(tmp_path, small)
    ).report
    assert (report.timings[0].label, report.timings[0].dimensions) == ("usual", {"n": 4, "m": 64})
    reached = {name: max(check.dimensions[name] for check in report.checks) for name in "nm"}
    assert f"{{'n': 32, 'm': 512}}, but nothing over {reached}" in warnings(report)["sizes_not_checked"]

    samples = save_samples(tmp_path, small, {"x": normal(32, 512)}, {"x": normal(4, 64)}, small, small)
    report = compile_artifact(model(ROWS), tmp_path, hints=hints, samples=samples).report
    assert report.timings[0].label == "sample 3" and not report.warnings


@slow
def test_a_sample_sets_only_the_usual_sizes_that_no_hint_gave(tmp_path):
    samples = save_samples(tmp_path, {"x": normal(2, 9)})
    report = compile_artifact(model(ROWS), tmp_path, hints="n=1..4..8,m=1..32", samples=samples).report
    assert report.timings[0].dimensions == {"n": 4, "m": 9}


def test_a_node_in_a_body_is_blocklisted_alone_by_what_the_report_shows(tmp_path, capsys):
    nodes = [node for each in explained(branches_model(), tmp_path).partitions for node in each.nodes]
    assert len(nodes) == 5 and {node.position for node in nodes} == {None}
    for name in (node.name for node in nodes if node.op_type == "MatMul"):
        left = explained(branches_model(), tmp_path, blocklist_nodes=[name]).fallback_nodes
        assert [(node.name, node.position) for node in left] == [(name, None), ("choice", 1)]
    explain(tmp_path / "m.onnx", options='{"blocklist_ops": ["Cos"]}')
    assert "at choice/else_branch/Cos_1\n" in capsys.readouterr().out


def test_the_nodes_of_a_decided_branch_do_not_show_the_ifs_position(tmp_path):
    [partition] = explained(branches_model(), tmp_path, constants={"flag": True}).partitions
    assert {node.position for node in partition.nodes} == {None}


@slow
def test_each_node_on_onnx_runtime_has_its_own_reason(tmp_path, monkeypatch):
    def time_partitions(checker, directory, partitions, stopwatch):
        speedups = [{"a": 0.5, "c": 0.7}.get(edges.outputs[0], 2) for edges in partitions]
        return [Timing(original_ms=speedup, compiled_ms=1, speedup=speedup) for speedup in speedups]

    monkeypatch.setattr(races, "time_partitions", time_partitions)
    text = """g (float[8, 8] x) => (float[8, 8] y) {
        [first] a = Exp (x)  b = Neg (a)  [second] c = Sin (b)  d = Neg (c)  y = Tanh (d) }"""
    report = compile_artifact(model(text), tmp_path, keep="faster", blocklist_ops="Neg").report
    assert sorted(rows(report, "")) == [
        "first: Compiled, its partition ran at 0.50x ONNX Runtime's speed.",
        "second: Compiled, its partition ran at 0.70x ONNX Runtime's speed.",
    ]
    assert "0.50x" not in "".join([*rows(report, "On ORT"), warnings(report)["not_faster"]])


@slow
def test_timings_name_their_branch(branched):
    report = branched.report
    assert sorted(timing.bodies for timing in report.timings) == [
        ("choice/else_branch",),
        ("choice/then_branch",),
    ]
    lines = [*rows(report, "Speed-up"), *rows(report, "Branch")]
    assert [line.rpartition(", in ")[2] for line in lines] == [each.bodies[0] for each in report.timings]
    for partition in report.partitions:
        assert partition.runs == (partition.nodes[0].body in report.timings[0].bodies)


@slow
def test_warnings_hold_none_of_onnx_runtimes_words(tmp_path):
    text = """g (float[1, 1, n] x) => (float[1, 1, m] y) { a = Exp (x)  [window] y = Conv (a, w) }"""
    report = compile_artifact(model(text, initializers={"w": normal(1, 1, 100)}), tmp_path).report
    assert any("[ONNXRuntimeError]" in (check.skipped or "") for check in report.checks)
    assert "rejects these inputs at the Conv node 'window'. Only" in warnings(report)["checks_skipped"]


@pytest.mark.parametrize(
    ("message", "plain"),
    [
        ("no answer in 3 s", "no answer in 3 s"),
        ("Fail: [ONNXRuntimeError] : 1 : FAIL : a.cc:3 f()", "ONNX Runtime failed"),
        ("running it failed: '[ONNXRuntimeError] : 1 : FAIL'", "running it failed"),
    ],
)
def test_onnx_runtimes_words_are_cut_wherever_they_start(message, plain):
    assert without_ort_text(message) == plain


@slow
@pytest.mark.parametrize(
    ("ratios", "verdict", "words"),
    [([0.99], "slower", "(0.99x to 0.99x, slower;"), ([0.8, 0.9, 1.1], "within_noise", ", within noise;")],
)
def test_the_interval_alone_decides_what_is_slower(tmp_path, ratios, verdict, words):
    turns = itertools.cycle(ratios)

    def timer(side, run):
        return next(turns) if side == "original" else 1.0

    report = compile_artifact(model(ROWS), tmp_path, hints="n=2,m=3", timer=timer).report
    assert report.summary.speedup < 1 and report.summary.speedup_verdict == verdict
    assert ("slower" in warnings(report)) == (verdict == "slower")
    assert words in rows(report, "Speed-up")[0]


@slow
def test_a_busy_host_is_warned_of(tmp_path, monkeypatch):
    amend_timings(monkeypatch, busy_host=True)
    report = compile_artifact(model(ROWS), tmp_path, hints="n=2,m=3").report
    assert "during 1 of the 1 timings" in warnings(report)["busy_host"]


@slow
def test_the_summary_lists_each_candidate(quantised):
    report = with_candidates(quantised.report)
    fp32, int8, int4 = rows(report, "Candidate")
    assert fp32 == "fp32: 1.01x (0.96x to 1.05x, within noise), 4.20 MB. int8 is faster."
    assert int8.startswith("int8: 2.00x (2.00x to 2.00x), 1.10 MB, error") and int8.endswith(
        f"{report.summary.rank_correlation:.4f}. Chosen."
    )
    assert int4 == "int4: rank correlation 0.9100. It <b>ranks</b> badly."
    assert f"rank correlation {report.summary.rank_correlation:.4f}" in rows(report, "Accuracy")[0]


def test_an_older_report_claims_no_verdict():
    report = Report.model_validate(
        {
            "summary": {"verified": "partitions", "max_error": 3e-7, "speedup": 1.01},
            "timings": [{"original_ms": 1, "compiled_ms": 1, "speedup": 1.01}],
            "environment": {"processor": "P", "threads": 2, "onnxruntime_version": "1"},
        }
    )
    assert rows(report, "Speed-up") == ["1.01x ONNX Runtime (1 ms before, 1 ms after, on 2 threads)"]
    assert rows(report, "Error") == ["3.0e-07 of an output's peak, in the partitions only"]
