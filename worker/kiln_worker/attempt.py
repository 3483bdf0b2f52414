"""One attempt at one job, from the claim to the fenced write that ends it."""

import logging
import shutil
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from kiln.errors import KilnError
from kiln.job import Notice
from kiln.report import Report
from kiln.request import CompileRequest
from kiln.settings import Settings
from kiln.store import Store
from kiln.store.jobs import JobFile, Role
from kiln.store.leases import Lease, Standing
from kiln.store.sweeper import repeating
from kiln_worker.heartbeat import Heartbeat
from kiln_worker.kernel_cache import sharing_kernels
from kiln_worker.supervisor import StoppedError, run_child
from kiln_worker.workspace import Task, Workspace

_HEARTBEAT_SECONDS = 0.5

logger = logging.getLogger(__name__)


def run_attempt(
    store: Store, settings: Settings, lease: Lease, folder: Path, stopping: threading.Event
) -> None:
    """Compile a claimed job in `folder`. If this raises, the lease runs out and the job is tried again."""
    with _workspace(folder) as workspace:
        heartbeat = Heartbeat(store.leases, lease, workspace)
        try:
            with _beating(heartbeat, min(_HEARTBEAT_SECONDS, settings.lease_seconds / 4)):
                task = _prepare(store, settings, lease, workspace)
                with sharing_kernels(store.blobs):
                    run_child(
                        workspace,
                        task.request.options.timeout_seconds,
                        should_stop=lambda: stopping.is_set() or heartbeat.standing is not Standing.HELD,
                    )
                report = Report.model_validate_json(workspace.report.read_bytes())
                results = [
                    JobFile(role, path.name, store.blobs.put(path))
                    for role, path in ((Role.ARTIFACT, workspace.archive), (Role.REPORT, workspace.report))
                ]
        except StoppedError:
            cancelled = heartbeat.standing is Standing.CANCEL_REQUESTED
            held = store.leases.cancel(lease) if cancelled else store.leases.release(lease)
            outcome = "was cancelled" if cancelled else "was handed back"
        except (KilnError, OSError) as error:
            notice = _explain(error)
            held = store.leases.fail(lease, notice)
            outcome = f"failed ({notice.code})"
        else:
            held = store.leases.succeed(lease, report, results)
            outcome = "succeeded"
            if not held:
                for file in results:
                    store.blobs.delete(file.blob.key)
    logger.info("Job %s %s", lease.job_id, outcome if held else "is no longer this worker's")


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
def _beating(heartbeat: Heartbeat, seconds: float) -> Iterator[None]:
    try:
        with repeating("heartbeat", heartbeat.beat, seconds):
            yield
    finally:
        heartbeat.beat()  # The log is whole before the job is seen to end.


def _prepare(store: Store, settings: Settings, lease: Lease, workspace: Workspace) -> Task:
    (model,) = store.jobs.files(lease.job_id, Role.MODEL)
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
