"""Cut the nodes that show a fault out of the original, with the tensors that they read there."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx
from onnx.external_data_helper import load_external_data_for_model

from kiln.compiler.check.checker import Checker
from kiln.compiler.check.original.reference import Edges
from kiln.compiler.frontend.graph.model import Node, Value, at_any_depth
from kiln.compiler.frontend.partition.dataflow import is_folded, ort_reads, reads, writes
from kiln.compiler.support.disposable import Failure, attempt

MODEL_NAME, INPUTS_NAME = "model.onnx", "inputs.npz"


def write_reproducer(checker: Checker, nodes: Sequence[Node], case: int, directory: Path) -> Failure | None:
    """Write a model of these nodes, and the inputs of that case as `samples` takes them."""
    nodes = [node for node in nodes if node.scope is nodes[-1].scope]  # Of a whole model, the outer ones.
    reference, inside, body = checker.reference, set(at_any_depth(nodes)), nodes[-1].scope
    read_outside = {value for node in checker.graph.nodes if node not in inside for value in ort_reads(node)}
    read_outside.update(checker.graph.outputs)
    inputs = _inputs(nodes)
    outputs = [value for node in nodes for value in writes(node) if value in read_outside]
    edges = Edges(tuple(value.name for value in inputs), tuple(value.name for value in outputs))

    def write() -> None:
        [tensors] = reference.on_case(case).within(body.name if body else "").edge_tensors([edges])
        given = {name: tensors[name] for name in edges.inputs}
        model = reference.original.slicer().cut(edges.outputs, given)
        values = {value.name: value for value in (*inputs, *outputs)}
        for port in (*model.graph.input, *model.graph.output):
            port.CopyFrom(_declared(values[port.name]))
        load_external_data_for_model(model, str(reference.original.directory))
        content = model.SerializeToString()
        directory.mkdir(parents=True)
        (directory / MODEL_NAME).write_bytes(content)
        np.savez(directory / INPUTS_NAME, **{port.name: given[port.name] for port in model.graph.input})

    return attempt(write, reference.timeout)


def _inputs(nodes: Sequence[Node]) -> list[Value]:
    """What the nodes read. Constants and sizes keep the nodes that make them, so that they stay known."""
    seen, pending = set(nodes), list(nodes)
    inputs: dict[Value, None] = {}
    while pending:
        for value in reads(pending.pop()):
            if value.producer in seen:
                continue
            if value.producer is not None and is_folded(value.producer):
                seen.add(value.producer)
                pending.append(value.producer)
            elif value.producer is not None or not value.is_known:
                inputs[value] = None
    return list(inputs)


def _declared(value: Value) -> onnx.ValueInfoProto:
    shape = None if value.shape is None else [d if isinstance(d, int) else str(d) for d in value.shape]
    element = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(value.dtype))
    return onnx.helper.make_tensor_value_info(value.name, element, shape)
