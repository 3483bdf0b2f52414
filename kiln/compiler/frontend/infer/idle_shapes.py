"""The shapes of what a Loop stacks when it runs zero times.

ONNX Runtime takes them from what its own inference knew of the body's outputs, with 0 for a size that it did
not know. A partition hides those shapes from it, so they are asked of it beforehand and declared in the body.
"""

from __future__ import annotations

import logging

import onnx
import onnx_ir as ir

from kiln.compiler.frontend.graph.protos import all_nodes, bodies_of
from kiln.compiler.frontend.ort.sessions import as_resolved

log = logging.getLogger(__name__)

_RESOLVED = "kiln.resolved_bodies"  # the key of the answer in the outermost graph's `meta`
_LARGEST_CONSTANT = 1024  # elements; no shape follows from the values of a larger one
_IR_VERSION = 10


def declare_as_resolved(root: ir.Graph, body: ir.Graph, first: int) -> None:
    """Declares the body's outputs, from the `first` on, with all that ONNX Runtime knows of their shapes."""
    if _RESOLVED not in root.meta:
        root.meta[_RESOLVED] = _resolved_outputs(root)
    resolved = root.meta[_RESOLVED].get(body.name, ())
    for output, shape in list(zip(body.outputs, resolved, strict=False))[first:]:
        output.shape = shape


def _resolved_outputs(root: ir.Graph) -> dict[str, list[ir.Shape | None]]:
    """The shapes of each body's outputs, by its name."""
    try:
        model = _without_weights(root)
        _add_nodes_to_fold(model.graph)
        model = as_resolved(model)
    except Exception as error:  # ORT's errors share no narrower base.
        log.debug("The bodies keep the shapes that they declare: %r", error)
        return {}
    return {
        body.name: [ir.serde.deserialize_type_proto_for_shape(output.type) for output in body.output]
        for node in all_nodes(model.graph.node)
        for body in bodies_of(node)
    }


def _add_nodes_to_fold(root: onnx.GraphProto) -> None:
    """ONNX Runtime saves a graph without what it inferred, unless it has changed that graph."""
    bodies = [body for node in all_nodes(root.node) for body in bodies_of(node)]
    for number, graph in enumerate([root, *bodies]):
        name = f"kiln.folded.{number}"
        graph.initializer.append(onnx.helper.make_tensor(name, onnx.TensorProto.FLOAT, [], [0]))
        graph.node.append(onnx.helper.make_node("Neg", [name], [f"{name}.result"]))


def _without_weights(root: ir.Graph) -> onnx.ModelProto:
    graph = onnx.GraphProto(name="outline", node=map(ir.serde.serialize_node, root))
    graph.input.extend(map(ir.serde.serialize_value, root.inputs))
    graph.output.extend(map(ir.serde.serialize_value, root.outputs))
    inner = (value for node in root for value in node.outputs if not value.is_graph_output())
    graph.value_info.extend(ir.serde.serialize_value(value) for value in inner if value.name and value.type)
    for name, value in root.initializers.items():
        if (tensor := value.const_value) is None or value.is_graph_input():
            continue
        if tensor.size <= _LARGEST_CONSTANT:
            graph.initializer.append(onnx.numpy_helper.from_array(tensor.numpy(), name))
        else:
            graph.input.append(onnx.helper.make_tensor_value_info(name, tensor.dtype, tensor.shape.numpy()))
    opsets = [onnx.helper.make_opsetid(domain, version) for domain, version in root.opset_imports.items()]
    return onnx.helper.make_model(graph, opset_imports=opsets, ir_version=_IR_VERSION)
