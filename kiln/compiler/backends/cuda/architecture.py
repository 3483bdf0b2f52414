"""What schedules know about a GPU. A target names only an architecture, so each has its commonest card."""

from __future__ import annotations

from dataclasses import dataclass

from kiln.compiler.fusion.tuning import Tuning

WARP = 32
KIB = 1024
REGISTERS = 1 << 16  # on a multiprocessor


@dataclass(frozen=True)
class Architecture:
    number: int
    multiprocessors: int
    shared_bytes: int  # on a multiprocessor
    # Multiply-adds in a cycle of one multiprocessor: by mma.sync on 16-bit floats, and by fp32 FMA.
    tensor_rate: int
    fma_rate: int

    @property
    def is_ampere_or_later(self) -> bool:
        """Ampere brought cp.async, and tensor cores for bfloat16 and tf32."""
        return self.number >= 80

    @property
    def block_shared_bytes(self) -> int:
        """The least that any later architecture gives a block, since an artifact must run on those too."""
        return (99 if self.is_ampere_or_later else 64) * KIB

    @property
    def own_block_shared_bytes(self) -> int:
        """What a block can have in code that runs on this architecture alone."""
        return self.shared_bytes - KIB

    def resident_blocks(self, shared_bytes: int, registers: int) -> int:
        """How many blocks that take so much fit on a multiprocessor. The system keeps 1 KiB for each."""
        return max(min(self.shared_bytes // (shared_bytes + KIB), REGISTERS // registers), 1)


_ARCHITECTURES = (
    Architecture(75, 40, 64 * KIB, 512, 64),  # T4
    Architecture(80, 108, 164 * KIB, 1024, 64),  # A100
    Architecture(86, 72, 100 * KIB, 512, 128),  # A10
    Architecture(87, 16, 164 * KIB, 1024, 128),  # Jetson Orin
    Architecture(88, 58, 100 * KIB, 512, 128),  # L4, which is sm_89
    Architecture(90, 132, 228 * KIB, 1280, 128),  # H100, whose full rate takes wgmma
    Architecture(100, 148, 228 * KIB, 1024, 128),  # B200
    Architecture(110, 20, 228 * KIB, 1024, 128),  # Jetson Thor
    Architecture(120, 170, 100 * KIB, 512, 128),  # RTX 5090
    Architecture(121, 48, 100 * KIB, 512, 128),  # GB10
)


def architecture_of(tuning: Tuning) -> Architecture:
    """That of the target, or the nearest before it."""
    return [each for each in _ARCHITECTURES if each.number <= tuning.target.architecture][-1]
