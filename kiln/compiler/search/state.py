"""Where the search stands: how far each node has been demoted, and why."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto

from kiln.compiler.frontend.graph.model import Node
from kiln.compiler.frontend.partition import Partitioning, Reason
from kiln.compiler.search.building import TENSOR_CORES, WGMMA


class Level(Enum):
    """What a node can be demoted to. Each is apart from the others: a narrow node may be plain."""

    FP32 = auto()
    # Plainer schedules on a GPU, which the node's whole partition then gets.
    MMA_SYNC = auto()  # without Hopper's own matrix instruction
    PLAIN = auto()  # without tensor cores
    ONNXRUNTIME = auto()


LOST_PASS = {Level.MMA_SYNC: WGMMA, Level.PLAIN: TENSOR_CORES}


@dataclass(frozen=True)
class Finding:
    """The nodes that one fault demotes."""

    nodes: tuple[Node, ...]
    level: Level
    reason: Reason
    shown_by: tuple[Node, ...]  # the fewest nodes that were seen to fail together
    case: int = 0
    reproducer: str | None = None  # a folder in the artifact

    @property
    def is_rebuilt(self) -> bool:
        return self.level in LOST_PASS


@dataclass(frozen=True)
class State:
    narrow: tuple[Node, ...] = ()  # still in the lower precision, in the graph's order
    demotions: Mapping[tuple[Node, Level], Reason] = field(default_factory=dict)
    findings: tuple[Finding, ...] = ()  # the demotions that were for faults

    def at(self, level: Level) -> dict[Node, Reason]:
        return {node: why for (node, reached), why in self.demotions.items() if reached is level}

    def without(self) -> dict[str, frozenset[Node]]:
        """The nodes that have lost each pass."""
        return {name: frozenset(self.at(level)) for level, name in LOST_PASS.items()}

    def demoted(self, level: Level, reasons: Mapping[Node, Reason]) -> "State":
        """A node that is at that level already keeps its reason."""
        added = {(node, level): why for node, why in reasons.items() if (node, level) not in self.demotions}
        narrow = tuple(node for node in self.narrow if (node, Level.FP32) not in added)
        return replace(self, narrow=narrow, demotions={**self.demotions, **added})

    def repaired(self, findings: Sequence[Finding]) -> "State":
        state = replace(self, findings=(*self.findings, *findings))
        for finding in findings:
            state = state.demoted(finding.level, dict.fromkeys(finding.nodes, finding.reason))
        return state

    def starting_from(self, verdicts: Mapping[Node, Reason]) -> "State":
        """The first state for a model to compile. Of an earlier model's, only the precisions carry over."""
        failed = [(node, why) for node, why in verdicts.items() if why.code == "build_failed"]
        findings = tuple(Finding((node,), Level.ONNXRUNTIME, why, (node,)) for node, why in failed)
        state = State(self.narrow, findings=findings).demoted(Level.FP32, self.at(Level.FP32))
        return state.demoted(Level.ONNXRUNTIME, verdicts)

    def narrow_in(self, plan: Partitioning) -> tuple[Node, ...]:
        """The nodes that a narrower float reaches: ONNX Runtime runs the rest as they were uploaded."""
        compiled = {node for group in plan.groups for node in group.all_nodes}
        return tuple(node for node in self.narrow if node in compiled)

    def build_key(self, plan: Partitioning) -> Hashable:
        """Equal for states that give the same artifact."""
        excluded = frozenset(self.at(Level.ONNXRUNTIME).items())
        return excluded, self.narrow_in(plan), tuple(self.without().values())
