"""Load time and peak memory of a model, each in a process of its own that has only ORT and numpy."""

import json
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks.measure import open_session

RUNS = 3


@dataclass(frozen=True)
class Footprint:
    load_seconds: float  # with the first run, in which a mapped file is paged in
    peak_megabytes: float  # resident, mapped files included


def measure_footprint(
    model: Path, library: Path | None, feeds: dict[str, np.ndarray], threads: int
) -> Footprint:
    with tempfile.NamedTemporaryFile(suffix=".npz") as inputs:
        np.savez(inputs.name, allow_pickle=False, **feeds)
        arguments = [str(model), inputs.name, str(threads), *([str(library)] if library else [])]
        return Footprint(*json.loads(subprocess.check_output([sys.executable, "-m", __name__, *arguments])))


def _main(model: str, inputs: str, threads: str, library: str | None = None) -> None:
    feeds = dict(np.load(inputs))
    started = time.perf_counter()
    session = open_session(Path(model), int(threads), Path(library) if library else None)
    session.run(None, feeds)
    seconds = time.perf_counter() - started
    for _ in range(RUNS):
        session.run(None, feeds)
    # Not getrusage, whose peak is inherited from the parent.
    peak = Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]
    print(json.dumps([seconds, int(peak) / 1024]))


if __name__ == "__main__":
    _main(*sys.argv[1:])
