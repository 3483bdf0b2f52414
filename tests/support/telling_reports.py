"""Tiny compiles whose figures are easy to get wrong. Tests of the report and of the page share them."""

import numpy as np
import pytest

from kiln.spec.report import Candidate
from tests.support import compile_artifact, model
from tests.support.graphs import normal
from tests.support.precision_models import layers

# Both branches use the same names, and so does a node outside them that nothing reads.
BRANCHES = """g (float[2, 16] x, bool flag) => (float[2, 16] y) {
    [product] unread = Neg (x)
    [choice] y = If (flag) <
        then_branch = t () => (float[2, 16] out) { [product] p = MatMul (x, w)  out = Tanh (p) },
        else_branch = e () => (float[2, 16] out) {
            [product] p = MatMul (x, w)  q = Cos (p)  out = Sin (q) }> }"""

# Its Sin stays on ONNX Runtime, and so the Loop does.
LOOP = """g (float[64, 64] x) => (float[64, 64] y) <int64 trips = {50}, bool go = {1}> {
    [before] start = MatMul (x, w)
    [loop] y = Loop (trips, go, start) <body = l (int64 i, bool on, float[64, 64] state)
            => (bool still, float[64, 64] next) {
        still = Identity (on)  [step] p = MatMul (state, w)  next = Sin (p) }> }"""


def branches_model():
    return model(BRANCHES, initializers={"w": normal(16, 16) / 4})


def loop_model():
    return model(LOOP, initializers={"w": normal(64, 64) / 16})


@pytest.fixture(scope="session")
def branched(tmp_path_factory):
    return compile_artifact(branches_model(), tmp_path_factory.mktemp("branched"), blocklist_ops="Cos")


@pytest.fixture(scope="session")
def looped(tmp_path_factory):
    return compile_artifact(loop_model(), tmp_path_factory.mktemp("looped"), blocklist_ops="Sin")


@pytest.fixture(scope="session")
def quantised(tmp_path_factory):
    return compile_artifact(layers(), tmp_path_factory.mktemp("quantised"), hints="n=8", precision="int8")


@pytest.fixture(scope="session")
def chaotic(tmp_path_factory):
    """The last bits of the one partition decide the output."""
    text = """g (float[4000] x) => (float[4000] y) <float scale = {1e9}> {
        a = Tanh (x)  b = Mul (a, scale)  y = Sin (b) }"""
    return compile_artifact(model(text), tmp_path_factory.mktemp("chaotic"), blocklist_ops="Mul,Sin")


@pytest.fixture(scope="session")
def near_zero(tmp_path_factory):
    """As in a detector that finds nothing: ONNX Runtime's sigmoid moves in steps of 6e-8 down there."""
    text = "g (float[4000] x) => (float[4000] y) { a = Tanh (x)  b = Sub (a, far)  y = Sigmoid (b) }"
    proto = model(text, initializers={"far": np.float32(16.5)})
    return compile_artifact(proto, tmp_path_factory.mktemp("near_zero"))


def with_candidates(report):
    """An int8 report as if "auto" had chosen it."""
    summary, usual = report.summary, report.timings[0]
    even = usual.model_copy(
        update={"speedup": 1.01, "speedup_interval": (0.96, 1.05), "verdict": "within_noise"}
    )
    accuracy = summary.model_dump(include={"max_error", "cosine", "top1_agreement", "rank_correlation"})
    candidates = (
        Candidate(
            precision="fp32", code="slower", reason="int8 is faster.", timing=even, size_bytes=4_200_000
        ),
        Candidate(precision="int8", chosen=True, timing=usual, size_bytes=1_100_000, **accuracy),
        Candidate(precision="int4", code="accuracy", reason="It <b>ranks</b> badly.", rank_correlation=0.91),
    )
    return report.model_copy(update={"candidates": candidates})
