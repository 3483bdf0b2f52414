"""A client for the HTTP API."""

import hashlib
import json
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Self

import httpx2

from kiln import artifact
from kiln.errors import ArtifactError, KilnError, quote
from kiln.hints import hints_to_json
from kiln.job import Job, State
from kiln.report import Report
from kiln.request import CompileRequest

_POLL_SECONDS = 0.5
_TIMEOUT = httpx2.Timeout(120, connect=10)


class Client:
    def __init__(self, url: str) -> None:
        url = url.strip()
        self.url = (url if "://" in url else f"http://{url}").rstrip("/")
        with self._connection_errors():
            self._http = httpx2.Client(base_url=self.url, timeout=_TIMEOUT)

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
            job = self.job(job.id, wait=_POLL_SECONDS)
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
        digest = hashlib.sha256()
        with tempfile.NamedTemporaryFile(dir=directory, prefix=".kiln-", suffix=".zip") as archive:
            with self._connection_errors(), self._http.stream("GET", f"/jobs/{job.id}/artifact") as response:
                for chunk in self._checked(response).iter_bytes():
                    digest.update(chunk)
                    archive.write(chunk)
            archive.flush()
            if job.artifact is None or job.artifact.sha256 != digest.hexdigest():
                raise ArtifactError("The download does not match its SHA-256. Download it again.")
            artifact.unpack(Path(archive.name), directory)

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
