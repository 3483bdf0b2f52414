"""Find the nodes to demote when an artifact does not build, crashes, hangs or gives other values.

A run of its nodes is built as a partition of its own and checked on the original's tensors, so a fault
upstream never taints a node downstream. Halving finds k faults among n nodes in about 2 k log(n / k) builds.

On a GPU, a partition that fails is first rebuilt with plainer schedules: without wgmma, and then without any
tensor cores.
"""

import logging
import math
import shutil
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from kiln.base.errors import CompileError, VerificationError, quote
from kiln.compiler.check import Checker, Outcome, write_reproducer
from kiln.compiler.check.checker import require_usable_gpu
from kiln.compiler.frontend.graph.model import Node
from kiln.compiler.frontend.listings import DEBUG_FOLDER
from kiln.compiler.frontend.partition import Group, Partitioning, Reason
from kiln.compiler.measure.races import FailedWhileTimedError
from kiln.compiler.search.building import ArtifactBuilder, Built
from kiln.compiler.search.evaluation import Evaluator, Result
from kiln.compiler.search.precision.selection import SHARE_OF_DEADLINE, worst_fault
from kiln.compiler.search.state import LOST_PASS, Finding, Level, State
from kiln.compiler.support.disposable import Failure

log = logging.getLogger("kiln")

NOT_COMPARABLE = "not_comparable"  # It splits a partition as a fault does, but blames no kernel.

_AMONG_OTHERS = "Compiled with its neighbours"
_GIVEN_UP = {Level.MMA_SYNC: "wgmma", Level.PLAIN: "tensor cores"}


@dataclass(frozen=True)
class Fault:
    code: str
    message: str
    case: int = 0

    @classmethod
    def of(cls, result: Outcome) -> "Fault | None":
        if not result.comparable:
            return cls(NOT_COMPARABLE, "rounding decides its outputs, so they cannot be checked", result.case)
        return cls(result.code, result.fault, result.case) if result.fault else None

    def blame(self, nodes: Sequence[Node], shown_by: Sequence[Node], subject: str) -> list[Finding]:
        reason = Reason(self.code, f"{subject}, {self.message}.")
        return [Finding(tuple(nodes), Level.ONNXRUNTIME, reason, tuple(shown_by), self.case)]


@dataclass(frozen=True)
class Repair:
    """Finds the state that follows one whose artifact has failed. At least one node is demoted in it."""

    evaluator: Evaluator
    state: State
    plan: Partitioning

    def after_fault(self, result: Result | Failure) -> State:
        """A fault that goes away in fp32 sends nodes back to fp32.

        That also settles a wrong tensor-core kernel, node by node. The plain schedule costs a whole partition
        its speed, so it comes first only where rounding cannot be the cause, or where fp32 is forbidden.
        mma.sync rounds as wgmma does and costs the least, so it comes before all else.
        """
        evaluator, selection = self.evaluator, self.evaluator.selection
        if _may_have_wgmma(result) and (saved := self._saved_by(Level.MMA_SYNC, result)):
            return self._repaired(saved)
        if not (narrow := self.state.narrow_in(self.plan)):
            return self._repaired(self._findings(result))
        has_failed = any(each.code in ("build_failed", "run_failed") for each in _outcomes(result))
        if has_failed and (saved := self._saved_by(Level.PLAIN, result)):
            return self._repaired(saved)
        in_fp32 = evaluator.evaluate(replace(self.state, narrow=()), self.plan)
        if not (miss := worst_fault(_outcomes(result))) or worst_fault(_outcomes(in_fp32)):
            return self._repaired(self._findings(in_fp32) or self._findings(result))

        def trial(nodes: Sequence[Node], checker: Checker) -> list[Outcome]:
            return _outcomes(evaluator.trial(replace(self.state, narrow=tuple(nodes)), self.plan, checker))

        try:
            culprits = selection.culprits(miss, narrow, selection.loosened(evaluator.checker, narrow), trial)
        except VerificationError:  # The nodes of precision_allow are to blame.
            if saved := self._saved_by(Level.PLAIN, result):
                return self._repaired(saved)
            raise
        return self.state.demoted(Level.FP32, culprits)

    def after_failed_timing(self, built: Built, error: FailedWhileTimedError) -> State:
        """No check shows this fault, so it cannot be traced to a node, and whole partitions go back."""
        require_usable_gpu(error.failure)
        groups = dict(zip(built.edges, self.plan.groups, strict=True))
        suspects = [groups[edges] for edges in error.partitions] or _first_half(self._largest_first())
        nodes = [node for group in suspects for node in group.nodes]
        fault = Fault("run_failed", f"running it failed: {error}")
        return self._repaired(fault.blame(nodes, nodes, "While it was timed"))

    @property
    def _builder(self) -> ArtifactBuilder:
        """In fp32."""
        return replace(self.evaluator.builder, without=self.state.without())

    def _repaired(self, findings: Sequence[Finding]) -> State:
        for each in findings:
            how = f"without {_GIVEN_UP[each.level]}" if each.is_rebuilt else "on ONNX Runtime"
            names = quote([node.name for node in each.nodes], 200)
            log.warning("%s will run %s. %s", names, how, each.reason.message)
        return self.state.repaired(findings)

    def _rebuilt_at(
        self, level: Level, groups: Sequence[Group], fault: Fault, shown_by: Sequence[Node] = ()
    ) -> list[Finding]:
        """The step down to a plainer schedule. Empty if none of the groups has that step left."""
        nodes = tuple(
            n for group in groups if self._builder.may_use(LOST_PASS[level], group) for n in group.nodes
        )
        reason = Reason(fault.code, f"With {_GIVEN_UP[level]} allowed, {fault.message}.")
        return [Finding(nodes, level, reason, tuple(shown_by) or nodes, fault.case)] if nodes else []

    def _saved_by(self, level: Level, result: Result | Failure) -> list[Finding]:
        """For the failing partitions that pass at this level, or for all if only the whole model fails."""
        failing = self._failing(result)
        fault = next(filter(None, map(Fault.of, _outcomes(result))), None)
        if not fault or not (step := self._rebuilt_at(level, failing or self.plan.groups, fault)):
            return []
        rebuilt = self.evaluator.evaluate(self.state.repaired(step), self.plan)
        if not worst_fault(_outcomes(rebuilt)):
            return step
        still = failing if isinstance(rebuilt, Failure) else self._failing(rebuilt)
        return self._rebuilt_at(level, [group for group in failing if group not in still], fault)

    def _failing(self, result: Result | Failure) -> list[Group]:
        parts = () if isinstance(result, Failure) else result.parts
        return [group for group, part in zip(self.plan.groups, parts, strict=False) if part.fault]

    def _findings(self, result: Result | Failure) -> list[Finding]:
        groups = self.plan.groups
        if isinstance(result, Failure):
            self._builder.require_toolchain()
            if not groups:
                raise CompileError(f"The artifact cannot be written: {result.message}.")
            found = [each for group in groups for each in self._in_partition(group, self._probe(group))]
            failed = Fault("build_failed", f"building failed: {result.message}")
            return found or self._in_whole_model(self._largest_first(), failed)
        parts = dict(zip(groups, result.parts, strict=True))
        if result.whole is None or (fault := Fault.of(result.whole)) is None:
            return [each for group in groups for each in self._in_partition(group, Fault.of(parts[group]))]
        if not groups:
            raise VerificationError(f"Even with nothing compiled, {fault.message}.")
        return self._in_whole_model(sorted(groups, key=lambda group: -(parts[group].max_error or 0)), fault)

    def _in_whole_model(self, suspects: Sequence[Group], fault: Fault) -> list[Finding]:
        """For a fault that no partition shows alone: blame the likelier half, so few rounds settle it."""
        half, shown_by = _first_half(suspects), self._builder.graph.nodes
        nodes = [node for group in half for node in group.nodes]
        plain = self._rebuilt_at(Level.PLAIN, half, fault, shown_by)
        return plain or fault.blame(nodes, shown_by, "In the whole model")

    def _in_partition(self, group: Group, fault: Fault | None) -> list[Finding]:
        if fault is None:
            return []
        plain = self._rebuilt_at(Level.PLAIN, [group], fault)
        if not plain or fault.code in ("unchecked", NOT_COMPARABLE):
            return self._nodes_at_fault(group, fault)
        # Searching with the plain schedule blames only nodes that it cannot save.
        rebuilt = replace(self, state=self.state.repaired(plain))
        remaining = rebuilt._probe(group)
        return rebuilt._nodes_at_fault(group, remaining) if remaining else plain

    def _nodes_at_fault(self, group: Group, fault: Fault) -> list[Finding]:
        """At least one node of a group that is known to fail."""
        count = len(group.nodes)
        if count == 1:
            return fault.blame(group.nodes, group.nodes, "Compiled alone")
        spent = time.monotonic() - self.evaluator.started
        out_of_time = spent > SHARE_OF_DEADLINE * self._builder.options.timeout_seconds
        if out_of_time or fault.code == "unchecked":
            return fault.blame(group.nodes, group.nodes, _AMONG_OTHERS)
        middle = count // 2
        blamed: list[Finding] = []
        for half in (group.part(0, middle), group.part(middle, count)):
            if (found := self._probe(half, fault)) and found.code != "unchecked":
                blamed += self._nodes_at_fault(half, found)
        if blamed:
            return blamed
        # Both halves work, so the fault needs nodes of each, as a bad fusion does. Close in on the cut.
        centre = group.part(count // 4, count - count // 4)
        if count >= 4 and (found := self._probe(centre, fault)):
            return self._nodes_at_fault(centre, found)
        return fault.blame([group.nodes[middle]], group.nodes, _AMONG_OTHERS)

    def _largest_first(self) -> list[Group]:
        return sorted(self.plan.groups, key=lambda group: -len(group.nodes))

    def _probe(self, group: Group, sought: Fault | None = None) -> Fault | None:
        if isinstance(built := self._builder.alone([group]), Failure):
            return Fault.of(_outcomes(built)[0])
        checker, verifies = self.evaluator.checker, self.evaluator.verifies
        with self._builder.stopwatch.sharing():
            outcome = _checked(checker, built, sought) if verifies else Outcome()
        shutil.rmtree(built.directory)
        return Fault.of(outcome)


def _may_have_wgmma(result: Result | Failure) -> bool:
    return isinstance(result, Failure) or any(
        k.needs_its_level for each in result.built.kernels for k in each
    )


def _first_half(groups: Sequence[Group]) -> Sequence[Group]:
    return groups[: (len(groups) + 1) // 2]


def _outcomes(result: Result | Failure) -> list[Outcome]:
    """Those that prove something."""
    if isinstance(result, Failure):
        return [Outcome(fault=f"building it failed: {result.message}", code="build_failed", excess=math.inf)]
    return [each for each in (*result.parts, result.whole) if each and each.comparable]


def _checked(checker: Checker, built: Built, sought: Fault | None) -> Outcome:
    """In the search for wrong values, the costly cases are left out but for the one that showed them."""
    answers = checker.reference.answers
    cases = list(range(len(answers)))
    if sought and sought.code == "wrong_values":
        cases = [n for n in cases if n == sought.case or not answers[n].is_costly]
    reference = replace(checker.reference, answers=tuple(answers[n] for n in cases))
    [outcome] = replace(checker, reference=reference).partitions(built.directory, built.edges)
    return replace(outcome, case=cases[outcome.case])


def with_reproducers(checker: Checker, findings: Sequence[Finding], artifact: Path) -> list[Finding]:
    """Add a model that shows each fault to the artifact's folder."""
    results = []
    for number, finding in enumerate(findings):
        folder = f"{DEBUG_FOLDER}/fault_{number}"
        if failure := write_reproducer(checker, finding.shown_by, finding.case, artifact / folder):
            log.warning("No reproducer for %s: %s", quote(finding.nodes[0].name), failure.message)
        results.append(finding if failure else replace(finding, reproducer=folder))
    return results
