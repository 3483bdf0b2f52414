"""Runs CUDA artifacts without a GPU: their kernels built for this processor, behind a stand-in driver.

This checks the schedules' logic and the host's use of the driver. It says nothing about real hardware.
"""

import ctypes
import os
import re
import tempfile
from pathlib import Path
from unittest.mock import patch

from kiln import gpu
from kiln.compiler import cache, nvcc
from kiln.compiler.disposable import Failure, attempt
from kiln.compiler.link import toolchain
from kiln.targets import resolve_target

HERE = Path(__file__).parent


def _build(*arguments):
    toolchain.zig_cc(resolve_target("cpu"), ["-shared", "-w", "-fvisibility=default", *arguments])


def emulated(folder, test, architecture=80):
    """Calls test(driver) in a process of its own, so that the stand-in stays out of this one."""

    def build_for_this_processor(source, architecture, fatbin):
        text = source.read_text()
        kernels = "".join(text.partition('extern "C"')[1:])
        exports = "".join(f"EXPORT({name})\n" for name in set(re.findall(r"kernel_\w+", kernels)))
        program = Path(tempfile.mkdtemp(dir=folder), "kernels.cu.c")
        program.write_text(f'#include "{HERE / "device.h"}"\n{kernels}\n{exports}')
        library = program.with_suffix(".so")
        _build(
            folder / "libcuda.so.1",
            "-x",
            "c++",
            "-std=c++17",
            "-O1",
            "-fno-exceptions",
            "-ffp-contract=off",
            program,
            "-o",
            library,
        )
        fatbin.write_bytes(bytes(library) + b"\0")

    def run():
        _build(*sorted(HERE.glob("*.c")), "-Wl,-soname,libcuda.so.1", "-o", folder / "libcuda.so.1")
        driver = ctypes.CDLL(str(folder / "libcuda.so.1"), ctypes.RTLD_GLOBAL)
        ctypes.c_int.in_dll(driver, "architecture").value = architecture
        os.environ["LD_LIBRARY_PATH"] = str(folder)
        gpu.host_gpu.cache_clear()
        with (
            patch.object(nvcc, "build_fatbin", build_for_this_processor),
            patch.object(nvcc, "find_nvcc", Path),
            patch.object(cache, "entries_dir", lambda: folder / "entries"),
        ):
            test(lambda counter: ctypes.c_int.in_dll(driver, counter).value)

    result = attempt(run, 600)
    assert not isinstance(result, Failure), result.message
