"""Compare an artifact with its original in stock ONNX Runtime, without the compiler's own checking code."""

import math
import statistics
import time
import timeit
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import onnxruntime
from numpy.typing import NDArray

if TYPE_CHECKING:  # The zoo needs onnx, which the GPU benchmark's host may lack.
    from benchmarks.zoo import Feeds, ZooModel

WARM_UP_PAIRS = 3
SHORTEST_SAMPLE_SECONDS = 0.002
MAX_ERROR = 1e-3
ERRORS_ONLY = 3


@dataclass(frozen=True)
class Speed:
    original_ms: float
    artifact_ms: float
    ratio: float  # The median over pairs of the original's time over the artifact's.


def open_session(
    model: Path,
    threads: int,
    library: Path | None = None,
    *,
    optimize: bool = True,
    providers: Sequence[str] = ("CPUExecutionProvider",),
) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = ERRORS_ONLY
    if not optimize:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = threads
    # Otherwise the idle session's threads keep spinning, and take a core from the one being timed.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    if library is not None:
        options.register_custom_ops_library(str(library))
    return onnxruntime.InferenceSession(str(model), options, providers=list(providers))


def relative_error(actual: Sequence[NDArray[Any]], expected: Sequence[NDArray[Any]]) -> float:
    """The worst output's largest error over its largest magnitude; infinite for a NaN or a wrong shape."""
    if [(array.shape, array.dtype) for array in actual] != [(array.shape, array.dtype) for array in expected]:
        return math.inf
    worst = 0.0
    for got, wanted in zip(actual, expected, strict=True):
        error = float(np.abs(got - wanted).max(initial=0))
        if not math.isfinite(error):
            return math.inf
        worst = max(worst, error / (float(np.abs(wanted).max(initial=0)) or 1.0))
    return worst


def allowed_error(model: "ZooModel", feeds: "Feeds", expected: Sequence[NDArray[Any]]) -> float:
    """Rounding moves a quantised model's results even within ORT, but by less than quantising did."""
    from benchmarks.zoo import ZOO

    if not model.quantised_from:
        return MAX_ERROR
    return relative_error(expected, open_session(ZOO[model.quantised_from].build(), 1).run(None, feeds))


def calls_for_a_sample(run: Callable[[], object]) -> int:
    """A model of microseconds is timed in bursts, which a timer and a scheduler resolve better."""
    return math.ceil(SHORTEST_SAMPLE_SECONDS / min(timeit.repeat(run, number=1, repeat=3)))


def time_pairs(
    original: Callable[[], object],
    artifact: Callable[[], object],
    pairs: int,
    clock: Callable[[], float] = time.perf_counter,
    *,
    pause: float = 0.0,
    calls: int = 1,
) -> Speed:
    """Time both in turn. A shared machine's speed drifts, so only neighbouring runs are comparable.

    Each sample is the mean of `calls` calls, after a `pause` in which the other side's threads stop spinning.
    """

    def seconds(run: Callable[[], object]) -> float:
        time.sleep(pause)
        start = clock()
        for _ in range(calls):
            run()
        return (clock() - start) / calls

    def pair(index: int) -> tuple[float, float]:
        if index % 2:  # Neither side always goes first.
            artifact_seconds = seconds(artifact)
            return seconds(original), artifact_seconds
        return seconds(original), seconds(artifact)

    times = [pair(index) for index in range(WARM_UP_PAIRS + pairs)][WARM_UP_PAIRS:]
    return Speed(
        original_ms=1000 * statistics.median(before for before, _ in times),
        artifact_ms=1000 * statistics.median(after for _, after in times),
        ratio=statistics.median(before / after for before, after in times),
    )


def print_table(rows: Iterable[Mapping[str, str]]) -> None:
    """Each row at once, as Markdown, since the next may be minutes away."""
    for number, cells in enumerate(rows):
        for line in (cells, ["---"] * len(cells), cells.values())[2 * (number > 0) :]:
            print(f"| {' | '.join(line)} |", flush=True)
