"""The instructions of `instructions.cuh`, and which of them multiplies given operands."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from kiln.compiler.backends.cuda.architecture import Architecture, architecture_of
from kiln.compiler.fusion.tuning import Tuning

# As in memory.cuh: what one thread copies, and a row of a slab in shared memory.
CHUNK_BYTES, ROW_CHUNKS = 16, 8
ROW_BYTES = CHUNK_BYTES * ROW_CHUNKS
# The shape of a fragment of accumulators.
FRAGMENT_ROWS, FRAGMENT_COLUMNS = 16, 8


@dataclass(frozen=True)
class Instruction:
    name: str  # its type in C++
    left: str  # the operands' types in memory
    right: str

    @property
    def chunk(self) -> int:
        """The elements in a chunk."""
        return CHUNK_BYTES // np.dtype(self.left).itemsize

    def rate(self, architecture: Architecture) -> int:
        """Multiply-adds in a cycle of one multiprocessor."""
        return architecture.fma_rate if self == FMA else architecture.tensor_rate * self.chunk // 8


FMA = Instruction("kiln::Fma", "float32", "float32")
TFLOAT32 = Instruction("kiln::Tfloat32<false>", "float32", "float32")
TFLOAT32_ROUNDED_RIGHT = Instruction("kiln::Tfloat32<true>", "float32", "float32")
_ON_TURING = {
    "float32": FMA,
    "float16": Instruction("kiln::Float16", "float16", "float16"),
    "int8": Instruction("kiln::Bytes<true>", "int8", "int8"),
    "uint8": Instruction("kiln::Bytes<false>", "uint8", "int8"),
    "tfloat32": FMA,
    "bfloat16": FMA,
}
_ON_AMPERE = _ON_TURING | {
    "tfloat32": TFLOAT32,
    "bfloat16": Instruction("kiln::Bfloat16", "bfloat16", "bfloat16"),
}


def instruction_for(left: str, precision: str, tuning: Tuning) -> Instruction | None:
    """For a left operand of this type. None leaves the product to the plain schedule."""
    if "tensor_cores" in tuning.disabled_passes:
        return None
    table = _ON_AMPERE if architecture_of(tuning).is_ampere_or_later else _ON_TURING
    return table.get(precision if left == "float32" else left)
