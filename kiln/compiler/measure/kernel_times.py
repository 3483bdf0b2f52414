"""Time each kernel call of an artifact, as it runs among the others."""

import os
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from kiln.artifact import LIBRARY_FILE, MODEL_FILE, Artifact
from kiln.compiler.check.cases.inputs import Feeds
from kiln.compiler.check.original.runner import Runner

_MOST_RUNS = 200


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
        runs = []
        for directory, log in zip(artifacts, logs, strict=True):
            log.touch()
            os.environ["KILN_PROFILE_FILE"] = str(log)  # The host reads it when the session opens.
            runs.append(
                Runner(directory / MODEL_FILE, threads, directory / LIBRARY_FILE, level=level).bound(feeds)
            )
            runs[-1]()
        deadline = time.monotonic() + budget
        for turn in range(_MOST_RUNS):
            if turn >= fewest_runs and time.monotonic() > deadline:
                break
            for run in runs:
                run()
        return [_medians(log) for log in logs]


def _medians(log: Path) -> dict[int, list[float]]:
    calls: dict[int, list[list[float]]] = {}
    for line in log.read_text().splitlines():
        op_type, *nanoseconds = line.split()
        seconds = [int(each) / 1e9 for each in nanoseconds]
        calls.setdefault(int(op_type.removeprefix("Partition")), []).append(seconds)
    return {number: np.median(rows, axis=0).tolist() for number, rows in calls.items()}
