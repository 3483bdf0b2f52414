"""Time two models as interleaved pairs of runs, alone on the host."""

import fcntl
import math
import os
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from statistics import median, quantiles
from typing import Literal, TypeAlias

from kiln.compiler.check.cases.inputs import Case
from kiln.compiler.measure.contention import Usage, was_busy
from kiln.spec.report import SpeedVerdict, Timing

Side: TypeAlias = Literal["original", "compiled"]
Timed: TypeAlias = Callable[[], object]
Timer: TypeAlias = Callable[[Side, Timed], float]

LEAST_SPEEDUP = 1.03

_FEWEST_PAIRS = 3
_DEVIATIONS = 1.96  # for 95% confidence
_OVERRUN = 4  # times the budget, for a race that noise leaves undecided
_SETTLING_PAIRS, _ENOUGH_PAIRS = 9, 41
_SURE_PAIRS = 6
# A win by this much in every pair is sure sooner. With three pairs, bursts triple the losers that are kept.
_CLEAR_MARGIN, _CLEAR_PAIRS = 1.15, 4
_SURE_SHARE = 0.1  # of the budget is spent on the figure, however sure the verdict
_PRECISION = 0.01
_ENOUGH_SECONDS = 0.01  # Runs of microseconds need more pairs than that to outlast a scheduler's hiccup.


def wall_clock(side: Side, run: Timed) -> float:
    started = time.perf_counter()
    run()
    return time.perf_counter() - started


@dataclass(frozen=True)
class Stopwatch:
    timer: Timer = wall_clock
    # Not under TMPDIR, which a worker sets for each job.
    lock: Path = Path("/tmp/kiln-timing.lock")
    waiting: Callable[[], AbstractContextManager[object]] = nullcontext  # entered while the lock is another's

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
                self._take(gate, fcntl.LOCK_EX)
                self._take(lock, mode)
            yield

    def _take(self, descriptor: int, mode: int) -> None:
        try:
            fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
        except BlockingIOError:
            with self.waiting():
                fcntl.flock(descriptor, mode)

    def race(
        self, original: Timed, compiled: Timed, case: Case, budget: float, decides: bool = True
    ) -> Timing:
        """Run pairs until their ratio has settled or `budget` seconds are spent.

        A race that `decides` what is kept, or that shows a loss, overruns the budget to get a median.
        It goes on further while its pairs disagree about the verdict.
        """
        runs: dict[Side, Timed] = {"original": original, "compiled": compiled}
        seconds: dict[Side, list[float]] = {"original": [], "compiled": []}
        for run in runs.values():
            run()  # The first run at a shape allocates.
        ratios: list[float] = []
        spent, usage = 0.0, Usage.now()
        while _needs_another_pair(ratios, spent, budget, decides):
            for side in sorted(runs, reverse=len(ratios) % 2 == 0):  # Each goes first in turn.
                seconds[side].append(self.timer(side, runs[side]))
                spent += seconds[side][-1]
            ratios.append(seconds["original"][-1] / seconds["compiled"][-1])
        interval = _confidence_interval(ratios)
        return Timing(
            label=case.label,
            dimensions=case.dimensions,
            original_ms=1000 * median(seconds["original"]),
            compiled_ms=1000 * median(seconds["compiled"]),
            speedup=median(ratios),
            speedup_interval=interval,
            verdict=interval and _verdict(*interval),
            busy_host=was_busy(usage, Usage.now(), spent),
            pairs=len(ratios),
        )


HOST_STOPWATCH = Stopwatch()


def _confidence_interval(ratios: list[float]) -> tuple[float, float] | None:
    """Of the median, by order statistics, which assume nothing about the shape of the noise."""
    count = len(ratios)
    if count < _FEWEST_PAIRS:
        return None
    # The normal approximation to the binomial, which errs on the wide side.
    outside = max(0, math.floor((count - 1 - _DEVIATIONS * math.sqrt(count)) / 2))
    ordered = sorted(ratios)
    return ordered[outside], ordered[-1 - outside]


def _verdict(low: float, high: float) -> SpeedVerdict:
    return "faster" if low > 1 else "slower" if high < 1 else "within_noise"


def _needs_another_pair(ratios: list[float], spent: float, budget: float, decides: bool) -> bool:
    if len(ratios) < (_FEWEST_PAIRS if decides or min(ratios, default=0) < 1 else 1):
        return True
    if spent > _SURE_SHARE * budget and _is_sure(ratios):
        return False
    if spent < budget and (spent < _ENOUGH_SECONDS or not _has_settled(ratios)):
        return True
    return decides and spent < _OVERRUN * budget and _is_undecided(ratios)


def _is_sure(ratios: list[float]) -> bool:
    """Whether every pair agrees on the verdict, in enough pairs to rule out a coin."""
    wins = sum(ratio >= LEAST_SPEEDUP for ratio in ratios)
    if len(ratios) >= _CLEAR_PAIRS and min(ratios) >= _CLEAR_MARGIN * LEAST_SPEEDUP:
        return True
    return len(ratios) >= _SURE_PAIRS and wins in (0, len(ratios))


def _is_undecided(ratios: list[float]) -> bool:
    """A sign test: whether the count of winning pairs is within two deviations of a coin's."""
    wins = sum(ratio >= LEAST_SPEEDUP for ratio in ratios)
    is_split = 0 < wins < len(ratios) and abs(2 * wins - len(ratios)) < 2 * math.sqrt(len(ratios))
    return is_split and len(ratios) < _OVERRUN * _ENOUGH_PAIRS


def _has_settled(ratios: list[float]) -> bool:
    if not _SETTLING_PAIRS <= len(ratios) < _ENOUGH_PAIRS:
        return len(ratios) >= _ENOUGH_PAIRS
    low, middle, high = quantiles(ratios, n=4)
    # A median's standard error is about the interquartile range over the root of the count.
    return (high - low) / math.sqrt(len(ratios)) < _PRECISION * middle


@contextmanager
def _opened(path: Path) -> Iterator[int]:
    # In a shared /tmp, Linux refuses O_CREAT on another user's file even if it exists.
    flags = os.O_RDONLY | os.O_NOFOLLOW
    descriptor = os.open(path, flags if path.exists() else flags | os.O_CREAT, 0o444)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
