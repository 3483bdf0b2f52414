"""Artifacts for other processors, run under qemu-user."""

import platform

import numpy as np
import pytest

from kiln.compiler.frontend.ort.sessions import open_session
from tests.support import assert_equal_values, compile_artifact
from tests.support.graphs import cases, normal
from tests.support.networks import convolutional, encoder
from tests.support.qemu import run_emulated

pytestmark = pytest.mark.kernels

FOREIGN = "x86-64-v3" if platform.machine() == "aarch64" else "aarch64"


def winograd():
    graph = cases("float[1, 32, 13, 14] x", "Conv <pads = [1, 1, 1, 1]> (x, w)", w=normal(33, 32, 3, 3))
    return graph, [{"x": normal(1, 32, 13, 14)}], None


@pytest.mark.parametrize(
    ("network", "target", "processor"),
    [
        (encoder, FOREIGN, "max" if FOREIGN != "aarch64" else "cortex-a53"),
        (convolutional, FOREIGN, "max"),
        (winograd, FOREIGN, "max"),
        (convolutional, "x86-64-v2", "Nehalem"),
    ],
)
def test_cross_built_kernels_give_orts_values(tmp_path, network, target, processor):
    graph, feeds, hints = network()
    artifact = compile_artifact(graph, tmp_path, hints=hints, target=target, verify=False, require_full=True)
    for given in feeds:
        results = run_emulated(artifact, given, processor)
        assert isinstance(results, dict), results
        for name, expected in zip(
            results, open_session(artifact.original).run(list(results), given), strict=True
        ):
            assert_equal_values(
                np.frombuffer(results[name], expected.dtype).reshape(expected.shape), expected
            )


@pytest.mark.parametrize(("target", "processor"), [("x86-64-v3", "Nehalem"), ("x86-64-v4", "Haswell")])
def test_a_too_new_artifact_is_an_error_and_no_illegal_instruction(tmp_path, target, processor):
    artifact = compile_artifact(cases("float[40] x", "Exp (x)"), tmp_path, target=target, verify=False)
    error = run_emulated(artifact, {"x": normal(40)}, processor)
    assert error.startswith("exit 1:")
    assert f"needs an {target}" in error
