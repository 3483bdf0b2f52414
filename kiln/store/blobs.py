"""Files that never change, each under a random key. `folder` and `s3` are the places that hold them.

Keys are not content hashes. With those, an upload could adopt a blob just as the sweeper removes it.
Every failure is an OSError, whatever the place.
"""

import errno
import hashlib
import logging
import math
import re
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

CHUNK_BYTES = 2**20
# Each release of the compiler starts a new set of packs, and nothing else would remove the old ones.
KERNEL_PACK_SECONDS = 30 * 24 * 3600
# An upload's first file is named by no row until its last has arrived.
ORPHAN_GRACE_SECONDS = 24 * 3600
STAMP = "kiln-stamp"

# Files with other names are not ours.
_BLOB_NAME = re.compile(r"([0-9a-f]{2})/(?P<key>\1[0-9a-f]{30})")
_PACK_NAME = re.compile(r"kernels/[0-9a-f]{16}/([0-9a-f]{32}\.zip)")

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Blob:
    key: str
    size: int
    sha256: str


class LostBlobError(OSError):
    """The store answers, but the blob is missing or is not what was written."""


def _go_on() -> None:
    pass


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
    def __init__(self, place: str) -> None:
        self.place = place
        # Raises unless the store is this database's. It runs before every change, and before any trust.
        self.guard: Callable[[], object] = _go_on

    def writer(self) -> BlobWriter:
        self.guard()
        key = uuid.uuid4().hex
        return BlobWriter(key, self._create(name_of(key)))

    def put(self, source: Path, check: Callable[[], None] = _go_on) -> Blob:
        """`check` is called between chunks, and raises to stop."""
        writer = self.writer()
        try:
            with source.open("rb") as file:
                while chunk := file.read(CHUNK_BYTES):
                    writer.write(chunk)
                    check()
            return writer.finish()
        except BaseException:
            writer.discard()
            raise

    def read(self, key: str, start: int = 0, end: int | None = None) -> Iterator[bytes]:
        """The bytes `[start:end]`, in chunks. A missing blob raises FileNotFoundError at once."""
        return self._read(name_of(key), start, end)

    def verified(self, blob: Blob, start: int = 0, end: int | None = None) -> Iterator[bytes]:
        """As `read`. Of a whole blob, the last chunk comes only if all of it has the right hash."""
        try:
            chunks = self.read(blob.key, start, end)
        except (FileNotFoundError, NotADirectoryError) as error:
            if not self.is_there():  # The whole bucket or mount is gone, and may come back.
                raise
            self.guard()
            raise LostBlobError(errno.ENOENT, "it is missing") from error
        if start or end not in (None, blob.size):
            yield from chunks
            return
        digest, size, held = hashlib.sha256(), 0, b""
        for chunk in chunks:
            if (size := size + len(chunk)) > blob.size:
                break
            if held:
                yield held
            digest.update(held := chunk)
        if (size, digest.hexdigest()) != (blob.size, blob.sha256):
            raise LostBlobError(errno.EIO, "it does not match its SHA-256")
        yield held

    def fetch(self, blob: Blob, destination: Path, check: Callable[[], None] = _go_on) -> None:
        # A copy, since onnx refuses external data behind a link of either kind.
        destination.parent.mkdir(parents=True, exist_ok=True)
        with destination.open("wb") as file:
            for chunk in self.verified(blob):
                file.write(chunk)
                check()

    def delete(self, key: str) -> None:
        self._remove(name_of(key), "no job names it")

    def keys(self) -> Iterator[str]:
        return self.newer_than(math.inf)

    def older_than(self, seconds: float) -> Iterator[str]:
        """The keys of blobs last written that long ago."""
        return (match["key"] for match, age in self._find("", _BLOB_NAME) if age > seconds)

    def newer_than(self, seconds: float) -> Iterator[str]:
        return (match["key"] for match, age in self._find("", _BLOB_NAME) if age <= seconds)

    def stamp(self) -> str | None:
        try:
            return b"".join(self._read(STAMP, 0, None)).decode(errors="replace").strip()
        except FileNotFoundError:
            return None

    def write_stamp(self, identity: str, *, replaces: bool) -> None:
        """Unless it `replaces`, one of several writers wins, and the others get FileExistsError."""
        content = f"{identity}\n".encode()
        try:
            self._put_stamp(content, replaces=replaces)
        except OSError:
            if replaces:
                raise
            if self.stamp() is not None:
                raise FileExistsError from None
            # Some mounts have no hard links, and some servers no conditional writes. There the last writer
            # wins, and the others' guards stop them.
            self._put_stamp(content, replaces=True)

    def has_kernel_packs(self) -> bool:
        return any(self._find("kernels", _PACK_NAME))

    def kernel_packs(self, compiler: str) -> list[str]:
        """The archives of cached kernels that workers with this version of the compiler have shared."""
        self.guard()
        return sorted(match[1] for match, _ in self._find(f"kernels/{compiler}", _PACK_NAME))

    def fetch_kernel_pack(self, compiler: str, name: str, destination: Path) -> None:
        self._download(f"kernels/{compiler}/{name}", destination)

    def put_kernel_pack(self, compiler: str, source: Path) -> None:
        self.guard()
        self._publish(f"kernels/{compiler}/{source.name}", source)

    def expire_kernel_packs(self, seconds: float = KERNEL_PACK_SECONDS) -> None:
        for match, age in self._find("kernels", _PACK_NAME):
            if age > seconds:
                self._remove(match[0], "it has expired")

    def _remove(self, name: str, why: str) -> None:
        self.guard()
        self._delete(name)
        logger.info("Removed %s from the blob store: %s", name, why)

    def _find(self, prefix: str, pattern: re.Pattern[str]) -> Iterator[tuple[re.Match[str], float]]:
        """Each with its age in seconds."""
        now = time.time()
        for name, written_at in self._list(prefix):
            if match := pattern.fullmatch(name):
                yield match, now - written_at

    def _download(self, name: str, destination: Path) -> None:
        chunks = self._read(name, 0, None)
        destination.parent.mkdir(parents=True, exist_ok=True)
        with destination.open("wb") as file:
            file.writelines(chunks)

    def writable(self) -> bool:
        """A quick check for readiness."""
        with suppress(OSError):
            if self.is_there():
                self.guard()
                return self._has_room()
        return False

    def takes_writes(self) -> bool:
        """As `writable`, and as quick, but it may write to be sure."""
        return self.writable()

    @abstractmethod
    def is_there(self) -> bool:
        """Whether the place exists and answers, even if it is full."""

    def _has_room(self) -> bool:
        return True

    @abstractmethod
    def _create(self, name: str) -> Sink: ...

    @abstractmethod
    def _put_stamp(self, content: bytes, *, replaces: bool) -> None:
        """Whole or not at all. Unless it `replaces`, it fails where there is one."""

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
