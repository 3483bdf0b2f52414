"""How much of a model is compiled, by its arithmetic and by the original's time, and why the rest is not."""

from collections.abc import Iterable, Mapping

from kiln.compiler.frontend.graph.control_flow import trip_count
from kiln.compiler.frontend.graph.model import Body, Graph, Node
from kiln.compiler.frontend.partition import Partitioning, arithmetic
from kiln.compiler.frontend.partition.dataflow import is_folded, reads, writes
from kiln.compiler.frontend.partition.work import has_known_work
from kiln.compiler.ir import dims
from kiln.compiler.ir.dims import Symbol
from kiln.spec import report

# These nodes could be compiled, but follow their neighbours on ONNX Runtime.
_FOLLOWERS = frozenset({"cheap_producer", "nothing_compiled", "only_reshapes", "size_arithmetic"})


class Shares:
    """Of a model's arithmetic at the usual shape. Where there is none, each node counts the same."""

    def __init__(
        self,
        graph: Graph,
        measured: Mapping[Symbol, int],
        seconds: Mapping[Node, float],
        body_runs: Mapping[Body, int] | None = None,  # where they were counted
    ) -> None:
        sizes = {**graph.usual, **measured}
        self._guessed = {s for s, source in graph.symbols.items() if source.value.producer} - set(measured)
        runs: dict[Body | None, int] = {None: 1}
        self._uncounted: set[Node] = set()  # the loops whose trips are unknown
        for body in graph.bodies:
            counted, trips = (body_runs or {}).get(body), self._trips(body.owner, sizes)
            runs[body] = counted or runs[body.owner.scope] * (trips or 1)
            if not counted and trips is None:
                self._uncounted.add(body.owner)
        work = {node: runs[node.scope] * arithmetic(node, sizes) for node in graph.nodes}
        self._work = work if any(work.values()) else dict.fromkeys(work, 1)
        self._total = sum(self._work.values()) or 1
        self._seconds = seconds

    def of(self, nodes: Iterable[Node]) -> float:
        return sum(self._work[node] for node in nodes) / self._total

    def milliseconds(self, node: Node) -> float | None:
        return 1e3 * self._seconds[node] if node in self._seconds else None

    def summary(self, plan: Partitioning) -> report.Summary:
        """Nodes that vanished count as compiled."""
        if not plan.reasons or not plan.groups:
            share = 0.0 if plan.reasons else 1.0
            return report.Summary(compiled_share=share, time_share=share)
        share, total = 1 - self.of(plan.reasons), sum(self._seconds.values())
        time_share = (
            max(1 - sum(self._seconds.get(node, 0) for node in plan.reasons) / total, 0) if total else None
        )
        is_known = all(map(self._is_counted, plan.reasons))
        if not is_known and time_share is not None:  # A gate on the share must not pass on unknown work.
            share = min(share, time_share)
        return report.Summary(compiled_share=share, compiled_share_known=is_known, time_share=time_share)

    def _trips(self, owner: Node, sizes: Mapping[Symbol, int]) -> int | None:
        """Each branch of an If counts once."""
        trips = 1 if owner.op_type == "If" else trip_count(owner)
        if trips is None or not self._guessed.isdisjoint(dims.symbols([trips])):
            return None
        return dims.evaluate(trips, sizes)

    def _is_counted(self, node: Node) -> bool:
        if node.bodies:  # Their nodes count for themselves.
            return node not in self._uncounted
        sizes = (size for value in (*reads(node), *writes(node)) for size in value.shape or ())
        return has_known_work(node) and (is_folded(node) or self._guessed.isdisjoint(dims.symbols(sizes)))


def root_causes(graph: Graph, plan: Partitioning) -> dict[Node, Node]:
    """For each node that is on ONNX Runtime because of others, the one at the root."""
    reasons = plan.reasons
    followers = [node for node in graph.nodes if node in reasons and reasons[node].code in _FOLLOWERS]
    roots = {node: node for node in reasons if reasons[node].code not in _FOLLOWERS}
    for node in graph.nodes:  # What lacks a shape or a type strands its readers.
        if node in roots and reasons[node].code in ("unsupported", "unknown_shape"):
            makers = (value.producer for value in reads(node) if value.shape is None)
            roots[node] = next((roots[maker] for maker in makers if maker in roots), node)
    for node in reversed(followers):
        readers = (reader for value in writes(node) for reader in graph.readers[value])
        if root := next((roots[reader] for reader in readers if reader in roots), None):
            roots[node] = root
    for node in followers:
        makers = (value.producer for value in reads(node))
        if root := next((roots[maker] for maker in makers if maker in roots), None):
            roots.setdefault(node, root)
    return {node: root for node, root in roots.items() if root is not node}
