"""Faults are injected into the real compiler; the job must blame the right node and finish."""

import os
import time
from dataclasses import replace

import numpy as np
import pytest

from kiln.compiler import link, lower
from kiln.compiler.lower import registry
from kiln.compiler.partition import verdicts
from kiln.errors import CompileError
from tests.support import compile_artifact, model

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
    lower_nodes = lower.lower_nodes

    def crashing(graph, nodes, outputs):
        if set(names) <= {node.name for node in nodes}:
            os.abort()
        return lower_nodes(graph, nodes, outputs)

    monkeypatch.setattr(lower, "lower_nodes", crashing)


def assert_repaired(tmp_path, code, text, name="faulty"):
    artifact = compile_artifact(model(CHAIN), tmp_path)
    [node] = artifact.report.fallback_nodes
    assert (node.name, node.code) == (name, code) and text in node.reason
    assert len(artifact.report.partitions) == 2 and artifact.report.summary.verified == "model"
    assert "repaired" in {warning.code for warning in artifact.report.warnings}
    artifact.assert_matches({"x": X})


def test_a_wrong_rule_is_found(tmp_path, monkeypatch):
    replace_rule(monkeypatch, "Tanh", adds_one)
    assert_repaired(tmp_path, "wrong_values", "differs from the original's")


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
    assert_repaired(tmp_path, "build_failed", "with its neighbours", name="next")


def test_a_broken_toolchain_blames_no_node(tmp_path, monkeypatch):
    def broken(programs, settings, path):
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
