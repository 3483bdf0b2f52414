"""`keep: "faster"` for single partitions, and on a noisy host."""

import itertools

import numpy as np
import pytest

from kiln.compiler.check import Case
from kiln.compiler.measure import races
from kiln.compiler.measure.stopwatch import Stopwatch
from kiln.spec.report import Timing
from tests.support import compile_artifact, model
from tests.support.graphs import normal

TWO_PARTITIONS = "g (float[8, 8] x) => (float[8, 8] y) { a = Exp (x)  b = Neg (a)  y = Sin (b) }"


@pytest.mark.parametrize(("losses", "kept"), [(1, ["Exp", "Sin"]), (2, ["Exp"])])
def test_a_partition_goes_back_only_if_it_loses_twice(tmp_path, monkeypatch, losses, kept):
    turns = itertools.count()

    def time_partitions(reference, directory, partitions, stopwatch):
        speedups = [0.5 if edges.outputs == ("y",) and next(turns) < losses else 2 for edges in partitions]
        return [Timing(original_ms=speedup, compiled_ms=1, speedup=speedup) for speedup in speedups]

    monkeypatch.setattr(races, "time_partitions", time_partitions)
    artifact = compile_artifact(model(TWO_PARTITIONS), tmp_path, keep="faster", blocklist_ops=["Neg"])
    report = artifact.report
    assert [node.op_type for partition in report.partitions for node in partition.nodes] == kept
    too_slow = {node.op_type for node in report.fallback_nodes if node.code == "not_faster"}
    assert too_slow == {"Sin"} - set(kept)
    artifact.assert_matches({"x": normal(8, 8)})


@pytest.mark.parametrize("speedup", [0.85, 1.25])
def test_the_verdict_survives_drift_and_bursts(speedup):
    rng = np.random.default_rng(0)
    ticks = itertools.count()

    def noisy(side, run):
        drift, burst = 2 + np.sin(next(ticks) / 20), rng.choice([1, 3], p=[0.8, 0.2])
        return 0.1 * drift * burst * (speedup if side == "original" else 1)

    verdicts = [
        Stopwatch(noisy).race(lambda: None, lambda: None, Case("usual", {}, {}), 3.0).speedup >= 1.03
        for _ in range(100)
    ]
    assert verdicts.count(speedup > 1) >= 98
