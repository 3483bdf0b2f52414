"""Whether other processes, or the hypervisor, took processor time that this process wanted."""

import math
import os
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

_REAL_SHARE = 0.1
_TICK_SECONDS = 1 / os.sysconf("SC_CLK_TCK")
_IDLE, _IO_WAIT, _STEAL = 4, 5, 8  # columns of /proc/stat


@dataclass(frozen=True)
class Usage:
    """Running totals in seconds, over the cores that this process may use."""

    clock: float
    own: float
    waited: Mapping[str, float]  # by each of its threads, while it was ready to run
    cores: int
    idle: float
    stolen: float

    @classmethod
    def now(cls) -> Self:
        waited, cores = _waits(), _core_ticks()
        return cls(
            clock=time.perf_counter(),
            own=time.process_time(),
            waited=waited,
            cores=len(cores),
            idle=_TICK_SECONDS * sum(int(core[_IDLE]) + int(core[_IO_WAIT]) for core in cores),
            stolen=_TICK_SECONDS * sum(int(core[_STEAL]) for core in cores),
        )


def was_busy(before: Usage, after: Usage, timed_seconds: float) -> bool:
    """Whether a real share was lost: of the processor time that was wanted, and of the time measured."""
    own, stolen = after.own - before.own, after.stolen - before.stolen
    capacity = after.cores * (after.clock - before.clock)
    others = max(capacity - (after.idle - before.idle) - stolen - own, 0)
    waited = sum(seconds - before.waited.get(thread, 0) for thread, seconds in after.waited.items())
    # Threads also wait for each other, and other work may have had spare cores. So both signs must show.
    lost = min(waited, others) + (stolen * own / (own + others) if own else 0)
    # Each core's totals are rounded to a tick, so a race of a few ticks shows nothing.
    lost -= _TICK_SECONDS * (1 + math.sqrt(after.cores))
    return lost > _REAL_SHARE * max(own + lost, timed_seconds)


def _waits() -> dict[str, float]:
    waits = {}
    for path in Path("/proc/self/task").glob("*/schedstat"):
        with suppress(OSError, IndexError):  # The thread has ended.
            waits[path.parent.name] = int(path.read_text().split()[1]) / 1e9
    return waits


def _core_ticks() -> list[list[str]]:
    """None in a sandbox that hides them, where no race counts as busy."""
    allowed = {f"cpu{number}" for number in os.sched_getaffinity(0)}
    try:
        rows = map(str.split, Path("/proc/stat").read_text().splitlines())
    except OSError:
        return []
    return [row for row in rows if len(row) > _STEAL and row[0] in allowed]
