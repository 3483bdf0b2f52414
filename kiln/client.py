"""A client for the HTTP API."""

import hashlib
import json
import os
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Self, TypeVar

import httpx2

from kiln import artifact
from kiln.errors import ArtifactError, KilnError, quote
from kiln.hints import hints_to_json
from kiln.job import Job, State
from kiln.report import Report
from kiln.request import CompileRequest

_POLL_SECONDS = 0.5
# Long enough for a restart of the API.
_RETRY_SECONDS = 30
_PASSING_FAULTS = ("server_unreachable", "unavailable")
_TIMEOUT = httpx2.Timeout(120, connect=10)

_T = TypeVar("_T")


class Client:
    def __init__(self, url: str, api_key: str | None = None) -> None:
        """`api_key` defaults to the environment's KILN_API_KEY."""
        key = (api_key or os.environ.get("KILN_API_KEY", "")).strip()
        if not (key.isascii() and key.isprintable()):
            raise KilnError("The API key must be one line of ASCII. Check KILN_API_KEY.", code="unauthorized")
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        url = url.strip()
        self.url = (url if "://" in url else f"http://{url}").rstrip("/")
        with self._connection_errors():
            self._http = httpx2.Client(base_url=self.url, headers=headers, timeout=_TIMEOUT)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._http.close()

    def submit(
        self,
        model: Path,
        request: CompileRequest,
        *,
        data: Mapping[str, Path] | None = None,
        samples: Sequence[Path] = (),
    ) -> Job:
        """Stream a model to the server. `data` maps the locations that the model names to files."""
        parts = [
            ("model", model.name, model),
            *(("data", location, path) for location, path in (data or {}).items()),
            *(("samples", path.name, path) for path in samples),
        ]
        fields = {
            "shape_hints": json.dumps(hints_to_json(request.shape_hints)),
            "target": request.target,
            # Only what was set, so that an older server is not sent options that it lacks.
            "options": request.options.model_dump_json(exclude_defaults=True),
        }
        with ExitStack() as stack, self._connection_errors():
            files = [(part, (name, stack.enter_context(path.open("rb")))) for part, name, path in parts]
            response = self._http.post("/compile", data=fields, files=files)
        return Job.model_validate_json(self._checked(response).content)

    def job(self, job_id: str, wait: float = 0) -> Job:
        return Job.model_validate_json(self._get(f"/jobs/{job_id}?wait={wait}").content)

    def wait(self, job: Job, progress: Callable[[Job], None] = lambda _: None) -> Job:
        """Return the job once it has succeeded, or raise the error that it ended with."""
        while not job.state.ended:
            job = _patiently(partial(self.job, job.id, wait=_POLL_SECONDS))
            progress(job)
        if job.error:
            raise KilnError(job.error.message, code=job.error.code)
        if job.state is State.CANCELLED:
            raise KilnError(f"Job {job.id} was cancelled.", code="cancelled")
        return job

    def report(self, job: Job) -> Report:
        return Report.model_validate_json(self._get(f"/jobs/{job.id}/report").content)

    def download(self, job: Job, directory: Path) -> None:
        """Fetch a succeeded job's artifact, check its SHA-256, and unpack it into `directory`."""
        directory.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=directory, prefix=".kiln-", suffix=".zip") as archive:
            _patiently(partial(self._download_rest, job, archive))
            archive.flush()
            with open(archive.name, "rb") as downloaded:
                sha256 = hashlib.file_digest(downloaded, "sha256").hexdigest()
            if job.artifact is None or job.artifact.sha256 != sha256:
                raise ArtifactError("The download does not match its SHA-256. Download it again.")
            artifact.unpack(Path(archive.name), directory)

    def _download_rest(self, job: Job, archive: IO[bytes]) -> None:
        headers = {"Range": f"bytes={archive.tell()}-"} if archive.tell() else {}
        url = f"/jobs/{job.id}/artifact"
        with self._connection_errors(), self._http.stream("GET", url, headers=headers) as response:
            if self._checked(response).status_code != 206:  # A proxy may ignore Range.
                archive.seek(0)
                archive.truncate()
            for chunk in response.iter_bytes():
                archive.write(chunk)

    def _get(self, path: str) -> httpx2.Response:
        with self._connection_errors():
            return self._checked(self._http.get(path))

    def _checked(self, response: httpx2.Response) -> httpx2.Response:
        if response.is_success:
            return response
        if response.headers.get("content-type") == "application/problem+json":
            response.read()
            problem = response.json()
            raise KilnError(problem["detail"], code=problem["code"])
        raise KilnError(
            f"{self.url} answered {response.status_code} {response.reason_phrase}. "
            "Check that it is the address of a Kiln server.",
            code="server_unreachable",
        )

    @contextmanager
    def _connection_errors(self) -> Iterator[None]:
        try:
            yield
        except (httpx2.TransportError, httpx2.InvalidURL) as error:
            raise KilnError(
                f"Cannot reach {quote(self.url)} ({error}). Check the address, and that `kiln serve` runs.",
                code="server_unreachable",
            ) from error


def _patiently(step: Callable[[], _T]) -> _T:
    """Repeat a step that is safe to repeat while the server or its database is away."""
    deadline = None
    while True:
        try:
            return step()
        except KilnError as error:
            deadline = deadline or time.monotonic() + _RETRY_SECONDS
            if error.code not in _PASSING_FAULTS or time.monotonic() > deadline:
                raise
        time.sleep(_POLL_SECONDS)
