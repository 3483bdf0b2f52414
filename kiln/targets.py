"""The processors that Kiln builds for, and which of them this host runs."""

import os
import platform
import re
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from kiln.errors import InvalidTargetError, did_you_mean, quote
from kiln.gpu import CudaVersion, host_gpu

DEFAULT_TARGET = "cpu"

# What a processor may have, each with its flags in /proc/cpuinfo. link/host/plan.h has the same names.
_FEATURES = {
    "sse4": {"cx16", "lahf_lm", "popcnt", "pni", "sse4_1", "sse4_2", "ssse3"},
    "avx2": {"abm", "avx", "avx2", "bmi1", "bmi2", "f16c", "fma", "movbe", "xsave"},
    "avx_vnni": {"avx_vnni"},
    "avx512": {"avx512bw", "avx512cd", "avx512dq", "avx512f", "avx512vl"},
    "avx512_vnni": {"avx512_vnni"},
    "avx512_bf16": {"avx512_bf16"},
    "neon": set(),
    "dotprod": {"asimddp"},
    "i8mm": {"i8mm"},
    "bf16": {"bf16"},
}
# A level is a set of features. Of those that a host runs, the later one is the better.
LEVELS = {
    "x86-64-v2": ("sse4",),
    "x86-64-v3": ("sse4", "avx2"),
    "x86-64-v3-vnni": ("sse4", "avx2", "avx_vnni"),
    "x86-64-v4": ("sse4", "avx2", "avx512"),
    "x86-64-v4-vnni": ("sse4", "avx2", "avx512", "avx512_vnni"),
    "x86-64-v4-bf16": ("sse4", "avx2", "avx512", "avx512_vnni", "avx512_bf16"),
    "aarch64": ("neon",),
    "aarch64-dotprod": ("neon", "dotprod"),
    "aarch64-i8mm": ("neon", "dotprod", "i8mm"),
    "aarch64-bf16": ("neon", "dotprod", "i8mm", "bf16"),
}
# The features that only add dot products, with the types that they add them for.
_DOT_PRODUCTS = {
    "avx_vnni": {"int8"},
    "avx512_vnni": {"int8"},
    "avx512_bf16": {"bf16"},
    "dotprod": {"int8"},
    "i8mm": {"int8"},
    "bf16": {"bf16"},
}
CPU_TARGETS = tuple(LEVELS)
TARGETS = (DEFAULT_TARGET, *CPU_TARGETS, "cuda")
GPU_ARCHITECTURES = (75, 80, 86, 87, 88, 89, 90, 100, 103, 107, 110, 120, 121)  # those of CUDA 13

_CPUINFO = Path("/proc/cpuinfo")
_CPU_QUOTA = Path("/sys/fs/cgroup/cpu.max")


def canonical_target(name: str | Sequence[str] | None) -> str:
    """Check a target without asking this host, so `cpu` stays `cpu`. Several levels are joined by commas."""
    text = name if isinstance(name, str) else ",".join(name or ())
    names = {_canonical_name(word) for word in re.findall(r"""[^\s,;\[\]"'\u2018-\u201e]+""", text)}
    if len(names) <= 1:
        return next(iter(names), DEFAULT_TARGET)
    if not names <= LEVELS.keys() or len(set(map(_is_arm, names))) > 1:
        raise InvalidTargetError(
            f"{quote(text)} cannot go into one artifact. List only levels of x86-64, as in "
            "x86-64-v3,x86-64-v4-vnni, or only levels of aarch64."
        )
    return ",".join(level for level in LEVELS if level in names)


def levels_of(target: str) -> list[str]:
    """Of a canonical target, the best last."""
    return target.split(",")


def _is_arm(level: str) -> bool:
    return "neon" in LEVELS[level]


def _canonical_name(name: str) -> str:
    spelled = name.lower().replace("_", "-")
    if spelled == "arm64":
        return "aarch64"
    if spelled in TARGETS:
        return spelled
    if gpu := re.fullmatch(r"cuda-sm-?([1-9][0-9]{1,2})", spelled):
        # Later numbers pass, for a later nvcc.
        if int(gpu[1]) not in GPU_ARCHITECTURES and int(gpu[1]) < GPU_ARCHITECTURES[-1]:
            known = ", ".join(map(str, GPU_ARCHITECTURES))
            raise InvalidTargetError(
                f"nvcc does not build for {quote(name)}. In cuda-sm_NN, NN is one of {known}."
            )
        return f"cuda-sm_{gpu[1]}"
    choices = f"Choose one of {', '.join(TARGETS)}, or cuda-sm_NN, such as cuda-sm_90."
    raise InvalidTargetError(f"Unknown target {quote(name)}.{did_you_mean(spelled, TARGETS)} {choices}")


def resolve_target(name: str | None, needs: str | None = None) -> str:
    """`cpu` becomes the best level that this host runs, and `cuda` its GPU's architecture.

    A level with dot products counts only if the model `needs` them, as "int8" or "bf16". Otherwise it
    would just keep the artifact from running on older processors.
    """
    target = canonical_target(name)
    if target == "cuda":
        if gpu := host_gpu():
            return f"cuda-sm_{gpu.architecture}"
        raise InvalidTargetError(
            "This host has no NVIDIA GPU with a working driver. Install the driver, or name an architecture, "
            "such as cuda-sm_90, and set the option verify to false."
        )
    if target != DEFAULT_TARGET:
        return target
    if useful := [
        level for level in runnable_targets() if needs in _DOT_PRODUCTS.get(LEVELS[level][-1], {needs})
    ]:
        return useful[0]
    raise InvalidTargetError(
        f"This processor ({processor_name()}) runs none of {', '.join(CPU_TARGETS)}. "
        "Name one of them and set the option verify to false."
    )


def is_gpu(target: str) -> bool:
    return target.startswith("cuda")


def has_byte_dot(target: str) -> bool:
    """Whether the target sums products of bytes without saturating, at each of its levels."""
    return is_gpu(target) or all(
        any("int8" in _DOT_PRODUCTS.get(feature, ()) for feature in LEVELS[level])
        for level in levels_of(target)
    )


def can_run(target: str, toolkit: CudaVersion | None = None) -> bool:
    """Whether this host runs a resolved target, as built by `toolkit` if that is known.

    One of several levels is enough, and a GPU runs the targets of earlier architectures too.
    """
    if not is_gpu(target):
        return any(level in runnable_targets() for level in levels_of(target))
    gpu = host_gpu()
    return (
        gpu is not None and gpu.architecture >= _architecture(target) and not outdated_driver(target, toolkit)
    )


def outdated_driver(target: str, toolkit: CudaVersion | None) -> str | None:
    """What is wrong, if only its driver keeps this host's GPU from running the target."""
    gpu = host_gpu() if is_gpu(target) else None
    if gpu is None or toolkit is None or gpu.architecture < _architecture(target):
        return None
    if gpu.driver >= (needed := gpu.driver_needed(_architecture(target), toolkit)):
        return None
    return (
        f"This host's NVIDIA driver is for CUDA {gpu.driver}, and its GPU (sm_{gpu.architecture}) needs "
        f"one for CUDA {needed} to load what nvcc {toolkit} builds for {target}."
    )


def _architecture(target: str) -> int:
    return int(target.removeprefix("cuda-sm_"))


def runnable_targets() -> tuple[str, ...]:
    """The members of CPU_TARGETS that this host runs, best first."""
    is_arm = platform.machine() == "aarch64"
    flags = set(_cpuinfo().get("Features" if is_arm else "flags", "").split())
    features = {name for name, needed in _FEATURES.items() if needed <= flags}
    own = [level for level in reversed(LEVELS) if _is_arm(level) == is_arm]
    return tuple(level for level in own if features.issuperset(LEVELS[level]))


def processor_name() -> str:
    """The processor's model, for reports and for telling workers apart."""
    info = _cpuinfo()
    if "model name" in info:
        return info["model name"]
    if "CPU part" in info:  # Arm kernels give only numbers.
        return f"{platform.machine()} (implementer {info.get('CPU implementer')}, part {info['CPU part']})"
    return platform.machine()


def core_count() -> int:
    """The cores that this process may use, within its affinity and its container's quota."""
    cores = len(os.sched_getaffinity(0))
    try:
        quota, period = _CPU_QUOTA.read_text().split()
    except OSError:
        return cores
    return cores if quota == "max" else max(1, min(cores, int(quota) // int(period)))


@cache
def _cpuinfo() -> dict[str, str]:
    first_processor = _CPUINFO.read_text().split("\n\n")[0]
    fields = (line.partition(":") for line in first_processor.splitlines())
    return {key.strip(): value.strip() for key, _, value in fields}
