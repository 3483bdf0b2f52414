"""An If, Loop or Scan node whose bodies hold other nodes than they were uploaded with."""

from collections.abc import Sequence

import onnx
import onnx_ir as ir

from kiln.compiler.frontend.graph.control_flow import first_stacked, may_be_idle
from kiln.compiler.frontend.graph.model import Body, Node


def with_bodies(node: Node, bodies: Sequence[onnx.GraphProto]) -> onnx.NodeProto:
    source, replaced = node.source, [body.attribute for body in node.bodies]
    inputs, outputs = (
        [value.name if value else "" for value in each] for each in (node.inputs, node.outputs)
    )
    proto = onnx.helper.make_node(node.op_type, inputs, outputs, node.name)
    for name, attribute in source.attributes.items():
        if name not in replaced:
            ir.serde.serialize_attribute_into(proto.attribute.add(), attribute)
    proto.attribute.extend(map(onnx.helper.make_attribute, replaced, bodies))
    return proto


def body_graph(
    body: Body,
    nodes: Sequence[onnx.NodeProto],
    edges: Sequence[onnx.ValueInfoProto],
    constants: Sequence[onnx.TensorProto],
) -> onnx.GraphProto:
    """`edges` declare what its partitions write, which ONNX Runtime cannot infer."""
    graph = onnx.GraphProto(name=body.name, node=nodes, initializer=constants)
    inputs = (value for value in body.source.inputs if not value.is_initializer())
    graph.input.extend(map(ir.serde.serialize_value, inputs))
    graph.output.extend(map(ir.serde.serialize_value, body.source.outputs))
    if any(map(_stacks_open_shapes, body.path)):
        edges = list(map(_without_shape, edges))
    declared = {info.name: info for info in edges}
    for output in graph.output:
        if (info := declared.pop(output.name, None)) and not output.type.tensor_type.HasField("shape"):
            output.type.CopyFrom(info.type)
    graph.value_info.extend(declared.values())
    return graph


def _stacks_open_shapes(body: Body) -> bool:
    """Whether ONNX Runtime, if it learnt more of the body's shapes, could give an idle loop other ones."""
    if not may_be_idle(body.owner):
        return False
    stacked = body.source.outputs[first_stacked(body.owner) :]
    return any(value.shape is None or not value.shape.is_static() for value in stacked)


def _without_shape(info: onnx.ValueInfoProto) -> onnx.ValueInfoProto:
    return onnx.helper.make_tensor_value_info(info.name, info.type.tensor_type.elem_type, None)
