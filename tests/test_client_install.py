"""onnx-kiln-client in fresh environments. These need the package index; `make test-install` runs them."""

import json
import os
import platform
import re
import shutil
import subprocess
import sys
import tomllib

import numpy as np
import pytest

from tests.support.environments import ROOT, environment, find_python, install, uv
from tests.support.service import HINTS, PIXELS, WEIGHTS, assert_compiled_and_right, save_model

pytestmark = pytest.mark.install

VERSION = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
MOST_BYTES = 60e6

PROVIDERS = "import onnxruntime; print(onnxruntime.get_available_providers())"
IMPORT_ALL = """if True:
    import importlib, pkgutil, kiln
    for module in pkgutil.walk_packages(kiln.__path__, "kiln."):
        if module.name != "kiln.__main__":
            importlib.import_module(module.name)
"""
COMPILE_AND_RUN = """if True:
    import sys, kiln, numpy, onnxruntime
    with kiln.Client(sys.argv[1]) as client:
        client.compile("original", "pixels: [1..8, 16]", keep="all").download("folder")
    loaded = kiln.load("out")
    kiln.autoload()
    hooked = onnxruntime.InferenceSession("folder/dense.onnx", providers=["CPUExecutionProvider"])
    feed = {"pixels": numpy.load("pixels.npy")}
    numpy.save("scores.npy", [session.run(None, feed)[0] for session in (loaded, hooked)])
"""
CALL = """if True:
    import sys, kiln
    from kiln import *
    assert not isinstance(sys, LocalJob)
    try:
        getattr(kiln, sys.argv[1])(*sys.argv[2:])
    except KilnError as error:
        print(error.message)
"""


@pytest.fixture
def run(tmp_path):
    """Runs a command away from the checkout, and returns its standard output."""
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}

    def run(*command, status=0):
        done = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True)
        assert done.returncode == status, done.stdout + done.stderr
        return done.stdout

    return run


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    uv("build", "client", "--out-dir", folder)  # By way of the source distribution.
    return next(folder.glob("*.whl"))


def from_wheel(request, run, folder):
    """Beside the pinned ONNX Runtime. Returns the folder of commands, and what installs Kiln there."""
    pin = re.search(r"^onnxruntime(==.*)", (ROOT / "constraints.txt").read_text(), re.MULTILINE)[1]
    commands = environment(folder, ["--compile-bytecode", f"onnxruntime-gpu{pin}"])
    return commands, lambda: install(commands, "--compile-bytecode", request.getfixturevalue("wheel"))


def from_git_on_python_310(request, run, folder):
    """By pip itself, and without the pins, which are for 3.11."""
    uv("venv", "--python", find_python("3.10", folder.with_name("python")), folder)
    python = folder / "bin/python"
    assert run(python, "--version").startswith("Python 3.10.")
    uv("pip", "install", "--python", python, "onnxruntime-gpu")
    address = f"git+{ROOT.as_uri()}#subdirectory=client"
    return python.parent, lambda: run(sys.executable, "-m", "pip", "--python", python, "install", address)


def sizes_in(folder):
    return {path: path.stat().st_size for path in folder.rglob("*") if path.is_file()}


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the GPU install is checked on x86-64")
@pytest.mark.parametrize("source", [from_wheel, from_git_on_python_310])
def test_it_leaves_onnxruntime_gpu_alone_and_compiles_on_a_server(source, request, run, service, tmp_path):
    commands, add_kiln = source(request, run, tmp_path / "venv")
    python, kiln, server = commands / "python", commands / "kiln", str(service.base_url)
    providers, before = run(python, "-c", PROVIDERS), sizes_in(commands.parent)
    add_kiln()
    after = sizes_in(commands.parent)
    added = sum(after.values()) - sum(before.values())
    print(f"Kiln adds {added / 1e6:.1f} MB.")
    assert added < MOST_BYTES
    assert before.items() <= after.items()
    assert "CUDAExecutionProvider" in providers
    assert run(python, "-c", PROVIDERS) == providers

    run(python, "-c", IMPORT_ALL)
    assert run(kiln, "--version") == f"kiln {VERSION}\n"
    model = save_model(tmp_path / "original", "weights/dense.bin")
    run(kiln, "compile", model, "--shapes", HINTS, "--keep", "all", "--server", server)
    assert_compiled_and_right(tmp_path / "out")
    assert " succeeded " in run(kiln, "jobs", "list", "--state", "succeeded", "--server", server)
    np.save(tmp_path / "pixels.npy", PIXELS)
    run(python, "-c", COMPILE_AND_RUN, server)
    expected = np.maximum(PIXELS @ WEIGHTS, 0)
    np.testing.assert_allclose(np.load(tmp_path / "scores.npy"), [expected] * 2, rtol=1e-5, atol=1e-5)


def test_it_says_what_it_lacks_until_the_whole_is_installed(run, model, tmp_path):
    commands = environment(tmp_path / "venv", ["./client"])
    python, kiln = commands / "python", commands / "kiln"
    for arguments in (["compile", "hf://a/b"], ["explain", model], ["verify", "."], ["compare", "a", "b"]):
        error = json.loads(run(kiln, *arguments, "--json", status=2))["error"]
        assert "run `pip install .`" in error["message"]
    for arguments in (["profile", "."], ["serve"], ["api"], ["worker"], ["adopt"]):
        run(kiln, *arguments, status=2)
    assert "run `pip install .`" in run(python, "-c", CALL, "compile", model)
    for arguments in (["load", "out"], ["autoload"]):
        assert "pip install onnxruntime" in run(python, "-c", CALL, *arguments)

    earlier = shutil.copytree(ROOT / "client", tmp_path / "earlier/client")
    shutil.copytree(ROOT / "kiln", earlier.parent / "kiln", ignore=shutil.ignore_patterns("__pycache__"))
    (earlier.parent / "kiln/base/__init__.py").write_text('"""As an earlier release had it."""')
    (earlier.parent / "pyproject.toml").write_text('version = "0.0.1"')
    install(commands, earlier)
    install(commands, ".")
    assert run(kiln, "--version") == f"kiln {VERSION}\n"
    assert len(json.loads(run(kiln, "explain", model, "--json"))["partitions"]) == 1
    install(commands, "--reinstall-package", "onnx-kiln-client", earlier)
    assert "has replaced a part of" in run(kiln, "explain", model, "--json", status=2)
