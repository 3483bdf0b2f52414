"""Faults are injected into the real compiler; the job must blame the right node and finish."""

import os
import time
from dataclasses import replace

import numpy as np
import onnx
import pytest

from kiln.base.errors import CompileError
from kiln.compiler import link
from kiln.compiler.frontend import lower
from kiln.compiler.frontend.lower import registry
from kiln.compiler.frontend.ort.sessions import open_session
from kiln.compiler.frontend.partition import model_file, verdicts
from tests.support import compile_artifact, model

pytestmark = pytest.mark.slow

CHAIN = """g (float[n, 5] x) => (float[n, 5] y) {
    a = Neg (x)  b = Exp (a)  [faulty] c = Tanh (b)  [next] d = Add (c, x)  y = Abs (d) }"""
X = np.linspace(-3, 3, 20, dtype=np.float32).reshape(4, 5)


def replace_rule(monkeypatch, op_type, function):
    rules = [replace(rule, function=function) for rule in registry._rules["", op_type]]
    monkeypatch.setitem(registry._rules, ("", op_type), rules)


def adds_one(builder, operation):
    return builder.map(lambda x: x + 1, *operation.tensors(), shape=operation.shape)


def crash_when_lowering(monkeypatch, *names):
    """Only in a build, so that the trial of each node alone passes."""
    lower_partition = lower.lower_partition

    def crashing(graph, nodes, outputs, narrow):
        if set(names) <= {node.name for node in nodes}:
            os.abort()
        return lower_partition(graph, nodes, outputs, narrow)

    monkeypatch.setattr(lower, "lower_partition", crashing)


def assert_repaired(tmp_path, code, text, name="faulty", shown_by=("faulty",)):
    artifact = compile_artifact(model(CHAIN), tmp_path, debug=True)
    [node], [repair] = artifact.report.fallback_nodes, artifact.report.repairs
    assert (node.name, node.code) == (name, code) and text in node.reason
    assert ([each.name for each in repair.nodes], repair.code) == ([name], code)
    assert len(artifact.report.partitions) == 2 and artifact.report.summary.verified == "model"
    assert "repaired" in {warning.code for warning in artifact.report.warnings}
    artifact.assert_matches({"x": X})

    folder = artifact.dir / repair.reproducer
    onnx.checker.check_model(folder / "model.onnx")
    names = {node.name for node in onnx.load(folder / "model.onnx").graph.node}
    assert set(shown_by) <= names and len(names) <= 2 * len(shown_by) - 1
    assert open_session(folder / "model.onnx").run(None, dict(np.load(folder / "inputs.npz")))
    return folder


def test_a_wrong_rule_is_found_and_its_reproducer_fails_alike(tmp_path, monkeypatch):
    replace_rule(monkeypatch, "Tanh", adds_one)
    folder = assert_repaired(tmp_path, "wrong_values", "differs from the original's")
    again = compile_artifact(onnx.load(folder / "model.onnx"), tmp_path, samples=[folder / "inputs.npz"])
    [repair] = again.report.repairs
    assert repair.code == "wrong_values" and "sample 1" in repair.reason
    assert repair.reproducer is None and not (again.dir / "debug").exists()


def test_a_reproducer_carries_its_weights_and_size_arithmetic(tmp_path, monkeypatch):
    monkeypatch.setattr(model_file, "LARGE_MODEL_BYTES", 0)
    replace_rule(monkeypatch, "Sum", lambda builder, operation: os.abort())
    text = """g (float[n, 300] x) => (float[n, 300] y) {
        a = Neg (x)  size = Shape (a)  ones = ConstantOfShape <value = float[1] {1}> (size)
        b = Abs (a)  y = Sum (b, w, ones) }"""
    weights = np.arange(300, dtype=np.float32)
    artifact = compile_artifact(model(text, initializers={"w": weights}), tmp_path, debug=True)
    folder = artifact.dir / artifact.report.repairs[0].reproducer
    feeds = dict(np.load(folder / "inputs.npz"))
    [y] = open_session(folder / "model.onnx").run(None, feeds)
    np.testing.assert_allclose(y, feeds["b"] + weights + 1, rtol=1e-6)


def test_a_kernel_that_crashes_when_it_runs_is_found(tmp_path, monkeypatch):
    def reads_far_away(builder, operation):
        [x] = operation.tensors()
        return builder.compute(operation.shape, lambda index: x[index[0] + 2**50, index[1]])

    replace_rule(monkeypatch, "Tanh", reads_far_away)
    assert_repaired(tmp_path, "run_failed", "died")


def test_a_crashing_rule_is_found(tmp_path, monkeypatch):
    replace_rule(monkeypatch, "Tanh", lambda builder, operation: os.abort())
    assert_repaired(tmp_path, "build_failed", "died")


def test_a_hanging_rule_is_found(tmp_path, monkeypatch):
    monkeypatch.setattr(verdicts, "TRIAL_SECONDS", 2)
    replace_rule(monkeypatch, "Tanh", lambda builder, operation: time.sleep(60))
    assert_repaired(tmp_path, "build_failed", "no answer")


def test_a_crashing_build_is_found(tmp_path, monkeypatch):
    crash_when_lowering(monkeypatch, "faulty")
    assert_repaired(tmp_path, "build_failed", "died")


def test_a_fault_that_needs_two_nodes_separates_them(tmp_path, monkeypatch):
    crash_when_lowering(monkeypatch, "faulty", "next")
    assert_repaired(tmp_path, "build_failed", "with its neighbours", name="next", shown_by=("faulty", "next"))


def test_a_build_that_fails_only_once_blames_no_node(tmp_path, monkeypatch):
    build_library, failed = link.build_library, tmp_path / "failed"

    def fail_once(programs, settings, path, guard):
        if not failed.exists():
            failed.touch()
            raise RuntimeError("a cached kernel went missing before it was linked")
        return build_library(programs, settings, path, guard)

    monkeypatch.setattr(link, "build_library", fail_once)
    report = compile_artifact(model(CHAIN), tmp_path).report
    assert failed.exists()
    assert (len(report.partitions), len(report.fallback_nodes)) == (1, 0)


def test_a_broken_toolchain_blames_no_node(tmp_path, monkeypatch):
    def broken(programs, settings, path, guard):
        raise RuntimeError("the linker is missing")

    monkeypatch.setattr(link, "build_library", broken)
    with pytest.raises(CompileError, match=r"toolchain.*the linker is missing"):
        compile_artifact(model(CHAIN), tmp_path)


# Two correct Tanh kernels differ in their last bits, and Floor turns a few of those into whole steps.
STEPS = """g (float[1000, 1000] x) => (float[1000, 1000] y) <float scale = {200}> {
    a = Tanh (x)  b = Mul (a, scale)  y = Floor (b) }"""


def test_amplified_rounding_blames_no_correct_kernel(tmp_path):
    report = compile_artifact(model(STEPS), tmp_path).report
    assert not report.fallback_nodes and report.summary.verified == "model"
    assert "amplifies_rounding" in {warning.code for warning in report.warnings}


def test_the_allowance_for_rounding_does_not_hide_a_wrong_rule(tmp_path, monkeypatch):
    replace_rule(monkeypatch, "Floor", adds_one)
    report = compile_artifact(model(STEPS), tmp_path).report
    assert [node.op_type for node in report.fallback_nodes] == ["Floor"]


def test_where_rounding_decides_the_output_only_partitions_are_compared(tmp_path):
    text = """g (float[4000] x) => (float[4000] y) <float scale = {1e9}> {
        a = Tanh (x)  b = Mul (a, scale)  y = Sin (b) }"""
    report = compile_artifact(model(text), tmp_path, blocklist_ops="Mul,Sin").report
    assert report.summary.verified == "partitions" and report.partitions[0].max_error < 1e-5
    assert len(report.partitions) == 1 and not report.repairs


def test_a_model_that_fails_though_each_partition_passes_gives_back_the_worse(tmp_path, monkeypatch):
    def slightly_off(builder, operation):
        return builder.map(lambda x: x * -1.0005, *operation.tensors(), shape=operation.shape)

    replace_rule(monkeypatch, "Neg", slightly_off)
    text = """g (float[4, 5] x) => (float[4, 5] y) <float gain = {10}> {
        [faulty] a = Neg (x)  b = Sum (a, x)  c = Mul (b, gain)  y = Add (c, x) }"""
    artifact = compile_artifact(model(text), tmp_path, blocklist_ops="Sum", debug=True)
    [repair] = artifact.report.repairs
    assert [node.name for node in repair.nodes] == ["faulty"] and "In the whole model" in repair.reason
    assert len(onnx.load(artifact.dir / repair.reproducer / "model.onnx").graph.node) == 4
    assert len(artifact.report.partitions) == 1 and artifact.report.summary.verified == "model"
    artifact.assert_matches({"x": X})
