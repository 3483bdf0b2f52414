"""Find the nodes at fault when a partition does not build, crashes, hangs or gives other values.

A run of its nodes is built as a partition of its own and checked on the original's tensors, so a fault
upstream never taints a node downstream. Halving finds k faults among n nodes in about 2 k log(n / k) builds.
"""

import logging
import shutil
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from kiln.compiler.building import Builder
from kiln.compiler.check import Checker, Outcome
from kiln.compiler.disposable import Failure
from kiln.compiler.graph.model import Node
from kiln.compiler.partition import Group, Reason
from kiln.errors import quote

log = logging.getLogger("kiln")

SHARE_OF_DEADLINE = 0.25  # After that, whatever fails goes back whole.


@dataclass(frozen=True)
class Fault:
    code: str
    message: str

    @classmethod
    def of(cls, result: Failure | Outcome) -> "Fault | None":
        if isinstance(result, Failure):
            return cls("build_failed", f"building it failed: {result.message}")
        return cls(result.code, result.fault) if result.fault else None

    def blame(self, nodes: Sequence[Node], subject: str = "Compiled alone") -> dict[Node, Reason]:
        log.warning(
            "Returning %s to ONNX Runtime: %s", quote([node.name for node in nodes], 200), self.message
        )
        return dict.fromkeys(nodes, Reason(self.code, f"{subject}, {self.message}."))


@dataclass(frozen=True)
class Repair:
    builder: Builder
    checker: Checker | None  # None where nothing is verified, so that only builds can fail
    started: float = field(default_factory=time.monotonic)

    def after_failed_build(self, groups: Sequence[Group], failure: Failure) -> dict[Node, Reason]:
        self.builder.require_toolchain()
        blamed: dict[Node, Reason] = {}
        for group in groups:
            if fault := self._probe(group):
                blamed |= self.nodes_at_fault(group, fault)
        fault = Fault("build_failed", f"building failed: {failure.message}")
        return blamed or give_back_half(sorted(groups, key=lambda group: -len(group.nodes)), fault)

    def nodes_at_fault(self, group: Group, fault: Fault) -> dict[Node, Reason]:
        """At least one node of a group that is known to fail."""
        count = len(group.nodes)
        if count == 1:
            return fault.blame(group.nodes)
        out_of_time = (
            time.monotonic() - self.started > SHARE_OF_DEADLINE * self.builder.options.timeout_seconds
        )
        if out_of_time or fault.code == "unchecked":
            return fault.blame(group.nodes, "Compiled with its neighbours")
        middle = count // 2
        blamed: dict[Node, Reason] = {}
        for half in (group.part(0, middle), group.part(middle, count)):
            if (found := self._probe(half)) and found.code != "unchecked":
                blamed |= self.nodes_at_fault(half, found)
        if blamed:
            return blamed
        # Both halves work, so the fault needs nodes of each, as a bad fusion does. Close in on the cut.
        centre = group.part(count // 4, count - count // 4)
        if count >= 4 and (found := self._probe(centre)):
            return self.nodes_at_fault(centre, found)
        return fault.blame([group.nodes[middle]], "Compiled with its neighbours")

    def _probe(self, group: Group) -> Fault | None:
        built = self.builder.alone([group])
        if isinstance(built, Failure):
            return Fault.of(built)
        with self.builder.stopwatch.sharing():
            outcome = self.checker.partitions(built.directory, built.edges)[0] if self.checker else Outcome()
        shutil.rmtree(built.directory)
        return Fault.of(outcome)


def give_back_half(suspects: Sequence[Group], fault: Fault) -> dict[Node, Reason]:
    """For a fault that no partition shows alone: blame the likelier half, so that few rounds settle it."""
    nodes = [node for group in suspects[: (len(suspects) + 1) // 2] for node in group.nodes]
    return fault.blame(nodes, "In the whole model")
