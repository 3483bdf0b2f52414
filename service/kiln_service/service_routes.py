"""Routes about the service itself."""

from collections import Counter

from fastapi import APIRouter
from pydantic import BaseModel

from kiln.errors import KilnError
from kiln_service.context import CurrentStore

router = APIRouter(tags=["service"])


class Health(BaseModel, frozen=True):
    status: str = "ok"


class ServedTarget(BaseModel, frozen=True):
    name: str
    workers: int


class Targets(BaseModel, frozen=True):
    targets: list[ServedTarget]


@router.get("/healthz")
async def get_liveness() -> Health:
    """The process answers."""
    return Health()


@router.get("/readyz")
def get_readiness(store: CurrentStore) -> Health:
    """A job would be accepted. That takes the database and the blob store, but no broker or worker."""
    store.workers.live()
    if not store.blobs.writable():
        raise KilnError("The blob store cannot be written. Check KILN_STORAGE_URL.", code="unavailable")
    return Health()


@router.get("/targets")
def get_targets(store: CurrentStore) -> Targets:
    """The targets that live workers can build for and check."""
    counts = Counter(target for worker in store.workers.live() for target in worker.targets)
    return Targets(targets=[ServedTarget(name=name, workers=counts[name]) for name in sorted(counts)])
