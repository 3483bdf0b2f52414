"""Run the original on every case, keeping those that prove something."""

import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from kiln.artifact import MODEL_FILE
from kiln.compiler.check import variants
from kiln.compiler.check.cases import Case, candidates
from kiln.compiler.check.compare import arrays_in
from kiln.compiler.check.runner import Runner
from kiln.compiler.disposable import Failure, attempt, attempt_each
from kiln.compiler.graph.model import Graph
from kiln.compiler.partition import unchanged, write_model
from kiln.errors import CompileError, InvalidModelError, InvalidSamplesError
from kiln.request import Options

LOAD_SECONDS = 600.0
RUN_SECONDS = 300.0


@dataclass(frozen=True)
class Answer:
    """A case with the original's outputs."""

    case: Case
    outputs: Mapping[str, Any]
    seconds: float  # loading included, where this was the first run


@dataclass(frozen=True)
class Reference:
    directory: Path  # holds the loaded graph as a model of its own, with nothing compiled
    rival: Path  # what the artifact is timed against
    threads: int
    is_random: bool
    answers: tuple[Answer, ...]  # the usual shape first
    skipped: Mapping[str, str]  # for the label of each case that proved nothing, why


def run_reference(
    graph: Graph, upload: Path, directory: Path, options: Options, samples: Sequence[Case], threads: int
) -> Reference:
    directory.mkdir()
    write_model(graph, unchanged(graph), directory)
    is_random = variants.draws_at_random(graph)
    # The uploaded file is the better witness, as it has not been through Kiln at all.
    model = directory / MODEL_FILE if options.outputs else upload
    if is_random:
        model = variants.save_in(directory, variants.load(directory))
    rival = model
    if options.low_precision_io:  # Only the loaded graph has the artifact's types at its edges.
        model = variants.save_in(directory, variants.load(directory))
    runner = Runner(model, threads, is_random=is_random)
    checks = candidates(graph, options, samples)
    results = attempt_each(lambda label: _first_accepted(runner, checks[label]), list(checks), RUN_SECONDS)
    answers = tuple(result for result in results if isinstance(result, Answer))
    if not answers:
        opened = attempt(lambda: bool(runner.session), LOAD_SECONDS)
        if isinstance(opened, Failure):
            raise InvalidModelError(f"ONNX Runtime cannot load the model: {opened.message}")
    failures = {
        label: result for label, result in zip(checks, results, strict=True) if isinstance(result, Failure)
    }
    if options.verify and not answers and failures and all(map(_lacked_memory, failures.values())):
        raise CompileError(
            "There is not enough memory to run the original model, so nothing can be checked. Hint smaller "
            "shapes, or use a host with more memory. A worker's limit is KILN_MAX_MEMORY_BYTES.",
            code="out_of_memory",
        )
    for sample in samples:
        if sample.label in failures:
            raise InvalidSamplesError(
                f"{sample.label.capitalize()} proves nothing: {failures[sample.label].message}. "
                "Send inputs that the original answers."
            )
    skipped = {label: failure.message for label, failure in failures.items()}
    return Reference(directory, rival, threads, is_random, answers, skipped)


def _first_accepted(runner: Runner, cases: Iterator[Case]) -> Answer | Failure:
    reasons = []
    for case in cases:
        started = time.perf_counter()
        try:
            outputs = runner.run(case.feeds)
        except Exception as error:  # ORT's errors share no narrower base.
            reasons.append(f"the original rejects these inputs ({' '.join(str(error).split())[:400]})")
            continue
        if not _only_nan(outputs):
            return Answer(case, outputs, time.perf_counter() - started)
        reasons.append("the original answers with nothing but NaN")
    return Failure("error", reasons[0])


def _lacked_memory(failure: Failure) -> bool:
    # ORT has no error type for this, only the words of its arena and of the C++ library.
    return any(
        words in failure.message for words in ("Failed to allocate memory", "bad_alloc", "MemoryError")
    )


def _only_nan(outputs: Mapping[str, Any]) -> bool:
    arrays = [array for array in arrays_in(list(outputs.values())) if array.size]
    return bool(arrays) and all(array.dtype.kind == "f" and np.isnan(array).all() for array in arrays)
