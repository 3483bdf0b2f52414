"""Compute the outputs of nodes that read only constants. A node that cannot be folded is left as it is."""

from __future__ import annotations

import logging
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx

from kiln.compiler.frontend.graph.model import Node, Value
from kiln.compiler.frontend.graph.scopes import subgraphs
from kiln.compiler.frontend.graph.tensors import ELEMENT_TYPES, Array, lone_node
from kiln.compiler.frontend.infer.node_view import NodeView, fixed
from kiln.compiler.frontend.infer.shapes.movement import slices
from kiln.compiler.frontend.ort.sessions import Session, open_session

logger = logging.getLogger("kiln")

SMALL_BYTES = 64 * 1024  # A result up to this size is folded however small its inputs are.
_MOST_GROWTH = 2  # Enough to widen fp16 weights to fp32.
_SPARE_BYTES = 256 * 1024 * 1024
_MOST_SESSIONS = 256

RANDOM_OPS = frozenset(
    {"Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"}
)
# Folding DequantizeLinear would undo the quantisation that ORT's integer kernels look for.
_NEVER_FOLDED = RANDOM_OPS | {"Dropout", "DequantizeLinear"}
_RESHAPES = frozenset(["Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze"])
# Their size is unknown, but bounded by the input's.
_SELECTIONS = frozenset(["NonZero", "Compress", "Unique"])


def literal(node: Node) -> Array:
    """The value of a Constant node."""
    ((name, value),) = node.attributes.items()
    dtype = np.float32 if "float" in name else np.int64 if "int" in name else None
    return np.asarray(value, dtype=object if "string" in name else dtype)


class Folder:
    def __init__(self, opsets: Mapping[str, int], ir_version: int, weight_bytes: int) -> None:
        self._opsets = [onnx.helper.make_opsetid("", opsets.get("", 1))]
        self._ir_version = max(ir_version, 4)
        # Each step may double its input, so a chain of them needs a bound as a whole.
        self._bytes_left = _SPARE_BYTES + 2 * _MOST_GROWTH * weight_bytes
        self._sessions: dict[bytes, Session | None] = {}

    def fold(self, op: NodeView) -> None:
        node = op.node
        if node.domain or node.op_type in _NEVER_FOLDED or not node.inputs or any(subgraphs(node.source)):
            return
        outputs = [value for value in node.outputs if value is not None]
        if any(value.dtype in (None, "string") for value in outputs):
            return
        inputs = [op.constant(position) for position in op.present]
        view = _view(op, outputs[0])
        arrays = [view] if view is not None else self._compute(op, inputs, outputs)
        for value, array in zip(outputs, arrays, strict=False):
            if array.dtype.name == value.dtype:
                value.constant, value.shape = array, array.shape

    def _compute(self, op: NodeView, inputs: list[Array], outputs: list[Value]) -> list[Array]:
        read = sum(array.nbytes for array in inputs)
        is_selection = op.node.op_type in _SELECTIONS and read <= SMALL_BYTES
        written = read if is_selection else sum(map(_byte_count, outputs))
        if written > min(max(SMALL_BYTES, _MOST_GROWTH * read), self._bytes_left) or _may_trap(op):
            return []
        if any(array.dtype == np.float16 for array in inputs) and outputs[0].dtype == "float16":
            return []  # ORT runs a chain of such nodes in float32, and rounds only at its end.
        session = self._session(op.node)
        if session is None:
            return []
        feeds = {entry.name: array for entry, array in zip(session.get_inputs(), inputs, strict=True)}
        try:
            arrays: list[Array] = session.run(None, feeds)
        except Exception as error:  # ORT's errors have no narrower common base.
            logger.debug("Not folding %r: %r", op.node.name, error)
            return []
        self._bytes_left -= sum(array.nbytes for array in arrays)
        return arrays

    def _session(self, node: Node) -> Session | None:
        """The operands are fed, not embedded, so no weight is serialised and like nodes share a session."""
        proto = lone_node(node)

        def declare(names: list[str], values: tuple[Value | None, ...]) -> list[onnx.ValueInfoProto]:
            return [
                onnx.helper.make_tensor_value_info(name, ELEMENT_TYPES[str(value.dtype)], None)
                for name, value in zip(names, values, strict=True)
                if value is not None
            ]

        inputs, outputs = declare(list(proto.input), node.inputs), declare(list(proto.output), node.outputs)
        graph = onnx.helper.make_graph([proto], "fold", inputs, outputs)
        model = onnx.ModelProto(graph=graph, opset_import=self._opsets, ir_version=self._ir_version)
        key = model.SerializeToString()
        if key not in self._sessions:
            if len(self._sessions) == _MOST_SESSIONS:
                self._sessions.clear()
            try:
                self._sessions[key] = open_session(key, optimize=False)
            except Exception as error:
                logger.debug("Not folding %r: %r", node.name, error)
                self._sessions[key] = None
        return self._sessions[key]


def _view(op: NodeView, output: Value) -> Array | None:
    """The result without a copy, for the operators that only look at their input differently."""
    array = op.constant(0)
    if op.node.op_type in _RESHAPES and output.shape is not None:
        return array.reshape([fixed(size) for size in output.shape])
    if op.node.op_type == "Transpose":
        return array.transpose(op.attribute("perm") or None)
    if op.node.op_type == "Slice":
        index: list[Any] = [slice(None)] * array.ndim + [...]
        for axis, taken, step in slices(op):
            first, count = map(fixed, taken or ())
            stop = first + count * step
            index[axis % array.ndim] = slice(first, stop if stop >= 0 else None, step) if count else slice(0)
        return np.asarray(array[tuple(index)])
    return None


def _byte_count(value: Value) -> float:
    if value.shape is None or not all(isinstance(size, int) for size in value.shape):
        return math.inf
    return math.prod(map(fixed, value.shape)) * np.dtype(value.dtype).itemsize


def _may_trap(op: NodeView) -> bool:
    """Integer division by 0, or of the least integer by -1, would stop this process."""
    if op.node.op_type not in ("Div", "Mod") or op.constant(1).dtype.kind not in "iu":
        return False
    return bool(np.isin(op.constant(1), (0, -1)).any())
