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


class Sharing(NamedTuple):
    """How the host divides a step on a CPU."""

    tasks: int
    threads: int

    @property
    def balance(self) -> float:
        """The tasks of the average thread over those of the busiest."""
        return self.tasks / self.threads / -(-self.tasks // self.threads) if self.tasks else 1.0


def step_seconds(
    artifacts: Sequence[Path | Artifact],
    feeds: Feeds,
    threads: int,
    budget: float,
    fewest_runs: int = 5,
    level: str = "",
) -> list[dict[int, list[float]]]:
    """For each artifact and each of its partitions, every step's median time. The artifacts take turns.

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
        timed = (_rows(log, "Partition") for log in logs)
        return [{n: (np.median(rows, axis=0) / 1e9).tolist() for n, rows in each.items()} for each in timed]


def step_sharing(
    artifact: Path | Artifact, feeds: Feeds, threads: int, level: str = ""
) -> dict[int, list[Sharing]]:
    """For each partition's steps, on a host with this many cores. Likewise for a disposable process."""
    runner = Runner(
        artifact / MODEL_FILE, threads, artifact / LIBRARY_FILE, level=level, counts_on_threads=True
    )
    with tempfile.TemporaryDirectory() as folder:
        _logged(runner, feeds, log := Path(folder, "log"))
        counts = _rows(log, "shares:Partition")
    return {number: list(map(Sharing, rows[0][::2], rows[0][1::2])) for number, rows in counts.items()}


def _logged(runner: Runner, feeds: Feeds, log: Path) -> Callable[[], object]:
    """A run, which has been made once."""
    log.touch()
    os.environ["KILN_PROFILE_FILE"] = str(log)  # The host reads it when the session opens.
    run = runner.bound(feeds)
    run()
    return run


def _rows(log: Path, prefix: str) -> dict[int, list[list[int]]]:
    """By partition, the numbers that the host wrote for each call."""
    calls: dict[int, list[list[int]]] = {}
    for label, *numbers in map(str.split, log.read_text().splitlines()):
        if label.startswith(prefix):
            calls.setdefault(int(label.removeprefix(prefix)), []).append(list(map(int, numbers)))
    return calls
