"""Build and check a state, once."""

import shutil
import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, field, replace
from typing import Literal

from kiln.compiler.check import Checker, Outcome
from kiln.compiler.frontend import partition
from kiln.compiler.frontend.graph.model import Node
from kiln.compiler.frontend.partition import Partitioning, Reason
from kiln.compiler.measure.kernel_times import PartitionTimes
from kiln.compiler.search.building import ArtifactBuilder, Built, weight_bytes
from kiln.compiler.search.precision import Selection
from kiln.compiler.search.state import State
from kiln.compiler.support.disposable import Failure
from kiln.compiler.support.progress import StageClock
from kiln.spec.options import QUANTISED
from kiln.spec.report import Timing
from kiln.target import core_count

# Fewer bytes load at once. With more, the two processes together would raise the peak of memory.
_HEAD_START_WEIGHTS = range(8 << 20, 1 << 30)


@dataclass(frozen=True)
class Result:
    """A build and what made it. Each stage adds its measurements; those that were not made are empty."""

    state: State
    plan: Partitioning
    builder: ArtifactBuilder
    checker: Checker
    built: Built
    parts: Sequence[Outcome] = ()  # for each partition
    whole: Outcome | None = None  # None too if a partition has failed
    against_fp32: Outcome | None = None  # for a model that Kiln quantised
    timings: Sequence[Timing] = ()  # the usual shape first
    partition_timings: Sequence[Timing | None] = ()
    kernel_seconds: Mapping[int, PartitionTimes] = field(default_factory=dict)  # by partition
    node_seconds: Mapping[Node, float] = field(default_factory=dict)  # in the original

    @property
    def verified(self) -> Literal["model", "partitions", "no"]:
        if self.whole and self.whole.comparable:
            return "model"
        return "partitions" if self.whole and self.parts else "no"

    @property
    def provider_fault(self) -> str | None:
        return self.whole.provider_fault if self.whole else None

    @property
    def has_fault(self) -> bool:
        is_wrong = self.whole and self.whole.comparable and self.whole.fault
        return bool(is_wrong) or not all(map(_passes, self.parts))

    def checked(self) -> "Result":
        with self.builder.stopwatch.sharing():
            # One partition is the whole model, so one check serves for both.
            is_whole = self.plan.groups and not self.plan.reasons
            if is_whole and _passes(outcome := self.checker.model(self.built.directory)):
                return replace(self, parts=[outcome], whole=outcome)
            parts, whole = self.checker.partitions_and_model(self.built.directory, self.built.edges)
        return replace(self, parts=parts, whole=whole)

    def discard(self) -> None:
        shutil.rmtree(self.built.directory)


@dataclass(frozen=True)
class Evaluator:
    """For the states of one model. A build that passes stays on disk, as the search may yet come to it."""

    builder: ArtifactBuilder
    checker: Checker  # in fp32
    selection: Selection
    blocked: Mapping[Node, Reason]
    verdicts: Mapping[Node, Reason] | None = None  # if a head start has judged the nodes
    results: dict[Hashable, Result | Failure] = field(default_factory=dict)
    started: float = field(default_factory=time.monotonic)

    @property
    def runs(self) -> bool:
        return self.builder.runs_here and bool(self.checker.reference.answers)

    @property
    def verifies(self) -> bool:
        """If not, only a build can fail."""
        return self.builder.options.verify and self.runs

    def evaluate(
        self,
        state: State,
        plan: Partitioning,
        stage: Callable[[str], AbstractContextManager[object]] = nullcontext,
    ) -> Result | Failure:
        if (key := state.build_key(plan)) not in self.results:
            builder = _builder_at(self.builder, self.selection, state, plan)
            with stage("build"):
                if _may_be_transient(built := builder.artifact(plan)):
                    built = builder.artifact(plan)
            self.record(state, plan, built)
        if isinstance(result := self.results[key], Failure):
            return result
        if self.verifies and not (result.parts or result.whole):
            with stage("check"):
                result = self.results[key] = result.checked()
            if result.has_fault:
                result.discard()
        return replace(result, state=state)

    def record(self, state: State, plan: Partitioning, built: Built | Failure) -> None:
        """Its check waits until the state is evaluated."""
        builder = _builder_at(self.builder, self.selection, state, plan)
        checker = self.selection.loosened(self.checker, state.narrow_in(plan))
        result = built if isinstance(built, Failure) else Result(state, plan, builder, checker, built)
        self.results[state.build_key(plan)] = result

    def trial(self, state: State, plan: Partitioning, checker: Checker) -> Result | Failure:
        """Under another checker than the state's own. There are too many such builds to keep."""
        builder = _builder_at(self.builder, self.selection, state, plan)
        if isinstance(built := builder.artifact(plan), Failure):
            return built
        result = Result(state, plan, builder, checker, built)
        result = result.checked() if self.verifies else result
        result.discard()
        return result


def evaluator_for(
    builder: ArtifactBuilder,
    selection: Selection,
    blocked: Mapping[Node, Reason],
    run_original: Callable[[], Checker],
    stage: StageClock,
) -> Evaluator:
    """As a head start, the likeliest state is built while the original runs, which keeps one core busy."""
    graph, options = builder.graph, builder.options
    # Which bodies are compiled depends on the run, and with require_full any verdict may end the job.
    is_likely = not (graph.bodies or options.require_full or options.precision in QUANTISED)
    if not (is_likely and weight_bytes(graph.nodes) in _HEAD_START_WEIGHTS and core_count() > 1):
        with stage("reference"), builder.stopwatch.sharing():
            checker = run_original()
        return Evaluator(replace(builder, graph=checker.graph), checker, selection, blocked)
    with stage("load"):
        verdicts = partition.judge(graph, blocked)
        plan = partition.plan_partitions(graph, options, verdicts, builder.target.device)
    state = selection.start.starting_from(verdicts)
    with ExitStack() as running:
        with stage("reference"):
            running.enter_context(builder.stopwatch.sharing())
            wait = running.enter_context(
                _builder_at(builder, selection, state, plan).building(plan.groups, plan)
            )
            checker = run_original()
        evaluator = Evaluator(replace(builder, graph=checker.graph), checker, selection, blocked)
        if checker.graph.usual != graph.usual:  # The run has changed the sizes to tune for.
            return evaluator
        with stage("build"):
            if not _may_be_transient(built := wait()):
                evaluator.record(state, plan, built)
    return replace(evaluator, verdicts=verdicts)


def _builder_at(
    builder: ArtifactBuilder, selection: Selection, state: State, plan: Partitioning
) -> ArtifactBuilder:
    narrow = selection.dtypes(state.narrow_in(plan))
    return replace(builder, narrow=narrow, without=state.without())


def _may_be_transient(built: Built | Failure) -> bool:
    """The host can spoil one build, as when a cache is cleaned during it, and no node is to blame."""
    return isinstance(built, Failure) and built.kind != "timeout"


def _passes(outcome: Outcome) -> bool:
    return outcome.comparable and not outcome.fault
