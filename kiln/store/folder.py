"""Blobs in a folder, which hosts may share. obstore's local store is no use here: it does not fsync."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from kiln.base.disk import write_problem
from kiln.store.blobs import CHUNK_BYTES, Blobs, Sink, name_of


class FolderBlobs(Blobs):
    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._folder = folder

    def path(self, key: str) -> Path:
        return self._folder / name_of(key)

    def writable(self) -> bool:
        return self.is_there() and write_problem(self._folder) is None

    def is_there(self) -> bool:
        return self._folder.is_dir()

    def _create(self, name: str) -> Sink:
        return _FileSink(self._folder / name)

    def _publish(self, name: str, source: Path) -> None:
        (self._folder / name).parent.mkdir(parents=True, exist_ok=True)
        self.path(self.put(source).key).replace(self._folder / name)

    def _read(self, name: str, start: int, end: int | None) -> Iterator[bytes]:
        return _chunks((self._folder / name).open("rb"), start, end)

    def _list(self, prefix: str) -> Iterator[tuple[str, float]]:
        for parent, _, names in os.walk(self._folder / prefix):
            for path in (Path(parent, name) for name in names):
                with suppress(FileNotFoundError):
                    yield str(path.relative_to(self._folder)), path.stat().st_mtime

    def _delete(self, name: str) -> None:
        (self._folder / name).unlink(missing_ok=True)


def _chunks(file: BinaryIO, start: int, end: int | None) -> Iterator[bytes]:
    with file:
        stop = os.fstat(file.fileno()).st_size if end is None else end
        file.seek(start)
        while chunk := file.read(max(0, min(CHUNK_BYTES, stop - file.tell()))):
            yield chunk


class _FileSink:
    def __init__(self, path: Path) -> None:
        path.parent.mkdir(exist_ok=True)
        self._path = path
        self._file = path.open("xb")

    def write(self, chunk: bytes) -> None:
        self._file.write(chunk)

    def commit(self) -> None:
        self._file.close()
        for path in (self._path, self._path.parent, self._path.parent.parent):
            descriptor = os.open(path, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)

    def discard(self) -> None:
        self._path.unlink(missing_ok=True)
        with suppress(OSError):  # On a full disk, closing fails as writing did.
            self._file.close()
