"""Runs CUDA artifacts without a GPU: their kernels built for this processor, behind a stand-in driver.

This checks the schedules' logic and the host's use of the driver. It says nothing about real hardware.
"""

import ctypes
import hashlib
import os
import platform
import shutil
import tempfile
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

from kiln.compiler.link import toolchain
from kiln.compiler.search import autotuning
from kiln.compiler.support import cache, nvcc
from kiln.compiler.support.disposable import Failure, attempt
from kiln.target import gpu
from tests.support.emulated_gpu.translation import translate
from tests.support.targets import resolved

HERE = Path(__file__).parent
NAME = "Emulated GPU"  # as the stand-in driver gives it


class AnotherDriver(Exception):
    """This process has loaded NVIDIA's driver, which no stand-in can then replace."""


def _build(*arguments):
    toolchain.zig_cc(resolved("cpu"), ["-shared", "-w", "-fvisibility=default", *arguments])


def build_driver(folder, soname="libcuda.so.1"):
    def write(path):
        _build(*sorted(HERE.glob("*.c")), f"-Wl,-soname,{soname}", "-Wl,-Bsymbolic", "-o", path)

    key = hashlib.sha256(f"{cache.fingerprint(HERE)} {platform.machine()} {soname}".encode()).hexdigest()
    built = cache.cached_file(f"emulator-{key[:20]}.so", write)
    return Path(shutil.copy(built, folder / "libcuda.so.1"))


def build_kernels(folder, source, architecture):
    """The library that stands for this CUDA source's module. The driver must have been built in `folder`."""
    program = Path(tempfile.mkdtemp(dir=folder), "kernels.cpp")
    program.write_text(translate(source, architecture))
    language = ["-std=c++17", "-fno-exceptions", "-fno-rtti", "-fno-strict-aliasing", "-ffp-contract=off"]
    checks = ["-fsanitize=alignment", "-fsanitize-recover=alignment", "-fno-sanitize-trap=alignment"]
    objects, library = program.with_suffix(".o"), program.with_suffix(".so")
    _build("-c", "-O1", "-fvisibility-inlines-hidden", *language, *checks, "-I", HERE, program, "-o", objects)
    _build(objects, folder / "libcuda.so.1", "-Wl,-Bsymbolic", "-o", library)
    return library


def _require_no_other_driver():
    try:
        loaded = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
    except OSError:
        return
    if not hasattr(loaded, "live_allocations"):
        raise AnotherDriver("The emulator cannot run in a process that has loaded NVIDIA's libcuda.so.1.")


@contextmanager
def emulating(folder, architecture=80):
    """Yields a function that reads the driver's counters by name. The stand-in stays loaded for good."""

    def build_for_this_processor(source, target, fatbin):
        library = build_kernels(folder, source.read_text(), target.removeprefix("sm_"))
        fatbin.write_bytes(bytes(library) + b"\0")

    host_objects, shared_entries = toolchain._host_objects, cache.entries_dir

    def shared_host_objects(target):
        """Only the kernels differ from a real build's, and must stay out of the shared cache."""
        with patch.object(cache, "entries_dir", shared_entries):
            return host_objects(target)

    _require_no_other_driver()
    ctypes.CDLL(str(build_driver(folder)))
    driver = ctypes.CDLL("libcuda.so.1", ctypes.RTLD_GLOBAL)  # the first copy loaded, which artifacts get
    os.environ["EMULATED_ARCHITECTURE"] = str(architecture)  # the GPU is probed in another process
    os.environ["LD_LIBRARY_PATH"] = str(folder)
    gpu.host_gpu.cache_clear()
    with (
        patch.object(nvcc, "build_fatbin", build_for_this_processor),
        patch.object(nvcc, "find_nvcc", Path),
        patch.object(autotuning, "GPU_TUNE_SECONDS", 0),  # Its times would mean nothing, and take long.
        patch.object(cache, "entries_dir", lambda: folder / "entries"),
        patch.object(toolchain, "_host_objects", shared_host_objects),
    ):
        yield lambda counter: ctypes.c_int.in_dll(driver, counter).value


def emulated(folder, test, architecture=80, seconds=600):
    """Calls test(counter) in a process of its own, so that the stand-in stays out of this one.

    It is for tests that need the stand-in itself, and works on a host with a GPU too: see conftest.py.
    """

    def run():
        with emulating(folder, architecture) as counter:
            test(counter)

    _require_no_other_driver()
    result = attempt(run, seconds)
    assert not isinstance(result, Failure), result.trace or result.message
