"""Whether a race notices that the host is busy, and only then."""

import os
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
import onnx
import pytest

from kiln.compiler.check import Case
from kiln.compiler.check.original.runner import Runner
from kiln.compiler.measure.contention import Usage, was_busy
from kiln.compiler.measure.stopwatch import Stopwatch
from kiln.compiler.support.disposable import attempt
from tests.support import model

CASE = Case("usual", {}, {})
START = Usage(clock=0, own=0, waited={"1": 0}, cores=2, idle=0, stolen=0)


@pytest.mark.parametrize(
    ("clock", "own", "waited", "idle", "stolen", "is_busy"),
    [
        pytest.param(1, 2, 0, 0, 0, False, id="alone"),
        pytest.param(1, 2, 6, 0, 0, False, id="more threads than cores"),
        pytest.param(1, 1, 0, 0, 0, False, id="another process on a spare core"),
        pytest.param(0.012, 0.004, 0.02, 0, 0.01, False, id="a short race and rounded ticks"),
        pytest.param(1, 1.9, 0.1, 0, 0, False, id="a small share"),
        pytest.param(1, 1.3, 0.7, 0, 0, True, id="another process on the same cores"),
        pytest.param(1, 1.5, 0, 0, 0.5, True, id="the hypervisor"),
    ],
)
def test_what_counts_as_busy(clock, own, waited, idle, stolen, is_busy):
    end = Usage(
        clock=clock, own=own, waited={"1": waited / 2, "2": waited / 2}, cores=2, idle=idle, stolen=stolen
    )
    assert was_busy(START, end, clock) == is_busy


@contextmanager
def busy_processes():
    with ExitStack() as stack:
        for core in [*os.sched_getaffinity(0)] * 2:
            command = [sys.executable, "-S", "-c", "print(flush=True)\nwhile True: pass"]
            process = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE))
            stack.callback(process.kill)
            os.sched_setaffinity(process.pid, {core})
            process.stdout.readline()
        yield


def test_a_race_beside_busy_processes_says_so():
    def work():
        until = time.process_time() + 0.02
        while time.process_time() < until:
            pass

    with busy_processes():
        assert Stopwatch().race(work, work, CASE, 0.5).busy_host


def seconds_used_by_others():
    """From other columns than those under test."""
    user, nice, system, _, _, irq, soft_irq, steal = map(int, Path("/proc/stat").read_text().split()[1:9])
    return (user + nice + system + irq + soft_irq + steal) / os.sysconf("SC_CLK_TCK") - time.process_time()


@pytest.mark.slow
@pytest.mark.parametrize(("size", "threads_per_core"), [(16, 1), (512, 1), (512, 4)])
def test_onnx_runtimes_own_threads_do_not_make_a_quiet_host_busy(tmp_path, size, threads_per_core):
    path, square = tmp_path / "m.onnx", f"float[{size}, {size}]"
    onnx.save(model(f"g ({square} x) => ({square} y) {{ y = MatMul (x, x) }}"), path)

    def verdicts_while_quiet():
        runners = [Runner(path, threads_per_core * len(os.sched_getaffinity(0))) for _ in range(2)]
        runs = [runner.bound({"x": np.ones((size, size), np.float32)}) for runner in runners]
        verdicts = []
        for _ in range(6):
            before = seconds_used_by_others()
            timing = Stopwatch().race(*runs, CASE, 0.3, decides=False)
            if seconds_used_by_others() - before < 0.01:
                verdicts.append(timing.busy_host)
        return verdicts

    if not (verdicts := attempt(verdicts_while_quiet, 120)):
        pytest.skip("this host was never quiet")
    assert not any(verdicts)
