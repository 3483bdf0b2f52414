"""Compare the outputs of a model or a partition in every case, measuring noise where they miss."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import TypeAlias, get_args

import numpy as np
import onnx

from kiln.base.errors import quote
from kiln.compiler.check.cases.inputs import Feeds
from kiln.compiler.check.judge.agreement import Agreement
from kiln.compiler.check.judge.compare import (
    Difference,
    Tolerance,
    Verdict,
    arrays_in,
    compare,
    judge,
    worst_of_runs,
)
from kiln.compiler.check.judge.noise import bounded, pooled
from kiln.compiler.check.original.declared import meets_declared_difference
from kiln.compiler.check.original.perturbation import perturbed
from kiln.compiler.check.original.reference import Answer, Reference
from kiln.compiler.check.original.runner import Tensors
from kiln.compiler.frontend.analysis.rounding import Amplifies, amplifies
from kiln.compiler.frontend.graph.protos import all_nodes
from kiln.spec.report import Check, ErrorVerdict, Margin

Differences: TypeAlias = list[dict[str, Difference]]  # for each case, for each output
Miss: TypeAlias = tuple[int, str]  # a case's number, and an output's name
Run: TypeAlias = Callable[[Feeds], Tensors]

# A lone value on the edge of a step crosses it in only every other trial.
_NOISE_TRIALS, _NOISE_TRIALS_WITH_STEPS = 4, 12
_HARD_CASE_SKIPPED = "on these values, rounding or a declared difference decides the outputs"


@dataclass(frozen=True)
class Outcome:
    """The result of checking a partition or a model."""

    checks: tuple[Check, ...] = ()  # for each case
    fault: str | None = None
    code: str = "wrong_values"
    amplifies: bool = False  # it passed only because the original differs as much from itself
    comparable: bool = True
    case: int = 0  # the one that shows the fault, where that is known
    spans_cases: bool = False  # the fault is in a figure that takes all the cases to measure
    excess: float = 0.0  # the largest error, as a multiple of what is allowed
    noise: Sequence[Mapping[str, Difference]] = ()  # for each case, for each output; empty unless measured
    agreement: Agreement | None = None  # of a whole model, in the outputs behind narrow nodes
    provider_fault: str | None = None  # what goes wrong only with ORT's own nodes on the GPU

    @property
    def max_error(self) -> float | None:
        return max((error for case in self.checks for error in case.output_errors.values()), default=None)

    @property
    def margins(self) -> list[Margin]:
        return [margin for case in self.checks for margin in case.margins]


@dataclass(frozen=True)
class Comparison:
    """It runs models, so use it only in a disposable process."""

    reference: Reference
    feeds: Sequence[Feeds]  # for each of the reference's cases
    expected: Sequence[Tensors]
    given: Tensors  # the inputs of a partition; empty for the whole model
    tolerance_of: Callable[[str], Tolerance]
    narrowed: frozenset[str]
    allows_noise: bool

    def outcome(self, runs: Sequence[Run], measure: Callable[[int, Tensors], None] | None = None) -> Outcome:
        def differences(case: int, actual: Tensors) -> dict[str, Difference]:
            if measure:
                measure(case, actual)
            return self._differences(case, actual)

        found = [
            worst_of_runs([differences(case, run(feeds)) for run in runs])
            for case, feeds in enumerate(self.feeds)
        ]
        misses = _misses(found, self._ordinary)
        failed, noise = self._failures(found, self._ordinary)
        is_unproved = bool(noise) and any(self._verdict(miss, found, noise) == "unproved" for miss in misses)
        for case in range(len(self._ordinary), len(found)):
            if not (failed or is_unproved) and (failed := self._hard_failures(found, case)):
                continue
            # What is excused in a hard case says nothing of the artifact's error.
            found[case] = {name: each for name, each in found[case].items() if each.passes}

        def verdict(case: int, name: str) -> ErrorVerdict:
            if found[case][name].passes:
                return "pass"
            if failed:
                return "fail"
            return "unproved" if self._verdict((case, name), found, noise) == "unproved" else "rounding"

        checks = tuple(
            _check(self.reference.answers[case], each, {name: verdict(case, name) for name in each})
            for case, each in enumerate(found)
        )
        excess = max((difference.excess for case in found for difference in case.values()), default=0.0)
        if failed:
            case, name = failed[0]
            label = self.reference.answers[case].case.label
            fault = f"{quote(name)} differs from the original's in the {label} check: {found[case][name]}"
            return Outcome(checks, fault, case=case, excess=excess)
        # No fault was shown, so the artifact's rounding is one more draw of the noise.
        noise = [worst_of_runs([case, seen]) for case, seen in zip(noise, found, strict=False)]
        return Outcome(checks, amplifies=bool(misses), comparable=not is_unproved, excess=excess, noise=noise)

    def noise(self) -> Differences:
        """In the ordinary cases, after every trial."""
        *_, noise = self._trials(self._ordinary, lambda case: True)
        return noise

    @cached_property
    def _ordinary(self) -> list[int]:
        return [number for number, answer in enumerate(self.reference.answers) if not answer.case.is_hard]

    @cached_property
    def _model(self) -> onnx.ModelProto:
        """The part of the original that computes these outputs."""
        return self.reference.original.slicer().cut(list(self.expected[0]), self.given)

    def _verdict(self, miss: Miss, found: Differences, noise: Differences) -> Verdict:
        case, name = miss
        excused = bounded(noise[case][name], self.expected[case][name], self.tolerance_of(name))
        return judge(found[case][name], excused)

    def _failures(self, found: Differences, cases: Sequence[int]) -> tuple[list[Miss], Differences]:
        """The misses in these cases that rounding does not explain, and the noise that was measured."""
        failed = _misses(found, cases)
        noise: Differences = []

        def has_failed(case: int) -> bool:
            return any(number == case for number, _ in failed)

        for noise in self._trials(cases, has_failed) if failed else ():
            failed = [miss for miss in failed if self._verdict(miss, found, noise) == "fail"]
            if not failed:  # More trials could only widen the allowance.
                break
        return failed, noise

    def _hard_failures(self, found: Differences, case: int) -> list[Miss]:
        """Those that no declared difference explains either."""
        failed, _ = self._failures(found, [case])
        if failed and meets_declared_difference(self.reference, self._model, self.feeds[case], case):
            return []
        return failed

    def _trials(self, cases: Sequence[int], has_failed: Callable[[int], bool]) -> Iterator[Differences]:
        """After each run of the original with other last bits, the noise so far in these cases.

        The cheap cases go first. A costly one runs only while their noise leaves it with a miss.
        """
        original = self.reference.original
        costly = [n for n in cases if self.reference.answers[n].is_costly]
        cheap = [n for n in cases if n not in costly]
        own: dict[int, dict[str, Difference]] = {}
        nodes = all_nodes(self._model.graph.node)
        has_steps = any(amplifies(node.op_type, Amplifies.LAST_BITS) for node in nodes)
        trials = _NOISE_TRIALS_WITH_STEPS if has_steps else _NOISE_TRIALS
        for trial in range(trials if self.allows_noise else 0):
            run = original.runner(perturbed(self._model, original.graph, trial)).run
            for batch in chain([cheap] if cheap else [], ([n] for n in costly if has_failed(n))):
                for n in batch:
                    found = self._differences(n, run(self.feeds[n]))
                    own[n] = worst_of_runs([found, own.get(n, found)])
                yield [self._pooled(n, own) if n in cases else {} for n in range(len(self.feeds))]

    def _pooled(self, case: int, own: Mapping[int, Mapping[str, Difference]]) -> dict[str, Difference]:
        """A case that has not run borrows the noise of the others, unless that would excuse any output."""
        if case in own:
            return {name: pooled(each, [o[name] for o in own.values()]) for name, each in own[case].items()}
        borrowed = {}
        for name, tensor in self.expected[case].items():
            unrun = Difference(size=sum(array.size for array in arrays_in(tensor)))
            noise = pooled(unrun, [other[name] for other in own.values()])
            borrowed[name] = bounded(noise, tensor, self.tolerance_of(name)) or Difference()
        return borrowed

    def _differences(self, case: int, actual: Tensors) -> dict[str, Difference]:
        """A lower precision's tolerance was chosen for ordinary values, so the hard cases leave it out."""
        skipped = self.narrowed if self.reference.answers[case].case.is_hard else frozenset()
        return {
            name: compare(actual[name], tensor, self.tolerance_of(name))
            for name, tensor in self.expected[case].items()
            if name not in skipped
        }


def worst_first(margins: Iterable[Margin]) -> list[Margin]:
    def rank(margin: Margin) -> tuple[int, float, float]:
        used = margin.error / margin.allowed if margin.allowed else math.inf if margin.error else 0.0
        return get_args(ErrorVerdict).index(margin.verdict), used, margin.allowed

    return sorted(margins, key=rank, reverse=True)


def _check(answer: Answer, found: Mapping[str, Difference], verdicts: Mapping[str, ErrorVerdict]) -> Check:
    case = answer.case
    margins = (
        Margin(output=name, error=each.gap, allowed=each.limit, verdict=verdicts[name])
        for name, each in found.items()
    )
    return Check(
        label=case.label,
        against="original",
        bodies=tuple(answer.entries),
        dimensions=case.dimensions,
        input_shapes={name: feed.shape for name, feed in case.feeds.items() if isinstance(feed, np.ndarray)},
        max_error=max((each.error for each in found.values()), default=None),
        output_errors={name: each.error for name, each in found.items()},
        margins=tuple(worst_first(margins)),
        skipped=_HARD_CASE_SKIPPED if case.is_hard and not found else None,
    )


def _misses(found: Differences, cases: Collection[int]) -> list[Miss]:
    return [(number, name) for number in cases for name, each in found[number].items() if not each.passes]
