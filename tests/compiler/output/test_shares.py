"""The shares that a report gives, and the root causes of what stays on ONNX Runtime."""

import numpy as np
import onnx
import pytest

from kiln.cli.causes import by_cause
from kiln.cli.explain_command import explain
from kiln.cli.summary import share_compiled
from kiln.compiler.commands.explain import explain_model
from kiln.compiler.measure import node_times
from kiln.spec.report import Report
from kiln.spec.request import CompileRequest
from tests.support import compile_artifact, model
from tests.support.graphs import normal


def explained(tmp_path, proto, sample=None, **options):
    onnx.save(proto, tmp_path / "m.onnx")
    if sample:
        np.savez(tmp_path / "sample.npz", **sample)
    request = CompileRequest.parse(None, None, {"keep": "all", **options})
    return explain_model(tmp_path / "m.onnx", request, [tmp_path / "sample.npz"] if sample else [])


def test_the_time_share_and_each_nodes_time_come_from_the_original(tmp_path):
    text = "g (float[256, 256] x) => (float[256, 256] y) { a = Relu (x)  y = MatMul (a, a) }"
    report = compile_artifact(model(text), tmp_path, blocklist_ops=["MatMul"]).report
    [node] = report.fallback_nodes
    assert node.milliseconds > 0 and node.share == pytest.approx(256 / 257)
    assert 0 < report.summary.time_share < 1 and report.summary.compiled_share_known
    assert "of ONNX Runtime's time" in share_compiled(report)


def test_sizes_that_depend_on_data_count_as_they_are_or_not_at_all(tmp_path):
    text = """g (float[1000] x) => (float[1, n] y, float[1000] z) {
        found = NonZero (x)  c = Cast <to = 1> (found)  y = Sin (c)  z = Exp (x) }"""
    guessed = explained(tmp_path, model(text), blocklist_ops=["Sin"])
    assert not guessed.summary.compiled_share_known and "an unknown share" in share_compiled(guessed)
    sample = {"x": (np.arange(1000) < 500).astype(np.float32)}
    summary = explained(tmp_path, model(text), sample, blocklist_ops=["Sin"]).summary
    assert summary.compiled_share_known and summary.compiled_share == pytest.approx(1500 / 3000)


def test_a_tree_ensembles_work_is_unknown(tmp_path):
    text = """g (float[4, 2] x) => (float[4, 1] y) { a = Relu (x)
        y = ai.onnx.ml.TreeEnsembleRegressor <n_targets = 1, nodes_treeids = [0], nodes_nodeids = [0],
            nodes_featureids = [0], nodes_modes = ["LEAF"], nodes_values = [0.0], nodes_truenodeids = [0],
            nodes_falsenodeids = [0], target_treeids = [0], target_nodeids = [0], target_ids = [0],
            target_weights = [1.0]> (a) }"""
    proto = model(text)
    del proto.opset_import[:]
    proto.opset_import.extend([onnx.helper.make_opsetid("", 17), onnx.helper.make_opsetid("ai.onnx.ml", 3)])
    summary = explained(tmp_path, proto, {"x": normal(4, 2)}, blocklist_ops=["TreeEnsembleRegressor"]).summary
    assert not summary.compiled_share_known and summary.compiled_share <= summary.time_share


def test_time_in_a_body_goes_to_its_own_nodes_and_fused_names_find_theirs():
    spans = [
        ("branch", 0, 100),
        ("inner", 10, 30),
        ("stranger", 50, 20),
        ("out_nchwc", 100, 7),
        ("?", 110, 5),
    ]
    events = [{"name": f"{name}_kernel_time", "ts": ts, "dur": dur} for name, ts, dur in spans]
    seconds = node_times._by_owner(events, {"branch": "branch", "inner": "inner", "out": "conv"})
    assert seconds == pytest.approx({"branch": 70e-6, "inner": 30e-6, "conv": 7e-6, None: 5e-6})


def test_stranded_nodes_are_grouped_under_their_cause_and_the_largest_comes_first(tmp_path):
    text = """g (float[4] x, float[64, 8, 8] m) => (float[4] y, int64[3, n] d, float[4] z) {
        y = Relu (x)  z = Exp (x)  same = Identity (m)  d = NonZero (same) }"""
    causes = by_cause(explained(tmp_path, model(text), keep="faster", blocklist_ops=["Relu"]).fallback_nodes)
    found = [[[node.op_type for node in part] for part in (each.roots, each.stranded)] for each in causes]
    assert found == [[["NonZero"], ["Identity"]], [["Relu"], []]]


def test_explain_fits_a_screen_unless_asked_for_all(tmp_path, capsys):
    steps = "  ".join(f"a{n} = Exp (v{n})  v{n + 1} = Neg (a{n})" for n in range(30))
    onnx.save(model(f"g (float[4] v0) => (float[4] v30) {{ {steps} }}"), tmp_path / "m.onnx")
    lengths = []
    for whole in (False, True):
        explain(tmp_path / "m.onnx", whole=whole, options='{"blocklist_ops": ["Neg"]}')
        lengths.append(len(capsys.readouterr().out.splitlines()))
    assert lengths[0] <= 24 and lengths[1] > 60


def test_an_older_report_reads_as_it_did():
    nodes = [{"name": "a", "op_type": "Det", "reason": "No rule."}]
    report = Report.model_validate({"summary": {"compiled_share": 0.5}, "fallback_nodes": nodes})
    assert share_compiled(report) == "50.0% of the arithmetic, in 0 partitions"
    assert by_cause(report.fallback_nodes)[0].roots == list(report.fallback_nodes)
