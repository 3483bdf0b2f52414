"""The folder in which compiled kernels and tuning results outlive a compile."""

import hashlib
import os
import tempfile
from collections.abc import Callable
from functools import cache
from importlib.metadata import version
from pathlib import Path

_SOURCES = (
    "dims.py",
    "program/*.py",
    "fusion/*.py",
    "tir/*.py",
    "cpu/*.py",
    "cuda/*.py",
    "cuda/*.cuh",
    "nvcc.py",
    "link/toolchain.py",
    "link/roofs.c",
    "link/host/**/*.[ch]",
)


def cache_dir() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "kiln"
    return Path(os.environ.get("KILN_CACHE_DIR") or default).absolute()


@cache
def compiler_fingerprint() -> str:
    """Changes with anything that decides what a kernel or the host compiles to."""
    digest = hashlib.sha256(f"{version('apache-tvm')} {version('ziglang')}".encode())
    for path in sorted(path for pattern in _SOURCES for path in Path(__file__).parent.glob(pattern)):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


def entries_dir() -> Path:
    """Entries never change once they are there, so hosts can share them by copying."""
    return cache_dir() / "kernels" / compiler_fingerprint()


def cached_file(name: str, write: Callable[[Path], object]) -> Path:
    """The entry of this name, written first if it is missing."""
    path = entries_dir() / name
    if path.exists():
        return path
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        write(Path(folder, name))
        Path(folder, name).replace(path)
    return path
