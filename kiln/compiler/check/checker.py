"""Check partitions on the tensors at their edges, then the whole model."""

import math
from collections.abc import Callable, Collection, Generator, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cache, lru_cache, partial
from itertools import chain, islice
from pathlib import Path
from typing import TypeAlias

import onnx

from kiln.artifact import LIBRARY_FILE
from kiln.base.errors import CompileError, quote
from kiln.compiler.check import variants
from kiln.compiler.check.agreement import Agreement
from kiln.compiler.check.compare import Difference, Tolerance, arrays_in, compare, worst_of_runs
from kiln.compiler.check.declared import meets_declared_difference
from kiln.compiler.check.inputs import Feeds
from kiln.compiler.check.noise import overwhelms, pooled
from kiln.compiler.check.reference import Edges, Reference, Tensors
from kiln.compiler.check.runner import runs_of_each_case
from kiln.compiler.frontend.graph.model import Graph
from kiln.compiler.support.disposable import Failure, attempt, attempts

Differences: TypeAlias = list[dict[str, Difference]]  # for each case, for each output
Miss: TypeAlias = tuple[int, str]  # a case's number, and an output's name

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
    noise: Sequence[Mapping[str, Difference]] = ()  # for each case, for each output; empty unless measured
    agreement: Agreement | None = None  # of a whole model, in the outputs behind narrow nodes

    @property
    def max_error(self) -> float | None:
        return max((error for case in self.errors for error in case.values()), default=None)


Check: TypeAlias = Callable[[], Outcome]  # for a disposable process


@dataclass(frozen=True)
class Checker:
    graph: Graph
    reference: Reference
    tolerance: Tolerance
    narrowed: frozenset[str] = frozenset()  # the tensors for which the tolerance's precision counts
    allows_noise: bool = True
    min_cosine: float | None = None  # for the whole model's outputs among those tensors

    def partitions(self, directory: Path, partitions: Sequence[Edges]) -> list[Outcome]:
        """Check each of the partitions that are built in `directory`, on the cases that reach it."""
        return list(self._run(self._partition_checks(directory, partitions)))

    def partitions_and_model(
        self, directory: Path, partitions: Sequence[Edges]
    ) -> tuple[list[Outcome], Outcome | None]:
        """The model is checked only if each partition passes. All share a process, and so a GPU context."""
        checks = self._partition_checks(directory, partitions)
        whole = self._whole_check(partial(self._artifact_runs, directory))

        def last() -> Outcome:
            checks.clear()  # They hold the tensors at every edge.
            return whole()

        with closing(self._run(checks, last)) as outcomes:
            parts = list(islice(outcomes, len(partitions)))
            return parts, next(outcomes) if all(
                part.comparable and not part.fault for part in parts
            ) else None

    def _run(self, checks: list[Check], *more: Check) -> Generator[Outcome, None, None]:
        count = len(checks)

        def check(number: int) -> Outcome:
            return (checks[number] if number < count else more[number - count])()

        reference = self.reference
        with closing(
            attempts(
                check, range(count + len(more)), reference.timeout, restarts=reference.device.keeps_faults
            )
        ) as results:
            yield from map(_outcome, results)

    def _partition_checks(self, directory: Path, partitions: Sequence[Edges]) -> list[Check]:
        @lru_cache(maxsize=1)
        def within(body: str) -> Callable[[Edges], Outcome]:
            inside = [edges for edges in partitions if edges.body == body]
            return replace(self, reference=self.reference.within(body))._partition_check(directory, inside)

        def check(edges: Edges) -> Outcome:
            if not (cases := self.reference.cases_within(edges.body)):
                return Outcome()  # Only where a single case is tried again.
            outcome = within(edges.body)(edges)
            return replace(outcome, case=cases[outcome.case])

        return [partial(check, edges) for edges in partitions]

    def _partition_check(self, directory: Path, partitions: Sequence[Edges]) -> Callable[[Edges], Outcome]:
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
            runs = reference.at_each_level(
                reference.variant_runner(directory, alone, directory / LIBRARY_FILE)
            )
            expected = [{name: case[name] for name in edges.outputs} for case in tensors]
            return self._judge(runs, tensors, expected, lambda: reference.slicer().cut(edges.outputs, given))

        return check

    def model(self, directory: Path) -> Outcome:
        """Check the whole artifact in `directory`."""
        return self._whole(partial(self._artifact_runs, directory))

    def _artifact_runs(self, directory: Path) -> Sequence[Callable[[Feeds], Tensors]]:
        return self.reference.at_each_level(self.reference.artifact_runner(directory))

    def plain_model(self, directory: Path) -> Outcome:
        """Check a model that has nothing compiled."""
        runner = self.reference.variant_runner
        return self.outputs_of(lambda: runner(directory, variants.load(directory), optimize=True).run)

    def outputs_of(self, load: Callable[[], Callable[[Feeds], Tensors]]) -> Outcome:
        """Check the whole model, as the function that `load` returns runs it."""
        return self._whole(lambda: [load()])

    def _whole(self, load: Callable[[], Sequence[Callable[[Feeds], Tensors]]]) -> Outcome:
        return _outcome(attempt(self._whole_check(load), self.reference.timeout))

    def _whole_check(self, load: Callable[[], Sequence[Callable[[Feeds], Tensors]]]) -> Check:
        answers = self.reference.answers

        def check() -> Outcome:
            feeds, expected = [each.case.feeds for each in answers], [each.outputs for each in answers]
            agreements: list[tuple[int, str, Agreement]] = []

            def measure(case: int, actual: Tensors) -> None:
                names = () if answers[case].case.is_hard else self.narrowed.intersection(expected[case])
                agreements.extend(
                    (case, n, Agreement.of(actual[n], expected[case][n])) for n in sorted(names)
                )

            outcome = self._judge(load(), feeds, expected, self._whole_original, measure)
            return self._with_agreement(outcome, agreements) if agreements else outcome

        return check

    def _with_agreement(self, outcome: Outcome, agreements: Sequence[tuple[int, str, Agreement]]) -> Outcome:
        outcome = replace(outcome, agreement=Agreement.over(each for *_, each in agreements))
        if (least := self.min_cosine) is None:
            return outcome
        case, name, worst = max(agreements, key=lambda each: each[2].excess(least))
        if (excess := worst.excess(least)) <= 1 or (outcome.fault and outcome.excess >= excess):
            return replace(outcome, excess=max(outcome.excess, excess))
        fault = (
            f"{quote(name)} has a cosine of {worst.cosine:.6g} to the original's in the "
            f"{self.reference.answers[case].case.label} check, and min_cosine is {least}"
        )
        return replace(outcome, fault=fault, case=case, excess=excess, comparable=True)

    def noise_of_quantising(self) -> Sequence[Mapping[str, Difference]]:
        """For an artifact that is first compared on another host. Empty unless the model quantises."""
        answers = self.reference.answers

        def measure() -> Differences:
            feeds, expected = [each.case.feeds for each in answers], [each.outputs for each in answers]
            *_, noise = self._trials(self._whole_original(), feeds, expected, self._ordinary_cases)
            return noise

        if not any("Quantize" in node.op_type for node in self.graph.nodes):
            return ()
        return () if isinstance(noise := attempt(measure, self.reference.timeout), Failure) else noise

    def tolerance_of(self, name: str) -> Tolerance:
        return self.tolerance if name in self.narrowed else replace(self.tolerance, precision="fp32")

    @property
    def _ordinary_cases(self) -> list[int]:
        return [number for number, answer in enumerate(self.reference.answers) if not answer.case.is_hard]

    def _whole_original(self) -> onnx.ModelProto:
        return self.reference.slicer().cut(list(self.reference.answers[0].outputs), {})

    def _judge(
        self,
        runs: Sequence[Callable[[Feeds], Tensors]],
        feeds: Sequence[Feeds],
        expected: Sequence[Tensors],
        original: Callable[[], onnx.ModelProto],
        measure: Callable[[int, Tensors], None] = lambda case, actual: None,
    ) -> Outcome:
        runs, ordinary = [*runs] * runs_of_each_case(self.reference.device), self._ordinary_cases

        def differences(case: int, actual: Tensors) -> dict[str, Difference]:
            measure(case, actual)
            return self._differences(case, actual, expected[case])

        found = [worst_of_runs([differences(n, run(given)) for run in runs]) for n, given in enumerate(feeds)]
        original = cache(original)
        misses = left = _misses(found, ordinary)
        noise: Differences = []

        def is_missed(case: int) -> bool:
            return any(number == case for number, _ in left)

        for noise in self._trials(original(), feeds, expected, ordinary, is_missed) if misses else ():
            left = self._unexplained(left, found, noise, expected)
            if not left:  # More trials could only widen the allowance.
                break
        drowned = [miss for miss in misses if noise and self._drowns(noise, miss, expected)]
        for number in range(len(ordinary), len(found)):
            if not (left or drowned) and (
                left := self._hard_misses(number, found, feeds, expected, original)
            ):
                continue
            # What is excused in a hard case says nothing of the artifact's error.
            found[number] = {name: each for name, each in found[number].items() if each.passes}

        errors = tuple({name: difference.error for name, difference in case.items()} for case in found)
        excess = max((difference.excess for case in found for difference in case.values()), default=0.0)
        if left:
            number, name = left[0]
            label = self.reference.answers[number].case.label
            fault = f"{quote(name)} differs from the original's in the {label} check: {found[number][name]}"
            return Outcome(errors, fault, case=number, excess=excess)
        # No fault was shown, so the artifact's rounding is one more draw of the noise.
        noise = [worst_of_runs([case, seen]) for case, seen in zip(noise, found, strict=False)]
        return Outcome(errors, amplifies=bool(misses), comparable=not drowned, excess=excess, noise=noise)

    def _hard_misses(
        self,
        case: int,
        found: Differences,
        feeds: Sequence[Feeds],
        expected: Sequence[Tensors],
        original: Callable[[], onnx.ModelProto],
    ) -> list[Miss]:
        """Those that neither rounding nor a declared difference explains."""
        left = _misses(found, [case])
        for noise in self._trials(original(), feeds, expected, [case]) if left else ():
            if not (left := self._unexplained(left, found, noise, expected)):
                break
        return (
            left
            if left and not meets_declared_difference(self.reference, original(), feeds[case], case)
            else []
        )

    def _unexplained(
        self, misses: Sequence[Miss], found: Differences, noise: Differences, expected: Sequence[Tensors]
    ) -> list[Miss]:
        beyond = [(n, name) for n, name in misses if not found[n][name].is_within(noise[n][name])]
        return [miss for miss in beyond if not self._drowns(noise, miss, expected)]

    def _drowns(self, noise: Differences, miss: Miss, expected: Sequence[Tensors]) -> bool:
        number, name = miss
        return overwhelms(noise[number][name], expected[number][name], self.tolerance_of(name))

    def _trials(
        self,
        model: onnx.ModelProto,
        feeds: Sequence[Feeds],
        expected: Sequence[Tensors],
        cases: Sequence[int],
        is_missed: Callable[[int], bool] = lambda case: True,
    ) -> Iterator[Differences]:
        """After each run of the original with other last bits, the noise so far in these cases.

        The cheap cases go first. A costly one runs only while their noise leaves it with a miss.
        """
        costly = [n for n in cases if self.reference.answers[n].is_costly]
        cheap = [n for n in cases if n not in costly]
        own: dict[int, dict[str, Difference]] = {}
        trials = _NOISE_TRIALS_WITH_STEPS if variants.has_steps(model) else _NOISE_TRIALS
        for trial in range(trials if self.allows_noise else 0):
            perturbed = variants.perturbed(model, self.graph, trial)
            run = self.reference.variant_runner(self.reference.directory, perturbed).run
            for batch in chain([cheap] if cheap else [], ([n] for n in costly if is_missed(n))):
                for n in batch:
                    found = self._differences(n, run(feeds[n]), expected[n])
                    own[n] = worst_of_runs([found, own.get(n, found)])
                yield [self._pooled(n, own, expected[n]) if n in cases else {} for n in range(len(feeds))]

    def _pooled(
        self, case: int, own: Mapping[int, Mapping[str, Difference]], expected: Tensors
    ) -> dict[str, Difference]:
        """A case that has not run borrows the noise of the others, but never so much that it drowns."""
        if case in own:
            return {name: pooled(each, [o[name] for o in own.values()]) for name, each in own[case].items()}
        borrowed = dict.fromkeys(expected, Difference())
        for name, tensor in expected.items():
            unrun = Difference(size=sum(array.size for array in arrays_in(tensor)))
            noise = pooled(unrun, [other[name] for other in own.values()])
            if not overwhelms(noise, tensor, self.tolerance_of(name)):
                borrowed[name] = noise
        return borrowed

    def _differences(self, case: int, actual: Tensors, expected: Tensors) -> dict[str, Difference]:
        """A lower precision's tolerance was chosen for ordinary values, so the hard cases leave it out."""
        skipped = self.narrowed if self.reference.answers[case].case.is_hard else frozenset()
        return {
            name: compare(actual[name], tensor, self.tolerance_of(name))
            for name, tensor in expected.items()
            if name not in skipped
        }


def require_usable_gpu(failure: Failure) -> None:
    """No node is to blame for a GPU that cannot be used."""
    if cause := failure.message.partition(_GPU_UNUSABLE)[2]:
        raise CompileError(f"The GPU cannot be used: {cause}", code="gpu_unusable")


def _misses(found: Differences, cases: Collection[int]) -> list[Miss]:
    return [(number, name) for number in cases for name, each in found[number].items() if not each.passes]


def _outcome(result: Outcome | Failure) -> Outcome:
    if isinstance(result, Failure):
        require_usable_gpu(result)
        return Outcome(fault=f"running it failed: {result.message}", code="run_failed", excess=math.inf)
    return result
