"""Trace each node on ONNX Runtime back to the one that is the root cause of its being there."""

from kiln.compiler.frontend.graph.model import Graph, Node
from kiln.compiler.frontend.partition import Partitioning
from kiln.compiler.frontend.partition.dataflow import reads, writes

# These nodes could be compiled, but follow their neighbours on ONNX Runtime.
_FOLLOWERS = frozenset({"cheap_producer", "nothing_compiled", "only_reshapes", "size_arithmetic"})


def root_causes(graph: Graph, plan: Partitioning) -> dict[Node, Node]:
    """For the nodes on ONNX Runtime that are there because of another."""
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
