"""Compiles and links with zig, which comes as a wheel and builds for every target without a sysroot."""

from __future__ import annotations

import os
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import ziglang

from kiln.artifact import LIBRARY_FILES
from kiln.base.errors import CompileError
from kiln.compiler.support.cache import cache_dir, cached_file, cached_files
from kiln.target import Target
from kiln.target.record import LINUX, WINDOWS

HOST_SOURCES = Path(__file__).parent.with_name("runtime")
OLDEST_GLIBC = "2.17"
# The host is built for the baseline processor, so that it can say when the kernels are too new.
_FLAGS = ("-mcpu=baseline", "-std=gnu11", "-O2", "-g0", "-fPIC", "-fvisibility=hidden")
_LINK_FLAGS = {
    LINUX: ("-Wl,-z,defs", f"-Wl,--version-script={HOST_SOURCES / 'os' / 'linux.map'}", "-lm", "-ldl"),
    WINDOWS: (str(HOST_SOURCES / "os" / "windows.def"),),
}


def zig_cc(
    target: Target, arguments: Sequence[str | Path], cwd: Path | None = None, cache: Path | None = None
) -> None:
    zig = Path(ziglang.__file__).with_name("zig")
    triple = f"{target.triple}.{OLDEST_GLIBC}" if target.os == LINUX else target.triple
    with tempfile.TemporaryDirectory() as local:
        caches = {"ZIG_GLOBAL_CACHE_DIR": str(cache or _zig_cache()), "ZIG_LOCAL_CACHE_DIR": local}
        done = subprocess.run(
            [zig, "cc", "-target", triple, *_FLAGS, "-I", HOST_SOURCES, *arguments],
            cwd=cwd,
            env=os.environ | caches,
            capture_output=True,
            text=True,
            errors="replace",
            check=False,
        )
    if done.returncode:
        raise CompileError(f"The C compiler failed (exit {done.returncode}): {done.stderr[-2000:]}")


def _zig_cache() -> Path:
    return cache_dir() / "zig"


def _mending_cache(target: Target, arguments: Sequence[str | Path], cwd: Path | None = None) -> None:
    """zig trusts the files in its cache. If it works without them, they are damaged, and have to go."""
    try:
        zig_cc(target, arguments, cwd)
    except CompileError:
        with tempfile.TemporaryDirectory() as fresh:
            zig_cc(target, arguments, cwd, Path(fresh))
        for name in ("b", "h", "o", "z"):  # zig's own. KILN_CACHE_DIR may hold a user's `zig` too.
            shutil.rmtree(_zig_cache() / name, ignore_errors=True)


def _host_objects(target: Target) -> list[Path]:
    def build(source: Path, path: Path) -> None:
        _mending_cache(target, ["-c", source, "-o", path])

    layers = (f"{layer}/*.c" for layer in ("core", "ort", target.device.name))
    sources = [each for layer in (*layers, f"os/{target.os}.c") for each in sorted(HOST_SOURCES.glob(layer))]
    writers = {f"{each.parent.name}-{each.stem}-{target.triple}.o": partial(build, each) for each in sources}
    return list(cached_files(writers).values())


def image_symbol(target: Target) -> str:
    return f"kiln_image_{target.nvcc_architecture}"


def embed_fatbin(fatbin: Path, target: Target, path: Path) -> None:
    source = fatbin.with_name("fatbin.c")
    array = f"_Alignas(64) const unsigned char {image_symbol(target)}[]"
    source.write_text(f'{array} = {{\n#embed "{fatbin.name}"\n}};\n')
    zig_cc(target, ["-w", "-c", source, "-o", path])


def link(plans_source: str, domain: str, kernels: Sequence[Path], target: Target, path: Path) -> None:
    objects = [*_host_objects(target), *kernels]
    with tempfile.TemporaryDirectory(dir=path.parent) as name:
        folder = Path(name).absolute()
        (folder / "plans.c").write_text(f'#define KILN_DOMAIN "{domain}"\n{plans_source}')
        output = LIBRARY_FILES[target.os]
        _mending_cache(
            target, ["-shared", "-s", "plans.c", *objects, *_LINK_FLAGS[target.os], "-o", output], folder
        )
        # A library that is loaded crashes its process when it is overwritten in place.
        (folder / output).replace(path)


def native_hook(target: Target) -> Path:
    """kiln_autoload.so, which is the same for every artifact of one processor."""

    def build(path: Path) -> None:
        sources = sorted(HOST_SOURCES.glob("autoload/*.c"))
        _mending_cache(target, ["-shared", "-s", "-Wl,-z,defs", *sources, "-ldl", "-lpthread", "-o", path])

    return cached_file(f"autoload-{target.triple}.so", build)


def windows_program(source: Path) -> Path:
    """A console program for x86-64, from one of the host's sources."""

    def build(path: Path) -> None:
        _mending_cache(Target.named("x86-64-v2").on(WINDOWS), ["-s", "-municode", source, "-o", path])

    return cached_file(f"{source.stem}.exe", build)
