"""Runs hand-written kernels on the emulator with no host, for tests of the emulator itself."""

import ctypes
import math

import ml_dtypes
import numpy as np

from tests.support.emulated_gpu import build_driver, build_kernels

DTYPES = {"f16": np.float16, "bf16": ml_dtypes.bfloat16, "tf32": np.float32, "s8": np.int8, "u8": np.uint8}


def places(layout, threads=32):
    """Of a (shape, stride) of CuTe, as [thread, element]. The first coordinate varies fastest."""
    shape, stride = layout
    return (
        np.dot(stride, np.unravel_index(np.arange(math.prod(shape)), shape, order="F")).reshape(-1, threads).T
    )


class Fault(Exception):
    pass


class Device:
    def __init__(self, folder, source, architecture, buffer_bytes=1 << 14):
        self.folder, self.buffer_bytes = folder, buffer_bytes
        # Under another name, so that this process does not come to have a CUDA driver.
        self.driver = ctypes.CDLL(str(build_driver(folder, soname=str(folder / "libcuda.so.1"))))
        self.module = ctypes.CDLL(str(build_kernels(folder, source, architecture)))

    def counter(self, name):
        return ctypes.c_int.in_dll(self.driver, name).value

    def run(self, name, x=(), y=(), z=(), n=0, blocks=1, threads=32, shared=4096):
        """Returns z's words. Asynchronous copies may read x, and y if it is given."""
        memory = np.zeros(4 * self.buffer_bytes, np.uint8)
        buffers = memory[-memory.ctypes.data % 256 :][: 3 * self.buffer_bytes].reshape(3, -1)
        for buffer, values in zip(buffers, (x, y, z), strict=True):
            data = np.ascontiguousarray(values).view(np.uint8).ravel()
            buffer[: data.size] = data
        start = ctypes.c_void_p(buffers.ctypes.data)
        arguments = (ctypes.c_int64 * 4)(*(buffer.ctypes.data for buffer in buffers), n)
        self.driver.add_device_memory(start, ctypes.c_size_t(self.buffer_bytes * (1 + bool(len(y)))))
        error = self.driver.run_grid(self.module[f"launch_{name}"], blocks, threads, shared, arguments)
        self.driver.remove_device_memory(start)
        if error:
            raise Fault(error, (ctypes.c_char * 256).in_dll(self.driver, "grid_fault").value)
        return buffers[2].view(np.uint32)
