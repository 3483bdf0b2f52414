"""What schedules know about a processor and about the calls that they are tuned for."""

from __future__ import annotations

import platform
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from kiln.compiler import dims
from kiln.compiler.dims import Dim, Symbol
from kiln.targets import is_gpu

KIB = 1024


@dataclass(frozen=True)
class Machine:
    """Cache sizes are those of the smallest processors in common use at each level."""

    triple: str
    cpu: str
    lanes: int  # float32 values in a vector
    registers: int
    has_fma: bool
    l1_bytes: int
    l2_bytes: int
    multiprocessors: int = 0  # only a GPU has any
    extensions: tuple[str, ...] = ()  # beyond those of `cpu`, as LLVM names them

    @property
    def is_x86(self) -> bool:
        return self.cpu.startswith("x86")

    @property
    def has_byte_dot(self) -> bool:
        return "avx512vnni" in self.extensions or "dotprod" in self.extensions


MACHINES = {
    "x86-64-v2": Machine("x86_64-linux-gnu", "x86-64-v2", 4, 16, False, 32 * KIB, 256 * KIB),
    "x86-64-v3": Machine("x86_64-linux-gnu", "x86-64-v3", 8, 16, True, 32 * KIB, 512 * KIB),
    "x86-64-v4": Machine("x86_64-linux-gnu", "x86-64-v4", 16, 32, True, 32 * KIB, 1024 * KIB),
    "aarch64": Machine("aarch64-linux-gnu", "generic", 4, 32, True, 64 * KIB, 1024 * KIB),
}
MACHINES |= {
    "x86-64-v4-vnni": replace(MACHINES["x86-64-v4"], extensions=("avx512vnni",)),
    "x86-64-v4-bf16": replace(MACHINES["x86-64-v4"], extensions=("avx512vnni", "avx512bf16")),
    "aarch64-dotprod": replace(MACHINES["aarch64"], extensions=("dotprod",)),
}
# Its triple is that of the host code. A warp is its vector, and an A100 has about so many multiprocessors.
GPU = Machine(f"{platform.machine()}-linux-gnu", "", 32, 0, True, 128 * KIB, 4096 * KIB, multiprocessors=108)


def machine_for(target: str) -> Machine:
    return GPU if is_gpu(target) else MACHINES[target]


@dataclass(frozen=True)
class Variant:
    """A departure from the cost models' choices for one matmul or convolution, found by measuring."""

    algorithm: int = 0  # which of the convolution algorithms, by expected speed
    tile: int = 0  # which of the register tiles, likewise
    run_scale: float = 1.0  # on the length of the runs that a long sum is cut into
    block_scale: float = 1.0  # on the rows in a cache block
    task_scale: float = 1.0  # on the number of tasks


@dataclass(frozen=True)
class Tuning:
    """Steers choices between schedules. No result may depend on it, only speed."""

    machine: Machine
    threads: int
    usual: Mapping[Symbol, int]
    disabled_passes: frozenset[str] = frozenset()
    variants: Mapping[str, Variant] = field(default_factory=dict)  # by site: an op's kind and sizes
    site: str = ""

    @property
    def variant(self) -> Variant:
        return self.variants.get(self.site, Variant())

    def at(self, site: str) -> Tuning:
        return replace(self, site=site)

    def expect(self, dim: Dim) -> int:
        """The usual value of a size, and at least 1."""
        return max(dims.evaluate(dim, self.usual), 1)
