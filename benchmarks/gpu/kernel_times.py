"""Each kernel's time inside an artifact, as its host measures it."""

import json
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.gpu.bundle import Arrays
from benchmarks.measure import open_session

RUNS = 20


def kernel_rows(folder: Path, feeds: Arrays) -> Iterator[dict[str, str]]:
    """The slowest first."""
    with tempfile.NamedTemporaryFile("r") as log:
        os.environ["KILN_PROFILE_FILE"] = log.name  # The host reads it when the session opens.
        try:
            session = open_session(folder / "model.onnx", 1, folder / "kernels.so")
        finally:
            del os.environ["KILN_PROFILE_FILE"]
        for _ in range(RUNS):
            session.run(None, feeds)
        lines = [line.split() for line in log]
    kernels: dict[str, list[tuple[dict[str, Any], float]]] = {}
    for number, partition in enumerate(json.loads((folder / "report.json").read_bytes())["partitions"]):
        runs = [list(map(int, steps)) for op_type, *steps in lines if op_type == f"Partition{number}"]
        for call, nanoseconds in zip(partition["calls"], np.median(runs, axis=0), strict=True):
            kernels.setdefault(call["kernel"], []).append((call, max(nanoseconds, 1)))
    totals = {name: sum(nanoseconds for _, nanoseconds in calls) for name, calls in kernels.items()}
    for name, total in sorted(totals.items(), key=lambda item: -item[1]):
        calls = [call for call, _ in kernels[name]]
        yield {
            "kernel": name,
            "family": calls[0]["family"],
            "calls": str(len(calls)),
            "µs each": f"{total / len(calls) / 1e3:.1f}",
            "share": f"{total / sum(totals.values()):.1%}",
            "TFLOP/s": f"{sum(call['flops'] for call in calls) / total / 1e3:.1f}",
            "GB/s": f"{sum(call['bytes'] for call in calls) / total:.0f}",
            "first node": "".join(calls[0]["nodes"][:1]),
        }
