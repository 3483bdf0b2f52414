"""Blobs in a folder, which hosts may share. obstore's local store is no use here: it does not fsync."""

import os
import re
import uuid
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from kiln.base.disk import write_problem
from kiln.store.blobs import CHUNK_BYTES, STAMP, Blobs, Sink, name_of
from kiln.store.permissions import create_file, make_folder, restrict_tree

_SHARD = re.compile("[0-9a-f]{2}")
_OWN_PATHS = re.compile(
    r"([0-9a-f]{2})(/\1[0-9a-f]{30})?|kernels(/[0-9a-f]{16}(/[0-9a-f]{32}\.zip)?)?|" + STAMP
)


class FolderBlobs(Blobs):
    def __init__(self, folder: Path) -> None:
        super().__init__(str(folder))
        folder.parent.mkdir(parents=True, exist_ok=True)
        make_folder(folder)
        self._folder = folder

    def path(self, key: str) -> Path:
        return self._folder / name_of(key)

    def is_there(self) -> bool:
        return self._folder.is_dir()

    def restrict(self) -> None:
        restrict_tree(self._folder, _OWN_PATHS)

    def _has_room(self) -> bool:
        return write_problem(self._folder) is None

    def _create(self, name: str) -> Sink:
        make_folder((self._folder / name).parent)
        return _FileSink(self._folder / name, self._folder)

    def _publish(self, name: str, source: Path) -> None:
        for parent in reversed(Path(name).parents[:-1]):
            make_folder(self._folder / parent)
        self.path(self.put(source).key).replace(self._folder / name)

    def _put_stamp(self, content: bytes, *, replaces: bool) -> None:
        draft, stamp = self._folder / f"{STAMP}.{uuid.uuid4().hex}", self._folder / STAMP
        sink = _FileSink(draft, self._folder)
        try:
            with suppress(OSError):  # After `sudo kiln adopt`, the service's user must be able to read it.
                os.chown(draft, self._folder.stat().st_uid, -1)
            sink.write(content)
            sink.commit()
            draft.replace(stamp) if replaces else stamp.hardlink_to(draft)
            _sync(self._folder)
        finally:
            sink.discard()

    def _read(self, name: str, start: int, end: int | None) -> Iterator[bytes]:
        return _chunks((self._folder / name).open("rb"), start, end)

    def _list(self, prefix: str) -> Iterator[tuple[str, float]]:
        if prefix:
            paths = (self._folder / prefix).rglob("*")
        else:  # Unlike a glob, this raises: blobs that cannot be listed must not pass for an empty store.
            shards = (path for path in self._folder.iterdir() if _SHARD.fullmatch(path.name))
            paths = (path for shard in shards if shard.is_dir() for path in shard.iterdir())
        for path in filter(Path.is_file, paths):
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


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


class _FileSink:
    def __init__(self, path: Path, root: Path) -> None:
        self._path = path
        self._root = root
        self._file = create_file(path)

    def write(self, chunk: bytes) -> None:
        self._file.write(chunk)

    def commit(self) -> None:
        self._file.close()
        for path in (self._path, self._path.parent, self._root):
            _sync(path)

    def discard(self) -> None:
        self._path.unlink(missing_ok=True)
        with suppress(OSError):  # On a full disk, closing fails as writing did.
            self._file.close()
