"""The one place that opens ONNX Runtime sessions, and that reads the words of its errors."""

from __future__ import annotations

import logging
import platform
import tempfile
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, TypeAlias

import onnx
import onnxruntime

from kiln.artifact.gpu_session import cuda_providers
from kiln.compiler.frontend.ort import unsigned_weights
from kiln.compiler.frontend.ort.attention_rewrites import with_attention_rewritten
from kiln.compiler.frontend.ort.head_norms import with_norms_apart
from kiln.compiler.frontend.ort.unused_rows import with_unused_rows_kept
from kiln.compiler.support.disposable import UnusableGpuError
from kiln.target import CPU, Device, runnable_levels

log = logging.getLogger(__name__)

Session: TypeAlias = Any  # onnxruntime.InferenceSession, which has no type information


_FATAL_ONLY = 4  # Errors reach the caller as exceptions; printing them too would only repeat them.
_NO_KERNEL = "Failed to find kernel"
# ORT has no status for this, only the words of its arena and of the C++ library.
_NO_MEMORY = ("Failed to allocate memory", "bad_alloc")
_UNUSABLE_GPU = "Kiln: the GPU cannot be used: "


def open_session(
    model: Path | bytes,
    *,
    library: Path | None = None,
    threads: int = 1,
    optimize: bool = True,
    exact: bool = False,
    device: Device = CPU,
    profile: Path | None = None,
) -> Session:
    """Load a model on the CPU. With one thread, the session starts none, so the process may still fork.

    `exact`, with `optimize`, trades speed for 8-bit products that do not saturate, and for caches with no
    undefined rows. Another `device` puts its provider first, which only a disposable process may do.
    """
    if device != CPU:
        providers = cuda_providers(
            allows_tf32=not (exact or library)
        )  # An artifact is as `kiln.load` has it.
        options = _options(library, threads, optimize)
        return onnxruntime.InferenceSession(model, options, providers=providers, enable_fallback=False)
    if exact and saturates_bytes():
        try:
            return _open_exact(model, _options(library, threads, optimize))
        except Exception as error:  # ORT's errors share no narrower base.
            # The setting also makes weights unsigned beside signed activations, which no kernel takes.
            if _NO_KERNEL not in str(error):
                raise
    options = _options(library, threads, optimize)
    if profile is not None:
        options.enable_profiling, options.profile_file_prefix = True, str(profile)
    return _open(model, options, as_deployed=optimize and not exact)


def as_resolved(model: onnx.ModelProto) -> onnx.ModelProto:
    """The model as ONNX Runtime loads it. The graphs that it changes get the shapes that it infers."""
    options = _options(None, threads=1, optimize=True)
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    with tempfile.TemporaryDirectory() as folder:
        options.optimized_model_filepath = str(Path(folder) / "resolved.onnx")
        _open(model.SerializeToString(), options, as_deployed=True)
        return onnx.load(options.optimized_model_filepath, load_external_data=False)


def has_provider(device: Device) -> bool:
    return device.provider in onnxruntime.get_available_providers()


@cache
def provider_loads(device: Device) -> bool:
    """Whether a session gets this GPU's provider. Ask only in a disposable process."""
    if device == CPU or not has_provider(device):
        return False
    empty = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["": 13]> g (float x) => (float y) { y = Identity (x) }'
    )
    try:
        return device.provider in open_session(empty.SerializeToString(), device=device).get_providers()
    except Exception as error:  # ORT's errors share no narrower base.
        log.warning("ONNX Runtime's CUDA provider does not load: %s", error)
        return False


def _options(library: Path | None, threads: int, optimize: bool) -> Any:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = _FATAL_ONLY
    options.intra_op_num_threads = threads
    # Otherwise an idle session's threads spin, and steal a core from the one that is being timed.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    # Otherwise a file name that ends in .ort picks another parser.
    options.add_session_config_entry("session.load_model_format", "ONNX")
    if not optimize:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    if library is not None:
        options.register_custom_ops_library(str(library.absolute()))
    return options


def _open(
    model: Path | bytes, options: Any, rewritten: onnx.ModelProto | None = None, *, as_deployed: bool = False
) -> Session:
    source = model if isinstance(model, bytes) else str(model)
    rewrites = (with_norms_apart,) if as_deployed else (with_norms_apart, with_unused_rows_kept)
    rewritten = with_attention_rewritten(rewritten or model, *rewrites) or rewritten
    if rewritten is not None:
        source = rewritten.SerializeToString()
    if rewritten is not None and isinstance(model, Path):
        folder = str(model.absolute().parent)
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", folder)
    return onnxruntime.InferenceSession(source, options, providers=[CPU.provider], enable_fallback=False)


def _open_exact(model: Path | bytes, options: Any) -> Session:
    options.add_session_config_entry("session.x64quantprecision", "1")
    rewritten = unsigned_weights.with_zero_points(model)
    try:
        return _open(model, options, rewritten)
    except Exception as error:
        if unsigned_weights.CONVERTED_TWICE not in str(error):
            raise
    return _open(model, options, unsigned_weights.unshared(rewritten or unsigned_weights.parse(model)))


def saturates_bytes() -> bool:
    """On x86 without VNNI, ONNX Runtime adds pairs of uint8 x int8 products in 16 bits."""
    return platform.machine() == "x86_64" and not any(level.has_byte_dot for level in runnable_levels())


def call_ort(function: Callable[..., Any], *arguments: Any, **settings: Any) -> Any:
    """Raises MemoryError or UnusableGpuError where that is the cause, and else ORT's own error."""
    try:
        return function(*arguments, **settings)
    except Exception as error:  # ORT's errors share no narrower base.
        if any(words in str(error) for words in _NO_MEMORY):
            raise MemoryError(str(error)) from error
        if cause := str(error).partition(_UNUSABLE_GPU)[2]:
            raise UnusableGpuError(f"The GPU cannot be used: {cause}") from error
        raise
