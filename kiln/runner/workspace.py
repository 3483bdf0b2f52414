"""One compile's scratch folder, through which its parent and its child talk."""

import pickle
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

from pydantic import BaseModel, TypeAdapter, ValidationError

from kiln.spec.job import Notice
from kiln.spec.submission import Submission

DISK_FAILED = 74  # The child's exit status when it may not even be able to write down why.


@dataclass(frozen=True)
class Task:
    submission: Submission
    max_memory_bytes: int | None = None
    place_data: bool = False  # for uploaded data files, which may have lost their folders
    pack: bool = False


@dataclass(frozen=True)
class ComparisonTask:
    archives: tuple[Path, ...]  # A's and B's
    samples: tuple[Path, ...]  # of either job, so some may not fit the other
    max_memory_bytes: int | None = None


AnyTask: TypeAlias = Task | ComparisonTask


class ProgressEvent(BaseModel, frozen=True):
    stage: str
    share: float


class LogEntry(BaseModel, frozen=True):
    logger: str
    level: int
    text: str


Event: TypeAlias = ProgressEvent | LogEntry | Notice  # A notice is the error that ends the compile.
_EVENT: TypeAdapter[Event] = TypeAdapter(Event)


class Workspace:
    """The task is a pickle. What comes back is JSON, since the child opens untrusted models."""

    def __init__(self, root: Path) -> None:
        self.root = root
        # Written by the parent.
        self._task = root / "task.pickle"
        self.inputs = root / "inputs"
        self.samples = root / "samples"
        # Written by the child.
        self._events = root / "events.jsonl"
        self.log = root / "log.txt"
        self.temporary = root / "tmp"
        self.unpacked = root / "artifact"
        self.archive = root / "artifact.zip"
        self.report = root / "report.json"
        self.comparison = root / "comparison.json"
        # As of the last `read_events`.
        self.progress = ProgressEvent(stage="start", share=0)
        self.error: Notice | None = None
        self._bytes_read = 0

    def write_task(self, task: AnyTask) -> None:
        self._task.write_bytes(pickle.dumps(task))
        self._events.touch()

    def read_task(self) -> AnyTask:
        task: AnyTask = pickle.loads(self._task.read_bytes())
        return task

    def write_event(self, event: Event) -> None:
        with self._events.open("ab") as file:
            file.write(event.model_dump_json().encode() + b"\n")

    def write_progress(self, stage: str, share: float) -> None:
        self.write_event(ProgressEvent(stage=stage, share=min(max(share, 0), 1)))

    def read_events(self) -> list[Event]:
        """Those written since the last call."""
        with self._events.open("rb") as file:
            file.seek(self._bytes_read)
            *lines, _unfinished = file.read().split(b"\n")
        events = []
        for line in lines:
            self._bytes_read += len(line) + 1
            with suppress(ValidationError):  # A full disk may have cut it short.
                events.append(_EVENT.validate_json(line))
        for event in events:
            if isinstance(event, ProgressEvent):
                self.progress = event
            elif isinstance(event, Notice):
                self.error = event
        return events
