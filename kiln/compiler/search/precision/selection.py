"""The nodes that are in the lower precision so far, and why the others went back to fp32."""

import logging
import math
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import TypeAlias

from kiln.base.errors import VerificationError, quote
from kiln.compiler.check import Checker, Outcome, Tolerance
from kiln.compiler.frontend.graph.model import Graph, Node, Value
from kiln.compiler.frontend.partition import Partitioning, Reason
from kiln.compiler.frontend.partition.dataflow import ort_reads, reads, writes
from kiln.compiler.frontend.partition.work import arithmetic
from kiln.compiler.search.precision.demotion import Demotion, Suspects
from kiln.spec.options import QUANTISED, Options

log = logging.getLogger("kiln")

SHARE_OF_DEADLINE = 0.25
_INT8_COSINE = 0.99
_DTYPES = {"tf32": "tfloat32", "fp16": "float16", "bf16": "bfloat16"}

# How the model fares under this checker with only these nodes narrow. Without one, only a build can fail.
Trial: TypeAlias = Callable[[Sequence[Node], Checker | None], Sequence[Outcome]]


@dataclass(frozen=True)
class Miss:
    """An error past the tolerance."""

    message: str
    excess: float
    case: int

    @classmethod
    def among(cls, outcomes: Iterable[Outcome]) -> "Miss | None":
        faulty = [outcome for outcome in outcomes if outcome.fault]
        worst = max(faulty, key=lambda outcome: outcome.excess, default=None)
        return cls(str(worst.fault), worst.excess, worst.case) if worst else None


@dataclass
class Selection:
    graph: Graph
    options: Options
    forced: Collection[Node]
    denied: Collection[Node]
    is_static: bool  # int8, calibrated on samples
    nodes: list[Node] = field(default_factory=list)  # in the graph's order
    returned: dict[Node, Reason] = field(default_factory=dict)

    @property
    def tolerance(self) -> Tolerance:
        """A cosine that the caller set is the measure of a quantised model, beside which a value may err by
        as much as the peak."""
        options = self.options
        has_only_cosine = options.rtol is None and options.min_cosine and options.precision in QUANTISED
        return Tolerance(1.0 if has_only_cosine else options.rtol, options.atol, options.precision)

    @property
    def min_cosine(self) -> float | None:
        """The default would undo what a caller's own rtol allows."""
        has_default = self.options.precision == "int8" and self.options.rtol is None
        return self.options.min_cosine or (_INT8_COSINE if has_default else None)

    def dtypes(self, nodes: Iterable[Node]) -> dict[Node, str]:
        """What lowering needs to put these nodes into a narrower float."""
        return dict.fromkeys(nodes, _DTYPES.get(self.options.precision, "float32"))

    def compiled_in(self, plan: Partitioning) -> list[Node]:
        """The nodes that a narrower float reaches: ONNX Runtime runs the rest as they were uploaded."""
        compiled = {node for group in plan.groups for node in group.all_nodes}
        return [node for node in self.nodes if node in compiled]

    def leave_to_onnxruntime(self, plan: Partitioning) -> None:
        for node in [node for node in self.nodes if node in plan.reasons]:
            why = f"It runs on ONNX Runtime. {plan.reasons[node].message}"
            self.demote([node], Reason("on_onnxruntime", why))
        self.nodes = self.compiled_in(plan)

    def loosened(self, checker: Checker, nodes: Collection[Node]) -> Checker:
        """A checker that allows the precision's error, but only in what these nodes lead to."""
        narrow = set(nodes)
        behind: set[Value] = set()
        for node in self.graph.nodes:
            if not behind.isdisjoint((*reads(node), *ort_reads(node))) or node in narrow:
                behind.update(value for value in writes(node) if not value.is_known)
        names = frozenset(value.name for value in behind)
        return replace(checker, tolerance=self.tolerance, narrowed=names, min_cosine=self.min_cosine)

    def demote(self, nodes: Sequence[Node], reason: Reason) -> None:
        self.returned |= dict.fromkeys(nodes, reason)
        self.nodes = [node for node in self.nodes if node not in self.returned]

    def after_miss(self, miss: Miss, active: Sequence[Node], checker: Checker | None, trial: Trial) -> None:
        """Return at least one of the `active` nodes to fp32, or fail if the forced ones are to blame."""
        forced = [node for node in active if node in self.forced]
        free = [node for node in active if node not in self.forced]
        if forced and (own := Miss.among(trial(forced, checker)) if free else miss):
            raise self._cannot_force(forced, own)
        quick = checker and replace(
            checker, reference=checker.reference.on_case(miss.case), allows_noise=False
        )

        def measure(nodes: Sequence[Node]) -> float:
            return max((outcome.excess for outcome in trial(nodes, quick)), default=0.0)

        for run in self._demotion.culprits(free, miss.excess, measure):
            reason = Reason("tolerance", self._blame(run, miss))
            names = quote([node.name for node in run.nodes], 200)
            log.info("Returning %s to fp32: %s", names, reason.message)
            self.demote(run.nodes, reason)

    @cached_property
    def _demotion(self) -> Demotion:
        return Demotion(
            SHARE_OF_DEADLINE * self.options.timeout_seconds, partial(arithmetic, sizes=self.graph.usual)
        )

    def _blame(self, run: Suspects, miss: Miss) -> str:
        subject = "This node" if len(run.nodes) == 1 else f"A run of {len(run.nodes)} nodes with this one"
        effect = f"gave {run.excess:.2g} times the allowed error"
        effect = effect if math.isfinite(run.excess) else "overflowed or failed"
        return f"In {self.options.precision}, {miss.message}. {subject}, tried alone, {effect}."

    def _cannot_force(self, forced: Sequence[Node], miss: Miss) -> VerificationError:
        return VerificationError(
            f"With only the nodes of precision_allow in {self.options.precision}, {miss.message}. They are "
            f"{quote([node.name for node in forced], 300)}. Remove some from precision_allow, so that they "
            "may go back to fp32, or relax rtol or min_cosine."
        )
