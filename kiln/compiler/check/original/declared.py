"""Finds whether a case meets one of the known differences from ONNX Runtime."""

import numpy as np
import onnx

from kiln.compiler.check.cases.inputs import Feeds
from kiln.compiler.check.original.differences import KNOWN_DIFFERENCES
from kiln.compiler.check.original.reference import Reference
from kiln.compiler.frontend.graph.protos import all_nodes, bodies_of


def meets_declared_difference(reference: Reference, model: onnx.ModelProto, feeds: Feeds, case: int) -> bool:
    """Whether such a value reaches an op of `model`, a part of the original, on these inputs."""
    answer = reference.answers[case]
    bodies = (body for node in all_nodes(model.graph.node) for body in bodies_of(node))
    return _reaches_op(reference, model, feeds) or any(
        _reaches_op(
            reference,
            reference.original.slicer().cut(list(dict.fromkeys(value.name for value in body.output)), {}),
            {**answer.case.feeds, **answer.entries[body.name]},
        )
        for body in bodies
        if body.name in answer.entries
    )


def _reaches_op(reference: Reference, model: onnx.ModelProto, feeds: Feeds) -> bool:
    watched = [
        (name, known.is_met_by)
        for node in model.graph.node
        for known in KNOWN_DIFFERENCES
        if known.is_met_by and f"{node.domain}.{node.op_type}".removeprefix(".") in known.ops
        for name in filter(None, node.input)
    ]
    made = {name for node in model.graph.node for name in node.output}
    probe = onnx.ModelProto()
    probe.CopyFrom(model)
    del probe.graph.output[:]
    probe.graph.output.extend(onnx.ValueInfoProto(name=name) for name in made.intersection(dict(watched)))
    inner = reference.original.runner(probe).run(feeds) if probe.graph.output else {}
    tensors = {**feeds, **inner}
    return any(is_delicate(np.asarray(tensors[name])) for name, is_delicate in watched if name in tensors)
