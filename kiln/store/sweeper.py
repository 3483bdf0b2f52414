"""Repairs and housekeeping. Every API and worker process sweeps; each step is safe beside the others'."""

import logging
import threading
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager

from sqlalchemy.exc import DBAPIError

from kiln.spec.settings import Settings
from kiln.store import Store
from kiln.store.blobs import ORPHAN_GRACE_SECONDS

_BATCH = 100
_PARTING_SECONDS = 0.5
_TIDY_SECONDS = 3600
# Ringing often for a long backlog would only flood the broker with duplicates.
_BACKLOG_RING_SECONDS = 600

logger = logging.getLogger(__name__)


def sweep(store: Store, *, reap: bool = True) -> None:
    """Requeue expired leases, and ring for jobs that wait."""
    if reap:
        store.leases.reap()
    ring_again(store, _BACKLOG_RING_SECONDS)


def expire(store: Store) -> None:
    """Remove expired jobs. Apart from the sweep, so that a frozen blob store holds up no lease."""
    if store.jobs.has_expired():
        store.ownership.confirm()  # The rows may yet have to prove whose the store is.
        delete_unnamed(store, store.jobs.remove_expired(_BATCH))


def ring_again(store: Store, seconds: float, queues: Collection[str] | None = None) -> None:
    for job_id, queue in store.jobs.unanswered(seconds, queues, _BATCH):
        if not store.ring(job_id, queue):
            return


def tidy(store: Store) -> None:
    """Remove what crashed processes left behind. This lists every blob, so it runs seldom."""
    store.workers.forget_dead()
    store.doorbell.drop_delivered()
    store.ownership.reconfirm()
    store.blobs.expire_kernel_packs()
    if store.ownership.begin_tidying(longest_pause=2 * _TIDY_SECONDS):
        delete_unnamed(store, store.blobs.older_than(ORPHAN_GRACE_SECONDS))


def delete_unnamed(store: Store, keys: Iterable[str]) -> None:
    for key in keys:
        if store.ownership.disowns(key):
            store.blobs.delete(key)


@contextmanager
def sweeping(store: Store, settings: Settings) -> Iterator[None]:
    reap_from = 0.0

    def sweep_fairly() -> None:
        nonlocal reap_from
        try:
            sweep(store, reap=time.monotonic() >= reap_from)
        except DBAPIError:
            # No worker could renew its lease meanwhile, so those that live get time to do so.
            reap_from = time.monotonic() + settings.lease_seconds / 2
            raise

    with ExitStack() as stack:
        stack.enter_context(repeating("sweep", sweep_fairly, settings.sweep_seconds))
        stack.enter_context(repeating("expiry", lambda: expire(store), settings.sweep_seconds, joins=False))
        stack.enter_context(repeating("tidy", lambda: tidy(store), _TIDY_SECONDS, joins=False))
        yield


@contextmanager
def repeating(name: str, step: Callable[[], None], seconds: float, *, joins: bool = True) -> Iterator[None]:
    """Run `step` in a thread, at once and then at intervals, while the block lasts.

    Unless it `joins`, the block's end waits only a moment for a step, which may hang on the blob store.
    """
    done = threading.Event()

    def repeat() -> None:
        while not done.is_set():
            try:
                step()
            except Exception as error:  # The database or the disk may be back by the next turn.
                logger.warning("The %s failed, and will run again: %r", name, error)
            done.wait(seconds)

    thread = threading.Thread(target=repeat, name=name, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join(None if joins else _PARTING_SECONDS)
