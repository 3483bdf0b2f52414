"""Measures this host's peak arithmetic and memory bandwidth."""

import ctypes
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from kiln.compiler.backends.cpu.machine import MACHINES
from kiln.compiler.link.toolchain import zig_cc
from kiln.compiler.support.cache import cached_file
from kiln.target import Target

_ITERATIONS = 1 << 24
_BYTES = 512 << 20  # several times the largest caches
_TRIES = 5


def measure_roofs(target: Target, threads: int) -> tuple[float, float]:
    """Operations and bytes a second, with the target's instructions."""
    machine = MACHINES[target.name]
    flags = [f"-mcpu={machine.cpu.replace('-', '_')}", f"-DLANES={machine.lanes}", "-shared"]
    source = Path(__file__).with_suffix(".c")
    path = cached_file(f"roofs-{target}.so", lambda out: zig_cc(target, [*flags, source, "-o", out]))
    library = ctypes.CDLL(str(path))

    def best_rate(name: str, count: int, floats: int) -> float:
        loop = ctypes.CFUNCTYPE(ctypes.c_double, ctypes.c_size_t, ctypes.c_void_p)((name, library))
        arrays = [np.full(floats, 0.5, np.float32) for _ in range(threads)]
        rates = []
        with ThreadPoolExecutor(threads) as pool:
            for _ in range(_TRIES):
                for array in arrays:
                    array[0] = 0.5
                started = time.perf_counter()
                done = sum(pool.map(lambda array: loop(count, array.ctypes.data), arrays))
                rates.append(done / (time.perf_counter() - started))
        return float(max(rates))

    share = _BYTES // 4 // threads
    return best_rate("multiply_add", _ITERATIONS, 1), best_rate("read_memory", share, share)
