"""Builds kiln_autoload.so, which is the same for every artifact of one processor."""

from pathlib import Path

from kiln.compiler.link.toolchain import HOST_SOURCES, zig_cc
from kiln.compiler.support.cache import cached_file
from kiln.target import Target


def native_hook(target: Target) -> Path:
    def build(path: Path) -> None:
        sources = sorted(HOST_SOURCES.glob("autoload/*.c"))
        zig_cc(target, ["-shared", "-s", "-Wl,-z,defs", *sources, "-ldl", "-lpthread", "-o", path])

    return cached_file(f"autoload-{target.triple}.so", build)
