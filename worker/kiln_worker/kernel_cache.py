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
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path

from kiln.compiler.support import cache, windows_onnxruntime, wine
from kiln.store.blobs import Blobs

logger = logging.getLogger(__name__)

_PATTERNS = ("kernel_*.o", "tuned_*.json")


def fetch_shared(blobs: Blobs) -> set[Path]:
    """Returns the entries that this host then has."""
    with _only_logging_failure():
        _download(blobs)
    return _entries()


def share_new(blobs: Blobs, before: set[Path]) -> None:
    with _only_logging_failure():
        if new := {path for path in _entries() - before if cache.is_cached(path.name)}:
            _upload(blobs, new)


def fetch_windows_onnxruntime() -> None:
    """Into the cache, for the compile's own process, which is not told how to reach a package index."""
    try:
        if wine.is_installed():
            windows_onnxruntime.locate()
    except (wine.WineError, OSError) as error:
        logger.warning("Libraries for Windows cannot be checked: %s", error)


@contextmanager
def _only_logging_failure() -> Iterator[None]:
    try:
        yield
    except OSError as error:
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
            for name, content in _read(Path(folder, pack)).items():
                cache.cached_file(name, partial(Path.write_bytes, data=content))
        _mark_seen(pack)


def _read(pack: Path) -> dict[str, bytes]:
    try:
        with zipfile.ZipFile(pack) as archive:
            names = (name for name in archive.namelist() if any(map(partial(fnmatchcase, name), _PATTERNS)))
            return {Path(name).name: archive.read(name) for name in names}
    except Exception as error:  # Damage can surface as almost any error of zipfile's or of a decompressor's.
        logger.warning("The shared kernel pack %s is damaged, and is not used: %r", pack.name, error)
        return {}


def _upload(blobs: Blobs, entries: set[Path]) -> None:
    pack = f"{uuid.uuid4().hex}.zip"
    with tempfile.TemporaryDirectory() as folder:
        with zipfile.ZipFile(Path(folder, pack), "w", zipfile.ZIP_DEFLATED) as archive:
            for path in entries:
                archive.write(path, path.name)
        _mark_seen(pack)
        blobs.put_kernel_pack(cache.compiler_fingerprint(), Path(folder, pack))
