"""Compile a 4 GB decoder and one of a tenth of its size through a private service: memory and time."""

import argparse
import re
import shutil
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from benchmarks.large_decoder import write_decoder
from benchmarks.service import running_service
from kiln import Client, Report

MOST_MEMORY = 1.5  # times the weights
MOST_TIME = 1.2  # times what linear growth from the smaller model would take
_DISK_PER_LAYER = 2.7e9  # the model, its upload, the worker's copies and the archive
_SAMPLE_SECONDS = 0.25


@dataclass(frozen=True)
class Measured:
    weights: int
    peaks: dict[str, int]  # of anonymous memory, by stage
    seconds: float
    report: Report

    @property
    def peak(self) -> int:
        return max(self.peaks.values())


def descendants(ancestor: int) -> list[int]:
    children = defaultdict(list)
    for path in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            children[int(path.read_text().rpartition(")")[2].split()[1])].append(int(path.parent.name))
    found = children[ancestor]
    for pid in found:
        found += children[pid]
    return found


def anonymous_bytes(pid: int) -> int:
    """Pages that forks share count once between them."""
    with suppress(OSError):
        if found := re.search(r"Pss_Anon:\s+(\d+)", Path(f"/proc/{pid}/smaps_rollup").read_text()):
            return 1024 * int(found[1])
    return 0


def measure(layers: int) -> Measured:
    with tempfile.TemporaryDirectory(prefix="kiln-benchmark-") as name:
        folder = Path(name)
        if shutil.disk_usage(folder).free < layers * _DISK_PER_LAYER:
            sys.exit(f"This needs {layers * _DISK_PER_LAYER / 1e9:.0f} GB of free disk in {folder.parent}.")
        model = write_decoder(folder, layers)
        weights = sum(path.stat().st_size for path in folder.iterdir())
        peaks: dict[str, int] = {}
        with running_service(folder / "service", folder / "cache") as (url, api), Client(url) as client:
            job = client.compile(model, keep="all")
            while not job.refresh().finished_at:
                stage = job.stage or "queue"
                for _ in range(2):
                    peaks[stage] = max(peaks.get(stage, 0), sum(map(anonymous_bytes, descendants(api))))
                    time.sleep(_SAMPLE_SECONDS)
            report = job.wait().report()
        assert job.started_at and job.finished_at
        return Measured(weights, peaks, (job.finished_at - job.started_at).total_seconds(), report)


def show(result: Measured) -> None:
    report = result.report
    print(
        f"{result.weights / 1e9:.2f} GB of weights: {result.seconds:.0f} s, and a peak of "
        f"{result.peak / 1e9:.2f} GB ({result.peak / result.weights:.2f}x). "
        f"Partitions: {len(report.partitions)}, "
        f"nodes on ONNX Runtime: {len(report.fallback_nodes)}, verified: {report.summary.verified}."
    )
    print("  GB by stage:", ", ".join(f"{stage} {peak / 1e9:.2f}" for stage, peak in result.peaks.items()))
    print("  seconds by stage:", ", ".join(f"{stage.name} {stage.seconds:.0f}" for stage in report.stages))
    print(
        "  speed-up:",
        ", ".join(f"{each.phase} {each.speedup:.2f}x" for each in report.throughput),
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--layers", type=int, nargs="+", default=[1, 10], help="of each model; 0.43 GB a layer"
    )
    results = []
    for layers in sorted(parser.parse_args().layers):
        results.append(measure(layers))
        show(results[-1])
    small, large = results[0], results[-1]
    if large is not small:
        memory = large.peak / large.weights
        growth = (large.seconds / small.seconds) / (large.weights / small.weights)
        print(f"Memory: {memory:.2f}x the weights (target {MOST_MEMORY}). Time: {growth:.2f}x linear growth.")
        is_whole = not large.report.fallback_nodes and large.report.summary.verified == "model"
        sys.exit(0 if is_whole and memory < MOST_MEMORY and growth < MOST_TIME else "A target is missed.")


if __name__ == "__main__":
    main()
