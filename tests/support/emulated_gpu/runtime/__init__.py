"""Stand-ins for NVIDIA's libraries, over which the real onnxruntime-gpu runs its CUDA provider."""

import ctypes
import hashlib
import re
import subprocess
from collections import defaultdict
from functools import partial
from pathlib import Path

import onnxruntime

from kiln.compiler.support import cache
from tests.support import emulated_gpu

HERE = Path(__file__).parent
RUNTIME = "libcudart.so.13"


def build_libraries(folder):
    """For the installed onnxruntime-gpu. A function that neither cudart.c nor the driver has returns 0."""
    provider = Path(onnxruntime.__file__).parent / "capi/libonnxruntime_providers_cuda.so"
    listing = subprocess.check_output(["nm", "--dynamic", "--undefined-only", provider], text=True)
    driver = emulated_gpu.build_driver(folder)
    written = "".join(path.read_text() for path in emulated_gpu.HERE.glob("*.c"))
    wanted = defaultdict(list, {"libcurand.so.10": []})  # It is linked, but never called.
    for name, library in re.findall(r" U (\w+)@(libcu\S+)", listing):
        wanted[library].append(name)
    wanted[RUNTIME] += [
        name for name in re.findall(r" U (cu[A-Z]\w+)\n", listing) if f"{name}(" not in written
    ]

    def write(soname, path):
        stubs, versions = path.with_name("stubs.c"), path.with_name("versions")
        stubs.write_text(
            "".join(f"__attribute__((weak)) long {n}() {{ return 0; }}\n" for n in wanted[soname])
        )
        versions.write_text(f"{soname} {{ global: *; }};")
        more = [HERE / "cudart.c", driver] if soname == RUNTIME else []
        emulated_gpu._build(
            stubs, *more, f"-Wl,-soname,{soname}", f"-Wl,--version-script={versions}", "-o", path
        )

    key = hashlib.sha256(f"{cache.fingerprint(emulated_gpu.HERE)} {wanted}".encode()).hexdigest()[:20]
    return [cache.cached_file(f"emulator-{key}-{soname}", partial(write, soname)) for soname in wanted]


def load_libraries(paths):
    """After the stand-in driver. The provider then finds them by their names."""
    for path in paths:
        ctypes.CDLL(str(path))
