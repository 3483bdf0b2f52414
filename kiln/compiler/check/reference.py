"""The original's answers to the cases that prove something, and the sessions that compare with them."""

import signal
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import onnx

from kiln.artifact import LIBRARY_FILE, MODEL_FILE, named
from kiln.base.errors import CompileError, InvalidModelError, InvalidSamplesError
from kiln.compiler.check import draws, variants
from kiln.compiler.check.body_cases import with_bodies_entered
from kiln.compiler.check.cases import Case, Recipe, by_name, candidates, recipes
from kiln.compiler.check.compare import arrays_in
from kiln.compiler.check.decoders import find_decoder
from kiln.compiler.check.entries import Tracer
from kiln.compiler.check.generation import OwnCaches, generation
from kiln.compiler.check.growth import affordable_recipes
from kiln.compiler.check.inputs import HARD_STYLES, Feeds
from kiln.compiler.check.runner import Runner, has_blocked_weights, lacked_memory, saturates
from kiln.compiler.frontend.graph.model import Graph
from kiln.compiler.frontend.partition import unchanged, write_model
from kiln.compiler.ir.dims import Symbol
from kiln.compiler.support.disposable import Failure, attempt, attempt_each
from kiln.spec.options import Options
from kiln.target import CPU, Device

Tensors: TypeAlias = Mapping[str, Any]

LOAD_SECONDS = 600.0
RUN_SECONDS = 300.0
# A kernel has hung once it takes this long, plus so many times the original's time.
PATIENCE_SECONDS = 60.0
PATIENCE_FACTOR = 100
COSTLY_SECONDS = 0.75  # of processor time, for one run
HARD_CASE_SECONDS = 30  # On zeros, a loop in the original may never end.
_GENERATION = "generation"  # the label of a decoder's prompt and steps together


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
    write_graph: Callable[[], Path]  # gives `directory`
    rival: Path  # what the artifact is timed against
    threads: int
    is_random: bool
    answers: tuple[Answer, ...]  # the usual shape first, and the hard cases last
    skipped: Mapping[str, str]  # for the label of each case that proved nothing, why
    device: Device = CPU  # of the artifacts that are compared with it
    levels: tuple[str, ...] = ("",)  # those of the artifacts' CPU levels to check; "" is the best
    artifact_name: str | None = None  # that of a finished one, whose files have their final names
    reopens: bool = False  # whether it takes a new session to repeat the random draws
    sizes: Mapping[Symbol, int] = field(default_factory=dict)  # in the usual case, where they were measured
    pinned: Tensors = field(default_factory=dict)  # the inputs that only the rival takes

    @property
    def directory(self) -> Path:
        """Holds the loaded graph as a model of its own, with nothing compiled. Many compiles never ask."""
        return self.write_graph()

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

    def tracer(self) -> Tracer:
        slicer = cache(self.slicer)
        return Tracer(lambda names: self.variant_runner(self.directory, slicer().cut(names, {})))

    def slicer(self) -> variants.Slicer:
        return variants.Slicer(self.directory)

    def artifact_runner(self, directory: Path) -> Runner:
        """For the whole artifact in `directory`, with the same random draws as the original."""
        model, library = (directory / named(each, self.artifact_name) for each in (MODEL_FILE, LIBRARY_FILE))
        if self.is_random:
            model = variants.save_in(directory, variants.load(directory, model.name))
        return Runner(model, self.threads, library, reopens=self.reopens)

    def at_each_level(self, runner: Runner) -> list[Callable[[Feeds], Tensors]]:
        return [replace(runner, level=level).run for level in self.levels]

    def variant_runner(
        self, directory: Path, model: onnx.ModelProto, library: Path | None = None, *, optimize: bool = False
    ) -> Runner:
        """For a model that derives from the one in `directory`."""
        reopens = self.reopens and library is None
        # The setting that keeps 8-bit products exact works through an optimisation, as do int8 activations
        # for blocked weights.
        optimize = optimize or (library is None and (saturates(model) or has_blocked_weights(model)))
        return Runner(variants.save_in(directory, model), self.threads, library, optimize, reopens)

    def edge_tensors(self, partitions: Sequence[Edges]) -> list[Tensors]:
        """For each case, its inputs and every tensor at these edges, from one run of the original."""
        names = dict.fromkeys(name for edges in partitions for name in (*edges.inputs, *edges.outputs))
        runner = self.variant_runner(self.directory, self.slicer().cut(list(names), {}))
        return [{**answer.case.feeds, **runner.run(answer.case.feeds)} for answer in self.answers]


def run_reference(
    graph: Graph,
    upload: Path,
    directory: Path,
    options: Options,
    samples: Sequence[Case],
    threads: int,
    *,
    generates: bool = True,
) -> Reference:
    written = partial(_written, graph, directory)
    is_random = draws.draws_at_random(graph)
    # The uploaded file is the better witness, as it has not been through Kiln at all.
    model = written() / MODEL_FILE if options.outputs else upload
    reopens = False
    if is_random:
        repeatable = variants.load(written())
        model, reopens = variants.save_in(directory, repeatable), draws.needs_new_sessions(repeatable)
    rival = model
    if options.low_precision_io:  # Only the loaded graph has the artifact's types at its edges.
        model = variants.save_in(written(), variants.load(written()))
    runner = Runner(model, threads, reopens=reopens, pinned=graph.constants)
    generated = affordable_recipes(graph, model, recipes(graph, options, samples)) if generates else {}
    checks, caches = candidates(graph, generated, samples), OwnCaches(graph, runner)
    decoder = find_decoder(graph) if generates else None

    def answer(label: str) -> Mapping[str, Answer | Failure]:
        if decoder and label == _GENERATION:
            return generation(graph, decoder, partial(_first_accepted, runner))
        signal.signal(signal.SIGALRM, signal.SIG_DFL)  # It ends the disposable process.
        signal.alarm(HARD_CASE_SECONDS if label in HARD_STYLES else 0)
        result = _first_accepted(runner, map(caches.fill, checks[label]))
        signal.alarm(0)
        return {label: result}

    labels = [*checks, _GENERATION] if decoder and decoder.caches else list(checks)
    labels.sort(key=lambda label: label in HARD_STYLES)
    results: dict[str, Answer | Failure] = {}
    for label, found in zip(labels, attempt_each(answer, labels, RUN_SECONDS), strict=True):
        results |= {label: found} if isinstance(found, Failure) else found
    answers = tuple(result for result in results.values() if isinstance(result, Answer))
    if graph.bodies and generates:
        tracer = Reference(written, rival, threads, is_random, (), {}).tracer()
        fatal = {
            label for label, each in results.items() if isinstance(each, Failure) and each.kind != "error"
        }
        # What hung or crashed the original would do so again.
        wishes = [wish for wish in _wishes(generated, answers) if wish.label not in fatal]
        answers = tuple(with_bodies_entered(graph, answers, wishes, tracer, partial(_first_accepted, runner)))
    if all(each.case.is_hard for each in answers):
        answers = ()
        opened = attempt(lambda: bool(runner.session), LOAD_SECONDS)
        if isinstance(opened, Failure):
            raise InvalidModelError(f"ONNX Runtime cannot load the model: {opened.message}")
    failures = {
        label: result
        for label, result in results.items()
        if isinstance(result, Failure) and label not in HARD_STYLES
    }
    if (
        options.verify
        and not answers
        and failures
        and all(lacked_memory(f.message) for f in failures.values())
    ):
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
    answered = {answer.case.label for answer in answers}
    skipped = {label: failure.message for label, failure in failures.items() if label not in answered}
    return Reference(
        written, rival, threads, is_random, answers, skipped, reopens=reopens, pinned=graph.constants
    )


def _written(graph: Graph, directory: Path) -> Path:
    """By rename, as the process that is first to ask may die halfway."""
    if not directory.exists():
        unfinished = Path(tempfile.mkdtemp(dir=directory.parent))
        write_model(graph, unchanged(graph), unfinished)
        unfinished.rename(directory)
    return directory


def _wishes(generated: Mapping[str, Recipe], answers: Sequence[Answer]) -> list[Case]:
    """What each body should be checked on: the cases so far, and the sizes of those that were rejected."""
    samples = [answer.case for answer in answers if answer.case.is_sample and "usual" in generated]
    wishes = {
        label: Case(label, by_name(each.choices[0]), {}, is_timed=False) for label, each in generated.items()
    }
    wishes |= {answer.case.label: answer.case for answer in answers if not answer.case.is_sample}
    return [case for case in (*samples[:1], *wishes.values()) if case.label != "empty"]


def _first_accepted(runner: Runner, cases: Iterator[Case]) -> Answer | Failure:
    reasons = []
    for case in cases:
        started = time.perf_counter()
        try:
            runner.session  # noqa: B018  Loading is no part of a case's cost.
            loaded = time.process_time()
            outputs = runner.run(case.feeds)
        except Exception as error:  # ORT's errors share no narrower base.
            reasons.append(f"the original rejects these inputs ({' '.join(str(error).split())[:400]})")
            continue
        if not _only_nan(outputs):
            is_costly = time.process_time() - loaded > COSTLY_SECONDS
            return Answer(case, outputs, time.perf_counter() - started, is_costly=is_costly)
        reasons.append("the original answers with nothing but NaN")
    return Failure("error", reasons[0] if reasons else "there are no such inputs")


def _only_nan(outputs: Tensors) -> bool:
    arrays = [array for array in arrays_in(list(outputs.values())) if array.size]
    return bool(arrays) and all(array.dtype.kind == "f" and np.isnan(array).all() for array in arrays)
