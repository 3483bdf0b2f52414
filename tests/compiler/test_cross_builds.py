"""Artifacts for other processors, run under qemu-user."""

import os
import platform
import shutil
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest

from kiln.compiler.frontend.graph.runtime import open_session
from kiln.compiler.link import toolchain
from tests.compiler.lower_support import cases, normal
from tests.compiler.networks import convolutional, encoder
from tests.support import assert_equal_values, compile_artifact

FOREIGN = "x86-64-v3" if platform.machine() == "aarch64" else "aarch64"


def run_emulated(artifact, feeds, processor):
    """The outputs' bytes by name, or the error."""
    architecture = "aarch64" if artifact.report.target.startswith("aarch64") else "x86_64"
    libraries = Path("/" if architecture == platform.machine() else f"/usr/{architecture}-linux-gnu")
    if not (shutil.which(f"qemu-{architecture}") and (libraries / "lib").is_dir()):
        missing = "qemu-user, with libc6-arm64-cross or libc6-amd64-cross, is not installed"
        (pytest.fail if os.environ.get("CI") else pytest.skip)(missing)
    folder = artifact.dir.parent
    source = Path(__file__).with_name("run_partition.c")
    toolchain.zig_cc(artifact.report.target, ["-w", source, "-ldl", "-lpthread", "-o", folder / "run"])
    graph = onnx.load(artifact.dir / "model.onnx").graph
    (node,) = graph.node
    arrays = feeds | {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
    command = [
        f"qemu-{architecture}",
        "-L",
        libraries,
        "-cpu",
        processor,
        "./run",
        artifact.dir / "kernels.so",
    ]
    for number, name in enumerate(node.input):
        arrays[name].tofile(folder / f"input{number}")
        command.append(f"input{number}:{','.join(map(str, arrays[name].shape))}")
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    if done.returncode:
        return f"exit {done.returncode}: {done.stderr}"
    return {name: (folder / f"output{number}").read_bytes() for number, name in enumerate(node.output)}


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
