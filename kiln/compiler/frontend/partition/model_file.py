"""Write model.onnx with the original's interface, streaming large tensors into a file beside it."""

import io
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO, Protocol

import onnx
import onnx_ir as ir

from kiln.artifact import DATA_FILE, MODEL_FILE
from kiln.compiler.frontend.graph.model import Graph
from kiln.compiler.frontend.graph.protos import all_nodes, bodies_of, declarations, restore_map_types
from kiln.compiler.frontend.graph.text import SAVED_METADATA

LARGE_MODEL_BYTES = 1 << 20  # Above this, mapping the weights saves ORT two copies of them.
_LARGEST_FILE_BYTES = (2 << 30) - (64 << 20)  # protobuf's limit, less room for the small tensors
PAGE_BYTES = 4096  # Tensors are mapped in place, so this is their alignment in memory.
_SMALL_TENSOR_BYTES = 1024  # ORT's shape inference cannot read a shape or axes from another file.
_OWN_OPSET = 13  # For the nodes that Kiln adds to a model that imports only other domains.


class Streamed(Protocol):
    """Bytes that are produced as they are written."""

    @property
    def nbytes(self) -> int: ...

    def write(self, file: BinaryIO, /) -> object: ...


@dataclass(frozen=True)
class Contents:
    """The inside of a graph."""

    nodes: tuple[onnx.NodeProto, ...]
    initializers: Mapping[str, ir.TensorProtocol]
    blobs: Mapping[str, Streamed]  # uint8 initializers
    value_info: tuple[onnx.ValueInfoProto, ...]
    # By the name of an If node, the constants that hold only inside its else branch.
    branch_initializers: Mapping[str, Mapping[str, ir.TensorProtocol]] = field(default_factory=dict)
    prefers_one_file: bool = False  # if it fits in one


@dataclass(frozen=True)
class _TensorBytes:
    tensor: ir.TensorProtocol

    @property
    def nbytes(self) -> int:
        return self.tensor.nbytes

    def write(self, file: BinaryIO) -> None:
        if isinstance(self.tensor, ir.ExternalTensor) and not isinstance(file, io.BytesIO):
            self.tensor.tofile(file)
        elif self.nbytes:
            file.write(self.tensor.tobytes())


def write_model(graph: Graph, contents: Contents, directory: Path, data_file: str = DATA_FILE) -> None:
    model = _shell(graph.source)
    model.graph.node.extend(contents.nodes)
    model.graph.value_info.extend(contents.value_info)
    known_domains = {"" if domain == "ai.onnx" else domain for domain in graph.source.opset_imports}
    for domain in sorted({node.domain for node in all_nodes(contents.nodes)} - known_domains):
        model.opset_import.add(domain=domain, version=1 if domain else _OWN_OPSET)

    bodies = [body for node in all_nodes(model.graph.node) for body in bodies_of(node)]
    restore_map_types(declarations([model.graph, *bodies]))
    if any(body.initializer for body in bodies):
        model.ir_version = max(model.ir_version, 4)  # Before it, a branch could hold no initializer.

    payloads = _nested_payloads(graph.source, model)
    payloads += _add_initializers(model.graph, contents.initializers)
    for node in model.graph.node:
        if node.name in contents.branch_initializers:
            branch = next(attribute.g for attribute in node.attribute if attribute.name == "else_branch")
            payloads += _add_initializers(branch, contents.branch_initializers[node.name])
            model.ir_version = max(model.ir_version, 4)
    stamped = [
        (model.graph.initializer.add(name=name, data_type=onnx.TensorProto.UINT8, dims=[blob.nbytes]), blob)
        for name, blob in contents.blobs.items()
    ]
    if model.ir_version < 4:
        _list_initializers_as_inputs(model.graph)

    movable = sum(blob.nbytes for _, blob in (*payloads, *stamped) if blob.nbytes > _SMALL_TENSOR_BYTES)
    most_inside = _LARGEST_FILE_BYTES - model.ByteSize() if contents.prefers_one_file else LARGE_MODEL_BYTES
    with (directory / data_file).open("wb") if movable > most_inside else nullcontext() as data:
        for proto, blob in payloads:
            _store(proto, blob, data if blob.nbytes > _SMALL_TENSOR_BYTES else None)
        for proto, blob in stamped:  # However small, since their stamps vouch for the file.
            _store(proto, blob, data)
    (directory / MODEL_FILE).write_bytes(model.SerializeToString())


def _add_initializers(
    graph: onnx.GraphProto, tensors: Mapping[str, ir.TensorProtocol]
) -> list[tuple[onnx.TensorProto, Streamed]]:
    """Returns those whose bytes are still to be stored."""
    payloads: list[tuple[onnx.TensorProto, Streamed]] = []
    for name, tensor in tensors.items():
        proto = graph.initializer.add(name=name, data_type=tensor.dtype, dims=tensor.shape.numpy())
        if tensor.dtype == ir.DataType.STRING:
            proto.string_data.extend(ir.serde.serialize_tensor(tensor).string_data)
        else:
            payloads.append((proto, _TensorBytes(tensor)))
    return payloads


def _shell(source: ir.Model) -> onnx.ModelProto:
    """The model without its nodes and weights."""
    inside = ir.Graph((), (), nodes=(), opset_imports=source.opset_imports)
    model = ir.serde.serialize_model(
        ir.Model(
            inside,
            ir_version=source.ir_version,
            producer_name=source.producer_name,
            producer_version=source.producer_version,
            domain=source.domain,
            model_version=source.model_version,
            doc_string=source.doc_string,
            functions=list(source.functions.values()),
        )
    )
    model.MergeFromString(source.meta[SAVED_METADATA])
    graph = source.graph
    model.graph.name = graph.name or "graph"
    model.graph.doc_string = graph.doc_string or ""
    onnx.helper.set_metadata_props(model.graph, graph.metadata_props)
    # Before IR 4 every weight is listed as an input, though no caller can feed it.
    inputs = (value for value in graph.inputs if source.ir_version >= 4 or not value.is_initializer())
    model.graph.input.extend(map(ir.serde.serialize_value, inputs))
    model.graph.output.extend(map(ir.serde.serialize_value, graph.outputs))
    return model


def _list_initializers_as_inputs(graph: onnx.GraphProto) -> None:
    for tensor in graph.initializer:
        graph.input.append(onnx.helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims))


def _store(proto: onnx.TensorProto, blob: Streamed, data: BinaryIO | None) -> None:
    proto.ClearField("external_data")
    proto.ClearField("data_location")
    if data is None:
        buffer = io.BytesIO()
        blob.write(buffer)
        proto.raw_data = buffer.getvalue()
        return
    data.write(bytes(-data.seek(0, os.SEEK_END) % PAGE_BYTES))
    proto.data_location = onnx.TensorProto.EXTERNAL
    place = {"location": Path(data.name).name, "offset": data.tell(), "length": blob.nbytes}
    for key, value in place.items():
        proto.external_data.add(key=key, value=str(value))
    blob.write(data)


def _nested_payloads(source: ir.Model, model: onnx.ModelProto) -> list[tuple[onnx.TensorProto, Streamed]]:
    """The tensors in attributes and subgraphs that still point into the upload's data files."""
    nodes = [*model.graph.node, *(node for function in model.functions for node in function.node)]
    external = [proto for proto in _nested_tensors(nodes) if proto.external_data]
    if not external:
        return []
    bodies = [source.graph, *(function.graph for function in source.functions.values())]
    scopes = [scope for body in bodies for scope in (body, *body.subgraphs())]
    tensors = [value.const_value for scope in scopes for value in scope.initializers.values()]
    tensors += [each.value for scope in scopes for node in scope for each in node.attributes.values()]
    folder = next(tensor.base_dir for tensor in tensors if isinstance(tensor, ir.ExternalTensor))
    return [(proto, _TensorBytes(ir.serde.deserialize_tensor(proto, folder))) for proto in external]


def _nested_tensors(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.TensorProto]:
    for node in all_nodes(nodes):
        for attribute in node.attribute:
            if attribute.HasField("t"):
                yield attribute.t
            yield from attribute.g.initializer
