"""Replace each group by one custom-op node, and give the nodes that remain everything that they read."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx
import onnx_ir as ir

from kiln.base.errors import CompileError, quote
from kiln.compiler.frontend.graph.model import Body, Graph, Node, Value
from kiln.compiler.frontend.graph.protos import outer_names_read
from kiln.compiler.frontend.graph.scopes import defined
from kiln.compiler.frontend.graph.tensors import ELEMENT_TYPES
from kiln.compiler.frontend.partition.bodies import body_graph, with_bodies
from kiln.compiler.frontend.partition.dataflow import ort_reads, writes
from kiln.compiler.frontend.partition.fallback import with_fallback
from kiln.compiler.frontend.partition.model_file import Contents, Streamed
from kiln.compiler.frontend.partition.partitioning import Group, Partitioning
from kiln.compiler.ir.dims import Dim


@dataclass(frozen=True)
class CustomNode:
    """A built group or guard, as its node in the artifact needs it."""

    domain: str
    op_type: str
    attributes: Mapping[str, str]
    inputs: tuple[str, ...]
    outputs: tuple[Value, ...]
    weights: Streamed
    clock: str | None = None  # the guard's output, if the node reads it


def unchanged(graph: Graph) -> Contents:
    source = graph.source.graph
    stored = {name: value.const_value for name, value in source.initializers.items()}
    initializers = {name: tensor for name, tensor in stored.items() if tensor is not None}
    return Contents(tuple(map(ir.serde.serialize_node, source)), initializers, {}, ())


def calls_alone(graph: Graph, calls: Sequence[CustomNode]) -> Contents:
    """Just the partitions' nodes and weights, to be checked one by one."""
    nodes, blobs = _call_nodes(graph, calls)
    return Contents(tuple(nodes), {}, blobs, ())


def contract(
    graph: Graph, plan: Partitioning, calls: Sequence[CustomNode], guard: CustomNode | None = None
) -> Contents:
    """The artifact's graph, given a call for each of the plan's groups."""
    contents = unchanged(graph) if plan.is_original else _spliced(graph, plan, calls)
    if graph.falls_back and not plan.is_original:
        contents = with_fallback(graph, contents, unchanged(graph), unused_prefix(graph))
    if guard is None:
        # With no op of Kiln's, nothing would notice another artifact's data file.
        return replace(contents, prefers_one_file=not calls)
    (node,), blobs = _call_nodes(graph, [guard], "guard")
    # Of the nodes whose outputs nothing reads, ONNX Runtime runs the last one first.
    is_read = any(call.clock for call in calls)
    return replace(
        contents,
        nodes=(node, *contents.nodes) if is_read else (*contents.nodes, node),
        blobs={**contents.blobs, **blobs},
        value_info=(*contents.value_info, *map(_value_info, guard.outputs)),
    )


def _spliced(graph: Graph, plan: Partitioning, calls: Sequence[CustomNode]) -> Contents:
    call_nodes, blobs = _call_nodes(graph, calls)
    call_node = dict(zip(plan.groups, call_nodes, strict=True))
    written = {group: call.outputs for group, call in zip(plan.groups, calls, strict=True)}
    initializers = _initializers(graph, plan.reasons)

    def edges(steps: Iterable[Node | Group]) -> list[Value]:
        return [value for step in steps if isinstance(step, Group) for value in written[step]]

    def step_node(step: Node | Group) -> onnx.NodeProto:
        if isinstance(step, Group):
            return call_node[step]
        if not step.bodies:
            return ir.serde.serialize_node(step.source)
        return with_bodies(step, list(map(inside, step.bodies)))

    def inside(body: Body) -> onnx.GraphProto:
        # Constants lie in the outermost graph, but a body can only return one of its own.
        own = {str(value.name) for value in defined(body.source)}.intersection(
            each.name for each in body.outputs
        )
        constants = [_named(initializers.pop(name), name) for name in sorted(own) if name in initializers]
        steps = plan.bodies[body]
        return body_graph(body, list(map(step_node, steps)), list(map(_value_info, edges(steps))), constants)

    nodes = list(map(step_node, plan.steps))
    outer = {*initializers, *blobs, *(value.name for value in graph.inputs), *(c.clock or "" for c in calls)}
    _check_order(nodes, [value.name for value in graph.outputs], outer)
    inner = [_value_info(value) for value in edges(plan.steps) if value not in graph.outputs]
    return Contents(tuple(nodes), initializers, blobs, (*inner, *_true_names(graph, plan)))


def _true_names(graph: Graph, plan: Partitioning) -> Iterator[onnx.ValueInfoProto]:
    """Shapes for the results of ORT's own nodes, in which only equal sizes share a name.

    Otherwise ORT would pass the inputs' names on to them, and reuse a buffer for a tensor of another size.
    """
    if all(symbol.name in graph.open_axes for symbol in (*graph.input_symbols, *graph.namesakes)):
        return
    prefix, names = unused_prefix(graph), dict[Dim, str]()
    for value in (value for step in plan.steps if isinstance(step, Node) for value in writes(step)):
        if value.shape and value.dtype and value not in graph.outputs:
            shape = [
                size if isinstance(size, int) else names.setdefault(size, f"{prefix}size_{len(names)}")
                for size in value.shape
            ]
            yield onnx.helper.make_tensor_value_info(value.name, ELEMENT_TYPES[value.dtype], shape)


def _named(tensor: ir.TensorProtocol, name: str) -> onnx.TensorProto:
    proto = ir.serde.serialize_tensor(tensor)
    proto.name = name
    return proto


def _call_nodes(
    graph: Graph, calls: Sequence[CustomNode], role: str = "partition"
) -> tuple[list[onnx.NodeProto], dict[str, Streamed]]:
    prefix = unused_prefix(graph)
    nodes, blobs = [], {}
    stored: dict[int, str] = {}  # Partitions may share their weights.
    for number, call in enumerate(calls):
        name = f"{prefix}{role}_{number}"
        weights = stored.setdefault(id(call.weights), f"{name}_weights")
        inputs = [*call.inputs, weights, *([call.clock] if call.clock else [])]
        outputs = [value.name for value in call.outputs]
        node = onnx.helper.make_node(call.op_type, inputs, outputs, name, domain=call.domain)
        node.attribute.extend(onnx.helper.make_attribute(key, text) for key, text in call.attributes.items())
        nodes.append(node)
        blobs[weights] = call.weights
    return nodes, blobs


def unused_prefix(graph: Graph) -> str:
    """What no name in the model starts with."""
    names = [name for scope in graph.source.graphs() for name in _names_in(scope) if name.startswith("kiln")]
    underscores = max((len(name[4:]) - len(name[4:].lstrip("_")) for name in names), default=0)
    return "kiln" + "_" * (underscores + 1)


def _names_in(scope: ir.Graph) -> Iterable[str]:
    yield from scope.initializers
    yield from (value.name or "" for value in scope.inputs)
    yield from (node.name or "" for node in scope)
    yield from (value.name or "" for node in scope for value in node.outputs)


def _initializers(graph: Graph, on_ort: Mapping[Node, object]) -> dict[str, ir.TensorProtocol]:
    """The defaults of inputs, and each constant that is read outside partitions and that no node makes."""
    stored = {name: value for scope in graph.source.graphs() for name, value in scope.initializers.items()}
    read = [*graph.inputs, *graph.outputs, *(value for node in on_ort for value in ort_reads(node))]
    made = {value for node in on_ort for value in writes(node)}
    tensors: dict[str, ir.TensorProtocol] = {}
    for value in dict.fromkeys(read):
        if value.name in stored and (tensor := stored[value.name].const_value) is not None:
            tensors[value.name] = tensor
        elif value.constant is not None and value not in made:
            tensors[value.name] = _tensor(value.constant)
    return tensors


def _tensor(array: np.ndarray) -> ir.TensorProtocol:
    if array.dtype.kind in "OSU":
        return ir.serde.deserialize_tensor(onnx.numpy_helper.from_array(array.astype(object)))
    return ir.Tensor(array)


def _value_info(value: Value) -> onnx.ValueInfoProto:
    # ORT plans memory by these. It would take two sizes with one name to be equal, so free ones get none.
    shape = [size if isinstance(size, int) else None for size in value.shape or ()]
    element = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(value.dtype))
    return onnx.helper.make_tensor_value_info(value.name, element, shape)


def _check_order(nodes: Iterable[onnx.NodeProto], outputs: Iterable[str], given: set[str]) -> None:
    """Prove that there is no cycle, from the names in the finished nodes and not from the grouping."""
    made = {"", *given}

    def require(names: Iterable[str]) -> None:
        for name in names:
            if name not in made:
                raise CompileError(f"Partitioning left {quote(name)} to be read before it is made.")

    for node in nodes:
        require(outer_names_read(node))
        made.update(node.output)
    require(outputs)
