"""Time each kernel call of an artifact, as it runs among the others."""

import os
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from kiln.artifact import LIBRARY_FILE, MODEL_FILE, Artifact
from kiln.compiler.check.cases.inputs import Feeds
from kiln.compiler.check.original.runner import Runner

_MOST_RUNS = 200
_END_OF_RUN = "end\n"  # A partition in a loop is called many times before it.


class Sharing(NamedTuple):
    """How the host divides a step on a CPU."""

    tasks: int
    threads: int

    @property
    def balance(self) -> float:
        """The tasks of the average thread over those of the busiest."""
        return self.tasks / self.threads / -(-self.tasks // self.threads) if self.tasks else 1.0


class PartitionTimes(NamedTuple):
    """What a partition does in one run of the model, over all trips of the loops in and around it."""

    runs: int
    calls: list[int]  # for each step
    seconds: list[float]  # likewise


def step_seconds(
    artifacts: Sequence[Path | Artifact],
    feeds: Feeds,
    threads: int,
    budget: float,
    fewest_runs: int = 5,
    level: str = "",
) -> list[dict[int, list[float]]]:
    """Only the seconds of `partition_times`."""
    timed = partition_times(artifacts, feeds, threads, budget, fewest_runs, level)
    return [{number: times.seconds for number, times in each.items()} for each in timed]


def partition_times(
    artifacts: Sequence[Path | Artifact],
    feeds: Feeds,
    threads: int,
    budget: float,
    fewest_runs: int = 5,
    level: str = "",
) -> list[dict[int, PartitionTimes]]:
    """For each artifact, the medians of each partition that these inputs reach. The artifacts take turns.

    This sets an environment variable and loads the libraries, so call it in a disposable process.
    """
    with tempfile.TemporaryDirectory() as folder:
        logs = [Path(folder, str(number)) for number in range(len(artifacts))]
        runs = [
            _logged(
                Runner(directory / MODEL_FILE, threads, directory / LIBRARY_FILE, level=level), feeds, log
            )
            for directory, log in zip(artifacts, logs, strict=True)
        ]
        deadline = time.monotonic() + budget
        for turn in range(_MOST_RUNS):
            if turn >= fewest_runs and time.monotonic() > deadline:
                break
            for run in runs:
                run()
        return [_medians(log.read_text().split(_END_OF_RUN)) for log in logs]


def _medians(runs: Sequence[str]) -> dict[int, PartitionTimes]:
    """From what the host wrote in each run of the model."""
    found: dict[int, list[PartitionTimes]] = {}
    for text in runs:
        counts = _rows(text, "calls:Partition")
        for number, rows in _rows(text, "Partition").items():
            # The host in an artifact of an earlier release does not count a step's calls.
            calls = np.sum(counts.get(number, np.ones_like(rows)), axis=0)
            times = PartitionTimes(len(rows), calls.tolist(), (np.sum(rows, axis=0) / 1e9).tolist())
            found.setdefault(number, []).append(times)
    return {
        number: each[-1]._replace(seconds=np.median([times.seconds for times in each], axis=0).tolist())
        for number, each in found.items()
    }


def step_sharing(
    artifact: Path | Artifact, feeds: Feeds, threads: int, level: str = ""
) -> dict[int, list[Sharing]]:
    """For each partition's steps, on a host with this many cores. Likewise for a disposable process."""
    runner = Runner(
        artifact / MODEL_FILE, threads, artifact / LIBRARY_FILE, level=level, counts_on_threads=True
    )
    with tempfile.TemporaryDirectory() as folder:
        _logged(runner, feeds, log := Path(folder, "log"))
        counts = _rows(log.read_text(), "shares:Partition")
    return {number: list(map(Sharing, rows[0][::2], rows[0][1::2])) for number, rows in counts.items()}


def _logged(runner: Runner, feeds: Feeds, log: Path) -> Callable[[], object]:
    """A run, which has been made once."""
    log.touch()
    os.environ["KILN_PROFILE_FILE"] = str(log)  # The host reads it when the session opens.
    bare = runner.bound(feeds)

    def run() -> None:
        bare()
        with log.open("a") as file:
            file.write(_END_OF_RUN)

    run()
    return run


def _rows(text: str, prefix: str) -> dict[int, list[list[int]]]:
    """By partition, the numbers that the host wrote for each call."""
    calls: dict[int, list[list[int]]] = {}
    for label, *numbers in map(str.split, text.splitlines()):
        if label.startswith(prefix):
            calls.setdefault(int(label.removeprefix(prefix)), []).append(list(map(int, numbers)))
    return calls
