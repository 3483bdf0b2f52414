"""The one place that opens ONNX Runtime sessions."""

from __future__ import annotations

from pathlib import Path
from typing import Any, TypeAlias

import onnxruntime

Session: TypeAlias = Any  # onnxruntime.InferenceSession, which has no type information

_FATAL_ONLY = 4  # Errors reach the caller as exceptions; printing them too would only repeat them.


def open_session(
    model: Path | bytes,
    *,
    library: Path | None = None,
    threads: int = 1,
    optimize: bool = True,
    exact: bool = False,
) -> Session:
    """Load a model on the CPU. With one thread, the session starts none, so the process may still fork.

    `exact`, with `optimize`, trades speed for 8-bit products that do not saturate on x86 without VNNI.
    """
    options = onnxruntime.SessionOptions()
    options.log_severity_level = _FATAL_ONLY
    options.intra_op_num_threads = threads
    # Otherwise an idle session's threads spin, and steal a core from the one that is being timed.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    # Otherwise a file name that ends in .ort picks another parser.
    options.add_session_config_entry("session.load_model_format", "ONNX")
    if exact:
        options.add_session_config_entry("session.x64quantprecision", "1")
    if not optimize:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    if library is not None:
        options.register_custom_ops_library(str(library.absolute()))
    source = model if isinstance(model, bytes) else str(model)
    return onnxruntime.InferenceSession(
        source, options, providers=["CPUExecutionProvider"], enable_fallback=False
    )
