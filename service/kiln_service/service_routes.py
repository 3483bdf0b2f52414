"""Routes about the service itself. Those that probes and scrapers call need no key."""

import asyncio
from collections import Counter

from anyio import fail_after
from fastapi import APIRouter, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic import BaseModel, Field
from starlette.concurrency import run_in_threadpool

from kiln.base.errors import KilnError
from kiln.store.detached import detached
from kiln.store.leases import MAX_ATTEMPTS
from kiln_service.context import CurrentService
from kiln_service.form import MAX_FILES, MAX_TEXT_BYTES
from kiln_service.job_routes import MAX_PAGE_SIZE, MAX_WAIT_SECONDS
from kiln_service.openapi import documented

_PROBING_SECONDS = 4

router = APIRouter(tags=["service"])
probes = APIRouter(tags=["service"])


class Health(BaseModel, frozen=True):
    """A probe that passed."""

    status: str = Field(default="ok", description="Always ok.")


class ServedTarget(BaseModel, frozen=True):
    """A target that jobs can be built for and checked on now."""

    name: str = Field(description="As the part `target` takes it.")
    workers: int = Field(description="The live workers that run it.")


class UnwellWorker(BaseModel, frozen=True):
    """A live worker that takes no jobs until its storage works again."""

    name: str = Field(description="As a job's `worker` has it.")
    problem: str = Field(description="What it cannot do.")


class Targets(BaseModel, frozen=True):
    """What live workers serve."""

    targets: list[ServedTarget] = Field(description="In the order of their names.")
    unwell: list[UnwellWorker] = Field(default=[], description="These do not count toward the targets.")


class Limits(BaseModel, frozen=True):
    """The most that this service takes or does."""

    max_upload_bytes: int = Field(description="The body of one POST /compile.")
    max_files: int = Field(description="The file parts of one upload.")
    max_text_bytes: int = Field(description="One text part.")
    upload_stall_seconds: float = Field(description="The longest pause in an upload.")
    max_queued_jobs: int = Field(description="One owner's jobs that wait.")
    max_wait_seconds: int = Field(description="A longer ?wait ends after this.")
    max_page_size: int = Field(description="The jobs in one answer of GET /jobs.")
    max_attempts: int = Field(description="How often a job is started if its workers die.")
    retention_hours: float = Field(description="How long a job is kept after it ends.")


@probes.get("/healthz", response_description="The process is alive.")
async def get_liveness() -> Health:
    """The process answers."""
    return Health()


@probes.get("/readyz", response_description="The service is ready.", responses=documented("unavailable"))
async def get_readiness(service: CurrentService) -> Health:
    """A job would be accepted. That takes the database and the blob store, but no broker or worker."""
    await run_in_threadpool(service.store.jobs.require_writable)
    with fail_after(_PROBING_SECONDS):  # Not among the threads of downloads, which may all be stuck.
        is_writable = await asyncio.wrap_future(detached(service.store.blobs.writable))
    if not is_writable and (refusal := service.store.ownership.refusal):
        raise KilnError(f"No job is accepted: {refusal.strerror}. The log says more.", code="unavailable")
    if not is_writable:
        raise KilnError(
            "The blob store cannot be written. Check KILN_STORAGE_URL, and its free space.",
            code="unavailable",
        )
    return Health()


@probes.get("/metrics", response_class=PlainTextResponse, response_description="The metrics.")
def get_metrics(service: CurrentService) -> Response:
    """Metrics in Prometheus's text format. They name no owner, job or model."""
    return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)


@router.get("/targets", response_description="The targets.")
def get_targets(service: CurrentService) -> Targets:
    """The targets that live workers can build for and check."""
    live = service.store.workers.live()
    counts = Counter(target for worker in live if not worker.problem for target in worker.targets)
    return Targets(
        targets=[ServedTarget(name=name, workers=counts[name]) for name in sorted(counts)],
        unwell=[UnwellWorker(name=worker.name, problem=worker.problem) for worker in live if worker.problem],
    )


@router.get("/limits", response_description="The limits.")
async def get_limits(service: CurrentService) -> Limits:
    """The limits on requests.

    Workers hold the model itself to further limits: its size, its nodes after inlining, the bytes of its
    tensors and samples, memory and time. Those fail the job, and docs/http-api.md lists them.
    """
    return Limits(
        max_files=MAX_FILES,
        max_text_bytes=MAX_TEXT_BYTES,
        max_wait_seconds=MAX_WAIT_SECONDS,
        max_page_size=MAX_PAGE_SIZE,
        max_attempts=MAX_ATTEMPTS,
        **service.settings.model_dump(include=set(Limits.model_fields)),
    )
