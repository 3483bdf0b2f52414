"""A partition's packed weights, as one initializer: ORT's cost for each call grows with the input count."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import BinaryIO

import numpy as np

from kiln.compiler.backends.cpu.kernel import CACHE_LINE
from kiln.compiler.fusion.buffers import Array
from kiln.compiler.ir import dims
from kiln.compiler.ir.expr import Tensor


@dataclass(frozen=True)
class Weights:
    nbytes: int
    pieces: tuple[tuple[int, Callable[[], Array]], ...]  # each one's offset, and what packs it

    def write(self, file: BinaryIO) -> None:
        position = 0
        for offset, pack in self.pieces:
            packed = np.ascontiguousarray(pack()).reshape(-1)
            file.write(bytes(offset - position))
            file.write(packed.view(np.uint8).data)
            position = offset + packed.nbytes
        file.write(bytes(self.nbytes - position))


def lay_out_weights(constants: Mapping[Tensor, Callable[[], Array]]) -> tuple[Weights, dict[Tensor, int]]:
    """Weights lie in the order of their use, so that one kernel's prefetching runs on into the next's."""
    offsets = {}
    end = 0
    for buffer in constants:
        offsets[buffer] = end
        end += dims.evaluate(buffer.size, {}) * np.dtype(buffer.dtype).itemsize
        end += -end % CACHE_LINE
    pieces = tuple((offsets[buffer], pack) for buffer, pack in constants.items())
    return Weights(max(end, CACHE_LINE), pieces), offsets
