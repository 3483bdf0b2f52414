"""Check partitions on the tensors at their edges, then the whole model; and time both."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any, TypeAlias

import onnx

from kiln.artifact import LIBRARY_FILE, MODEL_FILE
from kiln.compiler.check import variants
from kiln.compiler.check.compare import Difference, Tolerance, compare, worst
from kiln.compiler.check.inputs import Feeds
from kiln.compiler.check.reference import Reference
from kiln.compiler.check.runner import Runner, saturates
from kiln.compiler.check.steps import step_seconds
from kiln.compiler.check.timing import Stopwatch
from kiln.compiler.disposable import Failure, attempt, attempt_each
from kiln.compiler.graph.model import Graph
from kiln.errors import quote
from kiln.report import Timing

Tensors: TypeAlias = Mapping[str, Any]
Differences: TypeAlias = list[dict[str, Difference]]  # for each case, for each output

# A kernel has hung once it takes this long, plus so many times the original's time.
PATIENCE_SECONDS = 60.0
PATIENCE_FACTOR = 100
# A lone value on the edge of a step crosses it in only every other trial.
_NOISE_TRIALS, _NOISE_TRIALS_WITH_STEPS = 4, 12
_KERNEL_SECONDS = 0.1
_USUAL_SECONDS, _OTHER_SECONDS = 3.0, 0.7  # for timing one shape
_MOST_TIMED_SHAPES = 8
_UNTIMED = ("awkward", "empty")


@dataclass(frozen=True)
class Edges:
    """The names of the tensors that a partition's node reads and writes."""

    inputs: tuple[str, ...]
    outputs: tuple[str, ...]


@dataclass(frozen=True)
class Outcome:
    """How a partition or a model fared."""

    errors: tuple[Mapping[str, float], ...] = ()  # for each case, for each output
    fault: str | None = None
    code: str = "wrong_values"
    amplifies: bool = False  # it passed only because the original differs as much from itself
    comparable: bool = True
    case: int = 0  # the one that shows the fault, where that is known
    excess: float = 0.0  # the largest error, as a multiple of what is allowed

    @property
    def max_error(self) -> float | None:
        return max((error for case in self.errors for error in case.values()), default=None)


@dataclass(frozen=True)
class Checker:
    graph: Graph
    reference: Reference
    tolerance: Tolerance
    narrowed: frozenset[str] = frozenset()  # the tensors for which the tolerance's precision counts
    allows_noise: bool = True

    def partitions(self, directory: Path, partitions: Sequence[Edges]) -> list[Outcome]:
        """Check each of the partitions that are built in `directory`."""
        every = tuple(partitions)
        built = cache(lambda: variants.Slicer(directory))

        # Made in the process that uses them: they can be far too large to send through a pipe.
        @cache
        def tensors_at(some: tuple[Edges, ...]) -> list[Tensors] | str:
            try:
                return self.edge_tensors(some)
            except Exception as error:  # ORT's errors share no narrower base.
                return quote(" ".join(str(error).split()), 400)

        def check(edges: Edges) -> Outcome:
            if isinstance(tensors := tensors_at(every), str):
                tensors = tensors_at((edges,))
            if isinstance(tensors, str):
                fault = f"the original does not give the tensors at its edges: {tensors}"
                return Outcome(fault=fault, code="unchecked")
            given = {name: tensors[0][name] for name in edges.inputs}
            runner = self._runner(directory, built().cut(edges.outputs, given), directory / LIBRARY_FILE)
            expected = [{name: case[name] for name in edges.outputs} for case in tensors]
            return self._judge(
                runner.run, tensors, expected, lambda: self._original().cut(edges.outputs, given)
            )

        return [_outcome(result) for result in attempt_each(check, partitions, self.patience)]

    def model(self, directory: Path) -> Outcome:
        """Check the whole artifact in `directory`."""
        return self.outputs_of(lambda: self._whole(directory).run)

    def plain_model(self, directory: Path) -> Outcome:
        """Check a model that has nothing compiled."""
        return self.outputs_of(lambda: self._runner(directory, variants.load(directory), optimize=True).run)

    def outputs_of(self, load: Callable[[], Callable[[Feeds], Tensors]]) -> Outcome:
        """Check the whole model, as the function that `load` returns runs it."""
        answers = self.reference.answers

        def check() -> Outcome:
            feeds, expected = [each.case.feeds for each in answers], [each.outputs for each in answers]
            return self._judge(load(), feeds, expected, lambda: self._original().cut(list(expected[0]), {}))

        return _outcome(attempt(check, self.patience))

    def time_model(self, directory: Path, stopwatch: Stopwatch) -> tuple[Timing, ...] | Failure:
        """The whole artifact beside the original, at the usual shape first."""
        first, *others = (answer.case for answer in self.reference.answers)
        cases = [first, *(case for case in others if case.label not in _UNTIMED)]
        shapes = {tuple(case.dimensions.items()): case for case in reversed(cases)}
        cases = [case for case in cases if shapes[tuple(case.dimensions.items())] is case]

        def race() -> tuple[Timing, ...]:
            original, compiled = Runner(self.reference.rival, self.reference.threads), self._whole(directory)
            return tuple(
                stopwatch.race(
                    original.bound(case.feeds),
                    compiled.bound(case.feeds),
                    case,
                    _USUAL_SECONDS if case is first else _OTHER_SECONDS,
                    decides=case is first,
                )
                for case in cases[:_MOST_TIMED_SHAPES]
            )

        with stopwatch.alone():
            return attempt(race, 4 * self.patience)

    def time_partitions(
        self, directory: Path, partitions: Sequence[Edges], stopwatch: Stopwatch
    ) -> list[Timing | None]:
        """Each partition beside the nodes that it replaces, at the usual shape, in one shape's budget."""
        case = self.reference.answers[0].case
        usual = self.on_case(0)
        prepared = cache(
            lambda: (usual.edge_tensors(partitions)[0], variants.Slicer(directory), self._original())
        )

        def race(edges: Edges) -> Timing:
            tensors, built, original = prepared()
            given = {name: tensors[name] for name in edges.inputs}
            before = self._runner(self.reference.directory, original.cut(edges.outputs, given), optimize=True)
            after = self._runner(directory, built.cut(edges.outputs, given), directory / LIBRARY_FILE)
            budget = _USUAL_SECONDS / len(partitions)
            return stopwatch.race(before.bound(tensors), after.bound(tensors), case, budget)

        with stopwatch.alone():
            results = attempt_each(race, partitions, self.patience)
        return [None if isinstance(result, Failure) else result for result in results]

    def time_kernels(self, directory: Path, stopwatch: Stopwatch) -> Mapping[int, Sequence[float]]:
        """For each partition, the seconds of its kernel calls in the usual case. Empty if that fails."""
        feeds, threads = self.reference.answers[0].case.feeds, self.reference.threads
        with stopwatch.alone():
            times = attempt(
                lambda: step_seconds([directory], feeds, threads, _KERNEL_SECONDS, fewest_runs=2)[0],
                self.patience,
            )
        return {} if isinstance(times, Failure) else times

    def on_case(self, number: int) -> "Checker":
        return replace(self, reference=replace(self.reference, answers=(self.reference.answers[number],)))

    @property
    def patience(self) -> float:
        return PATIENCE_SECONDS + PATIENCE_FACTOR * sum(answer.seconds for answer in self.reference.answers)

    def _original(self) -> variants.Slicer:
        return variants.Slicer(self.reference.directory)

    def _whole(self, directory: Path) -> Runner:
        is_random = self.reference.is_random
        model = variants.save_in(directory, variants.load(directory)) if is_random else directory / MODEL_FILE
        return Runner(model, self.reference.threads, directory / LIBRARY_FILE, is_random=is_random)

    def _runner(
        self, directory: Path, model: onnx.ModelProto, library: Path | None = None, *, optimize: bool = False
    ) -> Runner:
        is_random = self.reference.is_random and library is None
        # The setting that keeps 8-bit products exact works through an optimisation.
        optimize = optimize or (library is None and saturates(model))
        return Runner(
            variants.save_in(directory, model), self.reference.threads, library, optimize, is_random
        )

    def edge_tensors(self, partitions: Sequence[Edges]) -> list[Tensors]:
        """For each case, its inputs and every tensor at these edges, from one run of the original."""
        names = dict.fromkeys(name for edges in partitions for name in (*edges.inputs, *edges.outputs))
        runner = self._runner(self.reference.directory, self._original().cut(list(names), {}))
        return [{**answer.case.feeds, **runner.run(answer.case.feeds)} for answer in self.reference.answers]

    def _judge(
        self,
        run: Callable[[Feeds], Tensors],
        feeds: Sequence[Feeds],
        expected: Sequence[Tensors],
        original: Callable[[], onnx.ModelProto],
    ) -> Outcome:
        found = self._differences(run, feeds, expected)
        errors = tuple({name: difference.error for name, difference in case.items()} for case in found)
        misses = [(n, name) for n, case in enumerate(found) for name in case if not case[name].passes]
        excess = max((difference.excess for case in found for difference in case.values()), default=0.0)
        if not misses:
            return Outcome(errors, excess=excess)
        model = original()
        noise = {name: Difference() for _, name in misses}
        trials = _NOISE_TRIALS_WITH_STEPS if variants.has_steps(model) else _NOISE_TRIALS
        for trial in range(trials if self.allows_noise else 0):
            nudged = self._runner(self.reference.directory, variants.nudged(model, self.graph, trial))
            # Whether a value lands on a rounding boundary is luck, so the cases pool their evidence.
            for case in self._differences(nudged.run, feeds, expected):
                noise = {name: worst([noise[name], case[name]]) for name in noise}
            misses = [(n, name) for n, name in misses if not found[n][name].is_within(noise[name])]
            if not misses:  # More trials could only widen the allowance.
                comparable = not any(each.is_overwhelming for each in noise.values())
                return Outcome(errors, amplifies=True, comparable=comparable, excess=excess)
        telling = [(number, name) for number, name in misses if not noise[name].is_overwhelming]
        number, name = (telling or misses)[0]
        label = self.reference.answers[number].case.label
        fault = f"{quote(name)} differs from the original's in the {label} check: {found[number][name]}"
        return Outcome(errors, fault, comparable=bool(telling), case=number, excess=excess)

    def _differences(
        self, run: Callable[[Feeds], Tensors], feeds: Sequence[Feeds], expected: Sequence[Tensors]
    ) -> Differences:
        strict = replace(self.tolerance, precision="fp32")
        return [
            {
                name: compare(actual[name], tensor, self.tolerance if name in self.narrowed else strict)
                for name, tensor in wanted.items()
            }
            for actual, wanted in zip(map(run, feeds), expected, strict=True)
        ]


def _outcome(result: Outcome | Failure) -> Outcome:
    if isinstance(result, Failure):
        return Outcome(fault=f"running it failed: {result.message}", code="run_failed", excess=math.inf)
    return result
