"""The process that compiles one job. It is the only part of the service that opens a model."""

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
from kiln.spec.job import Notice
from kiln.spec.report import ReportWarning
from kiln_worker.workspace import DISK_FAILED, Task, Workspace

logger = logging.getLogger("kiln")


def main(workspace: Workspace) -> int:
    workspace.temporary.mkdir()
    os.environ["TMPDIR"] = tempfile.tempdir = str(workspace.temporary)
    faulthandler.enable()
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", force=True)
    logger.setLevel(logging.INFO)
    task = Task.model_validate_json(workspace.task.read_bytes())
    _limit_memory(task.max_memory_bytes)
    try:
        _compile(task, workspace)
    except Exception as error:  # Whatever it is, the job must end with a message.
        notice = _explain(error, task, workspace)
        logger.error("%s", notice.message, exc_info=not isinstance(error, KilnError))
        if isinstance(error, DiskError) or (isinstance(error, OSError) and error.errno in DISK_ERRORS):
            return DISK_FAILED
        workspace.error.write_bytes(notice.model_dump_json().encode())
        return 1
    return 0


def _compile(task: Task, workspace: Workspace) -> None:
    # Imported here, so that a failed import is reported as the job's error.
    from kiln.compiler.pipeline import compile_model
    from kiln.spec.external_data import place_by_base_name

    warnings = []
    if task.has_external_data and (unused := place_by_base_name(task.model)):
        message = f"The model does not name the data files {quote(unused, 300)}, so they were not used."
        warnings.append(ReportWarning(code="unused_data", message=message))
    workspace.unpacked.mkdir()
    report = compile_model(
        task.model,
        task.request,
        workspace.unpacked,
        samples=task.samples,
        progress=workspace.write_progress,
        warnings=warnings,
    )
    workspace.write_progress("store", 1)
    artifact.pack(workspace.unpacked, workspace.archive)
    workspace.report.write_bytes(report.model_dump_json(indent=2).encode())


def _explain(error: Exception, task: Task, workspace: Workspace) -> Notice:
    def without_paths(text: str) -> str:
        """The caller knows their files by name, not by where this worker put them."""
        return text.replace(f"{workspace.inputs}/", "").replace(f"{workspace.root}/", "")

    if isinstance(error, KilnError):
        return Notice(code=error.code, message=without_paths(error.message))
    if isinstance(error, MemoryError):
        return Notice(
            code="out_of_memory",
            message=f"Compiling needed more than the worker's {task.max_memory_bytes / 2**30:.3g} GiB. "
            "Hint smaller shapes, or use a worker with more memory and a higher KILN_MAX_MEMORY_BYTES.",
        )
    return Notice(
        code=KilnError.code,
        message=f"The compiler failed with {type(error).__name__}: {without_paths(str(error))}. The job's "
        "log has the details.",
    )


def _limit_memory(limit: int) -> None:
    # RLIMIT_AS would also count the address space that thread pools and allocators only reserve.
    _, ceiling = resource.getrlimit(resource.RLIMIT_DATA)
    if ceiling == resource.RLIM_INFINITY or limit < ceiling:
        resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
    with suppress(OSError):  # If the host runs out first, the kernel should take us and spare the worker.
        Path("/proc/self/oom_score_adj").write_text("1000")
