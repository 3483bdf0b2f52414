"""Compile on this host, with the arguments and the results of a compile on a server."""

import shutil
import tempfile
import weakref
from collections.abc import Iterable
from pathlib import Path
from typing import Self

from kiln import artifact
from kiln.job import State
from kiln.local.process import compile_apart
from kiln.options import Options
from kiln.report import Report
from kiln.submission import Progress, StrPath, Submission, TextOrMapping, no_progress


class LocalJob:
    """A compile that has succeeded. It is also a path, so `kiln.load` takes it."""

    state = State.SUCCEEDED

    def __init__(self, directory: Path, report: Report) -> None:
        self.directory = directory
        self.summary, self.warnings = report.summary, report.warnings
        self._report = report

    def __fspath__(self) -> str:
        return str(self.directory)

    def __repr__(self) -> str:
        return f"LocalJob({str(self.directory)!r}, {self.summary!r})"

    def wait(self) -> Self:
        """Returns at once. With it, one script serves for a server and for this host."""
        return self

    def report(self) -> Report:
        return self._report

    def download(self, directory: StrPath) -> Path:
        """Copy the artifact into `directory`, in place of an earlier one."""
        folder, names = Path(directory).expanduser(), artifact.installed_files(self.directory)
        with artifact.staging(folder) as scratch:
            for name in names:
                (scratch / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(self.directory / name, scratch / name)
            artifact.verify_checksums(scratch)
            artifact.install(scratch, folder)
        return folder


def compile(
    model: StrPath,
    shapes: TextOrMapping = None,
    *,
    target: str | None = None,
    samples: StrPath | Iterable[StrPath] = (),
    options: TextOrMapping = None,
    output: StrPath | None = None,
    progress: Progress = no_progress,
    **more_options: object,
) -> LocalJob:
    """Compile the ONNX file `model`, and return when that has succeeded. Any option may be a keyword.

    The artifact goes into `output`, or else into a temporary folder that lasts as long as the result.
    """
    submission = Submission.parse(model, shapes, target, samples, Options.parse(options, more_options))
    if output is not None:
        return compile_into(submission, Path(output).expanduser(), progress)
    temporary = tempfile.TemporaryDirectory(prefix="kiln-")
    try:
        job = compile_into(submission, Path(temporary.name), progress)
    except BaseException:
        temporary.cleanup()
        raise
    weakref.finalize(job, temporary.cleanup)
    return job


def compile_into(submission: Submission, directory: Path, progress: Progress) -> LocalJob:
    """The artifact is built aside, so that a failure leaves an earlier one as it was."""
    with artifact.staging(directory) as scratch:
        report = compile_apart(submission, scratch / "artifact", scratch, progress)
        artifact.install(scratch / "artifact", directory)
    return LocalJob(directory.absolute(), report)
