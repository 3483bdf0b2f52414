"""Check partitions on the tensors at their edges, then the whole model."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import TypeAlias

import onnx

from kiln.artifact import LIBRARY_FILE
from kiln.compiler.check import variants
from kiln.compiler.check.compare import Difference, Tolerance, compare, worst, worst_of_runs
from kiln.compiler.check.inputs import Feeds
from kiln.compiler.check.reference import Edges, Reference, Tensors
from kiln.compiler.check.runner import runs_of_each_case
from kiln.compiler.frontend.graph.model import Graph
from kiln.compiler.support.disposable import Failure, attempt, attempt_each
from kiln.errors import CompileError, quote

Differences: TypeAlias = list[dict[str, Difference]]  # for each case, for each output

# A lone value on the edge of a step crosses it in only every other trial.
_NOISE_TRIALS, _NOISE_TRIALS_WITH_STEPS = 4, 12
_GPU_UNUSABLE = "Kiln: the GPU cannot be used: "  # as link/host/cuda/driver.c says it


@dataclass(frozen=True)
class Outcome:
    """The result of checking a partition or a model."""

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
        reference, every = self.reference, tuple(partitions)
        built = cache(lambda: variants.Slicer(directory))

        # Made in the process that uses them: they can be far too large to send through a pipe.
        @cache
        def tensors_at(some: tuple[Edges, ...]) -> list[Tensors] | str:
            try:
                return reference.edge_tensors(some)
            except Exception as error:  # ORT's errors share no narrower base.
                return quote(" ".join(str(error).split()), 400)

        def check(edges: Edges) -> Outcome:
            if isinstance(tensors := tensors_at(every), str):
                tensors = tensors_at((edges,))
            if isinstance(tensors, str):
                fault = f"the original does not give the tensors at its edges: {tensors}"
                return Outcome(fault=fault, code="unchecked")
            given = {name: tensors[0][name] for name in edges.inputs}
            alone = built().cut(edges.outputs, given)
            run = reference.variant_runner(directory, alone, directory / LIBRARY_FILE).run
            expected = [{name: case[name] for name in edges.outputs} for case in tensors]
            return self._judge(run, tensors, expected, lambda: reference.slicer().cut(edges.outputs, given))

        return [_outcome(result) for result in attempt_each(check, partitions, reference.timeout)]

    def model(self, directory: Path) -> Outcome:
        """Check the whole artifact in `directory`."""
        return self.outputs_of(lambda: self.reference.artifact_runner(directory).run)

    def plain_model(self, directory: Path) -> Outcome:
        """Check a model that has nothing compiled."""
        runner = self.reference.variant_runner
        return self.outputs_of(lambda: runner(directory, variants.load(directory), optimize=True).run)

    def outputs_of(self, load: Callable[[], Callable[[Feeds], Tensors]]) -> Outcome:
        """Check the whole model, as the function that `load` returns runs it."""
        reference, answers = self.reference, self.reference.answers

        def check() -> Outcome:
            feeds, expected = [each.case.feeds for each in answers], [each.outputs for each in answers]
            return self._judge(load(), feeds, expected, lambda: reference.slicer().cut(list(expected[0]), {}))

        return _outcome(attempt(check, reference.timeout))

    def _judge(
        self,
        run: Callable[[Feeds], Tensors],
        feeds: Sequence[Feeds],
        expected: Sequence[Tensors],
        original: Callable[[], onnx.ModelProto],
    ) -> Outcome:
        found = self._differences(run, feeds, expected, runs_of_each_case(self.reference.on_gpu))
        errors = tuple({name: difference.error for name, difference in case.items()} for case in found)
        misses = [(n, name) for n, case in enumerate(found) for name in case if not case[name].passes]
        excess = max((difference.excess for case in found for difference in case.values()), default=0.0)
        if not misses:
            return Outcome(errors, excess=excess)
        model = original()
        noise = {name: Difference() for _, name in misses}
        trials = _NOISE_TRIALS_WITH_STEPS if variants.has_steps(model) else _NOISE_TRIALS
        for trial in range(trials if self.allows_noise else 0):
            perturbed = variants.perturbed(model, self.graph, trial)
            runner = self.reference.variant_runner(self.reference.directory, perturbed)
            # Whether a value lands on a rounding boundary is luck, so the cases pool their evidence.
            for case in self._differences(runner.run, feeds, expected):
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
        self,
        run: Callable[[Feeds], Tensors],
        feeds: Sequence[Feeds],
        expected: Sequence[Tensors],
        runs: int = 1,
    ) -> Differences:
        strict = replace(self.tolerance, precision="fp32")

        def differences(actual: Tensors, wanted: Tensors) -> dict[str, Difference]:
            return {
                name: compare(actual[name], tensor, self.tolerance if name in self.narrowed else strict)
                for name, tensor in wanted.items()
            }

        return [
            worst_of_runs([differences(run(given), wanted) for _ in range(runs)])
            for given, wanted in zip(feeds, expected, strict=True)
        ]


def _outcome(result: Outcome | Failure) -> Outcome:
    if isinstance(result, Failure):
        if cause := result.message.partition(_GPU_UNUSABLE)[2]:  # No node is to blame for that.
            raise CompileError(f"The GPU cannot be used: {cause}", code="gpu_unusable")
        return Outcome(fault=f"running it failed: {result.message}", code="run_failed", excess=math.inf)
    return result
