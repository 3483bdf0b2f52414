"""One attempt's scratch folder, through which the worker and its child talk."""

from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel

from kiln.spec.request import CompileRequest

DISK_FAILED = 74  # The child's exit status when it may not even be able to write down why.


class Task(BaseModel, frozen=True):
    request: CompileRequest
    model: Path
    has_external_data: bool
    samples: tuple[Path, ...]
    max_memory_bytes: int


class Progress(BaseModel, frozen=True):
    stage: str
    share: float


@dataclass(frozen=True)
class Workspace:
    root: Path

    # Written by the worker.

    @property
    def task(self) -> Path:
        return self.root / "task.json"

    @property
    def inputs(self) -> Path:
        return self.root / "inputs"

    @property
    def samples(self) -> Path:
        return self.root / "samples"

    # Written by the child.

    @property
    def log(self) -> Path:
        return self.root / "log.txt"

    @property
    def temporary(self) -> Path:
        return self.root / "tmp"

    @property
    def unpacked(self) -> Path:
        return self.root / "artifact"

    @property
    def archive(self) -> Path:
        return self.root / "artifact.zip"

    @property
    def report(self) -> Path:
        return self.root / "report.json"

    @property
    def error(self) -> Path:
        return self.root / "error.json"

    def write_progress(self, stage: str, share: float) -> None:
        # By rename, because the heartbeat reads it at any moment.
        partial = self.root / "progress.partial"
        partial.write_bytes(Progress(stage=stage, share=min(max(share, 0), 1)).model_dump_json().encode())
        partial.replace(self.root / "progress.json")

    def read_progress(self) -> Progress:
        return Progress.model_validate_json((self.root / "progress.json").read_bytes())
