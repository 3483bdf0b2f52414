"""Compiles and links with zig, which comes as a wheel and builds for every target without a sysroot."""

from __future__ import annotations

import hashlib
import os
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from functools import cache
from importlib.metadata import version
from pathlib import Path

import ziglang

from kiln.compiler.cpu.machine import MACHINES
from kiln.errors import CompileError

HOST_SOURCES = Path(__file__).with_name("host")
OLDEST_GLIBC = "2.17"
_X86_LEVELS = {"x86-64-v2": 2, "x86-64-v3": 3, "x86-64-v4": 4}


def cache_dir() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "kiln"
    return Path(os.environ.get("KILN_CACHE_DIR") or default).absolute()


@cache
def compiler_fingerprint() -> str:
    """Changes with anything that decides what a kernel or the host compiles to."""
    digest = hashlib.sha256(f"{version('apache-tvm')} {version('ziglang')}".encode())
    root = Path(__file__).parent.parent
    patterns = ("dims.py", "program/*.py", "cpu/*.py", "link/toolchain.py", "link/host/*")
    for path in sorted(path for pattern in patterns for path in root.glob(pattern)):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


def cached_object(name: str, write: Callable[[Path], None]) -> tuple[Path, bool]:
    """The object file of this name, and whether it was there already."""
    path = cache_dir() / "objects" / compiler_fingerprint() / f"{name}.o"
    if path.exists():
        return path, True
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        write(Path(folder, path.name))
        Path(folder, path.name).replace(path)
    return path, False


def _zig_cc(target: str, arguments: Sequence[str | Path], cwd: Path | None = None) -> None:
    # The host is built for the baseline processor, so that it can say when the kernels are too new.
    command: list[str | Path] = [
        Path(ziglang.__file__).with_name("zig"),
        "cc",
        "-target",
        f"{MACHINES[target].triple}.{OLDEST_GLIBC}",
    ]
    flags: list[str | Path] = [
        "-mcpu=baseline",
        "-std=gnu11",
        "-O2",
        "-g0",
        "-fPIC",
        "-fvisibility=hidden",
        "-I",
        HOST_SOURCES,
    ]
    with tempfile.TemporaryDirectory() as local:
        caches = {"ZIG_GLOBAL_CACHE_DIR": str(cache_dir() / "zig"), "ZIG_LOCAL_CACHE_DIR": local}
        done = subprocess.run(
            [*command, *flags, *arguments],
            cwd=cwd,
            env=os.environ | caches,
            capture_output=True,
            text=True,
            check=False,
        )
    if done.returncode:
        raise CompileError(f"The C compiler failed (exit {done.returncode}): {done.stderr[-2000:]}")


def _host_object(source: Path, target: str) -> Path:
    level = f"-DKILN_X86_LEVEL={_X86_LEVELS.get(target, 0)}"
    return cached_object(
        f"{source.stem}-{target}", lambda path: _zig_cc(target, [level, "-c", source, "-o", path])
    )[0]


def link(plans_source: str, domain: str, kernels: Sequence[Path], target: str, path: Path) -> None:
    objects = [*(_host_object(source, target) for source in sorted(HOST_SOURCES.glob("*.c"))), *kernels]
    with tempfile.TemporaryDirectory(dir=path.parent) as name:
        folder = Path(name).absolute()
        (folder / "plans.c").write_text(f'#define KILN_DOMAIN "{domain}"\n{plans_source}')
        exports = f"-Wl,--version-script={HOST_SOURCES / 'exports.map'}"
        _zig_cc(
            target,
            ["-shared", "-s", "-Wl,-z,defs", exports, "plans.c", *objects, "-lm", "-o", "kernels.so"],
            folder,
        )
        # A library that is loaded crashes its process when it is overwritten in place.
        (folder / "kernels.so").replace(path)
