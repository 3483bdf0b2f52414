"""Start a Kiln service and compile on it."""

import os
import socket
import subprocess
import sysconfig
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import httpx2

from kiln import Client, Report

START_SECONDS = 120
STOP_SECONDS = 30

# These would join the private service to a deployment's queue and data, or lock the benchmark out.
_DEPLOYMENT_SETTINGS = {"KILN_BROKER_URL", "KILN_DATABASE_URL", "KILN_STORAGE_URL", "KILN_API_KEYS"}


class ServiceError(Exception):
    """The service did not start, or did not answer as it should."""


@dataclass(frozen=True)
class Compiled:
    report: Report
    seconds: float  # From the worker's claim to the result, so without the upload and the queue.


@contextmanager
def private_service(cache_dir: Path | None = None) -> Iterator[str]:
    """Run `kiln serve` on a free loopback port with an empty data folder, and yield its URL."""
    with (
        tempfile.TemporaryDirectory(prefix="kiln-benchmark-") as folder,
        running_service(Path(folder), cache_dir) as (url, _),
    ):
        yield url


@contextmanager
def running_service(data_dir: Path, cache_dir: Path | None) -> Iterator[tuple[str, int]]:
    """Run `kiln serve` on a free loopback port, and yield its URL and the API's process id."""
    kiln = Path(sysconfig.get_path("scripts"), "kiln")
    if not kiln.exists():
        raise ServiceError("Kiln is not installed in this environment. Run: pip install -e '.[benchmark]'")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    environment = {name: value for name, value in os.environ.items() if name not in _DEPLOYMENT_SETTINGS}
    environment |= {"KILN_CACHE_DIR": str(cache_dir)} if cache_dir else {}
    command = [str(kiln), "serve", "--host", "127.0.0.1", "--port", str(port), "--data-dir", str(data_dir)]
    with tempfile.NamedTemporaryFile(suffix=".log") as output:
        process = subprocess.Popen(command, env=environment, stdout=output, stderr=subprocess.STDOUT)
        try:
            if not _becomes_ready(url, process):
                log = Path(output.name).read_text(errors="replace")
                raise ServiceError(f"`kiln serve` did not start:\n{log[-4000:]}")
            yield url, process.pid
        finally:
            _stop(process)


def compile_over_http(
    client: Client,
    model: Path,
    hints: Mapping[str, object],
    options: Mapping[str, object],
    out_dir: Path,
    target: str = "cpu",
    samples: Sequence[Path] = (),
) -> Compiled:
    job = client.compile(model, hints, target=target, samples=samples, options=options)
    job.download(out_dir)
    assert job.started_at and job.finished_at
    return Compiled(job.report(), (job.finished_at - job.started_at).total_seconds())


def _becomes_ready(url: str, process: subprocess.Popen[bytes]) -> bool:
    deadline = time.monotonic() + START_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        try:
            if httpx2.get(f"{url}/readyz").is_success:
                return True
        except httpx2.TransportError:
            pass
        time.sleep(0.2)
    return False


def _stop(process: subprocess.Popen[bytes]) -> None:
    process.terminate()
    try:
        process.wait(STOP_SECONDS)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()
