"""Compile on this host, with the arguments and the results of a compile on a server."""

import shutil
import tempfile
import weakref
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Self

from kiln import artifact
from kiln.folder import FolderJob, Member, ModelFolder, read_source
from kiln.local.process import compile_apart
from kiln.spec.job import State
from kiln.spec.options import Options
from kiln.spec.report import Report
from kiln.spec.submission import Progress, Shapes, StrPath, Submission, Target, TextOrMapping, no_progress


class LocalJob:
    """A compile that has succeeded. It is also a path, so `kiln.load` takes it."""

    state = State.SUCCEEDED

    def __init__(self, directory: Path, report: Report) -> None:
        self.directory = directory
        self.summary, self.warnings = report.summary, report.warnings
        self._report = report
        self._artifact = artifact.Artifact(directory, report.name or artifact.DEFAULT_NAME)

    def __fspath__(self) -> str:
        return str(self._artifact / artifact.MODEL_FILE if self._report.name else self.directory)

    def __repr__(self) -> str:
        return f"LocalJob({str(self.directory)!r}, {self.summary!r})"

    def wait(self) -> Self:
        """Returns at once. With it, one script serves for a server and for this host."""
        return self

    def report(self) -> Report:
        return self._report

    def download(self, directory: StrPath) -> Path:
        """Copy the artifact into `directory`, in place of an earlier one."""
        folder, own = Path(directory).expanduser(), self._artifact.name
        artifact.require_room(folder, own)
        with artifact.staging(folder) as scratch:
            for name in artifact.installed_files(self.directory, own):
                (scratch / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(self.directory / name, scratch / name)
            artifact.verify_checksums(scratch, own)
            artifact.install(scratch, folder, own)
        return folder


def compile(
    model: StrPath,
    shapes: Shapes = None,
    *,
    target: Target = None,
    samples: StrPath | Iterable[StrPath] = (),
    options: TextOrMapping = None,
    output: StrPath | None = None,
    variant: str | None = None,
    only: str | Iterable[str] = (),
    progress: Progress = no_progress,
    **more_options: object,
) -> LocalJob | Any:  # Or a FolderJob, which callers with one file should not have to rule out.
    """Compile the ONNX file `model`, and return when that has succeeded. Any option may be a keyword.

    The artifact goes into `output`, or else into a temporary folder that lasts as long as the result.
    Given a folder or hf://owner/name, this compiles its models; `variant` and `only` choose among them.
    """
    work = read_source(
        model, shapes, target, samples, Options.parse(options, more_options), variant, only, output
    )

    def run(directory: Path) -> LocalJob | FolderJob:
        if isinstance(work, ModelFolder):
            return compile_folder_into(work, directory, progress)
        return compile_into(work, directory, progress)

    if output is not None:
        return run(Path(output).expanduser())
    temporary = tempfile.TemporaryDirectory(prefix="kiln-")
    try:
        job = run(Path(temporary.name))
    except BaseException:
        temporary.cleanup()
        raise
    weakref.finalize(job, temporary.cleanup)
    return job


def compile_into(submission: Submission, directory: Path, progress: Progress) -> LocalJob:
    """The artifact is built aside, so that a failure leaves an earlier one as it was."""
    name = submission.request.options.name or artifact.DEFAULT_NAME
    artifact.require_room(directory, name)
    with artifact.staging(directory) as scratch:
        report = compile_apart(submission, scratch / "artifact", scratch, progress)
        artifact.install(scratch / "artifact", directory, name)
    return LocalJob(directory.absolute(), report)


def compile_folder_into(folder: ModelFolder, directory: Path, progress: Progress) -> FolderJob:
    jobs: dict[str, LocalJob] = {}

    def place(member: Member, parent: Path) -> None:
        with member.readable(parent) as submission:
            report = compile_into(submission, parent, folder.progress_of(member, progress)).report()
        jobs[member.file] = LocalJob((directory / member.file).absolute().parent, report)

    folder.assemble(directory, place)
    return FolderJob(folder, jobs, directory.absolute())
