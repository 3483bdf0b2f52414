"""Run the compiler in a process of its own: it forks and loads TVM, and the caller may have threads."""

import logging
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from pathlib import Path

from kiln.base.errors import KilnError
from kiln.spec.report import Report
from kiln.spec.submission import Progress, Submission

_LAST_WORDS = 2000  # characters of what a crashed compiler printed


def compile_apart(submission: Submission, out_dir: Path, scratch: Path, progress: Progress) -> Report:
    """However this ends, no process is left, and every temporary file lies in `scratch`."""
    ours, theirs = Pipe()
    printed = scratch / "printed"
    with theirs, printed.open("wb") as output:
        child = subprocess.Popen(
            [sys.executable, "-P", "-m", "kiln.local.child", str(theirs.fileno())],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            pass_fds=[theirs.fileno()],
            env=os.environ | {"TMPDIR": str(scratch.absolute())},
            process_group=0,  # so that the linker and the forks can be stopped with it
        )
    try:
        with ours, suppress(EOFError, ConnectionError):
            ours.send((submission, out_dir))
            return _follow(ours, submission.request.options.timeout_seconds, progress)
    finally:
        os.killpg(child.pid, signal.SIGKILL)
        child.wait()
    cause = signal.strsignal(-child.returncode) if child.returncode < 0 else f"exit status {child.returncode}"
    last_words = printed.read_text(errors="replace")[-_LAST_WORDS:]
    message = f"The compiler's process died ({cause}). It may have run out of memory.\n{last_words}"
    raise KilnError(message.strip(), code="compiler_crashed")


def _follow(child: Connection, seconds: float, progress: Progress) -> Report:
    deadline = time.monotonic() + seconds
    while (left := deadline - time.monotonic()) > 0 and child.poll(left):
        match child.recv():
            case Report() as report:
                return report
            case KilnError() as error:
                raise error
            case logging.LogRecord() as record:
                logging.getLogger(record.name).log(record.levelno, "%s", record.getMessage())
            case stage, share:
                progress(stage, share)
    raise KilnError(
        f"The compile took longer than {seconds:g} s. Raise the option timeout_seconds.",
        code="deadline_exceeded",
    )
