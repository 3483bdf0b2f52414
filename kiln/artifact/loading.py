"""Open an artifact in ONNX Runtime."""

from pathlib import Path

import onnxruntime

from kiln import artifact
from kiln.artifact.hook import register_anew
from kiln.base.errors import ArtifactError
from kiln.spec.submission import StrPath


def load(
    directory: StrPath, options: onnxruntime.SessionOptions | None = None
) -> onnxruntime.InferenceSession:
    """A session of the artifact that is in `directory` now, even if an earlier one was loaded from there.

    In a folder of several artifacts, give the path of the model. The library is registered with `options`, so
    give each call options of its own.
    """
    where = artifact.locate(Path(directory).expanduser())
    folder, own = where.directory, where / artifact.LIBRARY_FILE
    artifact.verify_checksums(folder, where.name, only=[own.name])  # Hashing the weights would take long.
    options = options or onnxruntime.SessionOptions()
    try:
        register_anew(options, own.read_bytes())
        return onnxruntime.InferenceSession(
            where / artifact.MODEL_FILE, options, ["CPUExecutionProvider"], enable_fallback=False
        )
    except Exception as error:  # ONNX Runtime's errors share no narrower base.
        raise ArtifactError(f"ONNX Runtime cannot load {folder}: {error}") from error
