"""What schedules know about a processor."""

from __future__ import annotations

from dataclasses import dataclass

from kiln.compiler.backends.cpu.instructions import INSTRUCTIONS, Instruction
from kiln.compiler.fusion.tuning import Tuning
from kiln.target import LEVELS, Target
from kiln.target.features import AVX2, AVX512, NEON, SSE4

KIB = 1024


@dataclass(frozen=True)
class Machine:
    """Cache sizes are those of the smallest processors in common use at each level."""

    target: Target
    cpu: str  # as LLVM names it
    lanes: int  # float32 values in a vector
    registers: int
    has_fma: bool
    l1_bytes: int
    l2_bytes: int

    @property
    def extensions(self) -> list[str]:
        """The features beyond those of `cpu`. LLVM's name for each is ours without its underscore."""
        return [each.name.replace("_", "") for each in self.target.features if each not in _VECTOR_UNITS]

    def instruction(self, right: str, *, most_steps: int = 2) -> Instruction | None:
        """The best that it has for a right operand of this type."""
        fitting = (each for each in INSTRUCTIONS if each.right == right and each.steps <= most_steps)
        return next((each for each in fitting if each.feature in self.target.features), None)


# A machine's other fields, by the feature that sets the width of a vector. The widest is first.
_VECTOR_UNITS = {
    AVX512: ("x86-64-v4", 16, 32, True, 32 * KIB, 1024 * KIB),
    AVX2: ("x86-64-v3", 8, 16, True, 32 * KIB, 512 * KIB),
    SSE4: ("x86-64-v2", 4, 16, False, 32 * KIB, 256 * KIB),
    NEON: ("generic", 4, 32, True, 64 * KIB, 1024 * KIB),
}


def _machine(target: Target) -> Machine:
    return Machine(target, *next(unit for each, unit in _VECTOR_UNITS.items() if each in target.features))


MACHINES = {level: _machine(Target.named(level)) for level in LEVELS}


def machine_of(tuning: Tuning) -> Machine:
    return MACHINES[tuning.target.name]
