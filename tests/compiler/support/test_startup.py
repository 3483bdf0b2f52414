"""Importing the compiler leaves CUDA alone where PyTorch is installed."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

# It notes its import, and each question that would initialise CUDA. Forks write to the same output.
FAKE_TORCH = """
from unittest.mock import MagicMock

print("torch is imported", flush=True)
__version__ = "2.11.0"
Tensor = type("Tensor", (), {"__dlpack_c_exchange_api__": None})
cuda = MagicMock(is_available=lambda: print("CUDA is initialised", flush=True))

def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)
    return type(name, (), {})
"""
COMPILE = """
from tests.support import assert_pipeline_compiles
from tests.support.graphs import cases
assert_pipeline_compiles(cases("float[3] x", "Neg (x)"), ".")
"""


@pytest.fixture
def events(tmp_path):
    (tmp_path / "torch").mkdir()
    (tmp_path / "torch" / "__init__.py").write_text(FAKE_TORCH)
    (tmp_path / "torch" / "version.py").touch()

    def run(script):
        environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[3])}
        command = [sys.executable, "-u", "-c", script]
        return subprocess.check_output(command, cwd=tmp_path, env=environment, text=True).splitlines()

    return run


def test_tvm_alone_would_initialise_cuda(events):
    assert "CUDA is initialised" in events("import tvm_ffi")


def test_a_compile_never_imports_torch_and_its_caller_still_can(events):
    assert events(f"{COMPILE}print('compiled'); import torch") == ["compiled", "torch is imported"]


def test_torch_that_came_first_is_kept_and_not_asked_for_a_gpu(events):
    script = "import sys, torch, kiln.compiler.link; print(sys.modules['torch'] is torch)"
    assert events(script) == ["torch is imported", "True"]
