"""A partition's packed weights, as one initializer: ORT's cost for each call grows with the input count."""

from __future__ import annotations

import hashlib
import uuid
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import BinaryIO, TypeAlias

import numpy as np

from kiln.compiler.backends.cpu.kernel import CACHE_LINE
from kiln.compiler.fusion.buffers import Array
from kiln.compiler.fusion.fused import Schedule
from kiln.compiler.ir import dims
from kiln.compiler.ir.expr import Tensor

_FEWEST_SHARED_BYTES = 4096
# ORT's CUDA provider leaves a node on the CPU if it reads a shape and no initializer of over 100 elements.
_FEWEST_BYTES = 128


@dataclass(frozen=True)
class Weights:
    nbytes: int = CACHE_LINE
    pieces: tuple[tuple[int, Callable[[], Array]], ...] = ()  # each one's offset, and what packs it
    # The first bytes, and an attribute of the node. They differ if the data file is another artifact's.
    stamp: str = field(default_factory=lambda: uuid.uuid4().hex)

    def write(self, file: BinaryIO) -> None:
        position = file.write(self.stamp.encode())
        for offset, pack in self.pieces:
            file.write(bytes(offset - position))
            position = offset + file.write(_bytes_of(pack))
        file.write(bytes(self.nbytes - position))


Layout: TypeAlias = tuple[Weights, dict[Tensor, int]]  # with the offset of each constant


def lay_out_weights(schedules: Sequence[Sequence[Schedule]]) -> list[list[Layout]]:
    """For each partition, at each of its targets. All those have one initializer.

    So have partitions with weights in common, as the branches of a merged decoder are.
    """
    keys = [[_keys(schedule, by_content=len(own) > 1) for schedule in own] for own in schedules]
    held = [{key: _nbytes(buffer) for each in own for buffer, key in each.items()} for own in keys]
    teams: list[list[int]] = []
    for number, own in enumerate(held):
        joined = [team for team in teams if any(_overlap(own, held[each]) for each in team)]
        teams = [team for team in teams if team not in joined]
        teams.append(sorted([number, *(each for team in joined for each in team)]))
    layouts: dict[int, list[Layout]] = {}
    for team in teams:
        # Weights lie in the order of their use, so that one kernel's prefetching runs on into the next's.
        places: dict[Hashable, tuple[int, Callable[[], Array]]] = {}
        end = CACHE_LINE  # for the stamp
        for number in team:
            for schedule, used in zip(schedules[number], keys[number], strict=True):
                for buffer, key in used.items():
                    if key not in places:
                        places[key] = end, schedule.constants[buffer]
                        end += _nbytes(buffer) + -_nbytes(buffer) % CACHE_LINE
        weights = Weights(max(end, _FEWEST_BYTES), tuple(places.values()))
        for number in team:
            offsets = ({buffer: places[key][0] for buffer, key in used.items()} for used in keys[number])
            layouts[number] = [(weights, each) for each in offsets]
    return [layouts[number] for number in range(len(schedules))]


def _keys(schedule: Schedule, *, by_content: bool) -> dict[Tensor, Hashable]:
    """Equal for equal bytes. A constant's identity says that only within one target."""

    def identity(buffer: Tensor) -> Hashable:
        if by_content:
            return content_digest(schedule.constants[buffer])
        return schedule.identities.get(buffer, buffer)

    used = dict.fromkeys(b for call in schedule.calls for b in call.buffers if b in schedule.constants)
    return {buffer: (identity(buffer), buffer.size, buffer.dtype) for buffer in used}


def content_digest(pack: Callable[[], Array]) -> bytes:
    return hashlib.sha256(_bytes_of(pack)).digest()


def _bytes_of(pack: Callable[[], Array]) -> memoryview:
    return np.ascontiguousarray(pack()).reshape(-1).view(np.uint8).data


def _overlap(a: Mapping[Hashable, int], b: Mapping[Hashable, int]) -> bool:
    return sum(a[key] for key in a.keys() & b.keys()) >= _FEWEST_SHARED_BYTES


def _nbytes(buffer: Tensor) -> int:
    return dims.evaluate(buffer.size, {}) * np.dtype(buffer.dtype).itemsize
