"""Evaluate a state and demote some of its nodes, until one passes and is worth keeping."""

import logging
import shutil
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from kiln.base.errors import NotFullyCompiledError, quote
from kiln.compiler import check
from kiln.compiler.check import Checker, Outcome, Tolerance
from kiln.compiler.check.original.observation import never_entered, never_exercised
from kiln.compiler.frontend import partition
from kiln.compiler.frontend.analysis.sizes import with_usual_sizes
from kiln.compiler.frontend.graph.model import Graph, Node
from kiln.compiler.frontend.load import load_graph
from kiln.compiler.frontend.load.samples import Sample
from kiln.compiler.frontend.partition import Partitioning, Reason
from kiln.compiler.frontend.partition.verdicts import NOT_ENTERED
from kiln.compiler.measure.races import FailedWhileTimedError
from kiln.compiler.search import autotuning, keeping
from kiln.compiler.search.evaluation import Evaluator, Result
from kiln.compiler.search.precision import Quantiser
from kiln.compiler.search.repair import NOT_COMPARABLE, Repair
from kiln.compiler.search.state import Level, State
from kiln.compiler.support.disposable import Failure
from kiln.compiler.support.progress import StageClock
from kiln.spec.hints import ShapeHints
from kiln.spec.options import QUANTISED

log = logging.getLogger("kiln")

_MOST_NODES_NAMED = 10
_NEEDS_SAMPLES = Reason(
    "needs_samples", "There are no inputs to check it on.", "Send samples of real inputs."
)
_ONLY_EMPTY = Reason(
    "needs_samples",
    "Its tensors were empty in every check, which proves nothing.",
    "Send samples on which they are not.",
)


@dataclass
class Search:
    """int8 and int4 compile a quantised copy as any other model, and hold the artifact to the original."""

    original: Evaluator
    hints: ShapeHints
    samples: Sequence[Sample]
    stage: StageClock

    def __post_init__(self) -> None:
        selection, builder = self.original.selection, self.original.builder
        self._options, self._stopwatch = builder.options, builder.stopwatch
        self._quantiser = Quantiser(selection, self.original.checker, builder.targets, builder.scratch)
        self._evaluator: Evaluator | None = None  # of the model that is being compiled
        self._copy: Path | None = None  # that model, if it is a quantised copy
        self._must_tune = False
        self._state = selection.start
        self._against_fp32: dict[Path, Outcome] = {}  # by build
        if self._options.precision != "fp32":
            judged = self._quantiser.checker(selection.start) if self._is_quantised else self.original.checker
            selection.require_measurable(judged.reference)

    @property
    def _is_quantised(self) -> bool:
        return self._options.precision in QUANTISED

    def run(self) -> Result:
        """The loop ends because each round but the last demotes a node.

        Only a new quantised copy undoes any demotion, and it has fewer narrow nodes than the one before.
        """
        while isinstance(outcome := self._round(self._state, weighs_speed=True), State):
            self._state = outcome
        return outcome

    def first_to_pass(self) -> Result | State:
        """Whatever its speed; `run` goes on from it. A lower precision stops once it has no node left."""
        while self._state.narrow or self._options.precision == "fp32":
            if isinstance(outcome := self._round(self._state, weighs_speed=False), Result):
                return outcome
            self._state = outcome
        return self._state

    def _round(self, state: State, *, weighs_speed: bool) -> State | Result:
        if self._evaluator is None:
            if isinstance(model := self._model_for(state), State):
                return model
            self._evaluator, self._must_tune = model, model.runs and autotuning.budget(model.builder) > 0
            self._state = state = state.starting_from(self._verdicts(model))
        evaluator = self._evaluator
        plan = self._plan(evaluator.builder.graph, state)
        result = evaluator.evaluate(state, plan, self.stage)
        if isinstance(result, Failure) or result.has_fault:
            with self.stage("repair"):
                return Repair(evaluator, state, plan).after_fault(result)

        if self._must_tune and plan.groups and weighs_speed:
            with self.stage("tune"):
                result = autotuning.tune(result)
            tuned = replace(evaluator.builder, variants=result.builder.variants)
            self._evaluator, self._must_tune = replace(evaluator, builder=tuned, results={}), False

        kept = self._if_fast_enough(evaluator, state, result) if weighs_speed else result
        if isinstance(kept, Result) and self._copy:
            kept = self._if_as_good_as_original(state, kept, weighs_speed)
            if isinstance(kept, State):
                shutil.rmtree(self._copy.parent)
                self._evaluator = self._copy = None
        if isinstance(kept, State):
            result.discard()
            return kept
        findings = tuple(each for each in state.findings if each.reason.code != NOT_COMPARABLE)
        return replace(kept, state=replace(evaluator.selection.as_run(state, plan), findings=findings))

    def _model_for(self, state: State) -> Evaluator | State:
        """Or a lower state, if the quantised copy is too far from the original even on ONNX Runtime."""
        if not self._is_quantised:
            return self.original
        with self.stage("quantize"), self._stopwatch.sharing():
            if not state.narrow:
                return replace(self.original, started=time.monotonic())
            if isinstance(quantised := self._quantiser.model(state), State):
                return quantised
            self._copy, lineage = quantised
            graph = load_graph(self._copy, self.hints, self._options, lineage)
            graph = with_usual_sizes(graph, self._options, self.samples)
        with self.stage("reference"), self._stopwatch.sharing():
            return self._evaluator_of_copy(graph, self._copy)

    def _evaluator_of_copy(self, graph: Graph, model: Path) -> Evaluator:
        builder, fp32 = self.original.builder, self.original.checker
        folder = model.parent / "reference"
        reference = check.run_reference(graph, model, folder, self._options, self.samples, builder.threads)
        reference = check.measure_sizes(graph, reference)
        graph = check.with_measured_sizes(graph, reference)
        reference = replace(reference, baseline=fp32.reference.baseline)
        by_name = {node.name: why for node, why in self.original.blocked.items()}
        blocked = {node: by_name[node.name] for node in graph.nodes if node.name in by_name}
        checker = Checker(graph, reference, Tolerance(), device=fp32.device, levels=fp32.levels)
        return Evaluator(replace(builder, graph=graph), checker, self.original.selection, blocked)

    def _verdicts(self, evaluator: Evaluator) -> dict[Node, Reason]:
        """The nodes that cannot be compiled, or not checked."""
        graph, reference, blocked = evaluator.builder.graph, evaluator.checker.reference, evaluator.blocked
        with self.stage("partition"):
            judged = evaluator.verdicts
            verdicts = dict(partition.judge(graph, blocked) if judged is None else judged)
        if not self._options.verify:
            return verdicts
        if not reference.answers:
            return dict.fromkeys(graph.nodes, _NEEDS_SAMPLES) | verdicts
        with self.stage("reference"), self._stopwatch.sharing():
            verdicts = dict.fromkeys(never_exercised(graph, reference), _ONLY_EMPTY) | verdicts
        return verdicts | dict.fromkeys(never_entered(graph, reference), NOT_ENTERED) | dict(blocked)

    def _plan(self, graph: Graph, state: State) -> Partitioning:
        with self.stage("partition"):
            device = self.original.builder.target.device
            plan = partition.plan_partitions(graph, self._options, state.at(Level.ONNXRUNTIME), device)
            if self._options.require_full:
                _require_full(plan)
        log.info("%d partitions; %d nodes stay on ONNX Runtime", len(plan.groups), len(plan.reasons))
        return plan

    def _if_fast_enough(self, evaluator: Evaluator, state: State, result: Result) -> Result | State:
        with self.stage("time"):
            try:
                result = keeping.timed(result) if evaluator.runs else result
                if self._options.keep == "faster" and (slow := keeping.too_slow(result)):
                    return state.demoted(Level.ONNXRUNTIME, slow)
                result = keeping.with_kernel_times(result)
            except FailedWhileTimedError as error:
                if result.plan.groups:
                    return Repair(evaluator, state, result.plan).after_failed_timing(result.built, error)
                log.warning("The original could not be timed: %s", error)
        return result

    def _if_as_good_as_original(self, state: State, result: Result, weighs_speed: bool) -> Result | State:
        if weighs_speed and self._options.keep == "faster" and (slow := keeping.quantised_too_slow(result)):
            return state.demoted(Level.FP32, dict.fromkeys(state.narrow, slow))
        if result.whole is None:
            return result
        with self.stage("check"), self._stopwatch.sharing():
            if (built := result.built.directory) not in self._against_fp32:
                self._against_fp32[built] = self._quantiser.checker(state).model(built)
            if (outcome := self._against_fp32[built]).fault:
                return self._quantiser.after_miss(state, outcome)
        return replace(result, against_fp32=outcome)


def _require_full(plan: Partitioning) -> None:
    if not plan.reasons:
        return
    consequences = ("nothing_compiled", "size_arithmetic")
    causes = [(node, why) for node, why in plan.reasons.items() if why.code not in consequences]
    causes = causes or list(plan.reasons.items())
    lines = [
        f"{quote(node.name)} ({quote(node.op_type)}): {why.message} {why.remedy or ''}".strip()
        for node, why in causes[:_MOST_NODES_NAMED]
    ]
    if len(causes) > len(lines):
        lines.append(f"and {len(causes) - len(lines)} more.")
    raise NotFullyCompiledError("\n".join(["require_full is set, but these nodes are in the way:", *lines]))
