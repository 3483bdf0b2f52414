"""One attempt at one job, from the claim to the fenced write that ends it."""

import logging
import shutil
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TypeVar

from sqlalchemy.exc import DBAPIError, OperationalError

from kiln.errors import KilnError
from kiln.job import Notice
from kiln.report import Report
from kiln.request import CompileRequest
from kiln.settings import Settings
from kiln.store import Store
from kiln.store.files import JobFile, Role
from kiln.store.leases import Lease, Standing
from kiln.store.sweeper import delete_unnamed, repeating
from kiln_worker.heartbeat import Heartbeat
from kiln_worker.kernel_cache import sharing_kernels
from kiln_worker.supervisor import StoppedError, Supervisor
from kiln_worker.workspace import Task, Workspace

_HEARTBEAT_SECONDS = 0.5
# How long finished work is kept while the database is away.
_PATIENCE_SECONDS = 600

Result = TypeVar("Result")

logger = logging.getLogger(__name__)


def run_attempt(
    store: Store,
    settings: Settings,
    lease: Lease,
    supervisor: Supervisor,
    folder: Path,
    stopping: threading.Event,
) -> None:
    """Compile a claimed job in `folder`. If this raises, the lease runs out and the job is tried again."""
    logger.info("Job %s: attempt %d", lease.job_id, lease.attempt)
    results: list[JobFile] = []
    try:
        with _workspace(folder) as workspace, _beating(store, settings, lease, workspace, stopping) as heart:
            task = _patiently(lambda: _prepare(store, settings, lease, workspace), stopping)
            with sharing_kernels(store.blobs):
                supervisor.run_child(
                    workspace,
                    task.request.options.timeout_seconds,
                    should_stop=lambda: stopping.is_set() or heart.standing is not Standing.HELD,
                )
            report = Report.model_validate_json(workspace.report.read_bytes())
            for role, path in ((Role.ARTIFACT, workspace.archive), (Role.REPORT, workspace.report)):
                results.append(JobFile(role, path.name, store.blobs.put(path)))
    except StoppedError:
        end = partial(store.leases.release, lease)
        outcome = "was cancelled" if heart.standing is Standing.CANCEL_REQUESTED else "was handed back"
    except (KilnError, OSError) as error:
        notice = _explain(error)
        end, outcome = partial(store.leases.fail, lease, notice), f"failed ({notice.code})"
    else:
        end, outcome = partial(store.leases.succeed, lease, report, results), "succeeded"
    held = _patiently(end, stopping)
    logger.info("Job %s %s", lease.job_id, outcome if held else "is no longer this worker's")
    # The rows decide, not `held`: a commit whose answer was lost has taken effect all the same.
    delete_unnamed(store, (file.blob.key for file in results))


def _patiently(step: Callable[[], Result], stopping: threading.Event) -> Result:
    """Repeat a step while the database is away, so that its restart costs the job no attempt."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while True:
        try:
            return step()
        except DBAPIError as error:
            is_away = isinstance(error, OperationalError) or error.connection_invalidated
            if not is_away or stopping.wait(_HEARTBEAT_SECONDS) or time.monotonic() > deadline:
                raise


@contextmanager
def _workspace(folder: Path) -> Iterator[Workspace]:
    workspace = Workspace(folder)
    folder.mkdir()
    try:
        workspace.log.touch()
        workspace.write_progress("start", 0)
        yield workspace
    finally:
        shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def _beating(
    store: Store, settings: Settings, lease: Lease, workspace: Workspace, stopping: threading.Event
) -> Iterator[Heartbeat]:
    heartbeat = Heartbeat(store.leases, lease, workspace)
    try:
        with repeating("heartbeat", heartbeat.beat, min(_HEARTBEAT_SECONDS, settings.lease_seconds / 4)):
            yield heartbeat
    finally:
        _patiently(heartbeat.beat, stopping)  # The log is whole before the job is seen to end.


def _prepare(store: Store, settings: Settings, lease: Lease, workspace: Workspace) -> Task:
    models = store.jobs.files(lease.job_id, Role.MODEL)
    if not models:
        raise StoppedError  # The job was deleted since the claim.
    model = models[0]
    data = store.jobs.files(lease.job_id, Role.DATA)
    # Samples get a folder each, since two may have one name.
    samples = {
        workspace.samples / str(position) / file.name: file
        for position, file in enumerate(store.jobs.files(lease.job_id, Role.SAMPLES))
    }
    inputs = {workspace.inputs / file.name: file for file in (model, *data)}
    for path, file in (inputs | samples).items():
        store.blobs.fetch(file.blob.key, path)
    task = Task(
        request=CompileRequest.model_validate_json(lease.request_json),
        model=workspace.inputs / model.name,
        has_external_data=bool(data),
        samples=tuple(samples),
        max_memory_bytes=settings.max_memory_bytes,
    )
    workspace.task.write_bytes(task.model_dump_json().encode())
    return task


def _explain(error: KilnError | OSError) -> Notice:
    if isinstance(error, KilnError):
        return Notice(code=error.code, message=error.message)
    return Notice(
        code="storage_failed",
        message=f"The worker could not read or write the job's files ({error.strerror}). Check its free "
        "disk space, and that it has the same KILN_STORAGE_URL as the API.",
    )
