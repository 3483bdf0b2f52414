"""Open an artifact in ONNX Runtime."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import onnxruntime

from kiln import artifact
from kiln.artifact import hook
from kiln.artifact.gpu_session import GpuSession, cuda_providers
from kiln.base.errors import ArtifactError
from kiln.spec.submission import StrPath
from kiln.target import CPU, CUDA

log = logging.getLogger(__name__)


def load(
    directory: StrPath,
    options: onnxruntime.SessionOptions | None = None,
    providers: Sequence[Any] | None = None,
) -> onnxruntime.InferenceSession:
    """A session of the artifact that is in `directory` now, even if an earlier one was loaded from there.

    In a folder of several artifacts, give the path of the model. The library is registered with `options`, so
    give each call options of its own. Without `providers`, a CUDA artifact takes ONNX Runtime's CUDA provider
    where that works.
    """
    where = artifact.locate(Path(directory).expanduser())
    folder, model = where.directory, where / artifact.MODEL_FILE
    own = where / artifact.LIBRARY_FILES.get(hook.SYSTEM, artifact.LIBRARY_FILE)
    # Hashing the weights would take long.
    manifest = artifact.verify_checksums(folder, where.name, only=[own.name])
    has_library = hook.SYSTEM in manifest.requires.os
    if not has_library and model.is_file() and hook.needs_library(model):
        raise ArtifactError(hook.no_library_message(model))
    options = options or onnxruntime.SessionOptions()
    try:
        if has_library:
            hook.register_anew(options, own, own.read_bytes())
        may_use_gpu = providers is None and CUDA.provider in manifest.requires.providers
        if may_use_gpu and (session := _under_cuda_provider(model, options)):
            return session
        return onnxruntime.InferenceSession(
            model, options, providers or [CPU.provider], enable_fallback=False
        )
    except Exception as error:  # ONNX Runtime's errors share no narrower base.
        raise ArtifactError(f"ONNX Runtime cannot load {folder}: {error}") from error


def _under_cuda_provider(model: Path, options: onnxruntime.SessionOptions) -> GpuSession | None:
    if CUDA.provider not in onnxruntime.get_available_providers():
        return None
    try:
        # The nodes left to ORT were checked without tf32.
        return GpuSession(model, options, cuda_providers(allows_tf32=False), enable_fallback=False)
    except Exception as error:
        log.warning("ONNX Runtime's CUDA provider cannot load %s, so its CPU provider will: %s", model, error)
        return None
