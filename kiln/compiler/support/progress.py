"""Announce each stage of a compile, and add up the time that it takes."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeAlias

from kiln.spec.job import WAITING
from kiln.spec.report import StageTime

Progress: TypeAlias = Callable[[str, float], None]

log = logging.getLogger("kiln")

# How far a compile has come when each stage starts.
_STARTS = {
    "load": 0,
    "reference": 0.05,
    "quantize": 0.1,
    "partition": 0.15,
    "build": 0.2,
    "check": 0.7,
    "repair": 0.75,
    "tune": 0.78,
    "time": 0.85,
    "write": 0.95,
}


class StageClock:
    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self._reached = 0.0
        self._part, self._parts = 0, 1
        self._seconds: dict[str, float] = {}
        self._current, self._waited = "", 0.0

    @contextmanager
    def __call__(self, name: str) -> Iterator[None]:
        share = (self._part + _STARTS[name]) / self._parts
        self._reached = max(self._reached, share)  # A repair goes back to earlier stages.
        self._current = name
        self._progress(name, self._reached)
        started = time.perf_counter() - self._waited
        yield
        seconds = time.perf_counter() - self._waited - started
        self._seconds[name] = self._seconds.get(name, 0.0) + seconds
        log.info("Stage %s took %.2f s", name, seconds)

    def begin_part(self, part: int, parts: int) -> None:
        """For a compile that goes through the stages several times."""
        self._part, self._parts = part, parts

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """For the time in which another compile has the host. It counts toward no stage."""
        self._progress(WAITING, self._reached)
        started = time.perf_counter()
        yield
        self._waited += (seconds := time.perf_counter() - started)
        log.info("Waited %.2f s for another compile on this host", seconds)
        self._progress(self._current, self._reached)

    def durations(self) -> tuple[StageTime, ...]:
        return tuple(StageTime(name=name, seconds=seconds) for name, seconds in self._seconds.items())
