"""What schedules know about a processor."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from kiln.compiler.fusion.tuning import Tuning
from kiln.target import LEVELS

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
        return not {"avxvnni", "avx512vnni", "dotprod"}.isdisjoint(self.extensions)

    @property
    def has_bfloat_dot(self) -> bool:
        return not {"avx512bf16", "bf16"}.isdisjoint(self.extensions)


# By the feature that sets the width of a vector.
_VECTOR_UNITS = {
    "sse4": Machine("x86_64-linux-gnu", "x86-64-v2", 4, 16, False, 32 * KIB, 256 * KIB),
    "avx2": Machine("x86_64-linux-gnu", "x86-64-v3", 8, 16, True, 32 * KIB, 512 * KIB),
    "avx512": Machine("x86_64-linux-gnu", "x86-64-v4", 16, 32, True, 32 * KIB, 1024 * KIB),
    "neon": Machine("aarch64-linux-gnu", "generic", 4, 32, True, 64 * KIB, 1024 * KIB),
}


def _machine(features: Sequence[str]) -> Machine:
    """LLVM's name for each other feature is ours without its underscore."""
    widest = max((_VECTOR_UNITS[name] for name in features if name in _VECTOR_UNITS), key=lambda m: m.lanes)
    others = (name.replace("_", "") for name in features if name not in _VECTOR_UNITS)
    return replace(widest, extensions=tuple(others))


MACHINES = {level: _machine([each.name for each in features]) for level, features in LEVELS.items()}


def machine_of(tuning: Tuning) -> Machine:
    return MACHINES[tuning.target.name]
