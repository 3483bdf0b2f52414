"""Blobs in an S3 bucket. obstore reads the endpoint, region and credentials from the `AWS_*` variables."""

import errno
import logging
import queue
import threading
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import Any

from obstore.exceptions import AlreadyExistsError, BaseError
from obstore.store import S3Store

from kiln.spec.settings import SettingsError
from kiln.store.blobs import CHUNK_BYTES, STAMP, Blobs, Sink, name_of

# S3 takes 10,000 parts, so a file may have 78 GiB. An upload holds about five parts in memory.
PART_BYTES = 8 * 2**20
_PARTS_IN_FLIGHT = 2

logger = logging.getLogger(__name__)


class S3Blobs(Blobs):
    def __init__(self, url: str) -> None:
        super().__init__(url)
        try:
            # `timeout` covers a whole body, which a slow client may take hours to download.
            self._writing = _open(url, retries=6, timeout="24h", read_timeout="60s")
            self._bucket = _open(url, retries=2, timeout="24h", read_timeout="15s")
            self._impatient = _open(url, retries=0, timeout="3s")
        except (BaseError, ValueError) as error:
            raise SettingsError(
                f"S3 cannot be set up. Check KILN_STORAGE_URL and the AWS_* variables. {_first_line(error)}"
            ) from error

    def is_there(self) -> bool:
        # It only lists: a write for each probe would pile up in a bucket that keeps versions.
        with suppress(OSError), _as_os_errors():
            self._impatient.list_with_delimiter("ready")
            return True
        return False

    def takes_writes(self) -> bool:
        probe = name_of(uuid.uuid4().hex)  # It replaces nothing, and if it stays, it is swept as an orphan.
        if self.writable():
            with suppress(OSError), _as_os_errors():
                self._impatient.put(probe, b"")
                self._impatient.delete(probe)
                return True
        return False

    def _create(self, name: str) -> Sink:
        return _ObjectSink(self._writing, name)

    def _publish(self, name: str, source: Path) -> None:
        with _as_os_errors():
            self._writing.put(name, source, chunk_size=PART_BYTES, max_concurrency=_PARTS_IN_FLIGHT)

    def _put_stamp(self, content: bytes, *, replaces: bool) -> None:
        with _as_os_errors():
            self._bucket.put(STAMP, content, mode="overwrite" if replaces else "create")

    def _read(self, name: str, start: int, end: int | None) -> Iterator[bytes]:
        with _as_os_errors():
            if (start, end) == (0, None):
                return _chunks(self._bucket.get(name).stream(CHUNK_BYTES))
            size = self._bucket.head(name)["size"]
            stop = size if end is None else min(end, size)
            if start >= stop:  # S3 refuses an empty range.
                return iter(())
            return _chunks(self._bucket.get(name, options={"range": (start, stop)}).stream(CHUNK_BYTES))

    def _list(self, prefix: str) -> Iterator[tuple[str, float]]:
        with _as_os_errors():
            for page in self._bucket.list(prefix or None, chunk_size=1000):
                yield from ((entry["path"], entry["last_modified"].timestamp()) for entry in page)

    def _delete(self, name: str) -> None:
        with _as_os_errors():
            self._bucket.delete(name)


def _open(url: str, retries: int, **timeouts: str) -> S3Store:
    # Plain HTTP is used only where the operator wrote an endpoint that starts with http://.
    options: Any = {"allow_http": True, **timeouts}
    return S3Store.from_url(
        url,
        config={"disable_bulk_delete": True},  # Some providers lack that call.
        client_options=options,
        retry_config={"max_retries": retries, "retry_timeout": timedelta(seconds=20 * retries)},
    )


def _chunks(stream: Iterable[bytes]) -> Iterator[bytes]:
    with _as_os_errors():
        yield from map(bytes, stream)


@contextmanager
def _as_os_errors() -> Iterator[None]:
    """Clients are shown an error's `strerror`, so the bucket's address goes only to the log."""
    try:
        yield
    except FileNotFoundError as error:
        raise FileNotFoundError(errno.ENOENT, "No such object or bucket in S3") from error
    except AlreadyExistsError as error:
        raise FileExistsError(errno.EEXIST, "The object exists in S3") from error
    except (BaseError, TimeoutError, NotImplementedError) as error:
        logger.warning("A request to S3 failed: %s", _first_line(error))
        raise OSError(errno.EIO, "S3 refused the request or did not answer") from error


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0]


class _DiscardedError(Exception):
    pass


class _ObjectSink:
    """A small file goes in one request, a larger one as a multipart upload.

    obstore's own writer cannot abort. Its `put` does, when the iterator that feeds it raises; so `put` runs
    in a thread, and takes the parts from a queue.
    """

    def __init__(self, bucket: S3Store, name: str) -> None:
        self._bucket = bucket
        self._name = name
        self._part = bytearray()
        self._parts: queue.Queue[bytes | None] = queue.Queue(maxsize=1)
        self._thread: threading.Thread | None = None
        self._error: Exception | None = None
        self._committing = False

    def write(self, chunk: bytes) -> None:
        self._part += chunk
        if len(self._part) >= PART_BYTES:
            if self._thread is None:
                self._thread = threading.Thread(target=self._upload, name="S3 upload", daemon=True)
                self._thread.start()
            self._hand_over(self._take_part())
            self._raise_failure()

    def commit(self) -> None:
        self._committing = True
        if self._thread is None:
            with _as_os_errors():
                self._bucket.put(self._name, self._take_part(), use_multipart=False)
            return
        self._hand_over(self._take_part())
        self._end_upload()
        self._raise_failure()

    def discard(self) -> None:
        self._part.clear()
        self._end_upload()
        if self._committing:
            with suppress(OSError), _as_os_errors():  # If S3 is away, the sweeper removes it later.
                self._bucket.delete(self._name)

    def _take_part(self) -> bytes:
        part = bytes(self._part)
        self._part.clear()
        return part

    def _hand_over(self, part: bytes | None) -> None:
        while self._thread and self._thread.is_alive():
            with suppress(queue.Full):
                self._parts.put(part, timeout=0.1)
                return

    def _end_upload(self) -> None:
        if self._thread:
            self._hand_over(None)
            self._thread.join()

    def _raise_failure(self) -> None:
        if self._error:
            with _as_os_errors():
                raise self._error

    def _upload(self) -> None:
        try:
            self._bucket.put(
                self._name, self._queued_parts(), chunk_size=PART_BYTES, max_concurrency=_PARTS_IN_FLIGHT
            )
        except Exception as error:  # The thread that writes raises it.
            self._error = error

    def _queued_parts(self) -> Iterator[bytes]:
        while (part := self._parts.get()) is not None:
            yield part
        if not self._committing:
            raise _DiscardedError
