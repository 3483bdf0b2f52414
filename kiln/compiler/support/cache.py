"""The folder in which compiled kernels and tuning results outlive a compile."""

import hashlib
import os
import tempfile
from collections.abc import Callable
from functools import cache
from importlib.metadata import version
from pathlib import Path

from kiln import compiler


def cache_dir() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "kiln"
    return Path(os.environ.get("KILN_CACHE_DIR") or default).absolute()


@cache
def compiler_fingerprint() -> str:
    """Changes with anything that decides what a kernel or the host compiles to."""
    return fingerprint(Path(compiler.__file__).parent)


def fingerprint(sources: Path) -> str:
    """Of every file in the folder, so that no list can fall behind the tree, and of the tools' versions."""
    digest = hashlib.sha256(f"{version('apache-tvm')} {version('ziglang')}".encode())
    for path in sorted(sources.rglob("*")):
        if path.is_file() and path.parent.name != "__pycache__":
            digest.update(hashlib.sha256(path.read_bytes()).digest() + bytes(path.relative_to(sources)))
    return digest.hexdigest()[:16]


def entries_dir() -> Path:
    """Entries never change once they are there, so hosts can share them by copying."""
    return cache_dir() / "kernels" / compiler_fingerprint()


def is_cached(name: str) -> bool:
    return (entries_dir() / name).exists()


def cached_file(name: str, write: Callable[[Path], object]) -> Path:
    """The entry of this name, written first if it is missing."""
    path = entries_dir() / name
    if is_cached(name):
        return path
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        write(Path(folder, name))
        Path(folder, name).replace(path)
    return path
