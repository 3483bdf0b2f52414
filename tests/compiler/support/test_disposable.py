import errno
import os
import select
import signal
import time

import pytest

from kiln.base.errors import CompileError
from kiln.compiler.support.disposable import attempt, attempt_each, share_out


def test_work_goes_on_after_an_error_a_crash_and_a_hang():
    jobs = [lambda: 1, lambda: 1 // 0, os.abort, lambda: time.sleep(60), lambda: 5]
    first, error, crash, hang, last = attempt_each(lambda job: job(), jobs, 2)
    assert (first, last) == (1, 5)
    assert (error.kind, crash.kind, hang.kind) == ("error", "crash", "timeout")
    assert "ZeroDivisionError" in error.message and "Abort" in crash.message


def test_a_full_disk_fails_the_job():
    def write():
        raise OSError(errno.ENOSPC, "No space left on device")

    with pytest.raises(CompileError, match="No space left"):
        attempt(write, 10)


def test_a_child_dies_with_its_parent():
    reader, writer = os.pipe()

    def orphan():
        os.kill(os.getppid(), signal.SIGKILL)
        time.sleep(30)

    assert attempt(lambda: attempt(orphan, 30), 5).kind == "crash"
    os.close(writer)
    assert select.select([reader], [], [], 5)[0] and os.read(reader, 1) == b""  # Nobody holds the pipe.
    os.close(reader)


def test_shared_work_goes_on_past_an_error_and_a_crash(tmp_path):
    def work(number):
        if number == 1:
            raise ValueError
        if number == 2:
            os.abort()
        (tmp_path / str(number)).touch(exist_ok=False)

    share_out(work, range(8), processes=2)
    assert sorted(path.name for path in tmp_path.iterdir()) == list("034567")


def test_an_error_can_end_the_process():
    def work(fails):
        return 1 // 0 if fails else os.getpid()

    first, second, _, third = attempt_each(work, [False, False, True, False], 10, restarts=True)
    assert first == second != third
