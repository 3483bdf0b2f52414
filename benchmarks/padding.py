"""Encoders on a batch that is as padded as real text."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime

from benchmarks import baselines
from benchmarks.measure import MAX_ERROR, open_session, relative_error, time_pairs
from benchmarks.zoo import Feeds, ZooModel

# For each, the option `padded_outputs`. An embedder that returns every token needs "zero".
ENCODERS = {"minilm": "zero", "distilbert": "exact"}
ROWS, LENGTH, PADDING = 16, 128, 0.62
_MASK = "attention_mask"

Compiler = Callable[[Path, Mapping[str, object], str, Mapping[str, object]], onnxruntime.InferenceSession]


def lengths() -> np.ndarray:
    """One row fills the batch, as a tokenizer pads to the longest. The others vary threefold."""
    mean = ((1 - PADDING) * ROWS - 1) * LENGTH / (ROWS - 1)
    others = np.linspace(mean / 2, 3 * mean / 2, ROWS - 1).round().astype(int)
    return np.random.default_rng(0).permutation([LENGTH, *others])


def padded_row(model: ZooModel, compiled: Compiler, threads: int, pairs: int) -> tuple[dict[str, str], bool]:
    """The cells, and whether the values are right."""
    path, option = model.build(), ENCODERS[model.name]
    sizes = {"batch_size": ROWS, "sequence_length": LENGTH}
    live = np.arange(LENGTH) < lengths()[:, None]
    whole = model.timed_inputs(**sizes)
    feeds = {**whole, _MASK: live.astype(np.int64)}
    ours = compiled(path, sizes, f"{model.name}-padded", {"padded_outputs": option})
    one_row = {"batch_size": 1, "sequence_length": {"min": 1, "opt": int(lengths().mean()), "max": LENGTH}}
    alone, theirs = compiled(path, one_row, f"{model.name}-rows", {}), open_session(path, threads)
    rows = [{name: x[n : n + 1, :length] for name, x in whole.items()} for n, length in enumerate(lengths())]

    expected = theirs.run(None, feeds)
    if option == "zero":
        expected = [np.where(live[..., None], each, 0) for each in expected]
    error = relative_error(ours.run(None, feeds), expected)

    def race(rival: Callable[[], object], given: Feeds = feeds, pause: float = 0.0) -> str:
        return f"{time_pairs(rival, partial(ours.run, None, given), pairs, pause=pause).ratio:.2f}x"

    cells = {"model": model.name, "padded_outputs": option, "padding": f"{1 - live.mean():.0%}"}
    cells |= {"error": f"{error:.0e}", "vs ORT": race(partial(theirs.run, None, feeds))}
    if baselines.has_openvino() and (rival := baselines.openvino_runner(path, feeds, threads)):
        cells["vs OpenVINO"] = race(rival, pause=baselines.PAUSE_SECONDS)
    cells["vs Kiln, row by row"] = race(lambda: [alone.run(None, row) for row in rows])
    cells["unpadded, vs ORT"] = race(partial(theirs.run, None, whole), whole)
    return cells, error <= MAX_ERROR
