"""This host's NVIDIA GPU, if it has one."""

import ctypes
import json
import os
import subprocess
import sys
from functools import cache
from typing import NamedTuple

_MAJOR, _MINOR = 75, 76  # the driver's attributes for the compute capability
_SECONDS = 60


class Gpu(NamedTuple):
    name: str
    architecture: int  # 90 for sm_90


@cache
def host_gpu() -> Gpu | None:
    """The device that KILN_CUDA_DEVICE chooses, or the first."""
    try:
        ctypes.CDLL("libcuda.so.1")
        # In a process of its own: one that has started CUDA cannot fork children that use it.
        answer = subprocess.run(
            [sys.executable, "-P", __file__], capture_output=True, timeout=_SECONDS, check=True
        )
    except (OSError, subprocess.SubprocessError):
        return None
    return Gpu(*json.loads(answer.stdout))


def _describe() -> None:
    driver, name = ctypes.CDLL("libcuda.so.1"), ctypes.create_string_buffer(256)
    device, major, minor = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
    if (
        driver.cuInit(0)
        or driver.cuDeviceGet(ctypes.byref(device), int(os.environ.get("KILN_CUDA_DEVICE") or 0))
        or driver.cuDeviceGetName(name, len(name), device)
        or driver.cuDeviceGetAttribute(ctypes.byref(major), _MAJOR, device)
        or driver.cuDeviceGetAttribute(ctypes.byref(minor), _MINOR, device)
    ):
        sys.exit(1)
    print(json.dumps([name.value.decode(), 10 * major.value + minor.value]))


if __name__ == "__main__":
    _describe()
