"""What schedules know about a processor."""

from __future__ import annotations

from dataclasses import dataclass, replace

from kiln.compiler.fusion.tuning import Tuning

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


def machine_of(tuning: Tuning) -> Machine:
    return MACHINES[tuning.target]
