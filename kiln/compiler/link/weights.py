"""A partition's packed weights, as one initializer: ORT's cost for each call grows with the input count."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import BinaryIO, TypeAlias

import numpy as np

from kiln.compiler.backends.cpu.kernel import CACHE_LINE
from kiln.compiler.fusion.buffers import Array
from kiln.compiler.fusion.fused import Schedule
from kiln.compiler.ir import dims
from kiln.compiler.ir.expr import Tensor

_FEWEST_SHARED_BYTES = 4096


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


Layout: TypeAlias = tuple[Weights, dict[Tensor, int]]  # with the offset of each constant


def lay_out_weights(schedules: Sequence[Schedule], *, may_share: bool) -> list[Layout]:
    """Partitions with weights in common, as the branches of a merged decoder are, get the same
    initializer."""
    keys = list(map(_keys, schedules))
    teams: list[list[int]] = []
    held = [{key: _nbytes(buffer) for buffer, key in own.items()} for own in keys]
    for number, own in enumerate(held):
        joined = [team for team in teams if may_share and any(_overlap(own, held[each]) for each in team)]
        teams = [team for team in teams if team not in joined]
        teams.append(sorted([number, *(each for team in joined for each in team)]))
    layouts: dict[int, Layout] = {}
    for team in teams:
        # Weights lie in the order of their use, so that one kernel's prefetching runs on into the next's.
        places: dict[Hashable, tuple[int, Callable[[], Array]]] = {}
        end = 0
        for number in team:
            for buffer, key in keys[number].items():
                if key not in places:
                    places[key] = end, schedules[number].constants[buffer]
                    end += _nbytes(buffer) + -_nbytes(buffer) % CACHE_LINE
        weights = Weights(max(end, CACHE_LINE), tuple(places.values()))
        layouts |= {n: (weights, {buffer: places[key][0] for buffer, key in keys[n].items()}) for n in team}
    return [layouts[number] for number in range(len(schedules))]


def _keys(schedule: Schedule) -> dict[Tensor, Hashable]:
    used = (buffer for call in schedule.calls for buffer in call.buffers if buffer in schedule.constants)
    return {buffer: (schedule.identities.get(buffer, buffer), buffer.size, buffer.dtype) for buffer in used}


def _overlap(a: Mapping[Hashable, int], b: Mapping[Hashable, int]) -> bool:
    return sum(a[key] for key in a.keys() & b.keys()) >= _FEWEST_SHARED_BYTES


def _nbytes(buffer: Tensor) -> int:
    return dims.evaluate(buffer.size, {}) * np.dtype(buffer.dtype).itemsize
