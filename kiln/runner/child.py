"""The process that compiles one model, or compares two artifacts. No other part of the service opens one."""

import faulthandler
import logging
import os
import resource
import tempfile
from contextlib import suppress
from pathlib import Path

from kiln import artifact
from kiln.base.disk import DISK_ERRORS
from kiln.base.errors import DiskError, KilnError, quote
from kiln.runner.workspace import DISK_FAILED, AnyTask, ComparisonTask, LogEntry, Task, Workspace
from kiln.spec.external_data import place_by_base_name
from kiln.spec.job import Notice
from kiln.spec.report import ReportWarning


def main(workspace: Workspace) -> int:
    os.environ["TMPDIR"] = tempfile.tempdir = str(workspace.temporary)
    faulthandler.enable()
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", force=True)
    logging.getLogger("kiln").setLevel(logging.INFO)
    logging.getLogger("kiln").addHandler(_ToParent(workspace))
    task = workspace.read_task()
    _limit_memory(task.max_memory_bytes)
    try:
        workspace.temporary.mkdir()
        if isinstance(task, ComparisonTask):
            _compare(task, workspace)
        else:
            _compile(task, workspace)
    except Exception as error:  # Whatever it is, the compile must end with a message.
        failure = _explain(error, task)
        # A server's caller knows their files by name, not by where the worker put them.
        message = failure.message.replace(f"{workspace.inputs}/", "").replace(f"{workspace.root}/", "")
        # On the root logger, so that the parent hears of it once.
        logging.error("%s", message, exc_info=failure is not error)
        with suppress(OSError):
            workspace.write_event(Notice(code=failure.code, message=_encodable(message)))
        return DISK_FAILED if isinstance(failure, DiskError) else 1
    return 0


class _ToParent(logging.Handler):
    def __init__(self, workspace: Workspace) -> None:
        super().__init__()
        self._workspace = workspace

    def emit(self, record: logging.LogRecord) -> None:
        entry = LogEntry(logger=record.name, level=record.levelno, text=_encodable(self.format(record)))
        with suppress(OSError):
            self._workspace.write_event(entry)


def _encodable(text: str) -> str:
    """A path that is not UTF-8 holds surrogates."""
    return text.encode(errors="backslashreplace").decode()


def _compile(task: Task, workspace: Workspace) -> None:
    # Imported here, so that a failed import is reported as the compile's error.
    from kiln.compiler.pipeline import compile_model

    submission, warnings = task.submission, []
    if task.place_data and (unused := place_by_base_name(submission.model)):
        message = f"The model does not name the data files {quote(unused, 300)}, so they were not used."
        warnings.append(ReportWarning(code="unused_data", message=message))
    report = compile_model(
        submission.model,
        submission.request,
        workspace.unpacked,
        samples=submission.samples,
        progress=workspace.write_progress,
        warnings=warnings,
    )
    if task.pack:
        workspace.write_progress("store", 1)
        artifact.pack(workspace.unpacked, workspace.archive)
    workspace.report.write_bytes(report.model_dump_json(indent=2).encode())


def _compare(task: ComparisonTask, workspace: Workspace) -> None:
    from kiln.compiler.commands.compare import compare_artifacts

    folders = {archive: workspace.unpacked / archive.stem for archive in task.archives}
    a, b = (artifact.Artifact(to, artifact.unpack(archive, to).name) for archive, to in folders.items())
    comparison = compare_artifacts(a, b, samples=task.samples, skips_unfit_samples=True)
    workspace.comparison.write_bytes(comparison.model_dump_json().encode())


def _explain(error: Exception, task: AnyTask) -> KilnError:
    if isinstance(error, KilnError):
        return error
    if isinstance(error, OSError):
        kind = DiskError if error.errno in DISK_ERRORS else KilnError
        return kind(f"The compiler cannot use a file: {error}", code=DiskError.code)
    if isinstance(error, MemoryError) and task.max_memory_bytes:
        return KilnError(
            f"Compiling needed more than the worker's {task.max_memory_bytes / 2**30:.3g} GiB. "
            "Hint smaller shapes, or use a worker with more memory and a higher KILN_MAX_MEMORY_BYTES.",
            code="out_of_memory",
        )
    if isinstance(error, MemoryError):
        return KilnError("The compiler ran out of memory. Hint smaller shapes.", code="out_of_memory")
    return KilnError(
        f"The compiler failed with {type(error).__name__}: {error}. That is a bug in Kiln; see the log."
    )


def _limit_memory(limit: int | None) -> None:
    # RLIMIT_AS would also count the address space that thread pools and allocators only reserve.
    _, ceiling = resource.getrlimit(resource.RLIMIT_DATA)
    if limit and (ceiling == resource.RLIM_INFINITY or limit < ceiling):
        resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
    with suppress(OSError):  # If the host runs out first, the kernel should take us and spare the parent.
        Path("/proc/self/oom_score_adj").write_text("1000")
