"""The one place that opens ONNX Runtime sessions."""

from __future__ import annotations

import platform
from pathlib import Path
from typing import Any, TypeAlias

import onnx
import onnxruntime

from kiln.targets import has_byte_dot, runnable_targets

Session: TypeAlias = Any  # onnxruntime.InferenceSession, which has no type information

_FATAL_ONLY = 4  # Errors reach the caller as exceptions; printing them too would only repeat them.
_CONVERTED_TWICE = "Attempt to replace the existing tensor"


def open_session(
    model: Path | bytes,
    *,
    library: Path | None = None,
    threads: int = 1,
    optimize: bool = True,
    exact: bool = False,
) -> Session:
    """Load a model on the CPU. With one thread, the session starts none, so the process may still fork.

    `exact`, with `optimize`, trades speed for 8-bit products that do not saturate.
    """
    options = onnxruntime.SessionOptions()
    options.log_severity_level = _FATAL_ONLY
    options.intra_op_num_threads = threads
    # Otherwise an idle session's threads spin, and steal a core from the one that is being timed.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    # Otherwise a file name that ends in .ort picks another parser.
    options.add_session_config_entry("session.load_model_format", "ONNX")
    if exact and saturates_bytes():
        options.add_session_config_entry("session.x64quantprecision", "1")
    if not optimize:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    if library is not None:
        options.register_custom_ops_library(str(library.absolute()))

    def load(source: str | bytes) -> Session:
        providers = ["CPUExecutionProvider"]
        return onnxruntime.InferenceSession(source, options, providers=providers, enable_fallback=False)

    try:
        return load(model if isinstance(model, bytes) else str(model))
    except Exception as error:  # ORT's errors share no narrower base.
        if not exact or _CONVERTED_TWICE not in str(error):
            raise
    # x64quantprecision makes int8 weights unsigned, and fails on one that two nodes read.
    if isinstance(model, Path):
        folder = str(model.absolute().parent)
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", folder)
    proto = onnx.load_from_string(model if isinstance(model, bytes) else model.read_bytes())
    _unshare_bytes(proto.graph)
    return load(proto.SerializeToString())


def saturates_bytes() -> bool:
    """On x86 without VNNI, ONNX Runtime adds pairs of uint8 x int8 products in 16 bits."""
    return platform.machine() == "x86_64" and not any(map(has_byte_dot, runnable_targets()))


def _unshare_bytes(graph: onnx.GraphProto) -> None:
    """Give each reader of an int8 initializer, or of its DequantizeLinear, a copy of its own."""
    tensors = {each.name: each for each in graph.initializer if each.data_type == onnx.TensorProto.INT8}
    nodes = list(graph.node)
    makers = {n.output[0]: n for n in nodes if n.op_type == "DequantizeLinear" and n.input[0] in tensors}

    def give_copies(node: onnx.NodeProto) -> None:
        for position, name in enumerate(node.input):
            own = f"{name} (for {node.output[0]}, {position})"
            if name in tensors:
                graph.initializer.append(tensors[name])
                node.input[position] = graph.initializer[-1].name = own
            elif name in makers:
                graph.node.append(makers[name])  # ORT sorts the nodes itself.
                node.input[position] = graph.node[-1].output[0] = graph.node[-1].name = own
                give_copies(graph.node[-1])

    for node in nodes:
        if node.output[0] not in makers:
            give_copies(node)
