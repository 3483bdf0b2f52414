"""What a lower precision allows, and which nodes are to blame when a model errs by more."""

import logging
import math
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import TypeAlias

from kiln.base.errors import InvalidSamplesError, VerificationError, quote
from kiln.compiler.check import Checker, Outcome, Reference, Tolerance
from kiln.compiler.check.accuracy import Accuracy
from kiln.compiler.check.judge.agreement import FEWEST_SCORES, Agreement
from kiln.compiler.check.judge.budget import Budget
from kiln.compiler.frontend.graph.model import Graph, Node, Value
from kiln.compiler.frontend.partition import Partitioning, Reason
from kiln.compiler.frontend.partition.dataflow import ort_reads, reads, writes
from kiln.compiler.frontend.partition.work import arithmetic
from kiln.compiler.search.precision.halving import Halving, Suspects
from kiln.compiler.search.state import Level, State
from kiln.spec.options import QUANTISED, Options

log = logging.getLogger("kiln")

SHARE_OF_DEADLINE = 0.25  # for finding the nodes behind faults. After that, whole runs are blamed.
DEFAULT_COSINE, _INT4_COSINE = 0.99, 0.98
_DTYPES = {"tf32": "tfloat32", "fp16": "float16", "bf16": "bfloat16"}

# How the model fares under this checker with only these nodes narrow.
Trial: TypeAlias = Callable[[Sequence[Node], Checker], Sequence[Outcome]]


def worst_fault(outcomes: Iterable[Outcome]) -> Outcome | None:
    return max((each for each in outcomes if each.fault), key=lambda each: each.excess, default=None)


@dataclass(frozen=True)
class Selection:
    graph: Graph
    options: Options
    forced: Collection[Node]
    denied: Collection[Node]
    is_static: bool  # int8, calibrated on samples
    start: State
    misses: list[Outcome] = field(default_factory=list)  # each that has sent nodes back to fp32

    @property
    def tolerance(self) -> Tolerance:
        return Tolerance(self.options.rtol, self.options.atol, self.options.precision)

    @property
    def budget(self) -> Budget:
        """It and the tolerance are separate limits: setting one never moves the other."""
        options = self.options
        cosine = options.min_cosine or (_INT4_COSINE if options.precision == "int4" else DEFAULT_COSINE)
        return Budget(cosine, options.min_top1_agreement, options.min_rank_correlation)

    def require_measurable(self, reference: Reference) -> None:
        """A limit on a figure that the cases do not give would hold whatever the artifact did."""
        options = self.options
        if not (reference.answers and (options.min_top1_agreement or options.min_rank_correlation)):
            return
        accuracy = Accuracy(reference, reference.answers[0].outputs)
        for number, answer in enumerate(reference.answers):
            accuracy.measure(number, answer.outputs)
        if option := self.budget.unmeasured(accuracy.judged(Outcome(), Budget()).agreement or Agreement()):
            raise InvalidSamplesError(
                f"{option} cannot be measured: in the checks, the outputs have nothing to rank. With one "
                f"score for each row, that takes {FEWEST_SCORES} rows that differ, and int8 and int4 are "
                f"judged on every fourth sample. Send more samples, or remove {option}."
            )

    def dtypes(self, nodes: Iterable[Node]) -> dict[Node, str]:
        """What lowering needs to put these nodes into a narrower float."""
        return dict.fromkeys(nodes, _DTYPES.get(self.options.precision, "float32"))

    def as_run(self, state: State, plan: Partitioning) -> State:
        """ONNX Runtime runs a node in fp32, unless it is quantised."""
        if self.options.precision in QUANTISED:
            return state
        reasons = {
            node: Reason("on_onnxruntime", f"It runs on ONNX Runtime. {why.message}")
            for node in state.narrow
            if (why := plan.reasons.get(node))
        }
        state = state.demoted(Level.FP32, reasons)
        return replace(state, narrow=state.narrow_in(plan))

    def loosened(self, checker: Checker, nodes: Collection[Node]) -> Checker:
        """A checker that allows the precision's error, but only in what these nodes lead to."""
        narrow = set(nodes)
        behind: set[Value] = set()
        for node in self.graph.nodes:
            if not behind.isdisjoint((*reads(node), *ort_reads(node))) or node in narrow:
                behind.update(value for value in writes(node) if not value.is_known)
        names = frozenset(value.name for value in behind)
        return replace(checker, tolerance=self.tolerance, narrowed=names, budget=self.budget)

    def culprits(
        self, miss: Outcome, active: Sequence[Node], checker: Checker, trial: Trial
    ) -> dict[Node, Reason]:
        """At least one of the `active` nodes, for fp32. This fails if the forced ones are to blame."""
        self.misses.append(miss)
        forced = [node for node in active if node in self.forced]
        free = [node for node in active if node not in self.forced]
        if forced and (own := worst_fault(trial(forced, checker)) if free else miss):
            raise self._cannot_force(forced, own)
        quick = replace(checker, allows_noise=False)
        if not miss.spans_cases:
            one_case = checker.reference.on_case(miss.case)
            quick = replace(quick, reference=one_case, budget=Budget(self.budget.min_cosine))

        def measure(nodes: Sequence[Node]) -> float:
            return max((outcome.excess for outcome in trial(nodes, quick)), default=0.0)

        reasons: dict[Node, Reason] = {}
        for run in self._halving.culprits(free, miss.excess, measure):
            reason = Reason("tolerance", self._blame(run, miss))
            names = quote([node.name for node in run.nodes], 200)
            log.info("Returning %s to fp32: %s", names, reason.message)
            reasons |= dict.fromkeys(run.nodes, reason)
        return reasons

    @cached_property
    def _halving(self) -> Halving:
        return Halving(
            SHARE_OF_DEADLINE * self.options.timeout_seconds, partial(arithmetic, sizes=self.graph.usual)
        )

    def _blame(self, run: Suspects, miss: Outcome) -> str:
        subject = "This node" if len(run.nodes) == 1 else f"A run of {len(run.nodes)} nodes with this one"
        effect = f"gave {run.excess:.2g} times the allowed error"
        effect = effect if math.isfinite(run.excess) else "overflowed or failed"
        return f"In {self.options.precision}, {miss.fault}. {subject}, tried alone, {effect}."

    def _cannot_force(self, forced: Sequence[Node], miss: Outcome) -> VerificationError:
        return VerificationError(
            f"With only the nodes of precision_allow in {self.options.precision}, {miss.fault}. They are "
            f"{quote([node.name for node in forced], 300)}. Remove some from precision_allow, so that they "
            "may go back to fp32, or relax that limit."
        )
