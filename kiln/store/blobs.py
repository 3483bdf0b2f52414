"""Files that never change, each under a random key, in a folder that hosts may share.

Keys are not content hashes. With those, an upload could adopt a blob just as the sweeper removes it.
"""

import hashlib
import os
import shutil
import time
import uuid
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

_HEX = "[0-9a-f]"
_CHUNK_BYTES = 2**20


@dataclass(frozen=True)
class Blob:
    key: str
    size: int
    sha256: str


class BlobWriter:
    """Streams one blob to disk and hashes it on the way. Nobody knows its key before `finish`."""

    def __init__(self, path: Path) -> None:
        path.parent.mkdir(exist_ok=True)
        self._path = path
        self._file = path.open("xb")
        self._hash = hashlib.sha256()
        self.size = 0

    def write(self, chunk: bytes) -> None:
        self._file.write(chunk)
        self._hash.update(chunk)
        self.size += len(chunk)

    def finish(self) -> Blob:
        """Make the blob durable: a row that names it must not outlive it in a power cut."""
        self._file.close()
        for path in (self._path, self._path.parent, self._path.parent.parent):
            descriptor = os.open(path, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)
        return Blob(self._path.name, self.size, self._hash.hexdigest())

    def discard(self) -> None:
        self._path.unlink(missing_ok=True)
        with suppress(OSError):  # On a full disk, closing fails as writing did.
            self._file.close()


class Blobs:
    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._folder = folder

    def path(self, key: str) -> Path:
        return self._folder / key[:2] / key

    def writer(self) -> BlobWriter:
        return BlobWriter(self.path(uuid.uuid4().hex))

    def put(self, source: Path) -> Blob:
        writer = self.writer()
        try:
            with source.open("rb") as file:
                shutil.copyfileobj(file, writer)
            return writer.finish()
        except BaseException:
            writer.discard()
            raise

    def read(self, key: str, start: int = 0, end: int | None = None) -> Iterator[bytes]:
        """The bytes `[start:end]`, in chunks. A missing blob raises FileNotFoundError at once."""
        file = self.path(key).open("rb")

        def chunks() -> Iterator[bytes]:
            with file:
                stop = os.fstat(file.fileno()).st_size if end is None else end
                file.seek(start)
                while chunk := file.read(max(0, min(_CHUNK_BYTES, stop - file.tell()))):
                    yield chunk

        return chunks()

    def fetch(self, key: str, destination: Path) -> None:
        # A copy, since onnx refuses external data behind a link of either kind.
        destination.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(self.path(key), destination)

    def delete(self, key: str) -> None:
        self.path(key).unlink(missing_ok=True)

    def older_than(self, seconds: float) -> Iterator[str]:
        """The keys of blobs last written that long ago. Other files in the folder are not ours."""
        cutoff = time.time() - seconds
        for path in self._folder.glob(f"{_HEX * 2}/{_HEX * 32}"):
            with suppress(FileNotFoundError):
                if path.stat().st_mtime < cutoff:
                    yield path.name

    def kernel_packs(self, compiler: str) -> list[str]:
        """The archives of cached kernels that workers with this version of the compiler have shared."""
        return sorted(path.name for path in (self._folder / "kernels" / compiler).glob("*.zip"))

    def fetch_kernel_pack(self, compiler: str, name: str, destination: Path) -> None:
        shutil.copyfile(self._folder / "kernels" / compiler / name, destination)

    def put_kernel_pack(self, compiler: str, source: Path) -> None:
        folder = self._folder / "kernels" / compiler
        folder.mkdir(parents=True, exist_ok=True)
        self.path(self.put(source).key).replace(folder / source.name)

    def writable(self) -> bool:
        return os.access(self._folder, os.W_OK)
