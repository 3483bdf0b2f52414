"""A client for the HTTP API."""

import math
import time
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any
from urllib.parse import quote as url_quote

from pydantic import PrivateAttr
from typing_extensions import Self

from kiln import artifact
from kiln.base.errors import KilnError
from kiln.client.connection import Connection
from kiln.client.download import download
from kiln.client.upload import multipart
from kiln.folder import FolderJob, ModelFolder, read_source
from kiln.spec import job as records
from kiln.spec.options import Options
from kiln.spec.origin import UNKNOWN, Origin
from kiln.spec.report import Report
from kiln.spec.submission import (
    QUEUED,
    Progress,
    Shapes,
    StrPath,
    Submission,
    Target,
    TextOrMapping,
    no_progress,
)

_WATCHING_SECONDS, _WAITING_SECONDS = 0.3, 30.0  # for one poll, with and without someone to show it to
_STOPPING_SECONDS = 10.0


class Job(records.Job, frozen=True):
    """A job on a server. Its fields are as they were last seen, and its methods bring them up to date."""

    _connection: Connection = PrivateAttr()
    _origin: Origin = PrivateAttr(UNKNOWN)  # known only to the client that sent it

    def __hash__(self) -> int:
        return hash(self.id)

    @property
    def page(self) -> str:
        """The address of its web page."""
        return f"{self._connection.url}/#{_route(self.id)}"

    def refresh(self) -> Self:
        return self._update("GET", "")

    def wait(self, timeout: float | None = None, *, progress: Progress = no_progress) -> Self:
        """Return once the job has succeeded. Otherwise raise its error, `cancelled` or `wait_timeout`."""
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        longest = _WAITING_SECONDS if progress is no_progress else _WATCHING_SECONDS
        while not self.state.ended:
            progress(self.stage or QUEUED, self.progress)
            self._update("GET", "", wait=max(min(longest, deadline - time.monotonic()), 0))
            if not self.state.ended and time.monotonic() >= deadline:
                message = f"Job {self.id} is still {self.state} after {timeout:g} s. It goes on."
                raise KilnError(f"{message} {self.waiting_reason or ''}".strip(), code="wait_timeout")
        if self.state is records.State.CANCELLED:
            raise KilnError(f"Job {self.id} was cancelled.", code="cancelled")
        if self.error:
            raise KilnError(self.error.message, code=self.error.code)
        return self

    def cancel(self) -> Self:
        """Stop the job, and give its worker a moment to confirm. One that has ended stays as it is."""
        self._update("POST", "/cancel")
        return self if self.state.ended else self._update("GET", "", wait=_STOPPING_SECONDS)

    def log(self) -> str:
        """The compiler's log so far."""
        return self._connection.fetch("GET", f"{_route(self.id)}/log").decode(errors="replace")

    def report(self) -> Report:
        """Waits for the job first."""
        return self.wait()._connection.record(Report, "GET", f"{_route(self.id)}/report")

    def download(self, directory: StrPath, *, progress: Progress = no_progress) -> Path:
        """Wait for the job, and unpack its artifact into `directory`, in place of an earlier one."""
        folder, name = Path(directory).expanduser(), self.options.get("name")
        if not self.state.ended:  # Better now than after the compile.
            with artifact.taking_turn(folder, progress) as output:
                artifact.require_room(output, name, self._origin)
        link = self.wait(progress=progress).artifact
        assert link is not None
        with artifact.taking_turn(folder, progress) as output:
            artifact.require_room(output, name, self._origin)
            archive = download(self._connection, f"{_route(self.id)}/artifact", link, output, progress)
            artifact.unpack_into(output, archive, self._origin)
        return folder

    def _update(self, method: str, action: str, **query: float) -> Self:
        fresh = self._connection.record(records.Job, method, _route(self.id) + action, params=query)
        vars(self).update(fresh)
        return self


class Client:
    """Safe to share between threads. Every failure is a KilnError, or an OSError from a local file."""

    def __init__(self, url: str, api_key: str | None = None, *, retry_seconds: float = 60) -> None:
        """`api_key` defaults to KILN_API_KEY. A server that goes away is tried for `retry_seconds`."""
        self._connection = Connection(url, api_key, retry_seconds)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def url(self) -> str:
        return self._connection.url

    def close(self) -> None:
        self._connection.close()

    def compile(
        self,
        model: StrPath,
        shapes: Shapes = None,
        *,
        target: Target = None,
        samples: StrPath | Iterable[StrPath] = (),
        options: TextOrMapping = None,
        idempotency_key: str | None = None,
        variant: str | None = None,
        only: str | Iterable[str] = (),
        progress: Progress = no_progress,
        **more_options: object,
    ) -> Job | Any:  # Or a FolderJob, which callers with one file should not have to rule out.
        """Upload the ONNX file `model` with its data files, and return the job. Any option may be a keyword.

        Retries never make a second job. Nor does a second call with the same `idempotency_key`.
        Given a folder or hf://owner/name, this sends its models; `variant` and `only` choose among them.
        """
        work = read_source(
            model, shapes, target, samples, Options.parse(options, more_options), variant, only
        )
        if isinstance(work, ModelFolder):
            return submit_folder(self, work, idempotency_key, progress)
        return submit(self, work, idempotency_key, progress)

    def job(self, job_id: str) -> Job:
        return self._own(self._connection.record(records.Job, "GET", _route(job_id)))

    def jobs(self, *, state: str | None = None, model_id: str | None = None) -> Iterator[Job]:
        """Newest first. Pages are fetched as they are needed."""
        query = {name: value for name, value in (("state", state), ("model_id", model_id)) if value}
        while True:
            page = self._connection.record(records.JobPage, "GET", "/jobs", params=query)
            yield from map(self._own, page.jobs)
            if page.next_cursor is None:
                return
            query["cursor"] = page.next_cursor

    def _own(self, record: records.Job, origin: Origin = UNKNOWN) -> Job:
        job = Job(**dict(record))
        job._connection, job._origin = self._connection, origin
        return job


def submit_folder(
    client: Client, folder: ModelFolder, idempotency_key: str | None, progress: Progress
) -> FolderJob:
    jobs = {}
    for number, member in enumerate(folder.members):
        key = idempotency_key and f"{idempotency_key.strip()}/{number}"
        jobs[member.file] = submit(client, member.submission, key, folder.progress_of(member, progress))
    return FolderJob(folder, jobs)


def submit(client: Client, submission: Submission, idempotency_key: str | None, progress: Progress) -> Job:
    key = idempotency_key or uuid.uuid4().hex
    if not (key.isascii() and key.isprintable()):
        raise KilnError("idempotency_key must be one line of ASCII.", code="invalid_request")
    origin = submission.origin
    with multipart(submission, progress) as body:
        headers = {"Idempotency-Key": key.strip()}
        record = client._connection.record(records.Job, "POST", "/compile", headers=headers, **body)
    return client._own(record, origin)


def _route(job_id: str) -> str:
    """Dots are escaped too, so that no id leads to another route."""
    return "/jobs/" + (url_quote(job_id.strip(), safe="").replace(".", "%2E") or "%20")
