"""How the service itself performs: turnaround, cache hits, status polls and a large upload.

It starts a private `kiln serve` on loopback, with an empty data folder and empty caches.
"""

import argparse
import asyncio
import random
import re
import statistics
import tempfile
import time
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import httpx2
import numpy as np
import onnx
from sqlalchemy import insert

from benchmarks.service import ServiceError, running_service
from kiln.spec.settings import Settings
from kiln.store import schema
from kiln.store.database import open_database
from kiln.target import Target, core_count, processor_name, runnable_levels

REPEATS = 3
JOB_SECONDS = 100


@dataclass(frozen=True)
class Figure:
    name: str
    value: float
    unit: str
    limit: float | None = None

    def row(self) -> str:
        target = "" if self.limit is None else f"under {self.limit:g} {self.unit}"
        verdict = "" if self.limit is None else "yes" if self.value < self.limit else "NO"
        return f"| {self.name} | {self.value:.2f} {self.unit} | {target} | {verdict} |"


def tiny_model(width: int) -> bytes:
    model = onnx.parser.parse_model(f"""
        <ir_version: 9, opset_import: ["" : 20]>
        dense (float[4, 16] pixels) => (float[4, {width}] scores) {{
            product = MatMul(pixels, weights)
            scores = Relu(product)
        }}""")
    weights = np.random.default_rng(0).standard_normal((16, width), np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "weights"))
    return bytes(model.SerializeToString())


def turnaround(http: httpx2.Client, model: bytes, *, cached: bool) -> tuple[float, str]:
    """The seconds from the POST to the artifact's last byte, and the job's id."""
    start = time.perf_counter()
    posted = http.post("/compile", files={"model": ("tiny.onnx", model)}, data={"options": '{"keep": "all"}'})
    job = http.get(posted.raise_for_status().headers["location"], params={"wait": JOB_SECONDS}).json()
    if (job["state"], job["cached"]) != ("succeeded", cached):
        raise ServiceError(f"A job should have succeeded with cached={cached}: {job}")
    http.get(job["artifact"]["url"]).raise_for_status()
    return time.perf_counter() - start, job["id"]


def store_copies(database: str, job_id: str, count: int) -> list[str]:
    """Fill the database with copies of a finished job's row."""
    engine = open_database(database)
    ids = [uuid.uuid4().hex for _ in range(count)]
    with engine.begin() as connection:
        row = connection.execute(schema.jobs.select().where(schema.jobs.c.id == job_id)).mappings().one()
        copies = [
            {**row, "id": copy, "cache_key": copy, "created_at": row["created_at"] - age}
            for age, copy in enumerate(ids, 1)
        ]
        connection.execute(insert(schema.jobs), copies)
    engine.dispose()
    return ids


async def poll(
    url: httpx2.URL, ids: Sequence[str], clients: int, pause: float, seconds: float
) -> list[float]:
    """Each poll's latency. A bare socket, since an HTTP library would cost as much as the server does."""
    latencies: list[float] = []
    deadline = time.perf_counter() + seconds

    async def client(choices: random.Random) -> None:
        reader, writer = await asyncio.open_connection(url.host, url.port)
        await asyncio.sleep(choices.uniform(0, pause))
        while (start := time.perf_counter()) < deadline:
            writer.write(
                b"GET /jobs/%b HTTP/1.1\r\nHost: %b\r\n\r\n" % (choices.choice(ids).encode(), url.netloc)
            )
            head = await reader.readuntil(b"\r\n\r\n")
            length = re.search(rb"content-length: (\d+)", head, re.IGNORECASE)
            if not length or not head.startswith(b"HTTP/1.1 200"):
                raise ServiceError(f"A poll was answered with {head!r}")
            await reader.readexactly(int(length[1]))
            latencies.append(time.perf_counter() - start)
            await asyncio.sleep(pause)
        writer.close()

    async with asyncio.timeout(seconds + 30):
        await asyncio.gather(*(client(random.Random(seed)) for seed in range(clients)))
    return latencies


def resident_bytes(pid: int) -> int:
    (kibibytes,) = re.findall(r"VmRSS:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
    return int(kibibytes) * 1024


def upload(http: httpx2.Client, pid: int, megabytes: int) -> tuple[int, float]:
    """The most that the API's memory grows while it takes a file of this size, and the seconds."""
    # No worker here takes this target, so nothing opens the file, which is not a model.
    target = "x86-64-v3" if Target.named("aarch64") in runnable_levels() else "aarch64"
    boundary = uuid.uuid4().hex
    part = f"--{boundary}\r\nContent-Disposition: form-data; name="
    megabyte = random.Random(0).randbytes(10**6)
    resident = [resident_bytes(pid)]

    def body() -> Iterator[bytes]:
        yield f'{part}"target"\r\n\r\n{target}\r\n{part}"model"; filename="large.onnx"\r\n\r\n'.encode()
        for _ in range(megabytes):
            yield megabyte
            resident.append(resident_bytes(pid))
        yield f"\r\n--{boundary}--\r\n".encode()

    start = time.perf_counter()
    headers = {"Content-Type": f"multipart/form-data; boundary={boundary}"}
    http.post("/compile", content=body(), headers=headers).raise_for_status()
    return max(*resident, resident_bytes(pid)) - resident[0], time.perf_counter() - start


def measure(arguments: argparse.Namespace, folder: Path) -> Iterator[Figure]:
    with (
        running_service(folder / "data", folder / "cache") as (url, pid),
        httpx2.Client(base_url=url, timeout=120) as http,
    ):
        # Before the polls, which leave the API with freed memory that would hide some growth.
        grown, seconds = upload(http, pid, arguments.upload_mb)
        name = f"API memory added by a {arguments.upload_mb:,} MB upload ({seconds:.1f} s)"
        yield Figure(name, grown / 10**6, "MB", 100)

        seconds, job_id = turnaround(http, tiny_model(32), cached=False)
        yield Figure("A new worker's first job, with an empty linker cache", seconds, "s")
        models = [tiny_model(48 + 16 * step) for step in range(REPEATS)]  # Each needs new kernels.
        for name, cached, limit in (("A tiny model", False, 5), ("A cache hit", True, 0.5)):
            slowest = max(turnaround(http, model, cached=cached)[0] for model in models)
            yield Figure(f"{name} from POST to artifact, slowest of {REPEATS}", slowest, "s", limit)

        database = Settings(data_dir=folder / "data", database_url=None).database
        ids = store_copies(database, job_id, arguments.jobs)
        for pace, pause in (("0.25 s apart", 0.25), ("with no pause", 0)):
            latencies = asyncio.run(poll(http.base_url, ids, arguments.clients, pause, arguments.seconds))
            name = f"Poll p99: {arguments.clients} clients {pace}, {len(ids):,} jobs"
            p99 = statistics.quantiles(latencies, n=100, method="inclusive")[98]
            yield Figure(f"{name} ({len(latencies) / arguments.seconds:.0f} polls/s)", p99 * 1000, "ms", 100)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("--upload-mb", type=int, default=2000, help="the upload's size")
    parser.add_argument("--jobs", type=int, default=100_000, help="jobs stored before polling")
    parser.add_argument("--clients", type=int, default=50, help="clients that poll at once")
    parser.add_argument("--seconds", type=float, default=6, help="how long to poll at each pace")
    arguments = parser.parse_args()
    print(f"{processor_name()}, {core_count()} cores shared by the API, the worker and the clients\n")
    print("| measure | result | target | met |\n| --- | --- | --- | --- |")
    with tempfile.TemporaryDirectory(prefix="kiln-load-") as folder:
        for figure in measure(arguments, Path(folder)):
            print(figure.row(), flush=True)


if __name__ == "__main__":
    main()
