"""The folder in which compiled kernels and tuning results outlive a compile."""

import hashlib
import os
import tempfile
from collections.abc import Callable, Mapping
from functools import cache
from importlib.metadata import version
from pathlib import Path

from kiln import compiler
from kiln.base.disk import DISK_ERRORS, write_problem
from kiln.base.errors import DiskError
from kiln.compiler.support.disposable import share_out
from kiln.target import core_count

_DIGEST_SUFFIX = ".sha256"
_FEWEST_SHARED_OUT = 4  # A fork costs about as much as a small kernel.
_MOST_WRITERS = 16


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
    """Whether the entry is there and whole. A full disk or a power cut can leave it empty."""
    path = entries_dir() / name
    try:
        return _digest(path) == path.with_name(name + _DIGEST_SUFFIX).read_bytes()
    except OSError:
        return False


def cached_file(name: str, write: Callable[[Path], object]) -> Path:
    """The entry of this name, written first if it is missing or damaged."""
    path = entries_dir() / name
    if is_cached(name):
        return path
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            write(Path(folder, name))
            Path(folder, name + _DIGEST_SUFFIX).write_bytes(_digest(Path(folder, name)))
            for each in (name, name + _DIGEST_SUFFIX):
                Path(folder, each).replace(path.with_name(each))
    except OSError as error:
        if error.errno in DISK_ERRORS:
            error.strerror = f"{error.strerror} in KILN_CACHE_DIR"
        raise
    return path


def cached_files(writers: Mapping[str, Callable[[Path], object]]) -> dict[str, Path]:
    """As `cached_file` for each name, on all cores."""
    missing = [name for name in writers if not is_cached(name)]
    if len(missing) >= _FEWEST_SHARED_OUT and core_count() > 1:
        share_out(lambda name: cached_file(name, writers[name]), missing, min(core_count(), _MOST_WRITERS))
    # What failed there is written again here, and raises its error.
    return {name: cached_file(name, write) for name, write in writers.items()}


def require_space() -> None:
    """Tools that meet a full disk say so in many ways, or not at all."""
    if problem := write_problem(cache_dir()):
        raise DiskError(
            f"The kernel cache cannot be written ({problem}). Free some space, or set "
            "KILN_CACHE_DIR to another folder."
        )


def _digest(path: Path) -> bytes:
    return hashlib.sha256(path.read_bytes()).hexdigest().encode()
