"""Starting the compile child, watching it, and leaving none of its processes behind."""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable

from kiln.errors import KilnError
from kiln.job import Notice
from kiln_worker.workspace import Workspace

_POLL_SECONDS = 0.05

# The child opens untrusted models, so it is given only these, and no URL, key or token.
_PASSED_NAMES = {"HOME", "KILN_CACHE_DIR", "LANG", "LD_LIBRARY_PATH", "PATH", "TZ", "XDG_CACHE_HOME"}
_PASSED_PREFIXES = ("CUDA_", "LC_", "OMP_", "OPENBLAS_", "PYTHON", "TVM_")


class StoppedError(Exception):
    """The child was killed because its result is no longer wanted."""


def run_child(workspace: Workspace, timeout_seconds: float, should_stop: Callable[[], bool]) -> None:
    """Return when the artifact is in the workspace. Raise KilnError if the job has failed."""
    deadline = time.monotonic() + timeout_seconds
    with _start(workspace) as child:
        try:
            # WNOWAIT leaves the child unreaped, so its group's id cannot be reused before the kill below.
            while os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is None:
                if should_stop():
                    raise StoppedError
                if time.monotonic() > deadline:
                    raise KilnError(
                        f"The job was stopped at its deadline of {timeout_seconds:g} s. "
                        "Raise the option timeout_seconds.",
                        code="deadline_exceeded",
                    )
                time.sleep(_POLL_SECONDS)
        finally:
            os.killpg(child.pid, signal.SIGKILL)
    if child.returncode != 0:
        raise _failure(workspace, child.returncode)


def _start(workspace: Workspace) -> subprocess.Popen[bytes]:
    environment = {
        name: value
        for name, value in os.environ.items()
        if name in _PASSED_NAMES or name.startswith(_PASSED_PREFIXES)
    }
    workspace.temporary.mkdir()
    with workspace.log.open("ab") as log:
        return subprocess.Popen(
            [sys.executable, "-P", "-u", "-m", "kiln_worker.child", workspace.root],
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            env=environment | {"TMPDIR": str(workspace.temporary), "PYTHONUTF8": "1"},
            start_new_session=True,
        )


def _failure(workspace: Workspace, status: int) -> KilnError:
    if status > 0 and workspace.error.exists():
        notice = Notice.model_validate_json(workspace.error.read_bytes())
        return KilnError(notice.message, code=notice.code)
    ending = f"exited with status {status}" if status > 0 else f"died ({signal.strsignal(-status)})"
    advice = "The worker may have run out of memory." if status == -signal.SIGKILL else "See the job's log."
    return KilnError(f"The compiler's process {ending}. {advice}", code="compiler_crashed")
