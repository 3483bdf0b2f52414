"""The values on which a kernel may differ from ONNX Runtime's, as docs/operators.md declares."""

from collections.abc import Callable

import numpy as np
import onnx

from kiln.compiler.check.cases.inputs import Feeds
from kiln.compiler.check.original.reference import Reference
from kiln.compiler.frontend.graph.protos import all_nodes, bodies_of

_NEARLY_CONSTANT = 1e-2  # a spread, as a share of the magnitude


def _has_nan(x: np.ndarray) -> bool:
    return x.dtype.kind == "f" and bool(np.isnan(x).any())


def _has_constant_row(x: np.ndarray) -> bool:
    """There ONNX Runtime divides the rounding error of its mean by the root of epsilon."""
    if x.ndim < 2 or not x.size:
        return False
    return bool((np.ptp(x, axis=-1) < _NEARLY_CONSTANT * abs(x).max(axis=-1)).any())


_KEEP_OR_DROP_NAN = ("GlobalMaxPool", "Hardmax", "MaxPool", "ReduceMax", "ReduceMin")
_SPREAD_NAN = ("Attention", "Conv", "MatMul")
_NORMALIZATIONS = (
    "GroupNormalization", "InstanceNormalization", "MeanVarianceNormalization", "SkipLayerNormalization",
)  # fmt: skip
_DELICATE: dict[str, Callable[[np.ndarray], bool]] = {
    **dict.fromkeys((*_KEEP_OR_DROP_NAN, *_SPREAD_NAN), _has_nan),
    **dict.fromkeys(_NORMALIZATIONS, _has_constant_row),
}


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
        (name, _DELICATE[node.op_type])
        for node in model.graph.node
        if node.op_type in _DELICATE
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
