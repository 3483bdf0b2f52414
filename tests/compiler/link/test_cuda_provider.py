"""Runs under_cuda_provider.py with onnxruntime-gpu, which cannot share an environment with onnxruntime."""

import os
import platform
import subprocess
import sys
import tempfile
from pathlib import Path

import onnxruntime
import pytest

from kiln.compiler.support.cache import cache_dir
from tests.support.devices import real_gpu

pytestmark = [pytest.mark.install, pytest.mark.gpu]


def installed_gpu_build(root):
    """NVIDIA's libraries take gigabytes, and only a real GPU needs them."""
    extras, needs = ("[cuda,cudnn]", "--constraint=constraints.txt") if real_gpu() else ("", "--no-deps")
    package = f"onnxruntime-gpu{extras}=={onnxruntime.__version__}"
    folder = cache_dir() / "test-packages" / f"{package}-{sys.implementation.cache_tag}"
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            command = [sys.executable, "-m", "uv", "--quiet", "pip", "install", "--python", sys.executable]
            subprocess.run([*command, needs, "--target", f"{scratch}/new", package], cwd=root, check=True)
            Path(scratch, "new").rename(folder)
    return folder


@pytest.mark.skipif(platform.machine() != "x86_64", reason="onnxruntime-gpu is checked on x86-64")
def test_artifacts_under_the_cuda_provider(request, tmp_path):
    root, tests = request.config.rootpath, Path(__file__).with_name("under_cuda_provider.py")
    path = os.pathsep.join(filter(None, [str(installed_gpu_build(root)), os.environ.get("PYTHONPATH")]))
    command = [sys.executable, "-m", "pytest", "-q", f"--basetemp={tmp_path}/tests", tests]
    environment = os.environ | {"PYTHONPATH": path}
    done = subprocess.run(command, cwd=root, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
