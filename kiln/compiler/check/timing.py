"""Time two models as interleaved pairs of runs, alone on the host."""

import fcntl
import os
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Literal, TypeAlias

from kiln.compiler.check.cases import Case
from kiln.report import Timing

Side: TypeAlias = Literal["original", "compiled"]
Run: TypeAlias = Callable[[], object]
Timer: TypeAlias = Callable[[Side, Run], float]

_FEWEST_PAIRS = 3
_ENOUGH_PAIRS = 41
_ENOUGH_SECONDS = 0.01  # Runs of microseconds need more pairs than that to outlast a scheduler's hiccup.


def wall_clock(side: Side, run: Run) -> float:
    started = time.perf_counter()
    run()
    return time.perf_counter() - started


@dataclass(frozen=True)
class Stopwatch:
    timer: Timer = wall_clock
    # Not under TMPDIR, which a worker sets for each job.
    lock: Path = Path("/tmp/kiln-timing.lock")

    def sharing(self) -> AbstractContextManager[None]:
        """Hold this while building or checking. Any number of jobs may."""
        return self._locked(fcntl.LOCK_SH)

    def alone(self) -> AbstractContextManager[None]:
        """Hold this while timing."""
        return self._locked(fcntl.LOCK_EX)

    @contextmanager
    def _locked(self, mode: int) -> Iterator[None]:
        # Everyone queues at a gate first, or else overlapping builds would keep a timing waiting for ever.
        with _opened(self.lock) as lock:
            with _opened(self.lock.with_suffix(".gate")) as gate:
                fcntl.flock(gate, fcntl.LOCK_EX)
                fcntl.flock(lock, mode)
            yield

    def race(self, original: Run, compiled: Run, case: Case, budget: float) -> Timing:
        runs: dict[Side, Run] = {"original": original, "compiled": compiled}
        seconds: dict[Side, list[float]] = {"original": [], "compiled": []}
        for run in runs.values():
            run()  # The first run at a shape allocates.
        pairs, spent = 0, 0.0
        while pairs < _FEWEST_PAIRS or (
            spent < budget and (pairs < _ENOUGH_PAIRS or spent < _ENOUGH_SECONDS)
        ):
            for side in sorted(runs, reverse=pairs % 2 == 0):
                seconds[side].append(self.timer(side, runs[side]))
                spent += seconds[side][-1]
            pairs += 1
        return Timing(
            label=case.label,
            dimensions=case.dimensions,
            original_ms=1000 * median(seconds["original"]),
            compiled_ms=1000 * median(seconds["compiled"]),
            speedup=median(a / b for a, b in zip(seconds["original"], seconds["compiled"], strict=True)),
            pairs=pairs,
        )


@contextmanager
def _opened(path: Path) -> Iterator[int]:
    # In a shared /tmp, Linux refuses O_CREAT on another user's file even if it exists.
    flags = os.O_RDONLY | os.O_NOFOLLOW
    descriptor = os.open(path, flags if path.exists() else flags | os.O_CREAT, 0o444)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
