"""Group the nodes that can be compiled into the fewest partitions that leave the graph acyclic.

A node's level counts how often the paths to it leave compiled code. Two compiled nodes on such a path
can never share a partition, so one partition for each level is the least possible, and one sweep finds it.
Each body of an If, Loop or Scan that runs on ONNX Runtime is grouped in the same way, by itself.
"""

from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from kiln.compiler.frontend.graph.model import Body, Graph, Node, Value, at_any_depth
from kiln.compiler.frontend.partition.dataflow import compiled_reads, is_folded, ort_reads, reads, writes
from kiln.compiler.frontend.partition.verdicts import CONTROL_FLOW, NOT_ENTERED, Reason
from kiln.spec.options import Options
from kiln.target import CPU, Device

# ONNX Runtime does these without a copy, or in one pass that a kernel of ours would not beat.
_CHEAP_OPS = frozenset(
    {"Cast", "CastLike", "Dropout", "Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze"}
)

_KEEP_ALL = 'Set keep to "all".'
_SIZES_FOR_ORT = Reason("size_arithmetic", "It only computes sizes for what runs on ONNX Runtime.")
_ONLY_SCALARS = Reason("only_scalars", "Its partition would only compute a condition or a count.", _KEEP_ALL)
_KEPT_AS_THEY_ARE = ("blocklisted", NOT_ENTERED.code)
_FOLDED_BY_ORT = Reason("nothing_compiled", "It would vanish into a partition, but there is none.")


@dataclass(frozen=True)
class Group:
    """The nodes of one partition, in topological order, and those of their values that others read."""

    nodes: tuple[Node, ...]
    outputs: tuple[Value, ...]

    @property
    def all_nodes(self) -> tuple[Node, ...]:
        """With those inside its loops."""
        return tuple(at_any_depth(self.nodes))

    @property
    def body(self) -> str:
        """The name of the body that it lies in, or nothing."""
        return scope.name if (scope := self.nodes[0].scope) else ""

    def part(self, start: int, stop: int) -> "Group":
        """A run of these nodes as a partition of its own."""
        nodes = self.nodes[start:stop]
        later = (value for node in self.nodes[stop:] for value in reads(node) if not value.is_known)
        return _group(nodes, {*self.outputs, *later})


@dataclass(frozen=True)
class Partitioning:
    steps: tuple[Node | Group, ...]  # what the artifact runs, in order; the other nodes have vanished
    reasons: Mapping[Node, Reason]  # for each step that is a node, at any depth
    bodies: Mapping[Body, tuple[Node | Group, ...]] = field(default_factory=dict)  # the steps of each

    @property
    def all_steps(self) -> tuple[Node | Group, ...]:
        """Those of a body come before its owner."""

        def walk(steps: Iterable[Node | Group]) -> Iterator[Node | Group]:
            for step in steps:
                for body in step.bodies if isinstance(step, Node) else ():
                    yield from walk(self.bodies[body])
                yield step

        return tuple(walk(self.steps))

    @property
    def groups(self) -> tuple[Group, ...]:
        return tuple(step for step in self.all_steps if isinstance(step, Group))

    @property
    def is_original(self) -> bool:
        """Whether nothing is compiled, so that the artifact is the original graph."""
        return bool(self.reasons) and not self.groups


def plan_partitions(
    graph: Graph, options: Options, refused: Mapping[Node, Reason], device: Device = CPU
) -> Partitioning:
    reasons = dict(refused)
    if options.keep == "faster":
        reasons |= _cheap_producers(graph, reasons)
    while True:
        for node in graph.nodes:  # A loop is compiled with all that is in it, or not at all.
            if node.scope and node in reasons:
                reasons.setdefault(node.scope.owner, CONTROL_FLOW)
        plan = _plan(graph, reasons, device)
        dropped = {
            node: reason
            for group in plan.groups
            if (reason := _not_worthwhile(group, options, alone=plan.steps == (group,)))
            for node in group.nodes
        }
        if not dropped:
            break
        # On ONNX Runtime these nodes read tensors that a partition would not, so the levels may change.
        reasons |= dropped
    if plan.is_original:
        reasons |= plan.reasons
        reasons = {node: reasons.get(node, _FOLDED_BY_ORT) for node in graph.nodes}
        return Partitioning(graph.outer_nodes, reasons, {body: body.nodes for body in graph.bodies})
    return plan


def _plan(graph: Graph, refused: Mapping[Node, Reason], device: Device) -> Partitioning:
    # ORT's GPU kernels take sizes on the host, and a partition's would have to be downloaded.
    host_sizes = _sizes_without_partitions(graph, refused) if device.has_own_memory else set()
    needs, reasons = _live_nodes(graph, refused, host_sizes)
    for node in filter(needs.__contains__, graph.nodes):
        if node.scope:  # What a body reads must be there before its owner runs.
            needs[node.scope.owner] += needs[node]
    bodies = {
        body: _steps(body.nodes, body.outputs, needs, reasons, {})
        for body in graph.bodies
        if body.owner in reasons
    }
    steps = _steps(graph.outer_nodes, graph.outputs, needs, reasons, _readers_to_await(graph, needs))
    return Partitioning(_leaves_in_original_order(steps, graph.outer_nodes, needs), reasons, bodies)


def _readers_to_await(graph: Graph, needs: Mapping[Node, list[Value]]) -> dict[Node, list[Node]]:
    """For the maker of each output, the readers of the inputs that a caller might bind that output over."""

    def kind(value: Value) -> tuple[str | None, int]:
        return value.dtype, len(value.shape or ())

    inputs = set(graph.inputs)
    readers: dict[tuple[str | None, int], list[Node]] = {}
    for node in filter(needs.__contains__, graph.outer_nodes):
        for value in inputs.intersection(needs[node]):
            readers.setdefault(kind(value), []).append(node)
    awaited: dict[Node, list[Node]] = {}
    for value in graph.outputs:
        if value.producer:
            awaited.setdefault(value.producer, []).extend(readers.get(kind(value), ()))
    return awaited


def _leaves_in_original_order(
    steps: Sequence[Node | Group], nodes: Sequence[Node], needs: Mapping[Node, list[Value]]
) -> tuple[Node | Group, ...]:
    """ONNX Runtime orders its work by the positions of the nodes that feed no other. While those keep their
    order, an input is read before an output overwrites it wherever the original does so."""
    feeding = {value.producer for values in needs.values() for value in values}
    positions = {node: position for position, node in enumerate(nodes)}

    def members(step: Node | Group) -> tuple[Node, ...]:
        return step.nodes if isinstance(step, Group) else (step,)

    step_of = {node: number for number, step in enumerate(steps) for node in members(step)}
    inner = {
        step_of[value.producer]
        for node, number in step_of.items()
        for value in needs[node]
        if value.producer in step_of and step_of[value.producer] != number
    }

    def place(number: int) -> int:
        ends = (positions[node] for node in members(steps[number]) if node not in feeding)
        return -1 if number in inner else min(ends, default=len(nodes))

    return tuple(steps[number] for number in sorted(range(len(steps)), key=place))


def _steps(
    nodes: Sequence[Node],
    outputs: Iterable[Value],
    needs: Mapping[Node, list[Value]],
    reasons: Container[Node],
    awaited: Mapping[Node, Sequence[Node]],
) -> tuple[Node | Group, ...]:
    levels = _levels({node: needs[node] for node in nodes if node in needs}, reasons, awaited)
    on_ort: dict[int, list[Node]] = {}
    compiled: dict[int, list[Node]] = {}
    exported = set(outputs)
    for node, level in levels.items():
        (on_ort if node in reasons else compiled).setdefault(level, []).append(node)
        exported.update(v for v in needs[node] if v.producer and levels.get(v.producer, level) < level)
    steps: list[Node | Group] = []
    for level in sorted({*on_ort, *compiled}):
        steps += on_ort.get(level, ())
        if level in compiled:
            steps.append(_group(compiled[level], exported))
    return tuple(steps)


def _levels(
    needs: Mapping[Node, list[Value]], on_ort: Container[Node], awaited: Mapping[Node, Sequence[Node]]
) -> dict[Node, int]:
    """The earliest level for each node, in topological order. But a DequantizeLinear waits for its readers,
    whose partition then has the integers to multiply. And a compiled node waits for those in `awaited`,
    as far as its own readers allow."""
    levels: dict[Node, int] = {}
    makers = {node: [v.producer for v in needs[node] if v.producer and v.producer in needs] for node in needs}
    for node in needs:
        after = (levels[maker] + (node in on_ort and maker not in on_ort) for maker in makers[node])
        levels[node] = max(after, default=0)
    latest: dict[Node, int] = {}
    for node in reversed(levels):
        if node not in on_ort and _dequantizes(node):
            levels[node] = latest.get(node, levels[node])
        if node not in on_ort and node in awaited:
            wanted = max(levels[each] for each in (node, *awaited[node]))
            levels[node] = min(wanted, latest.get(node, wanted))
        bound = levels[node] - (node in on_ort)
        latest.update({maker: min(latest.get(maker, bound), bound) for maker in makers[node]})
    return levels


def _dequantizes(node: Node) -> bool:
    source = reads(node)[0].producer if node.op_type == "Transpose" else node
    return source is not None and source.op_type == "DequantizeLinear"


def _sizes_without_partitions(graph: Graph, refused: Container[Node]) -> set[Value]:
    """The results of size arithmetic that ONNX Runtime can do without any compiled node's output."""
    found: set[Value] = set()
    for node in filter(is_folded, graph.nodes):
        makers = (value.producer for value in reads(node) if value.constant is None and value not in found)
        if all(maker is None or maker in refused for maker in makers):
            found.update(writes(node))
    return found


def _live_nodes(
    graph: Graph, refused: Mapping[Node, Reason], host_sizes: set[Value]
) -> tuple[dict[Node, list[Value]], dict[Node, Reason]]:
    """What each node that still has to run needs, and the reasons of those that run on ONNX Runtime."""
    needs: dict[Node, list[Value]] = {}
    reasons: dict[Node, Reason] = {}
    wanted = set(graph.outputs)
    original_sizes: set[Value] = set()  # Size arithmetic on ORT is kept whole, back to its Shape nodes.
    for node in reversed(graph.nodes):
        if node.scope and node.scope.owner not in reasons:
            continue
        reason = refused.get(node)
        is_wanted = any(value in wanted and value.constant is None for value in writes(node))
        if not is_wanted and not (reason and reason.code in _KEPT_AS_THEY_ARE):
            continue
        if reason is None and is_folded(node) and not original_sizes.isdisjoint(writes(node)):
            reason = _SIZES_FOR_ORT
        needs[node] = ort_reads(node) if reason else compiled_reads(graph, node)
        wanted.update(needs[node])
        if reason:
            reasons[node] = reason
            original_sizes.update(needs[node] if is_folded(node) else host_sizes.intersection(needs[node]))
    return needs, reasons


def _group(nodes: Sequence[Node], exported: set[Value]) -> Group:
    outputs = (value for node in nodes for value in writes(node) if value in exported)
    return Group(tuple(nodes), tuple(value for value in outputs if value.constant is None))


def _not_worthwhile(group: Group, options: Options, *, alone: bool) -> Reason | None:
    if all(map(is_folded, group.nodes)) and not alone:
        return _SIZES_FOR_ORT
    count = sum(not _is_cheap(node) for node in group.all_nodes)
    if count == 0 and options.keep == "faster":
        return Reason("only_reshapes", "Its partition would only reshape or cast.", _KEEP_ALL)
    if options.keep == "faster" and not alone and all(map(_is_scalar, group.nodes)):
        return _ONLY_SCALARS
    if max(count, 1) < options.min_ops:
        message = f"Its partition would have {count} compute nodes, and min_ops is {options.min_ops}."
        return Reason("min_ops", message, f"Lower min_ops to {max(count, 1)}.")
    return None


def _is_scalar(node: Node) -> bool:
    values = (*reads(node), *writes(node))
    return is_folded(node) or (not node.bodies and all(value.shape in ((), (1,)) for value in values))


def _is_cheap(node: Node) -> bool:
    return node.op_type in _CHEAP_OPS or is_folded(node)


def _cheap_producers(graph: Graph, refused: Mapping[Node, Reason]) -> dict[Node, Reason]:
    """Nodes that feed only ONNX Runtime, and would either fuse there or have nothing to fuse with here."""
    after_kernel: set[Value] = set()
    for node in graph.nodes:
        if node not in refused and (not _is_cheap(node) or _any_in(reads(node), after_kernel)):
            after_kernel.update(writes(node))
    reason = Reason("cheap_producer", "It is cheap, and its consumers run on ONNX Runtime.", _KEEP_ALL)
    found: dict[Node, Reason] = {}
    read_elsewhere = {*graph.outputs, *(value for body in graph.bodies for value in body.outputs)}
    for node in reversed(graph.nodes):
        if node in refused or is_folded(node) or (node.scope and node.scope.owner not in refused):
            continue
        movable = node.op_type == "DequantizeLinear" or not _any_in(writes(node), after_kernel)
        if movable and not _any_in(writes(node), read_elsewhere):
            found[node] = reason
        else:
            read_elsewhere.update(reads(node))
    return found


def _any_in(values: Iterable[Value], among: set[Value]) -> bool:
    return not among.isdisjoint(values)
