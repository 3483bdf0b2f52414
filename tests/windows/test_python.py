"""The hook and `kiln.load` in CPython for Windows, which comes from conda-forge."""

import os
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest
import uv

import kiln
from kiln.base.versions import package_version
from kiln.compiler.link import toolchain
from kiln.compiler.support.wine import windows_path
from kiln.target import Target
from tests.support import compile_artifact, model

pytestmark = [pytest.mark.slow, pytest.mark.windows]

PYTHON = "3.11"
# pydantic's core imports this from a system library that Wine 8 lacks.
RANDOM_BYTES = """
unsigned char SystemFunction036(void *bytes, unsigned long count);
__declspec(dllexport) int ProcessPrng(void *bytes, unsigned long long count) {
  return SystemFunction036(bytes, count);
}
"""
PROGRAM = """
import shutil, sys
import numpy as np, onnxruntime

how, folder, recompiled = sys.argv[1:]
if how == "hook":
    sys.path.insert(0, folder)
    import kiln_autoload
    load = lambda: onnxruntime.InferenceSession(folder + "/model.onnx")
else:
    import kiln
    load = lambda: kiln.load(folder)

earlier = load()
shutil.copytree(recompiled, folder, dirs_exist_ok=True)
for session in (earlier, load()):
    print(session.run(None, {"x": np.float32([-1, 2])})[0].tolist())
"""


@pytest.fixture(scope="module")
def python(needs_wine, tmp_path_factory):
    if not shutil.which("micromamba"):
        pytest.skip("micromamba is not installed")
    root = tmp_path_factory.mktemp("python")
    create = ["micromamba", "create", "-qy", "-r", root, "-p", root / "env", "--platform", "win-64"]
    conda = {**os.environ, "CONDA_OVERRIDE_WIN": "10"}
    subprocess.run([*create, "-c", "conda-forge", f"python={PYTHON}"], env=conda, check=True)
    install = [uv.find_uv_bin(), "pip", "install", "-q", "--target", root / "env/Lib/site-packages"]
    platform = ["--python-platform", "windows", "--python-version", PYTHON]
    packages = [f"onnxruntime=={package_version('onnxruntime')}", "filelock", "pydantic"]
    subprocess.run([*install, *platform, *packages], check=True)
    (root / "random.c").write_text(RANDOM_BYTES)
    library = ["-shared", root / "random.c", "-ladvapi32", "-o", root / "env/bcryptprimitives.dll"]
    toolchain.zig_cc(Target.named("x86-64-v2").on("windows"), library)
    return root / "env/python.exe"


@pytest.fixture(scope="module")
def artifacts(needs_wine, tmp_path_factory):
    def compiled(op, systems):
        graph = model(f"g (float[2] x) => (float[2] y) {{ y = {op}(x) }}")
        return compile_artifact(graph, tmp_path_factory.mktemp(op), os=systems, verify=False).dir

    return compiled("Neg", "windows"), compiled("Abs", "windows"), compiled("Relu", "linux")


@pytest.fixture
def run(windows, python, tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    said = tmp_path / "said.txt"
    variables = {"PYTHONPATH": windows_path(Path(kiln.__file__).parents[1]), "PYTHONDONTWRITEBYTECODE": "1"}

    def run(how, first, second):
        folder = shutil.copytree(first, tmp_path / "modèle 模型", dirs_exist_ok=True)
        # Python does not start on a file that Linux has opened for it.
        command = ["cmd", "/c", python, tmp_path / "program.py", how, folder, second, ">", said, "2>&1"]
        # numpy needs more of the C library than Wine 8 has, and this Python brings Microsoft's.
        ending = windows.wine.run(command, 300, variables, overrides="ucrtbase=n,b")
        return replace(ending, output=said.read_text(errors="replace"))

    return run


@pytest.mark.parametrize("how", ["hook", "load"])
def test_a_recompiled_artifact_loads_anew_and_copies_do_not_pile_up(windows, run, artifacts, how):
    for _ in range(3):
        ending = run(how, *artifacts[:2])
        assert ending.output.splitlines()[-2:] == ["[1.0, -2.0]", "[1.0, 2.0]"], ending.output
        assert ending.status == 0
    assert len(list(windows.wine.folder.rglob("kiln-copy-*"))) == 2, "the last process's"


@pytest.mark.parametrize("how", ["hook", "load"])
def test_an_artifact_for_linux_alone_says_so(run, artifacts, how):
    assert "has no library for this system (windows)" in run(how, artifacts[2], artifacts[2]).problem
