"""Measure activations on inputs that the quantised model is not judged on. Run it in a disposable process."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from kiln.compiler.check import Reference
from kiln.compiler.check.cases.inputs import Feeds, InputGenerator
from kiln.compiler.check.original.reference import Answer
from kiln.compiler.frontend.graph.model import Graph
from kiln.compiler.frontend.quantize.int8 import Activations

_HELD_OUT = 4  # One sample in so many is.
_GENERATED_CASES, _UNUSED_SEED = 4, 1 << 16  # The checks take their seeds from 0 on.
_JITTER = 0.05


def held_out(reference: Reference) -> list[Answer]:
    """The cases to judge on. Samples are real, so beside them generated inputs do not count."""
    return _samples(reference)[::_HELD_OUT] or list(reference.answers)


def observe(graph: Graph, reference: Reference, names: Sequence[str]) -> dict[str, Activations]:
    """A tensor is missing if it was always empty."""
    runner = reference.original.runner_of(names)
    seen: dict[str, Activations] = {}
    for feeds in _calibration_inputs(graph, reference):
        with suppress(Exception):  # The original may reject generated inputs, and ORT's errors share no base.
            for name, tensor in runner.run(feeds).items():
                if tensor.size:
                    seen[name] = _widened(seen.get(name), tensor)
    return seen


def _samples(reference: Reference) -> list[Answer]:
    return [answer for answer in reference.answers if answer.case.is_sample]


def _calibration_inputs(graph: Graph, reference: Reference) -> Iterator[Feeds]:
    samples, random = [answer.case.feeds for answer in _samples(reference)], np.random.default_rng(0)
    if len(samples) > 1:
        yield from (feeds for nth, feeds in enumerate(samples) if nth % _HELD_OUT)
    elif samples and any(map(_is_signal, samples[0].values())):
        yield {name: _jittered(x, random) if _is_signal(x) else x for name, x in samples[0].items()}
    else:
        usual, generator = reference.answers[0].case.dimensions, InputGenerator(graph)
        sizes = {symbol: usual[symbol.name] for symbol in graph.input_symbols if symbol.name in usual}
        yield from (generator.feeds(sizes, seed=_UNUSED_SEED + nth) for nth in range(_GENERATED_CASES))


def _is_signal(feed: Any) -> bool:
    """Whether a small change leaves it meaningful, as it does not an id or a setting."""
    return (
        isinstance(feed, np.ndarray) and feed.size > 1 and (feed.dtype.kind == "f" or feed.dtype == np.uint8)
    )


def _jittered(signal: np.ndarray, random: np.random.Generator) -> np.ndarray:
    changed = signal * random.normal(1, _JITTER, signal.shape)
    return np.asarray(np.clip(changed, signal.min(), signal.max()).astype(signal.dtype))


def _widened(before: Activations | None, tensor: np.ndarray) -> Activations:
    rows = tensor.reshape(-1, tensor.shape[-1])
    lows, highs = rows.min(0, initial=0), rows.max(0, initial=0)
    low, high, peaks = lows.min(), highs.max(), np.maximum(-lows, highs)
    if before:
        low, high = np.minimum(low, before.low), np.maximum(high, before.high)
        # The last axis of an image varies, and its peaks are not used.
        peaks = np.maximum(peaks, before.peaks) if peaks.shape == before.peaks.shape else peaks
    return Activations(float(low), float(high), peaks)
