"""The original's answers to the cases that prove something."""

import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from kiln.compiler.check.cases.inputs import Case, Feeds, InPlace
from kiln.compiler.check.judge.compare import arrays_in
from kiln.compiler.check.original.runner import Runner, Tensors
from kiln.compiler.check.original.variants import Original
from kiln.compiler.ir.dims import Symbol
from kiln.compiler.support.disposable import Failure

# A kernel has hung once it takes this long, plus so many times the original's time.
PATIENCE_SECONDS = 60.0
PATIENCE_FACTOR = 100
COSTLY_SECONDS = 0.75  # of processor time, for one run


@dataclass(frozen=True)
class Edges:
    """The names of the tensors that a partition's node reads and writes."""

    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    body: str = ""  # the one that it lies in


@dataclass(frozen=True)
class Answer:
    """A case with the original's outputs."""

    case: Case
    outputs: Tensors
    seconds: float  # loading included, where this was the first run
    entries: Mapping[str, Tensors] = field(default_factory=dict)  # for each body that ran, the loops' inputs
    is_costly: bool = False  # too slow to run in every noise trial


@dataclass(frozen=True)
class Reference:
    original: Original
    baseline: Path  # what the artifact is timed against
    answers: tuple[Answer, ...]  # the usual shape first, and the hard cases last
    skipped: Mapping[str, str]  # for the label of each case that proved nothing, why
    sizes: Mapping[Symbol, int] = field(default_factory=dict)  # in the usual case, where they were measured
    safe_in_place: str | None = None  # the label of a case that it answers alike with outputs over inputs

    @property
    def unpadded_feeds(self) -> Feeds:
        """The usual case's. The kernels that are reported and tuned are those for a batch without padding."""
        feeds, mask = self.answers[0].case.feeds, self.original.graph.padding
        if mask is None or isinstance(feeds, InPlace):
            return feeds
        values = feeds[mask.name]
        live = mask.pad + 1 if mask.live is None else mask.live
        return {**feeds, mask.name: np.where(values == mask.pad, live, values).astype(values.dtype)}

    @property
    def timeout(self) -> float:
        return PATIENCE_SECONDS + PATIENCE_FACTOR * sum(answer.seconds for answer in self.answers)

    def on_case(self, number: int) -> "Reference":
        return replace(self, answers=(self.answers[number],))

    def cases_within(self, body: str) -> list[int]:
        return [number for number, answer in enumerate(self.answers) if not body or body in answer.entries]

    def within(self, body: str) -> "Reference":
        """Only the cases that enter the body, each with feeds from which the body's tensors follow."""
        answers = (self.answers[number] for number in self.cases_within(body))
        fed = (
            replace(each, case=replace(each.case, feeds={**each.case.feeds, **each.entries.get(body, {})}))
            for each in answers
        )
        return replace(self, answers=tuple(fed))

    def edge_tensors(self, partitions: Sequence[Edges]) -> list[Tensors]:
        """For each case, its inputs and every tensor at these edges, from one run of the original."""
        runner = self.original.runner_of(
            name for each in partitions for name in (*each.inputs, *each.outputs)
        )
        return [{**answer.case.feeds, **runner.run(answer.case.feeds)} for answer in self.answers]


def first_accepted(runner: Runner, cases: Iterator[Case]) -> Answer | Failure:
    """The original's answer to one of these cases, or why it gave none to the first."""
    failures = []
    for case in cases:
        started = time.perf_counter()
        try:
            runner.session  # noqa: B018  Loading is no part of a case's cost.
            loaded = time.process_time()
            outputs = runner.run(case.feeds)
        except Exception as error:  # ORT's errors share no narrower base.
            reason = f"the original rejects these inputs ({' '.join(str(error).split())[:400]})"
            failures.append(Failure("memory" if isinstance(error, MemoryError) else "error", reason))
            continue
        if not _only_nan(outputs):
            is_costly = time.process_time() - loaded > COSTLY_SECONDS
            return Answer(case, outputs, time.perf_counter() - started, is_costly=is_costly)
        failures.append(Failure("error", "the original answers with nothing but NaN"))
    return failures[0] if failures else Failure("error", "there are no such inputs")


def _only_nan(outputs: Tensors) -> bool:
    arrays = [array for array in arrays_in(list(outputs.values())) if array.size]
    return bool(arrays) and all(array.dtype.kind == "f" and np.isnan(array).all() for array in arrays)
