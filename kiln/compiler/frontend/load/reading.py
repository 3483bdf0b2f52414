"""Read a model file, refusing what is damaged, past a limit, or not loadable by ONNX Runtime."""

from __future__ import annotations

import graphlib
import math
import mmap
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from kiln.base.errors import CompileError, InvalidModelError, LimitExceededError, quote
from kiln.base.file_contents import file_kind, is_lfs_pointer
from kiln.compiler.frontend.graph.protos import all_nodes, bodies_of, declarations, hide_map_types
from kiln.compiler.frontend.graph.text import SAVED_METADATA, escape_foreign_text, saved_metadata
from kiln.compiler.frontend.ort.sessions import open_session

MAX_FILE_BYTES = 2**31 - 1  # protobuf's own limit
MAX_NODES = 500_000  # after inlining, with the bodies of If, Loop and Scan
MAX_FUNCTION_DEPTH = 64
MAX_SPARSE_ELEMENTS = 2**28
MAX_DATA_REUSE = 16  # Tied weights share a range of their file; many times over, they only inflate it.

_MISSING_LOCALE = re.compile(r"Failed to construct locale with name:\s*([^:]*)")

_FunctionId = tuple[str, str, str]


def read_model(path: Path) -> ir.Model:
    """External data stays on disk."""
    path = path.absolute()
    proto = _parse(path)
    metadata = saved_metadata(proto)
    escape_foreign_text(proto)
    _check_node_count(proto)
    bodies = [proto.graph.node, *(function.node for function in proto.functions)]
    nodes = [node for body in bodies for node in all_nodes(body)]
    graphs = [proto.graph, *(graph for node in nodes for graph in bodies_of(node))]
    _check_tensors(list(_tensors(graphs, nodes)), path)
    _check_sparse_tensors(graphs, nodes)
    try:
        open_session(path, optimize=False)
    except Exception as error:  # ORT's errors have no narrower common base.
        reason = " ".join(str(error).replace(f"Load model from {path} failed:", "").split())
        if locale := _MISSING_LOCALE.search(reason):
            raise CompileError(
                f"The model's StringNormalizer needs the locale {quote(locale[1])}, which this host "
                "lacks. Install it "
                "here and where the artifact will run; on Debian, with the package locales and locale-gen.",
                code="missing_locale",
            ) from None
        raise InvalidModelError(
            f"ONNX Runtime cannot load the model, so there is nothing to compare with: {quote(reason, 700)}. "
            "Export it again with an opset and operators that ONNX Runtime supports."
        ) from None
    _densify(graphs, nodes)
    hide_map_types([*declarations(graphs), *(value for each in proto.functions for value in each.value_info)])
    model = ir.serde.deserialize_model(proto)
    model.meta[SAVED_METADATA] = metadata
    for graph in (model.graph, *(function.graph for function in model.functions.values())):
        ir.external_data.set_base_dir(graph, path.parent)
    return model


def _parse(path: Path) -> onnx.ModelProto:
    if not path.is_file():
        raise InvalidModelError(f"There is no file {quote(path.name)}. Give the path of an .onnx file.")
    size = path.stat().st_size
    if size == 0:
        raise InvalidModelError("The model file is empty. Check that the export or the download finished.")
    if size > MAX_FILE_BYTES:
        raise LimitExceededError("An ONNX file holds at most 2 GiB. Save its weights as external data.")
    proto = onnx.ModelProto()
    # Mapping the file saves a copy of it, which takes longer than parsing does.
    with (
        path.open("rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as mapped,
        memoryview(mapped) as data,
    ):
        try:
            proto.ParseFromString(data)
        except DecodeError:
            proto.Clear()
    if not proto.HasField("graph"):
        guess = (
            "It may be cut short or in another format; send the binary .onnx file that the exporter wrote."
        )
        raise InvalidModelError(f"The file is not an ONNX model. {file_kind(path) or guess}")
    return proto


def _check_node_count(proto: onnx.ModelProto) -> None:
    """Count without inlining: a few functions that each call the next twice stand for billions of nodes."""

    def calls(nodes: Iterable[onnx.NodeProto]) -> Counter[_FunctionId]:
        return Counter((node.domain, node.op_type, node.overload) for node in all_nodes(nodes))

    bodies = {(each.domain, each.name, each.overload): calls(each.node) for each in proto.functions}
    try:
        callees_first = [name for name in graphlib.TopologicalSorter(bodies).static_order() if name in bodies]
    except graphlib.CycleError as error:
        name = error.args[1][0][1]
        raise InvalidModelError(f"The function {quote(name)} calls itself, which ONNX forbids.") from None
    sizes: dict[_FunctionId, int] = {}
    depths: dict[_FunctionId, int] = {}

    def size(body: Counter[_FunctionId]) -> int:
        return sum(count * (1 + sizes.get(callee, 0)) for callee, count in body.items())

    for name in callees_first:
        sizes[name] = size(bodies[name])
        depths[name] = 1 + max((depths.get(callee, 0) for callee in bodies[name]), default=0)
        if depths[name] > MAX_FUNCTION_DEPTH:
            raise LimitExceededError(f"Functions nest over {MAX_FUNCTION_DEPTH} deep. Inline some of them.")
    if size(calls(proto.graph.node)) > MAX_NODES:
        raise LimitExceededError(
            f"The model has over {MAX_NODES:,} nodes once its functions are inlined. Compile it in parts."
        )


def _tensors(graphs: list[onnx.GraphProto], nodes: list[onnx.NodeProto]) -> Iterator[onnx.TensorProto]:
    for graph in graphs:
        yield from graph.initializer
    for node in nodes:
        for attribute in node.attribute:
            if attribute.HasField("t"):
                yield attribute.t
            yield from attribute.tensors
    for sparse in _sparse_tensors(graphs, nodes):
        yield from (sparse.values, sparse.indices)


def _check_tensors(tensors: list[onnx.TensorProto], path: Path) -> None:
    # The densest type packs four elements into a byte.
    room = 4 * path.stat().st_size
    claimed: Counter[Path] = Counter()
    for tensor in tensors:
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            file, length = _external_range(tensor, path.parent)
            claimed[file] += length
            continue
        room -= math.prod(tensor.dims)
        if room < 0 or min(tensor.dims, default=0) < 0:
            raise InvalidModelError(
                f"The tensor {quote(tensor.name)} declares the shape {quote(list(tensor.dims))}, "
                "but the file does not hold that data. Export the model again."
            )
    for file, length in claimed.items():
        if length > MAX_DATA_REUSE * file.stat().st_size:
            raise LimitExceededError(
                f"The tensors in {quote(file.name)} overlap, and add up to over {MAX_DATA_REUSE} times its "
                "size. Let the nodes that share a weight read one initializer."
            )


def _external_range(tensor: onnx.TensorProto, folder: Path) -> tuple[Path, int]:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location = entries.get("location", "")
    try:
        offset = int(entries.get("offset", 0))
        length = (math.prod(tensor.dims) * ir.DataType(tensor.data_type).bitwidth + 7) // 8
        file = (folder / location).resolve()
        exists = file.is_file()
    except (ValueError, TypeError, OSError, RuntimeError):
        raise InvalidModelError(
            f"The external-data entry of the tensor {quote(tensor.name)} is damaged. Export the model again."
        ) from None
    if Path(location).is_absolute() or not file.is_relative_to(folder.resolve()):
        raise InvalidModelError(
            f"The external data {quote(location)} lies outside the model's folder, or is a link that leads "
            "out of it. Keep a real copy beside the model, under a relative location."
        )
    if not exists:
        raise InvalidModelError(
            f"The model keeps weights in the external-data file {quote(location)}, which is missing. "
            "Put it beside the model, or send it as a `data` part."
        )
    status = file.stat()
    if status.st_nlink > 1:
        raise InvalidModelError(
            f"The external data {quote(location)} is a hard link, which onnx refuses. Replace it with a copy."
        )
    if not 0 <= offset <= offset + length <= status.st_size or is_lfs_pointer(file):
        advice = file_kind(file) or "Send the model's whole data file."
        raise InvalidModelError(
            f"The external data {quote(location)} has {status.st_size:,} bytes, but the tensor "
            f"{quote(tensor.name)} needs {length:,} from offset {offset:,}. {advice}"
        )
    return file, length


def _sparse_tensors(
    graphs: list[onnx.GraphProto], nodes: list[onnx.NodeProto]
) -> Iterator[onnx.SparseTensorProto]:
    for graph in graphs:
        yield from graph.sparse_initializer
    for node in nodes:
        yield from (each.sparse_tensor for each in node.attribute if each.HasField("sparse_tensor"))


def _check_sparse_tensors(graphs: list[onnx.GraphProto], nodes: list[onnx.NodeProto]) -> None:
    if sum(abs(math.prod(sparse.dims)) for sparse in _sparse_tensors(graphs, nodes)) > MAX_SPARSE_ELEMENTS:
        raise LimitExceededError(
            f"The sparse tensors stand for over {MAX_SPARSE_ELEMENTS:,} elements. Save them as dense ones."
        )


def _densify(graphs: list[onnx.GraphProto], nodes: list[onnx.NodeProto]) -> None:
    """ORT makes sparse weights dense when it loads them, and onnx-ir cannot hold them."""
    for graph in graphs:
        graph.initializer.extend(map(_dense, graph.sparse_initializer))
        graph.ClearField("sparse_initializer")
    for node in nodes:
        for attribute in node.attribute:
            if node.op_type == "Constant" and attribute.name == "sparse_value":
                attribute.CopyFrom(onnx.helper.make_attribute("value", _dense(attribute.sparse_tensor)))


def _dense(sparse: onnx.SparseTensorProto) -> onnx.TensorProto:
    values, indices = map(onnx.numpy_helper.to_array, (sparse.values, sparse.indices))
    dense = np.zeros(tuple(sparse.dims), values.dtype)
    dense.flat[indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), dense.shape)] = values
    return onnx.numpy_helper.from_array(dense, sparse.values.name)
