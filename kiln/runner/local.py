"""Compile on this host, with the arguments and the results of a compile on a server."""

import logging
import os
import shutil
import tempfile
import weakref
from collections.abc import Iterable
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from kiln import artifact
from kiln.base.errors import KilnError
from kiln.folder import FolderJob, Member, ModelFolder, read_source
from kiln.runner.supervisor import Supervisor, deadline_check
from kiln.runner.workspace import Event, LogEntry, ProgressEvent, Task, Workspace
from kiln.spec.external_data import without_links
from kiln.spec.job import State
from kiln.spec.options import Options
from kiln.spec.origin import UNKNOWN, Origin
from kiln.spec.report import Report
from kiln.spec.submission import Progress, Shapes, StrPath, Submission, Target, TextOrMapping, no_progress

_LOG_TAIL_CHARACTERS = 4000


class LocalJob:
    """A compile that has succeeded. It is also a path, so `kiln.load` takes it."""

    state = State.SUCCEEDED

    def __init__(self, directory: Path, report: Report, origin: Origin = UNKNOWN) -> None:
        self.directory = directory
        self.summary, self.warnings = report.summary, report.warnings
        self._report, self._origin = report, origin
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
        with artifact.taking_turn(folder) as output:
            scratch = output.scratch()
            artifact.require_whole(self._artifact / artifact.MODEL_FILE)
            for name in artifact.all_files(self._artifact):
                (scratch / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(self.directory / name, scratch / name)
            artifact.verify_checksums(scratch, own)
            artifact.install_from(output, scratch, own, self._origin)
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
    name, origin = submission.request.options.name or artifact.DEFAULT_NAME, submission.origin
    with artifact.taking_turn(directory, progress) as output:
        artifact.require_room(output, name, origin)
        workspace = Workspace(output.scratch())
        with without_links(submission.model, submission.data, workspace.root) as model:
            report = _compile_in_child(replace(submission, model=model), workspace, progress)
        artifact.install_from(output, workspace.unpacked, name, origin)
    return LocalJob(directory.absolute(), report, origin)


def _compile_in_child(submission: Submission, workspace: Workspace, progress: Progress) -> Report:
    def relay(event: Event) -> None:
        if isinstance(event, ProgressEvent):
            progress(event.stage, event.share)
        elif isinstance(event, LogEntry):
            logging.getLogger(event.logger).log(event.level, "%s", event.text)

    check = deadline_check(workspace, submission.request.options.timeout_seconds)
    try:
        with workspace.log.open("ab") as log, closing(Supervisor(os.environ, stderr=log)) as supervisor:
            return supervisor.compile(Task(submission), workspace, check, relay)
    except KilnError as error:
        if error.code not in (KilnError.code, "compiler_crashed"):
            raise
        # The log is about to be removed, and only it says what happened.
        tail = workspace.log.read_text(errors="replace")[-_LOG_TAIL_CHARACTERS:]
        raise KilnError(f"{error.message}\n{tail}".strip(), code=error.code) from None


def compile_folder_into(folder: ModelFolder, directory: Path, progress: Progress) -> FolderJob:
    jobs: dict[str, LocalJob] = {}

    def place(member: Member, scratch: Path) -> None:
        report = compile_into(member.submission, scratch, folder.progress_of(member, progress)).report()
        jobs[member.file] = LocalJob(
            (directory / member.file).absolute().parent, report, member.submission.origin
        )

    folder.assemble(directory, place, progress)
    return FolderJob(folder, jobs, directory.absolute())
