"""One library for several levels of a processor."""

import platform

import numpy as np
import pytest

from kiln.artifact import read_manifest
from kiln.compiler import link
from kiln.compiler.commands.profile import profile_artifact
from kiln.compiler.commands.verify import verify_artifact
from kiln.compiler.frontend.ort.sessions import open_session
from kiln.compiler.link.plan import make_plan
from kiln.compiler.measure.stopwatch import Stopwatch
from kiln.target import Target, can_run
from tests.support import assert_equal_values, compile_artifact
from tests.support.graphs import cases, normal
from tests.support.qemu import run_emulated

LOW, HIGH = ("aarch64", "aarch64-dotprod") if platform.machine() == "aarch64" else ("x86-64-v2", "x86-64-v3")
FEEDS = {"x": normal(5, 96)}
on_x86 = pytest.mark.skipif(
    not can_run(Target.named("x86-64-v3")), reason="it tells the levels apart by their FMA"
)


def product():
    return cases("float[N, 96] x", "MatMul (x, w)", w=normal(96, 80))


def test_every_level_that_runs_here_is_checked_and_the_best_is_timed(tmp_path):
    artifact = compile_artifact(product(), tmp_path, target=f"{HIGH}, {LOW}")
    report, requires = artifact.report, read_manifest(artifact.dir).requires
    assert not report.fallback_nodes
    assert [(each.target, each.verified) for each in report.levels] == [(LOW, True), (HIGH, True)]
    assert (report.target, requires.target, requires.levels) == (HIGH, LOW, (LOW, HIGH))
    stopwatch = Stopwatch(lock=tmp_path / "lock")
    assert verify_artifact(artifact.dir, stopwatch=stopwatch).levels == (LOW, HIGH)
    assert profile_artifact(artifact.dir, 1, stopwatch).kernels


def test_a_fault_at_a_lower_level_alone_is_found(tmp_path, monkeypatch):
    seen = []

    def broken(program, schedule, layout, tuning):
        weights, offsets = layout
        if len(seen) % 2 == 0:  # The lower level's plan is made first.
            offsets = dict.fromkeys(offsets, 0)
        seen.append(program)
        return make_plan(program, schedule, (weights, offsets), tuning)

    monkeypatch.setattr(link, "make_plan", broken)
    artifact = compile_artifact(product(), tmp_path, target=[LOW, HIGH])
    assert [repair.code for repair in artifact.report.repairs] == ["wrong_values"]
    artifact.assert_matches(FEEDS)


def test_a_level_that_this_host_lacks_is_built_and_said_to_be_unverified(tmp_path, monkeypatch):
    monkeypatch.setattr("kiln.target.host.runnable_levels", lambda: (Target.named(LOW),))
    report = compile_artifact(product(), tmp_path, target=[LOW, HIGH]).report
    assert [(each.target, each.verified) for each in report.levels] == [(LOW, True), (HIGH, False)]
    assert report.target == LOW
    assert HIGH in next(each.message for each in report.warnings if each.code == "level_not_verified")


@on_x86
@pytest.mark.kernels
def test_each_processor_gets_its_own_level(tmp_path, monkeypatch):
    artifact = compile_artifact(product(), tmp_path, target=[LOW, HIGH, "x86-64-v4"])
    results = {}
    for level, processor in ((LOW, "Nehalem"), (HIGH, "Haswell")):
        monkeypatch.setenv("KILN_CPU_LEVEL", level)
        (native,) = artifact.run(FEEDS)
        monkeypatch.delenv("KILN_CPU_LEVEL")
        (results[level],) = run_emulated(artifact, FEEDS, processor).values()
        assert results[level] == native.tobytes()
    assert results[LOW] != results[HIGH]


@pytest.mark.kernels
@pytest.mark.parametrize("processor", ["cortex-a53", "max"])
def test_arm_levels_share_a_library(tmp_path, processor):
    weights = np.random.default_rng(0).integers(-128, 128, (64, 48), np.int8)
    graph = cases("uint8[N, 64] x", "MatMulInteger (x, w)", w=weights)
    artifact = compile_artifact(graph, tmp_path, target="aarch64,aarch64-dotprod", verify=False)
    feeds = {"x": np.random.default_rng(1).integers(0, 256, (5, 64), np.uint8)}
    (expected,) = open_session(artifact.original, exact=True).run(None, feeds)
    (found,) = run_emulated(artifact, feeds, processor).values()
    assert_equal_values(np.frombuffer(found, np.int32)[: expected.size].reshape(expected.shape), expected)


@pytest.mark.skipif(not can_run(Target.named("x86-64-v3-vnni")), reason="qemu has no AVX-VNNI either")
def test_avx_vnni_sums_any_bytes_exactly(tmp_path):
    weights = np.random.default_rng(0).integers(-128, 128, (64, 48), np.int8)
    artifact = compile_artifact(
        cases("uint8[N, 64] x", "MatMulInteger (x, w)", w=weights), tmp_path, target="x86-64-v3-vnni"
    )
    assert not artifact.report.fallback_nodes
    x = np.full((7, 64), 255, np.uint8)
    np.testing.assert_array_equal(artifact.run({"x": x})[0], x.astype(np.int32) @ weights)
