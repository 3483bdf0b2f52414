"""One attempt at one job, from the claim to the fenced write that ends it or hands it back."""

import codecs
import logging
import shutil
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TypeVar

from sqlalchemy.exc import DBAPIError

from kiln.base.errors import DiskError, KilnError
from kiln.runner.supervisor import Check, Supervisor, deadline_check
from kiln.runner.workspace import ComparisonTask, Task, Workspace
from kiln.spec.comparison import Comparison
from kiln.spec.job import Notice
from kiln.spec.report import Report
from kiln.spec.request import CompileRequest
from kiln.spec.settings import Settings
from kiln.spec.submission import Submission
from kiln.store import Store
from kiln.store.admission import JobNotFoundError
from kiln.store.database import is_away
from kiln.store.files import JobFile, Role
from kiln.store.leases import Lease, Leases, Standing
from kiln.store.sweeper import delete_unnamed, repeating
from kiln.target.record import WINDOWS
from kiln_worker import kernel_cache
from kiln_worker.health import Health
from kiln_worker.transfers import StoppedError, fetch_upload, store_result, watched

MAX_SETBACKS = 6
MAX_LOG_BYTES = 2**20

_HEARTBEAT_SECONDS = 0.5
# How long finished work is kept while the database is away.
_OUTAGE_SECONDS = 600
_TIDYING_SECONDS = 3

Result = TypeVar("Result")

logger = logging.getLogger(__name__)


class Heartbeat:
    """What a worker tells the job's row while it runs, and what it learns from it."""

    def __init__(self, leases: Leases, lease: Lease, workspace: Workspace) -> None:
        self._leases = leases
        self._lease = lease
        self._workspace = workspace
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._bytes_read = 0
        self._unsent = ""
        self.standing = Standing.HELD

    def beat(self) -> None:
        """Renew the lease, save progress and new log text, and read the cancel flag."""
        self._read_log()
        progress = self._workspace.progress
        self.standing = self._leases.renew(self._lease, progress.stage, progress.share, self._unsent)
        self._unsent = ""

    def _read_log(self) -> None:
        with self._workspace.log.open("rb") as log:
            log.seek(self._bytes_read)
            fresh = log.read(MAX_LOG_BYTES - self._bytes_read)
        self._bytes_read += len(fresh)
        self._unsent += self._decoder.decode(fresh)
        if fresh and self._bytes_read == MAX_LOG_BYTES:
            self._unsent += f"\nThe log is cut here, at {MAX_LOG_BYTES} bytes.\n"


@dataclass(frozen=True)
class Attempts:
    """What one worker's attempts share."""

    store: Store
    settings: Settings
    supervisor: Supervisor
    health: Health
    scratch: Path
    stopping: threading.Event

    def run(self, lease: Lease) -> None:
        """Run a claimed job. If this raises, the lease runs out and the job is tried again."""
        logger.info("Job %s: attempt %d", lease.job_id, lease.attempt)
        leases = self.store.leases
        results: list[JobFile] = []
        end: Callable[[], bool]
        try:
            with self._workspace() as workspace, self._heartbeat(lease, workspace) as heart:
                request = CompileRequest.model_validate_json(lease.request_json)
                check = self._check(workspace, heart, request.options.timeout_seconds)
                if lease.compared:
                    end = partial(
                        leases.succeed_comparing, lease, self._compare(lease.compared, workspace, check)
                    )
                else:
                    report = self._compile(lease, request, workspace, check, results)
                    end = partial(leases.succeed, lease, report, results)
        except StoppedError:
            end = partial(leases.release, lease)
            outcome = "was cancelled" if heart.standing is Standing.CANCEL_REQUESTED else "was handed back"
        except (KilnError, OSError) as error:
            end, outcome = self._after_failure(lease, error)
        else:
            outcome = "succeeded"
        held = self._retry_on_outage(end)
        logger.info("Job %s %s", lease.job_id, outcome if held else "is no longer this worker's")
        # The rows decide, not `held`: a commit whose answer was lost has taken effect all the same.
        keys = [file.blob.key for file in results]
        with suppress(OSError, StoppedError):  # The sweeper removes them in the end.
            watched(lambda _: delete_unnamed(self.store, keys), _within(_TIDYING_SECONDS))

    def _check(self, workspace: Workspace, heart: Heartbeat, seconds: float) -> Check:
        check_deadline = deadline_check(workspace, seconds)

        def check() -> None:
            if self.stopping.is_set() or heart.standing is not Standing.HELD:
                raise StoppedError
            check_deadline()

        return check

    def _compare(self, job_ids: Sequence[str], workspace: Workspace, check: Check) -> Comparison:
        """It holds no files of its own, so that deleting a job leaves no copy of its weights."""
        archives: dict[Path, JobFile] = {}
        samples: dict[Path, JobFile] = {}
        for side, job_id in zip("ab", job_ids, strict=True):
            files = self._retry_on_outage(partial(self.store.jobs.files, job_id, Role.ARTIFACT, Role.SAMPLES))
            if not files:
                raise JobNotFoundError(job_id)
            for file in files:
                if file.role is Role.ARTIFACT:
                    archives[workspace.inputs / f"{side}.zip"] = file
                else:  # By content, so that one which both jobs have counts once.
                    samples[workspace.samples / f"{file.blob.sha256}.npz"] = file
        for path, file in (archives | samples).items():
            fetch_upload(self.store.blobs, file, path, check)
        task = ComparisonTask(tuple(archives), tuple(samples), self.settings.max_memory_bytes)
        return self.supervisor.compare(task, workspace, check)

    def _compile(
        self,
        lease: Lease,
        request: CompileRequest,
        workspace: Workspace,
        check: Check,
        results: list[JobFile],
    ) -> Report:
        blobs, task = self.store.blobs, self._fetch_task(lease, request, workspace, check)
        before = watched(lambda _: kernel_cache.fetch_shared(blobs), check)
        if WINDOWS in request.options.os and request.options.verify:
            watched(lambda _: kernel_cache.fetch_windows_onnxruntime(), check)
        report = self.supervisor.compile(task, workspace, check)
        for role, path in ((Role.ARTIFACT, workspace.archive), (Role.REPORT, workspace.report)):
            results.append(store_result(blobs, role, path, check))
        with suppress(StoppedError):
            watched(lambda _: kernel_cache.share_new(blobs, before), _within(_TIDYING_SECONDS))
        return report

    def _fetch_task(self, lease: Lease, request: CompileRequest, workspace: Workspace, check: Check) -> Task:
        files = self._retry_on_outage(
            lambda: self.store.jobs.files(lease.job_id, Role.MODEL, Role.DATA, Role.SAMPLES)
        )
        models, data, given = (
            [f for f in files if f.role is role] for role in (Role.MODEL, Role.DATA, Role.SAMPLES)
        )
        if not models:
            raise StoppedError  # The job was deleted since the claim.
        # Samples get a folder each, since two may have one name.
        samples = {workspace.samples / str(position) / file.name: file for position, file in enumerate(given)}
        inputs = {workspace.inputs / file.name: file for file in (*models, *data)}
        for path, file in (inputs | samples).items():
            fetch_upload(self.store.blobs, file, path, check)
        submission = Submission(workspace.inputs / models[0].name, tuple(samples), request)
        return Task(submission, self.settings.max_memory_bytes, place_data=bool(data), pack=True)

    def _after_failure(self, lease: Lease, error: KilnError | OSError) -> tuple[Callable[[], bool], str]:
        """A job fails only for what is its own fault. Whatever a full disk breaks is not."""
        leases = self.store.leases
        is_storage = isinstance(error, OSError | DiskError)
        cause = error.strerror if isinstance(error, OSError) else error.message.rstrip(".")
        is_late = isinstance(error, KilnError) and error.code == "deadline_exceeded"
        if not is_late and (problem := self.health.examine(with_blobs=is_storage)):
            return partial(
                leases.release, lease, f"Its last worker was unwell: {problem}."
            ), "was handed back"
        if is_storage and lease.setbacks < MAX_SETBACKS:
            self.health.rest(f"it could not read or write a job's files ({cause})", lease.setbacks)
            why = f"Its last worker could not read or write its files ({cause})."
            return partial(leases.release, lease, why, is_setback=True), "was handed back"
        if isinstance(error, KilnError) and not is_storage:
            notice = Notice(code=error.code, message=error.message)
        else:
            message = (
                f"In {MAX_SETBACKS + 1} tries, no worker could read or write the job's files "
                f"({cause}). It may need more "
                "disk space than the workers or the blob store have."
            )
            notice = Notice(code="storage_failed", message=message)
        return partial(leases.fail, lease, notice), f"failed ({notice.code})"

    def _retry_on_outage(self, step: Callable[[], Result]) -> Result:
        """Repeat a step while the database is away, so that its restart costs the job no attempt."""
        deadline = time.monotonic() + _OUTAGE_SECONDS
        while True:
            try:
                return step()
            except DBAPIError as error:
                if (
                    not is_away(error)
                    or self.stopping.wait(_HEARTBEAT_SECONDS)
                    or time.monotonic() > deadline
                ):
                    raise

    @contextmanager
    def _workspace(self) -> Iterator[Workspace]:
        workspace = Workspace(self.scratch / uuid.uuid4().hex)
        workspace.root.mkdir()
        try:
            workspace.log.touch()
            yield workspace
        finally:
            shutil.rmtree(workspace.root, ignore_errors=True)

    @contextmanager
    def _heartbeat(self, lease: Lease, workspace: Workspace) -> Iterator[Heartbeat]:
        heartbeat = Heartbeat(self.store.leases, lease, workspace)
        try:
            with repeating(
                "heartbeat", heartbeat.beat, min(_HEARTBEAT_SECONDS, self.settings.lease_seconds / 4)
            ):
                yield heartbeat
        finally:
            self._retry_on_outage(heartbeat.beat)  # The log is whole before the job is seen to end.


def _within(seconds: float) -> Check:
    deadline = time.monotonic() + seconds

    def check() -> None:
        if time.monotonic() > deadline:
            raise StoppedError

    return check
