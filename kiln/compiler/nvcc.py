"""Finds NVIDIA's compiler, and builds device code with it. That needs no GPU."""

import importlib.util
import os
import shutil
import subprocess
from pathlib import Path

from kiln.errors import CompileError


def find_nvcc() -> Path:
    wheels = importlib.util.find_spec("nvidia")
    folders = [
        str(path)
        for root in (wheels and wheels.submodule_search_locations) or ()
        for path in Path(root).glob("cu*/bin")
    ]
    found = shutil.which("nvcc", path=os.pathsep.join([*folders, os.environ.get("PATH", "")]))
    if found is None:
        raise CompileError(
            "CUDA targets need nvcc, and this host has none. Install Kiln with its cuda extra "
            "(pip install '.[cuda]') and g++, or put the CUDA toolkit's bin folder on PATH.",
            code="missing_toolchain",
        )
    return Path(found)


def nvcc_version() -> str | None:
    """None where there is no working nvcc."""
    try:
        return subprocess.check_output([find_nvcc(), "--version"], text=True).strip().splitlines()[-1]
    except (CompileError, OSError, subprocess.CalledProcessError):
        return None


def build_fatbin(source: Path, architecture: str, path: Path) -> None:
    """Machine code for this architecture, and PTX that the driver compiles for later ones."""
    # Without --fmad=false, a product and a sum would round once where the original rounds twice.
    flags = ["--fatbin", f"--gpu-architecture={architecture}", "--fmad=false", "-w"]
    command = [str(find_nvcc()), *flags, str(source), "-o", str(path)]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        raise CompileError(f"nvcc failed (exit {done.returncode}): {(done.stderr or done.stdout)[-2000:]}")
