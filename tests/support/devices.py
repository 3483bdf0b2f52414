"""Chooses where CUDA code runs: on this host's GPU, or else on the emulator."""

import os
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

from kiln.compiler.support.disposable import Failure, attempt
from kiln.target import CPU, Target
from kiln.target.gpu import host_gpu
from tests.support import emulated_gpu


def real_gpu():
    gpu = host_gpu()
    return gpu if gpu and gpu.name != emulated_gpu.NAME else None


def describe_device():
    gpu = real_gpu()
    where = f"{gpu.name} (sm_{gpu.architecture})" if gpu else "the emulator, as this host has no GPU"
    return f"CUDA code runs on {where}."


def run_on_device(folder, test, architecture=None, seconds=600):
    """Calls test(counter) in a process of its own. A real GPU has no counters, so there it is test(None).

    The emulator takes `architecture`, and stands in for a GPU that is older. Once the test has opened a
    session it cannot check another compile, because a check forks, and CUDA does not survive that.
    """

    def within_bounds(counter):
        test(counter)
        assert counter("overruns") == 0

    gpu = real_gpu()
    if gpu and gpu.architecture >= (architecture or 0):
        result = attempt(lambda: test(None), seconds)
        assert not isinstance(result, Failure), result.trace or result.message
    else:
        emulated_gpu.emulated(folder, within_bounds, architecture or 80, seconds)


def add_target_option(parser):
    parser.add_argument(
        "--target", choices=["cpu", "cuda"], default="cpu", help="cuda is the GPU, or else the emulator"
    )


@contextmanager
def device_for(target):
    """For a command: lets this process and its forks run `target`, and says on what."""
    if Target.named(target).device != CPU:
        print(describe_device(), flush=True)
    if Target.named(target).device == CPU or real_gpu():
        yield
        return
    with tempfile.TemporaryDirectory(prefix="kiln-emulator-") as folder, emulated_gpu.emulating(Path(folder)):
        yield


def rerun_behind_the_stand_in(item):
    """Runs one test in a fresh pytest, which finds the stand-in driver before NVIDIA's."""
    with tempfile.TemporaryDirectory(prefix="kiln-emulator-") as folder:
        emulated_gpu.build_driver(Path(folder))
        path = os.pathsep.join(filter(None, [folder, os.environ.get("LD_LIBRARY_PATH")]))
        done = subprocess.run(
            [sys.executable, "-m", "pytest", "-q", "-m", "", f"--basetemp={folder}/tests", item.nodeid],
            cwd=item.config.rootpath,
            env=os.environ | {"LD_LIBRARY_PATH": path, "EMULATED_RERUN": "1"},
            capture_output=True,
            text=True,
            check=False,
        )
    assert done.returncode == 0, done.stdout + done.stderr
