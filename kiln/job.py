"""A job as the HTTP API shows it."""

from datetime import datetime
from enum import StrEnum

from pydantic import BaseModel, Field

from kiln.report import Summary


class State(StrEnum):
    QUEUED = "queued"
    RUNNING = "running"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    CANCELLED = "cancelled"

    @property
    def ended(self) -> bool:
        return self not in (State.QUEUED, State.RUNNING)


class Notice(BaseModel, frozen=True):
    """An error or a warning: a stable code for programs and a message for people."""

    code: str
    message: str


class ArtifactLink(BaseModel, frozen=True):
    url: str
    size: int
    sha256: str


class Job(BaseModel, frozen=True):
    id: str
    owner: str | None = Field(default=None, description="Null on a service without keys.")
    state: State
    stage: str | None
    progress: float = Field(ge=0, le=1)
    waiting_reason: str | None
    target: str
    worker: str | None
    model_id: str | None
    cached: bool
    attempts: int
    created_at: datetime
    started_at: datetime | None
    heartbeat_at: datetime | None
    finished_at: datetime | None
    expires_at: datetime | None
    warnings: tuple[Notice, ...]
    error: Notice | None
    artifact: ArtifactLink | None
    summary: Summary | None


class JobPage(BaseModel, frozen=True):
    jobs: list[Job]
    next_cursor: str | None = Field(description="Send it as `cursor` for the next page. Null on the last.")
