"""The compiles of a folder's models, as one job."""

from collections.abc import Mapping
from pathlib import Path
from typing import Protocol

from typing_extensions import Self

from kiln.base.errors import KilnError
from kiln.folder.model_folder import ModelFolder
from kiln.spec.report import Report
from kiln.spec.submission import StrPath


class ModelJob(Protocol):
    """A `Job` or a `LocalJob`."""

    def wait(self) -> object: ...
    def report(self) -> Report: ...
    def download(self, directory: StrPath) -> Path: ...


class FolderJob:
    """`jobs` has each model's own, by its path in the folder. `copied` lists the other files that come
    along, and `not_copied` has the reason for each that does not.

    Once there is a compiled folder, this is its path.
    """

    def __init__(
        self, folder: ModelFolder, jobs: Mapping[str, ModelJob], directory: Path | None = None
    ) -> None:
        self.jobs = dict(jobs)
        self.directory = directory
        self.copied, self.not_copied = folder.copies, dict(folder.not_copied)
        self._folder = folder

    def __fspath__(self) -> str:
        if self.directory is None:
            raise KilnError(
                "The compiled folder is still on the server. Download it first.", code="invalid_request"
            )
        return str(self.directory)

    def __repr__(self) -> str:
        return f"FolderJob({list(self.jobs)!r})"

    def wait(self) -> Self:
        """Return once every model has compiled. Otherwise raise the first one's error."""
        for job in self.jobs.values():
            job.wait()
        return self

    def reports(self) -> dict[str, Report]:
        """Waits for the jobs first."""
        return {file: job.report() for file, job in self.jobs.items()}

    def download(self, directory: StrPath) -> Path:
        """Wait, and put the compiled folder in `directory`.

        The other files are copied from the original folder.
        """
        folder = Path(directory).expanduser()
        self._folder.assemble(folder, lambda member, parent: self.jobs[member.file].download(parent))
        self.directory = self.directory or folder.absolute()
        return folder
