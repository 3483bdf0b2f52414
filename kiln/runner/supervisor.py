"""Starting the compile child, watching it, and leaving none of its processes behind.

The compiler forks and loads TVM, so it never runs in the caller's process, which may have threads.
"""

import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from multiprocessing.connection import wait
from typing import BinaryIO, TypeAlias

from kiln.base.errors import DiskError, KilnError
from kiln.runner.workspace import DISK_FAILED, AnyTask, ComparisonTask, Event, Task, Workspace
from kiln.spec.comparison import Comparison
from kiln.spec.report import Report

Check: TypeAlias = Callable[[], None]  # It raises once the work is no longer wanted, or is past its deadline.

_POLL_SECONDS = 0.05
# A fork server that takes longer than this to report a killed child, or to exit, is killed.
_REPORT_SECONDS = 1


def deadline_check(workspace: Workspace, seconds: float) -> Check:
    deadline = time.monotonic() + seconds

    def check() -> None:
        if time.monotonic() > deadline:
            raise KilnError(
                f"The compile was stopped at its deadline of {seconds:g} s, in the stage "
                f"{workspace.progress.stage}. Raise the option timeout_seconds.",
                code="deadline_exceeded",
            )

    return check


class Supervisor:
    """Runs one compile child at a time, each forked from a server that has already done the imports."""

    def __init__(
        self, environment: Mapping[str, str], preload: Sequence[str] = (), stderr: BinaryIO | None = None
    ) -> None:
        """`preload` names modules that the compiler would otherwise import when it needs them."""
        self._new_server = partial(_ForkServer, environment, preload, stderr)
        self._server = self._new_server()

    def close(self) -> None:
        """A later compile starts a new fork server, with the limits that this process has by then."""
        self._server.close()

    def compile(
        self,
        task: Task,
        workspace: Workspace,
        check: Check,
        on_event: Callable[[Event], None] = lambda event: None,
    ) -> Report:
        """Return when the artifact is in the workspace. Raise KilnError if the compile has failed."""
        self._run(task, workspace, check, on_event)
        return Report.model_validate_json(workspace.report.read_bytes())

    def compare(self, task: ComparisonTask, workspace: Workspace, check: Check) -> Comparison:
        self._run(task, workspace, check, lambda event: None)
        return Comparison.model_validate_json(workspace.comparison.read_bytes())

    def _run(
        self, task: AnyTask, workspace: Workspace, check: Check, on_event: Callable[[Event], None]
    ) -> None:
        def relay_events() -> None:
            for event in workspace.read_events():
                on_event(event)

        def poll() -> None:
            relay_events()
            check()

        workspace.write_task(task)
        self._replace_dead_server()
        try:
            status = self._server.run(workspace, poll)
        finally:
            self._replace_dead_server()
        relay_events()
        if status != 0:
            raise _failure(workspace, status)

    def _replace_dead_server(self) -> None:
        if not self._server.is_alive():
            self._server.close()
            self._server = self._new_server()


class _ForkServer:
    """The parent's end of `kiln.runner.forkserver`."""

    def __init__(
        self, environment: Mapping[str, str], preload: Sequence[str], stderr: BinaryIO | None
    ) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-u", "-m", "kiln.runner.forkserver", *preload],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=stderr,
            env=environment,
            start_new_session=True,
        )
        assert self._process.stdin is not None
        assert self._process.stdout is not None
        self._requests, self._replies = self._process.stdin, self._process.stdout
        self._ready = False

    def is_alive(self) -> bool:
        return self._process.poll() is None

    def close(self) -> None:
        with self._process:
            self._requests.close()  # A child's watchdog then kills its group, and the server reaps it.
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(_REPORT_SECONDS if self._ready else 0)
            self._process.kill()

    def run(self, workspace: Workspace, check: Check) -> int:
        """The exit status of a new child, or of the server if that dies first. `check` raises to stop."""
        try:
            if not self._ready:
                self._await_reply(check)
                self._ready = True
            return self._watch(self._fork(workspace, check), check)
        except (EOFError, BrokenPipeError):
            self.close()
            return self._process.returncode

    def _fork(self, workspace: Workspace, check: Check) -> int:
        self._requests.write(f"{json.dumps(str(workspace.root))}\n".encode())
        try:
            return self._await_reply(check)
        except BaseException:
            self.close()  # The only way to end a child whose id is not known.
            raise

    def _watch(self, child: int, check: Check) -> int:
        status = None
        try:
            status = self._await_reply(check)
            return status
        finally:
            with suppress(ProcessLookupError):
                os.killpg(child, signal.SIGKILL)
            if status is None and self._reply(_REPORT_SECONDS) is None:
                self.close()

    def _await_reply(self, check: Check) -> int:
        while (reply := self._reply(_POLL_SECONDS)) is None:
            check()
        return reply

    def _reply(self, seconds: float) -> int | None:
        if not wait([self._replies.fileno()], seconds):
            return None
        if not (line := self._replies.readline()):
            raise EOFError
        return int(line)


def _failure(workspace: Workspace, status: int) -> KilnError:
    notice = workspace.error
    if status == DISK_FAILED:
        return DiskError(notice.message if notice else "The compiler ran out of disk space.")
    if status > 0 and notice:
        return KilnError(notice.message, code=notice.code)
    ending = f"exited with status {status}" if status > 0 else f"died ({signal.strsignal(-status)})"
    advice = "Its host may have run out of memory." if status == -signal.SIGKILL else "See the log."
    return KilnError(f"The compiler's process {ending}. {advice}", code="compiler_crashed")
