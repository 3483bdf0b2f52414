"""This host's NVIDIA GPU, if it has one."""

import ctypes
import json
import os
import subprocess
import sys
from functools import cache
from typing import NamedTuple

# The driver's numbers for a device's attributes, by their names in cuda.h.
ATTRIBUTES = {
    "CLOCK_RATE": 13,
    "MULTIPROCESSOR_COUNT": 16,
    "MEMORY_CLOCK_RATE": 36,
    "GLOBAL_MEMORY_BUS_WIDTH": 37,
    "COMPUTE_CAPABILITY_MAJOR": 75,
    "COMPUTE_CAPABILITY_MINOR": 76,
}
_SECONDS = 60


class CudaVersion(NamedTuple):
    major: int
    minor: int

    def __str__(self) -> str:
        return f"{self.major}.{self.minor}"

    @classmethod
    def parse(cls, text: str) -> "CudaVersion":
        major, minor = text.split(".")
        return cls(int(major), int(minor))

    def for_machine_code(self) -> "CudaVersion":
        """The oldest driver that loads this toolkit's machine code. Its PTX needs one as new as itself."""
        return CudaVersion(self.major, 0)


class Gpu(NamedTuple):
    name: str
    architecture: int  # 90 for sm_90
    driver: CudaVersion
    peak_flops: float  # of float32 multiply-adds, by its clock
    peak_bytes_per_second: float

    def driver_needed(self, architecture: int, toolkit: CudaVersion) -> CudaVersion:
        """To load what `toolkit` built for an architecture up to this GPU's."""
        runs_machine_code = architecture // 10 == self.architecture // 10
        return toolkit.for_machine_code() if runs_machine_code else toolkit


def device_number() -> int:
    return int(os.environ.get("KILN_CUDA_DEVICE") or 0)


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
    name, version, values = json.loads(answer.stdout)
    architecture = 10 * values["COMPUTE_CAPABILITY_MAJOR"] + values["COMPUTE_CAPABILITY_MINOR"]
    lanes = values["MULTIPROCESSOR_COUNT"] * (64 if architecture <= 80 else 128)
    # Clocks are in kHz. A multiply-add is two operations, and memory moves data twice in a cycle.
    return Gpu(
        name,
        architecture,
        CudaVersion(version // 1000, version % 1000 // 10),
        peak_flops=2e3 * values["CLOCK_RATE"] * lanes,
        peak_bytes_per_second=2e3 * values["MEMORY_CLOCK_RATE"] * values["GLOBAL_MEMORY_BUS_WIDTH"] / 8,
    )


def _describe() -> None:
    driver, name = ctypes.CDLL("libcuda.so.1"), ctypes.create_string_buffer(256)
    device, version = ctypes.c_int(), ctypes.c_int()
    values = {key: ctypes.c_int() for key in ATTRIBUTES}
    if (
        driver.cuInit(0)
        or driver.cuDriverGetVersion(ctypes.byref(version))
        or driver.cuDeviceGet(ctypes.byref(device), device_number())
        or driver.cuDeviceGetName(name, len(name), device)
        or any(driver.cuDeviceGetAttribute(ctypes.byref(values[k]), n, device) for k, n in ATTRIBUTES.items())
    ):
        sys.exit(1)
    print(json.dumps([name.value.decode(), version.value, {key: each.value for key, each in values.items()}]))


if __name__ == "__main__":
    _describe()
