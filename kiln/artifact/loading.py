"""Open an artifact in ONNX Runtime."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import onnxruntime

from kiln import artifact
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
    with _under_a_new_name(own) as library:
        try:
            options.register_custom_ops_library(str(library))
            return onnxruntime.InferenceSession(
                where / artifact.MODEL_FILE, options, ["CPUExecutionProvider"], enable_fallback=False
            )
        except Exception as error:  # ONNX Runtime's errors share no narrower base.
            raise ArtifactError(f"ONNX Runtime cannot load {folder}: {error}") from error


@contextmanager
def _under_a_new_name(library: Path) -> Iterator[Path]:
    """The dynamic loader answers a name or an inode that it knows with the code that it loaded then.

    The copy is in memory, since a temporary folder may not allow execution.
    """
    with (
        open(os.memfd_create(library.name), "wb") as copy,
        library.open("rb") as source,
        tempfile.TemporaryDirectory(prefix="kiln-") as folder,
    ):
        shutil.copyfileobj(source, copy)
        copy.flush()
        link = Path(folder, library.name)
        link.symlink_to(f"/proc/self/fd/{copy.fileno()}")
        yield link
