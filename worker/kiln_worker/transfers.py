"""Moving a job's files from and to the blob store, which may hang or be away."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import wait
from pathlib import Path
from typing import TypeVar

from kiln.base.disk import DISK_ERRORS
from kiln.base.errors import KilnError, quote
from kiln.runner.supervisor import Check
from kiln.store.blobs import Blobs, LostBlobError
from kiln.store.detached import detached
from kiln.store.files import JobFile, Role

Result = TypeVar("Result")

_POLL_SECONDS = 0.05
_RETRY_SECONDS = 1.0
# How long finished work is kept while the blob store is away.
_OUTAGE_SECONDS = 600


class StoppedError(Exception):
    """The work was stopped because its result is no longer wanted."""


def watched(transfer: Callable[[Check], Result], check: Check) -> Result:
    """Run it in a thread, which is left behind if `check` raises. It gets a check of its own, to stop by."""
    is_left = threading.Event()

    def stop_if_left() -> None:
        if is_left.is_set():
            raise StoppedError

    outcome = detached(lambda: transfer(stop_if_left))
    try:
        while not wait([outcome], _POLL_SECONDS).done:
            check()
    finally:
        is_left.set()
    return outcome.result()


def fetch_upload(blobs: Blobs, file: JobFile, path: Path, check: Check) -> None:
    for is_last in (False, True):  # The damage may have been on the way.
        try:
            return watched(lambda stop: blobs.fetch(file.blob, path, stop), check)
        except LostBlobError as error:
            if is_last:
                raise KilnError(
                    f"The service's copy of {quote(file.name)} is lost: {error.strerror}. Upload it "
                    "again. If that "
                    "fails too, check that the API and the workers have the same KILN_STORAGE_URL.",
                    code="storage_failed",
                ) from None


def store_result(blobs: Blobs, role: Role, path: Path, check: Check) -> JobFile:
    """A compile may have taken an hour, so it waits for a store that is away."""
    deadline = time.monotonic() + _OUTAGE_SECONDS
    was_up = False
    while True:
        try:
            return JobFile(role, path.name, watched(lambda stop: blobs.put(path, stop), check))
        except OSError as error:
            if error.errno in DISK_ERRORS or time.monotonic() > deadline:
                raise
            # It may have come back since the write failed, so only a failure between two good probes counts.
            is_up = watched(lambda _: blobs.takes_writes(), check)
            if was_up and is_up:
                raise
            was_up = is_up
        watched(lambda _: time.sleep(_RETRY_SECONDS), check)
