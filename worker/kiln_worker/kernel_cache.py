"""Shares compiled kernels and tuning results between workers, through the blob store.

A job's new entries travel as one zip, so a worker that is up to date lists a few names and fetches nothing.
The cache only saves time: trouble with it is logged, and never fails a job.
"""

import logging
import tempfile
import uuid
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from kiln.compiler.support import cache
from kiln.store.blobs import Blobs

logger = logging.getLogger(__name__)

_PATTERNS = ("kernel_*.o", "tuned_*.json")


@contextmanager
def sharing_kernels(blobs: Blobs) -> Iterator[None]:
    with _only_logging_failure():
        _download(blobs)
    before = _entries()
    yield
    if new := _entries() - before:
        with _only_logging_failure():
            _upload(blobs, new)


@contextmanager
def _only_logging_failure() -> Iterator[None]:
    try:
        yield
    except (OSError, zipfile.BadZipFile) as error:
        logger.warning("The shared kernel cache is out of reach: %s", error)


def _entries() -> set[Path]:
    return {path for pattern in _PATTERNS for path in cache.entries_dir().glob(pattern)}


def _mark_seen(pack: str) -> None:
    cache.cached_file(f"{pack}.seen", Path.touch)


def _download(blobs: Blobs) -> None:
    for pack in blobs.kernel_packs(cache.compiler_fingerprint()):
        if (cache.entries_dir() / f"{pack}.seen").exists():
            continue
        with tempfile.TemporaryDirectory() as folder:
            blobs.fetch_kernel_pack(cache.compiler_fingerprint(), pack, Path(folder, pack))
            with zipfile.ZipFile(Path(folder, pack)) as archive:
                for name in archive.namelist():
                    cache.cached_file(Path(name).name, partial(Path.write_bytes, data=archive.read(name)))
        _mark_seen(pack)


def _upload(blobs: Blobs, entries: set[Path]) -> None:
    pack = f"{uuid.uuid4().hex}.zip"
    with tempfile.TemporaryDirectory() as folder:
        with zipfile.ZipFile(Path(folder, pack), "w", zipfile.ZIP_DEFLATED) as archive:
            for path in entries:
                archive.write(path, path.name)
        _mark_seen(pack)
        blobs.put_kernel_pack(cache.compiler_fingerprint(), Path(folder, pack))
