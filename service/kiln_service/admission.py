"""What a whole upload becomes: the job of an earlier try, a result from the cache, or a queued job."""

from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from enum import StrEnum

from sqlalchemy import RowMapping
from sqlalchemy.exc import DBAPIError

from kiln.artifact.layout import MANIFEST_FILE, named
from kiln.base.errors import InvalidRequestError
from kiln.spec.options import Options
from kiln.store import Store
from kiln.store.admission import Admission, DuplicateKeyError, JobNotFoundError
from kiln.store.blobs import LostBlobError
from kiln.store.digests import cache_key, request_digest
from kiln.store.doorbell import queue_for
from kiln.store.files import JobFile, Role
from kiln_service.access import Caller
from kiln_service.context import Service
from kiln_service.form import Form
from kiln_service.relabelling import relabelled
from kiln_service.views import find_row, serving


class Disposition(StrEnum):
    QUEUED = "queued"
    CACHED = "cached"
    REPLAYED = "replayed"


@dataclass(frozen=True)
class Admitted:
    job_id: str
    queue: str
    disposition: Disposition


def check_room(service: Service, caller: Caller, idempotency_key: str | None) -> None:
    """Refuse before the upload. A retry needs no room, since its job exists."""
    jobs = service.store.jobs
    if idempotency_key is None or jobs.with_idempotency_key(caller.owner, idempotency_key) is None:
        jobs.check_room(caller.owner, service.settings.max_queued_jobs)


def admit(service: Service, caller: Caller, form: Form, idempotency_key: str | None) -> Admitted:
    """On an error the form's files are removed. Only a queued job needs them."""
    try:
        return _admit(service, caller, form, idempotency_key)
    except Exception as error:
        # A commit whose connection broke may have gone through. The sweeper will find out.
        if not (isinstance(error, DBAPIError) and error.connection_invalidated):
            form.discard()
        raise


def _admit(service: Service, caller: Caller, form: Form, idempotency_key: str | None) -> Admitted:
    store = service.store
    request = form.finish()
    live = store.workers.live()
    queue = queue_for(request, live)
    files = form.files
    if form.source_job:
        find_row(store, caller, form.source_job)
        files = form.with_earlier(store.jobs.files(form.source_job, *Role))
    key = cache_key(caller.owner, request, files)
    admission = Admission(
        cache_key=key,
        idempotency_key=idempotency_key,
        request_digest=request_digest(request, files),
        max_queued=service.settings.max_queued_jobs,
        source_job=form.source_job,
    )
    try:
        fingerprints = [worker.fingerprint for worker in serving(queue, live)]
        if request.options.cache and (entry := _whole_entry(store, key, fingerprints)):
            # The entry was removed just now, or there is no room for a copy of its artifact.
            with suppress(JobNotFoundError, OSError):
                own = _own_artifact(store, entry, request.options)
                job_id = store.jobs.create_cached(
                    request, [*files, *own], entry, admission, service.retention_seconds
                )
                return Admitted(job_id, queue, Disposition.CACHED)
        job_id = store.jobs.create(request, files, queue, caller.owner, admission)
        return Admitted(job_id, queue, Disposition.QUEUED)
    except DuplicateKeyError:
        earlier = store.jobs.with_idempotency_key(caller.owner, idempotency_key or "")
        if earlier is None or earlier["request_digest"] != admission.request_digest:
            raise InvalidRequestError(
                "This Idempotency-Key was used for a different request. Give each request its own.",
                code="idempotency_key_reused",
            ) from None
        return Admitted(earlier["id"], queue, Disposition.REPLAYED)


def _own_artifact(store: Store, entry: RowMapping, options: Options) -> list[JobFile]:
    """None where the entry's serves. If no job comes to name it, the sweeper removes it."""
    if entry["model_id"] == options.model_id:
        return []
    manifest = named(MANIFEST_FILE, options.name)
    found = store.jobs.files(entry["id"], Role.ARTIFACT)
    return [relabelled(store.blobs, each, manifest, options.model_id) for each in found]


def _whole_entry(store: Store, key: str, fingerprints: Sequence[object]) -> RowMapping | None:
    """A result is read through before it answers another job."""
    if (entry := store.jobs.cache_entry(key, fingerprints)) is None:
        return None
    for file in store.jobs.files(entry["id"], Role.ARTIFACT, Role.REPORT):
        try:
            deque(store.blobs.verified(file.blob), maxlen=0)
        except OSError as error:
            if isinstance(error, LostBlobError):
                store.jobs.forget_cache_entries(file.blob.key)
            return None
    return entry
