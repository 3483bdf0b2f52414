"""Finds NVIDIA's compiler, and builds device code with it. That needs no GPU."""

import importlib.util
import os
import platform
import re
import shutil
import subprocess
from pathlib import Path

from kiln.base.errors import CompileError
from kiln.target.gpu import CudaVersion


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
    return _ask("--version").strip().rpartition("\n")[2] or None


def toolkit() -> CudaVersion | None:
    """The CUDA release that nvcc belongs to."""
    release = re.search(r"release (\d+\.\d+)", _ask("--version"))
    return CudaVersion.parse(release[1]) if release else None


def architectures() -> list[int]:
    """Those that this nvcc builds for: 90 for sm_90."""
    return [int(number) for number in re.findall(r"compute_(\d+)\b", _ask("--list-gpu-arch"))]


def build_identity() -> str:
    """What decides a build's result, beside its source and target: nvcc, its settings and the host."""
    settings = sorted(item for item in os.environ.items() if item[0].startswith("NVCC_"))
    return f"{nvcc_version()} {settings} {platform.machine()}"


def _ask(flag: str) -> str:
    try:
        return subprocess.check_output([find_nvcc(), flag], text=True)
    except (CompileError, OSError, subprocess.CalledProcessError):
        return ""


def build_fatbin(source: Path, architecture: str, path: Path) -> None:
    """Machine code for this architecture, and PTX that the driver compiles for later ones, if any can."""
    virtual = architecture.replace("sm_", "compute_")
    code = architecture if architecture.endswith("a") else f"{architecture},{virtual}"
    # Without --fmad=false, a product and a sum would round once where the original rounds twice.
    flags = ["--fatbin", f"--gpu-architecture={virtual}", f"--gpu-code={code}", "--fmad=false", "-w"]
    command = [str(find_nvcc()), *flags, str(source), "-o", str(path)]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        raise CompileError(f"nvcc failed (exit {done.returncode}): {(done.stderr or done.stdout)[-2000:]}")
