"""Files that never change, each under a random key. `folder` and `s3` are the places that hold them.

Keys are not content hashes. With those, an upload could adopt a blob just as the sweeper removes it.
Every failure is an OSError, whatever the place.
"""

import hashlib
import re
import shutil
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

CHUNK_BYTES = 2**20
# Each release of the compiler starts a new set of packs, and nothing else would remove the old ones.
KERNEL_PACK_SECONDS = 30 * 24 * 3600

_BLOB_NAME = re.compile(r"[0-9a-f]{2}/([0-9a-f]{32})")
_PACK_NAME = re.compile(r"kernels/[^/]+/([^/]+\.zip)")


@dataclass(frozen=True)
class Blob:
    key: str
    size: int
    sha256: str


class Sink(Protocol):
    """One file on its way into the store."""

    def write(self, chunk: bytes) -> None: ...

    def commit(self) -> None:
        """Make it durable: a row that names it must not outlive it in a power cut."""

    def discard(self) -> None:
        """Leave nothing behind, even after `commit`."""


class BlobWriter:
    """Streams one blob to the store and hashes it on the way. Nobody knows its key before `finish`."""

    def __init__(self, key: str, sink: Sink) -> None:
        self._key = key
        self._sink = sink
        self._hash = hashlib.sha256()
        self.size = 0

    def write(self, chunk: bytes) -> None:
        self._sink.write(chunk)
        self._hash.update(chunk)
        self.size += len(chunk)

    def finish(self) -> Blob:
        self._sink.commit()
        return Blob(self._key, self.size, self._hash.hexdigest())

    def discard(self) -> None:
        self._sink.discard()


def name_of(key: str) -> str:
    """The layout is the same in a folder and in a bucket, so one can be copied to the other."""
    return f"{key[:2]}/{key}"


class Blobs(ABC):
    def writer(self) -> BlobWriter:
        key = uuid.uuid4().hex
        return BlobWriter(key, self._create(name_of(key)))

    def put(self, source: Path) -> Blob:
        writer = self.writer()
        try:
            with source.open("rb") as file:
                shutil.copyfileobj(file, writer, CHUNK_BYTES)
            return writer.finish()
        except BaseException:
            writer.discard()
            raise

    def read(self, key: str, start: int = 0, end: int | None = None) -> Iterator[bytes]:
        """The bytes `[start:end]`, in chunks. A missing blob raises FileNotFoundError at once."""
        return self._read(name_of(key), start, end)

    def fetch(self, key: str, destination: Path) -> None:
        # A copy, since onnx refuses external data behind a link of either kind.
        self._download(name_of(key), destination)

    def delete(self, key: str) -> None:
        self._delete(name_of(key))

    def older_than(self, seconds: float) -> Iterator[str]:
        """The keys of blobs last written that long ago. Files with other names are not ours."""
        return (match[1] for match in self._find("", _BLOB_NAME, seconds))

    def kernel_packs(self, compiler: str) -> list[str]:
        """The archives of cached kernels that workers with this version of the compiler have shared."""
        names = (name for name, _ in self._list(f"kernels/{compiler}"))
        return sorted(match[1] for name in names if (match := _PACK_NAME.fullmatch(name)))

    def fetch_kernel_pack(self, compiler: str, name: str, destination: Path) -> None:
        self._download(f"kernels/{compiler}/{name}", destination)

    def put_kernel_pack(self, compiler: str, source: Path) -> None:
        self._publish(f"kernels/{compiler}/{source.name}", source)

    def expire_kernel_packs(self, seconds: float = KERNEL_PACK_SECONDS) -> None:
        for match in self._find("kernels", _PACK_NAME, seconds):
            self._delete(match[0])

    def _find(self, prefix: str, pattern: re.Pattern[str], seconds: float) -> Iterator[re.Match[str]]:
        cutoff = time.time() - seconds
        for name, written_at in self._list(prefix):
            if written_at < cutoff and (match := pattern.fullmatch(name)):
                yield match

    def _download(self, name: str, destination: Path) -> None:
        chunks = self._read(name, 0, None)
        destination.parent.mkdir(parents=True, exist_ok=True)
        with destination.open("wb") as file:
            file.writelines(chunks)

    @abstractmethod
    def writable(self) -> bool:
        """A quick check for readiness."""

    @abstractmethod
    def _create(self, name: str) -> Sink: ...

    @abstractmethod
    def _publish(self, name: str, source: Path) -> None:
        """Store a file so that no listing ever shows it half written."""

    @abstractmethod
    def _read(self, name: str, start: int, end: int | None) -> Iterator[bytes]: ...

    @abstractmethod
    def _list(self, prefix: str) -> Iterator[tuple[str, float]]:
        """The name of each file below `prefix`, and when it was last written."""

    @abstractmethod
    def _delete(self, name: str) -> None:
        """A missing file is no error."""
