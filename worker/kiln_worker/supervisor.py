"""Starting the compile child, watching it, and leaving none of its processes behind."""

import json
import os
import select
import signal
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress

from kiln.base.errors import DiskError, KilnError
from kiln.spec.job import Notice
from kiln_worker.workspace import DISK_FAILED, Workspace

_POLL_SECONDS = 0.05
# A fork server that takes longer than this to report a killed child is replaced.
_REPORT_SECONDS = 1

# The child opens untrusted models, so it is given only these, and no URL, key or token.
_PASSED_NAMES = {
    "HOME",
    "KILN_CACHE_DIR",
    "KILN_CUDA_DEVICE",
    "LANG",
    "LD_LIBRARY_PATH",
    "PATH",
    "TZ",
    "XDG_CACHE_HOME",
}
_PASSED_PREFIXES = ("CUDA_", "LC_", "NVCC_", "OMP_", "OPENBLAS_", "PYTHON", "TVM_")
# Importing ORT would start a thread that uploads telemetry, in a process that must fork safely.
_OWN_VARIABLES = {"ORT_DISABLE_TELEMETRY": "1", "PYTHONUTF8": "1"}


def compile_environment() -> dict[str, str]:
    names = (name for name in os.environ if name in _PASSED_NAMES or name.startswith(_PASSED_PREFIXES))
    return {name: os.environ[name] for name in names} | _OWN_VARIABLES


class StoppedError(Exception):
    """The child was killed because its result is no longer wanted."""


class Supervisor:
    """Runs one compile child at a time, each forked from a server that has already done the imports."""

    def __init__(self) -> None:
        self._server = _ForkServer()

    def close(self) -> None:
        self._server.close()

    def restart(self) -> None:
        """A fork server keeps the limits that the worker had when it started."""
        self._server.close()

    def run_child(self, workspace: Workspace, check: Callable[[], None]) -> None:
        """Return when the artifact is in the workspace. Raise KilnError if the job has failed.

        `check` raises to stop it.
        """
        self._replace_dead_server()
        try:
            status = self._server.run(workspace, check)
        finally:
            self._replace_dead_server()
        if status != 0:
            raise _failure(workspace, status)

    def _replace_dead_server(self) -> None:
        if not self._server.is_alive():
            self._server.close()
            self._server = _ForkServer()


class _ForkServer:
    """The worker's end of `kiln_worker.forkserver`."""

    def __init__(self) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-u", "-m", "kiln_worker.forkserver"],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=compile_environment(),
            start_new_session=True,
        )
        assert self._process.stdin is not None
        assert self._process.stdout is not None
        self._requests, self._replies = self._process.stdin, self._process.stdout
        self._ready = False

    def is_alive(self) -> bool:
        return self._process.poll() is None

    def close(self) -> None:
        with self._process:  # Closing its standard input makes a child's watchdog kill that child's group.
            self._process.kill()

    def run(self, workspace: Workspace, check: Callable[[], None]) -> int:
        """The exit status of a new child, or of the server if that dies first. `check` raises to stop."""
        try:
            if not self._ready:
                self._await_reply(check)
                self._ready = True
            return self._watch(self._fork(workspace, check), check)
        except (EOFError, BrokenPipeError):
            self.close()
            return self._process.returncode

    def _fork(self, workspace: Workspace, check: Callable[[], None]) -> int:
        self._requests.write(f"{json.dumps(str(workspace.root))}\n".encode())
        try:
            return self._await_reply(check)
        except BaseException:
            self.close()  # The only way to end a child whose id is not known.
            raise

    def _watch(self, child: int, check: Callable[[], None]) -> int:
        status = None
        try:
            status = self._await_reply(check)
            return status
        finally:
            with suppress(ProcessLookupError):
                os.killpg(child, signal.SIGKILL)
            if status is None and self._reply(_REPORT_SECONDS) is None:
                self.close()

    def _await_reply(self, check: Callable[[], None]) -> int:
        while (reply := self._reply(_POLL_SECONDS)) is None:
            check()
        return reply

    def _reply(self, seconds: float) -> int | None:
        if not select.select([self._replies], [], [], seconds)[0]:
            return None
        if not (line := self._replies.readline()):
            raise EOFError
        return int(line)


def _failure(workspace: Workspace, status: int) -> KilnError:
    if status == DISK_FAILED:
        return DiskError("the compiler ran out of disk space")
    if status > 0 and workspace.error.exists():
        notice = Notice.model_validate_json(workspace.error.read_bytes())
        return KilnError(notice.message, code=notice.code)
    ending = f"exited with status {status}" if status > 0 else f"died ({signal.strsignal(-status)})"
    advice = "The worker may have run out of memory." if status == -signal.SIGKILL else "See the job's log."
    return KilnError(f"The compiler's process {ending}. {advice}", code="compiler_crashed")
