"""A compile claims only what its checks showed."""

import os
from pathlib import Path

import numpy as np
import pytest

from tests.support import compile_artifact, model
from tests.support.graphs import normal


def warnings(report):
    return {warning.code: warning.message for warning in report.warnings}


def test_a_partition_that_rounding_decides_is_split_until_its_pieces_compare(tmp_path):
    text = """g (float[4000] x) => (float[4000] y) <float scale = {1e9}> {
        a = Tanh (x)  b = Mul (a, scale)  c = Sin (b)  y = Abs (c) }"""
    report = compile_artifact(model(text), tmp_path).report
    assert [node.code for node in report.fallback_nodes] == ["not_comparable"]
    assert report.summary.verified == "partitions" and report.partitions[0].max_error < 1e-4
    assert report.partitions and not report.repairs


def test_a_head_that_only_gets_empty_tensors_needs_samples(tmp_path):
    text = """g (float[1, 9, 4] boxes, float[1, 1, 9] scores) => (float y)
        <int64[1] most = {5}, float[1] overlap = {0.5}, float[1] least = {50}> {
        a = Abs (scores)  kept = NonMaxSuppression (boxes, a, most, overlap, least)
        b = Cast <to = 1> (kept)  c = Tanh (b)  y = ReduceSum <keepdims = 0> (c) }"""
    report = compile_artifact(model(text), tmp_path).report
    unproved = [node.op_type for node in report.fallback_nodes if node.code == "needs_samples"]
    assert unproved == ["Cast", "Tanh", "ReduceSum"] and "only empty" in warnings(report)["needs_samples"]
    assert [node.op_type for node in report.partitions[0].nodes] == ["Abs"]

    np.savez(tmp_path / "sample.npz", boxes=normal(1, 9, 4), scores=normal(1, 1, 9) + 99)
    report = compile_artifact(model(text), tmp_path, samples=[tmp_path / "sample.npz"]).report
    assert [node.op_type for node in report.fallback_nodes] == ["NonMaxSuppression"]


def test_a_crash_while_timing_is_a_fault(tmp_path):
    def timer(side, run):
        model_file = Path(run.func.__self__._model_path)
        return os.abort() if b"Partition" in model_file.read_bytes() else 1.0

    text = "g (float[n, 3] x) => (float[n, 3] y) { a = Relu (x)  y = Tanh (a) }"
    report = compile_artifact(model(text), tmp_path, timer=timer).report
    [repair] = report.repairs
    assert repair.code == "run_failed" and "While it was timed" in repair.reason
    assert not report.partitions and not report.timings


def test_skipped_checks_are_a_warning_that_names_what_ran(tmp_path):
    text = """g (float[2, length] x) => (float[2, length] y) {
        a = Tanh (x)  count = Size (x)  b = Gather (table, count)  y = Add (a, b) }"""
    proto = model(text, initializers={"table": normal(3)})
    said = warnings(compile_artifact(proto, tmp_path, blocklist_ops="Gather").report)
    assert "Skipped checks: usual, largest, awkward." in said["checks_skipped"]
    assert "Only these ran: smallest {'length': 1}" in said["checks_skipped"]
    assert "{'length': 1}" in said["free_dimension"] and "128" not in said["free_dimension"]


@pytest.mark.parametrize(
    "body",
    [
        "y = InstanceNormalization <epsilon = 1e-9> (x, scale, scale)",
        "a = Div (x, x)  b = Add (a, x)  y = MaxPool <kernel_shape = [3, 3], pads = [1, 1, 1, 1]> (b)",
        "m = ReduceMean (x, last)  d = Sub (x, m)  y = Sign (d)",
    ],
    ids=["a constant channel", "NaN in a pool", "a tie after a sum"],
)
def test_a_hard_case_blames_no_declared_difference_and_no_rounding(tmp_path, body):
    text = f"g (float[2, 3, 37, 41] x) => (float[2, 3, 37, 41] y) <int64[1] last = {{3}}> {{ {body} }}"
    report = compile_artifact(model(text, initializers={"scale": normal(3)}), tmp_path).report
    assert not report.fallback_nodes
    assert report.summary.verified == "model" and report.summary.max_error < 1e-4 and not report.warnings
    assert [check.label for check in report.checks] == ["usual", "ties", "constant", "silence"]
