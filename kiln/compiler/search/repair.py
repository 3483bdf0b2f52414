"""Find the nodes at fault when a partition does not build, crashes, hangs or gives other values.

A run of its nodes is built as a partition of its own and checked on the original's tensors, so a fault
upstream never taints a node downstream. Halving finds k faults among n nodes in about 2 k log(n / k) builds.

On a GPU, a partition that fails is first rebuilt with the plain schedule, which uses no tensor cores.
"""

import logging
import shutil
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from kiln.base.errors import quote
from kiln.compiler.check import Checker, Outcome, write_reproducer
from kiln.compiler.frontend.graph.model import Node
from kiln.compiler.frontend.listings import DEBUG_FOLDER
from kiln.compiler.frontend.partition import Group, Reason
from kiln.compiler.search.building import ArtifactBuilder, Built
from kiln.compiler.support.disposable import Failure

log = logging.getLogger("kiln")

SHARE_OF_DEADLINE = 0.25  # After that, whatever fails goes back whole.

NOT_COMPARABLE = "not_comparable"  # It splits a partition as a fault does, but blames no kernel.

_AMONG_OTHERS = "Compiled with its neighbours"


@dataclass(frozen=True)
class Finding:
    """Nodes that go back to ONNX Runtime for one fault, or are rebuilt with the plain schedule."""

    nodes: tuple[Node, ...]
    reason: Reason
    shown_by: tuple[Node, ...]  # the fewest nodes that were seen to fail together
    case: int = 0
    reproducer: str | None = None  # a folder in the artifact
    is_rebuilt: bool = False


@dataclass(frozen=True)
class Fault:
    code: str
    message: str
    case: int = 0

    @classmethod
    def of(cls, result: Failure | Outcome) -> "Fault | None":
        if isinstance(result, Failure):
            return cls("build_failed", f"building it failed: {result.message}")
        if not result.comparable:
            return cls(NOT_COMPARABLE, "rounding decides its outputs, so they cannot be checked", result.case)
        return cls(result.code, result.fault, result.case) if result.fault else None

    def blame(self, nodes: Sequence[Node], shown_by: Sequence[Node], subject: str) -> list[Finding]:
        log.warning(
            "Returning %s to ONNX Runtime: %s", quote([node.name for node in nodes], 200), self.message
        )
        reason = Reason(self.code, f"{subject}, {self.message}.")
        return [Finding(tuple(nodes), reason, tuple(shown_by), self.case)]

    def rebuild(self, nodes: Sequence[Node], shown_by: Sequence[Node]) -> list[Finding]:
        log.warning("Rebuilding %d nodes without tensor cores: %s", len(nodes), self.message)
        reason = Reason(self.code, f"With tensor cores allowed, {self.message}.")
        return [Finding(tuple(nodes), reason, tuple(shown_by), self.case, is_rebuilt=True)]


@dataclass(frozen=True)
class FaultFinder:
    builder: ArtifactBuilder
    checker: Checker | None  # None where nothing is verified, so that only builds can fail
    started: float = field(default_factory=time.monotonic)

    def after_failed_build(self, groups: Sequence[Group], failure: Failure) -> list[Finding]:
        self.builder.require_toolchain()
        blamed: list[Finding] = []
        for group in groups:
            if fault := self._probe(group):
                blamed += self.after_failed_partition(group, fault)
        fault = Fault("build_failed", f"building failed: {failure.message}")
        return blamed or self.exclude_half(sorted(groups, key=lambda group: -len(group.nodes)), fault)

    def after_failed_partition(self, group: Group, fault: Fault) -> list[Finding]:
        if fault.code in ("unchecked", NOT_COMPARABLE) or not self.builder.may_use_tensor_cores(group):
            return self.nodes_at_fault(group, fault)
        plain = replace(self, builder=self.builder.without_tensor_cores(group.nodes))
        # Searching with the plain schedule blames only nodes that it cannot save.
        if remaining := plain._probe(group):
            return plain.nodes_at_fault(group, remaining)
        return fault.rebuild(group.nodes, group.nodes)

    def nodes_at_fault(self, group: Group, fault: Fault) -> list[Finding]:
        """At least one node of a group that is known to fail."""
        count = len(group.nodes)
        if count == 1:
            return fault.blame(group.nodes, group.nodes, "Compiled alone")
        out_of_time = (
            time.monotonic() - self.started > SHARE_OF_DEADLINE * self.builder.options.timeout_seconds
        )
        if out_of_time or fault.code == "unchecked":
            return fault.blame(group.nodes, group.nodes, _AMONG_OTHERS)
        middle = count // 2
        blamed: list[Finding] = []
        for half in (group.part(0, middle), group.part(middle, count)):
            if (found := self._probe(half, fault)) and found.code != "unchecked":
                blamed += self.nodes_at_fault(half, found)
        if blamed:
            return blamed
        # Both halves work, so the fault needs nodes of each, as a bad fusion does. Close in on the cut.
        centre = group.part(count // 4, count - count // 4)
        if count >= 4 and (found := self._probe(centre, fault)):
            return self.nodes_at_fault(centre, found)
        return fault.blame([group.nodes[middle]], group.nodes, _AMONG_OTHERS)

    def exclude_half(self, suspects: Sequence[Group], fault: Fault) -> list[Finding]:
        """For a fault that no partition shows alone: blame the likelier half, so few rounds settle it."""
        half = suspects[: (len(suspects) + 1) // 2]
        if fast := [
            node for group in half if self.builder.may_use_tensor_cores(group) for node in group.nodes
        ]:
            return fault.rebuild(fast, self.builder.graph.nodes)
        nodes = [node for group in half for node in group.nodes]
        return fault.blame(nodes, self.builder.graph.nodes, "In the whole model")

    def _probe(self, group: Group, sought: Fault | None = None) -> Fault | None:
        built = self.builder.alone([group])
        if isinstance(built, Failure):
            return Fault.of(built)
        with self.builder.stopwatch.sharing():
            outcome = _checked(self.checker, built, sought) if self.checker else Outcome()
        shutil.rmtree(built.directory)
        return Fault.of(outcome)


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
