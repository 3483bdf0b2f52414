"""What the operators' own schemas say about outputs: every type, and shapes that need no arithmetic."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

import onnx
from onnxruntime.capi.onnxruntime_pybind11_state import get_all_operator_schema

from kiln.compiler.frontend.graph.model import Node, Value
from kiln.compiler.frontend.graph.protos import all_nodes, bodies_of
from kiln.compiler.frontend.graph.tensors import DTYPE_NAMES, ELEMENT_TYPES, lone_node
from kiln.compiler.frontend.infer.node_view import MAX_FOLLOWED, PartialShape
from kiln.compiler.ir.dims import Dim

# Their schemas pass on declared shapes, which may be stale, or sizes that ORT does not keep to.
_RANK_ONLY = frozenset({
    "If", "Loop", "Scan", "SequenceAt", "ConcatFromSequence", "OptionalGetElement", "MaxUnpool", "STFT",
    "StringNormalizer",
})  # fmt: skip
# The preprocessors of ai.onnx.ml that work element by element, though not all their schemas say so.
_KEEP_SHAPE = frozenset(["Binarizer", "CategoryMapper", "Imputer", "LabelEncoder", "Normalizer", "Scaler"])
_REFUSALS = (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError, RuntimeError)


@dataclass(frozen=True)
class Inferred:
    dtype: str | None = None
    shape: PartialShape = None


class SchemaInference:
    def __init__(self, opsets: Mapping[str, int], ir_version: int) -> None:
        self._opsets = [onnx.helper.make_opsetid(domain, version) for domain, version in opsets.items()]
        self._ir_version = ir_version
        self._dims: dict[str, Dim] = {}  # Symbolic sizes pass through onnx as opaque names.
        self._containers: dict[Value, onnx.TypeProto] = {}  # sequences, maps and optionals
        self._results: dict[object, dict[str, onnx.TypeProto]] = {}

    def declare_container(self, value: Value, declared: onnx.TypeProto) -> None:
        """Keep the element type only: ORT never checks the shapes inside a container."""
        inner = self._containers[value] = onnx.TypeProto()
        inner.CopyFrom(declared)
        while (kind := inner.WhichOneof("value")) in ("sequence_type", "optional_type"):
            inner = getattr(inner, kind).elem_type
        if kind == "tensor_type":
            inner.tensor_type.ClearField("shape")

    def infer(self, node: Node, *, use_constants: bool) -> list[Inferred]:
        if not onnx.defs.has(node.op_type, node.opset, node.domain):
            return [Inferred(_contrib_dtype(node, position)) for position in range(len(node.outputs))]
        proto = lone_node(node)
        _forget_body_shapes(proto)
        operands = {name: value for name, value in zip(proto.input, node.inputs, strict=True) if value}
        constants = {
            name: value.constant
            for name, value in operands.items()
            if use_constants and value.constant is not None and value.constant.size <= MAX_FOLLOWED
        }
        operands |= {value.name: value for value in node.captured}
        key = (
            proto.SerializeToString(),
            tuple((value.dtype or value, value.shape) for value in operands.values()),
            tuple((name, array.tobytes()) for name, array in constants.items()),
        )
        if key not in self._results:
            data = {name: onnx.numpy_helper.from_array(array) for name, array in constants.items()}
            self._results[key] = self._ask(node, proto, operands, data)
        results = self._results[key]
        inferred = [
            self._read(node, out, results.get(name))
            for name, out in zip(proto.output, node.outputs, strict=True)
        ]
        if node.domain == "ai.onnx.ml" and node.op_type in _KEEP_SHAPE and node.inputs[0]:
            return [Inferred(inferred[0].dtype, node.inputs[0].shape)]
        if (node.domain, node.op_type) == ("", "Loop"):
            for position, rank in enumerate(self._carried_ranks(node, proto, operands)):
                inferred[position] = Inferred(inferred[position].dtype, [None] * rank)
        return inferred

    def _carried_ranks(self, node: Node, proto: onnx.NodeProto, operands: dict[str, Value]) -> list[int]:
        """The ranks that a Loop's carried values start with, if one iteration provably keeps them all."""
        ranks = [len(value.shape) for value in node.inputs[2:] if value and value.shape is not None]
        if not ranks or len(ranks) != len(node.inputs[2:]) or len(node.outputs) < len(ranks):
            return []
        body = proto.attribute[0].g
        del body.output[1 + len(ranks) :], proto.output[len(ranks) :]
        # onnx tells the shape after an iteration only for what is stacked, so stack each carried value too.
        for position, rank in enumerate(ranks):
            declared = body.input[2 + position].type.tensor_type
            declared.elem_type = ELEMENT_TYPES[str(operands[proto.input[2 + position]].dtype)]
            declared.shape.CopyFrom(onnx.TensorShapeProto(dim=[{}] * rank))
            body.output.append(body.output[1 + position])
            proto.output.append(f"stacked {position}")
        results = self._ask(node, proto, operands, {})
        stacked = [results.get(name, onnx.TypeProto()) for name in proto.output[len(ranks) :]]
        return ranks if [len(each.tensor_type.shape.dim) - 1 for each in stacked] == ranks else []

    def _ask(
        self, node: Node, proto: onnx.NodeProto, operands: dict[str, Value], data: dict[str, onnx.TensorProto]
    ) -> dict[str, onnx.TypeProto]:
        schema = onnx.defs.get_schema(node.op_type, node.opset, node.domain)
        # onnx is stricter about shapes than ORT is; without them it still gives the types.
        for with_shapes in (True, False):
            types = {name: self._type(value, with_shapes) for name, value in operands.items()}
            try:
                return onnx.shape_inference.infer_node_outputs(
                    schema, proto, types, data, opset_imports=self._opsets, ir_version=self._ir_version
                )
            except _REFUSALS:
                continue
        return {}

    def _type(self, value: Value, with_shape: bool) -> onnx.TypeProto:
        if value.dtype is None:
            return self._containers.get(value, onnx.TypeProto())
        shape = None
        if with_shape and value.shape is not None:
            self._dims.update({repr(size): size for size in value.shape})
            shape = [size if isinstance(size, int) else repr(size) for size in value.shape]
        return onnx.helper.make_tensor_type_proto(ELEMENT_TYPES[value.dtype], shape)

    def _read(self, node: Node, value: Value | None, result: onnx.TypeProto | None) -> Inferred:
        if value is None:
            return Inferred()
        if result is None or result.WhichOneof("value") is None:
            return Inferred(_contrib_dtype(node, node.outputs.index(value)))
        if not result.HasField("tensor_type"):
            self.declare_container(value, result)
            return Inferred()
        tensor = result.tensor_type
        dtype = DTYPE_NAMES.get(tensor.elem_type)
        if not tensor.HasField("shape"):
            return Inferred(dtype)
        if node.op_type in _RANK_ONLY or node.domain:
            return Inferred(dtype, [None] * len(tensor.shape.dim))
        sizes = [
            d.dim_value if d.HasField("dim_value") else self._dims.get(d.dim_param) for d in tensor.shape.dim
        ]
        return Inferred(dtype, sizes)


def _forget_body_shapes(node: onnx.NodeProto) -> None:
    """A body's declared shapes may be stale, and one that a Loop carries may change with each iteration."""
    for current in all_nodes([node]):
        for body in bodies_of(current):
            body.ClearField("value_info")
            for value in (*body.output, *body.input[2 if current.op_type == "Loop" else 0 :]):
                if value.type.HasField("tensor_type"):
                    value.type.tensor_type.ClearField("shape")


@cache
def _runtime_schemas() -> dict[tuple[str, str], list[Any]]:
    schemas: dict[tuple[str, str], list[Any]] = {}
    for schema in sorted(get_all_operator_schema(), key=lambda schema: -schema.since_version):
        schemas.setdefault((schema.domain, schema.name), []).append(schema)
    return schemas


def _contrib_dtype(node: Node, position: int) -> str | None:
    """The type that ORT's schema names for an output, or that it shares with an input."""
    revisions = _runtime_schemas().get((node.domain, node.op_type), [])
    schema = next((each for each in revisions if each.since_version <= node.opset), None)
    if schema is None or position >= len(schema.outputs) or not schema.outputs[position].isHomogeneous:
        return None
    if node.op_type == "QGemm":  # Its schema leaves the link to the zero point to prose.
        zero = node.inputs[8] if len(node.inputs) > 8 else None
        return zero.dtype if zero else "float32"
    output = schema.outputs[position]
    for formal, value in zip(schema.inputs, node.inputs, strict=False):
        if value is not None and formal.typeStr == output.typeStr:
            return value.dtype
    for number, dtype in DTYPE_NAMES.items():
        if set(output.types) == {f"tensor({onnx.TensorProto.DataType.Name(number).lower()})"}:
            return dtype
    return None
