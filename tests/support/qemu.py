"""Runs an artifact for another processor under qemu-user."""

import os
import platform
import shutil
import subprocess
from pathlib import Path

import onnx
import pytest

from kiln.compiler.link import toolchain
from kiln.target import Target


def run_emulated(artifact, feeds, processor):
    """The outputs' bytes by name, or the error."""
    architecture = "aarch64" if artifact.report.target.startswith("aarch64") else "x86_64"
    libraries = Path("/" if architecture == platform.machine() else f"/usr/{architecture}-linux-gnu")
    if not (shutil.which(f"qemu-{architecture}") and (libraries / "lib").is_dir()):
        missing = "qemu-user, with libc6-arm64-cross or libc6-amd64-cross, is not installed"
        (pytest.fail if os.environ.get("CI") else pytest.skip)(missing)
    folder = artifact.dir.parent
    source = Path(__file__).with_name("run_partition.c")
    toolchain.zig_cc(
        Target.named(artifact.report.target), ["-w", source, "-ldl", "-lpthread", "-o", folder / "run"]
    )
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
