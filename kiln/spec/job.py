"""A job as the HTTP API shows it."""

from datetime import datetime
from enum import Enum
from typing import Any

from pydantic import BaseModel, Field

from kiln.spec.report import Summary

WAITING = "waiting"  # the stage of a compile while another one has its host


class State(str, Enum):
    """A job is queued, then running, and ends in one of the other three."""

    QUEUED = "queued"
    RUNNING = "running"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    CANCELLED = "cancelled"

    def __str__(self) -> str:  # as in StrEnum, which Python 3.10 lacks
        return self.value

    @property
    def ended(self) -> bool:
        return self not in (State.QUEUED, State.RUNNING)


class Notice(BaseModel, frozen=True):
    """An error or a warning."""

    code: str = Field(description="Stable, for programs.")
    message: str = Field(description="The cause and what to do next, for people.")


class ArtifactLink(BaseModel, frozen=True):
    """The zip that a job made."""

    url: str = Field(description="A path on this service.")
    size: int = Field(description="In bytes.")
    sha256: str = Field(description="In hexadecimal.")


class Job(BaseModel, frozen=True):
    """One request to compile a model, and what has become of it."""

    id: str = Field(description="32 hexadecimal digits.")
    owner: str | None = Field(description="Whose key submitted it. Null without keys.")
    state: State = Field(description="Where it stands.")
    stage: str | None = Field(description="The compiler's stage while the job runs.")
    progress: float = Field(ge=0, le=1, description="The share of the work that is done.")
    waiting_reason: str | None = Field(
        description="Why a queued job has not started, or a running one is waiting."
    )
    target: str = Field(description="As it was asked for. The report has the level that cpu became.")
    worker: str | None = Field(description="The worker that has or last had the job.")
    model_id: str | None = Field(description="The caller's label: the option of that name.")
    model_name: str | None = Field(description="The name of the uploaded ONNX file.")
    data_files: tuple[str, ...] = Field(description="The names of its external-data files.")
    sample_files: tuple[str, ...] = Field(description="The names of its samples, in order.")
    shape_hints: dict[str, Any] = Field(description="As they were asked for, in canonical form.")
    options: dict[str, Any] = Field(description="Those that differ from their defaults.")
    cached: bool = Field(description="Whether the result is that of an earlier, identical job.")
    attempts: int = Field(description="How often a worker has started it.")
    created_at: datetime = Field(description="When the upload was stored.")
    started_at: datetime | None = Field(description="When a worker last started it.")
    heartbeat_at: datetime | None = Field(description="When its worker last reported.")
    finished_at: datetime | None = Field(description="When it ended.")
    expires_at: datetime | None = Field(description="When an ended job and its files are removed.")
    warnings: tuple[Notice, ...] = Field(description="What to know before using the artifact.")
    error: Notice | None = Field(description="Why the job failed.")
    artifact: ArtifactLink | None = Field(description="Null until the job has succeeded.")
    summary: Summary | None = Field(description="Null until the job has succeeded.")


class JobPage(BaseModel, frozen=True):
    """A part of the list of jobs."""

    jobs: list[Job] = Field(description="Newest first.")
    next_cursor: str | None = Field(description="Send it as `cursor` for the next page. Null on the last.")
