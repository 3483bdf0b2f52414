"""A submission as the parts of `POST /compile`, streamed from disk."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from kiln.spec.hints import format_hints
from kiln.spec.submission import UPLOAD, Progress, Submission


class _File:
    """Open only while it is being sent: a model may have more data files than a process may hold open."""

    def __init__(self, path: Path, on_read: Callable[[int], None]) -> None:
        self._path, self._size, self._on_read = path, path.stat().st_size, on_read
        self._position = 0
        self._file: BinaryIO | None = None

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (self._size if whence == os.SEEK_END else 0)
        return self._position

    def read(self, size: int) -> bytes:
        self._file = self._file or self._path.open("rb")
        self._file.seek(self._position)
        chunk = self._file.read(min(size, self._size - self._position))
        self._position += len(chunk)
        self._on_read(self._position)
        if not chunk:
            self.close()
        return chunk

    def close(self) -> None:
        if self._file:
            self._file.close()
        self._file = None


@contextmanager
def multipart(submission: Submission, progress: Progress) -> Iterator[dict[str, Any]]:
    """The arguments of the request. It may be sent more than once."""
    model, request = submission.model, submission.request
    parts = [("model", model.name, model), *(("samples", path.name, path) for path in submission.samples)]
    parts += (("data", location, model.parent / location) for location in submission.data)
    total, sent, files = max(sum(path.stat().st_size for *_, path in parts), 1), 0, []
    with ExitStack() as stack:
        for part, name, path in parts:
            file = _File(path, lambda done, before=sent: progress(UPLOAD, (before + done) / total))  # type: ignore[misc]
            stack.callback(file.close)
            files.append((part, (name, file)))
            sent += path.stat().st_size
        fields = {
            "shape_hints": format_hints(request.shape_hints),
            "target": request.target,
            "options": request.options.model_dump_json(),
        }
        yield {"data": fields, "files": files}
