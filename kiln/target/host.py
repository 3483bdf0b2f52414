"""This host's processor, and which targets it runs."""

import os
import platform
from functools import cache
from pathlib import Path

from kiln.base.errors import InvalidTargetError
from kiln.target.features import LEVELS
from kiln.target.gpu import CudaVersion, Gpu, host_gpu
from kiln.target.record import CUDA, Target

_CPUINFO = Path("/proc/cpuinfo")
_CPU_QUOTA = Path("/sys/fs/cgroup/cpu.max")


def resolve_target(target: Target, needs: str | None = None) -> Target:
    """`cpu` becomes the best level that this host runs, and `cuda` its GPU's architecture.

    A level with dot products counts only if the model `needs` them, as "int8" or "bf16". Otherwise it
    would just keep the artifact from running on older processors.
    """
    if target.is_resolved:
        return target
    if target.device == CUDA:
        if gpu := host_gpu():
            return Target.of_gpu(gpu.architecture)
        raise InvalidTargetError(
            "This host has no NVIDIA GPU with a working driver. Install the driver, or name an architecture, "
            "such as cuda-sm_90, and set the option verify to false."
        )
    if useful := [level for level in runnable_levels() if level.features[-1].dot_products in ("", needs)]:
        return useful[0]
    raise InvalidTargetError(
        f"This processor ({processor_name()}) runs none of {', '.join(LEVELS)}. "
        "Name one of them and set the option verify to false."
    )


def gpu_for(target: Target) -> Gpu | None:
    """This host's, if the target is a GPU's."""
    return host_gpu() if target.device == CUDA else None


def can_run(target: Target, toolkit: CudaVersion | None = None) -> bool:
    """Whether this host runs a resolved target, as built by `toolkit` if that is known.

    A GPU runs the targets of earlier architectures too.
    """
    if gpu := gpu_for(target):
        return gpu.architecture >= target.architecture and not outdated_driver(target, toolkit)
    return target in runnable_levels()


def levels_here(target: Target) -> tuple[Target, ...]:
    """Those of its levels that this host's GPU runs, or without one all."""
    gpu = gpu_for(target)
    return target.levels[:1] if gpu and gpu.architecture != target.architecture else target.levels


def outdated_driver(target: Target, toolkit: CudaVersion | None) -> str | None:
    """What is wrong, if only its driver keeps this host's GPU from running the target."""
    gpu = gpu_for(target)
    if gpu is None or toolkit is None or gpu.architecture < target.architecture:
        return None
    if gpu.driver >= (needed := gpu.driver_needed(target.architecture, toolkit)):
        return None
    return (
        f"This host's NVIDIA driver is for CUDA {gpu.driver}, and its GPU (sm_{gpu.architecture}) needs "
        f"one for CUDA {needed} to load what nvcc {toolkit} builds for {target}."
    )


def runnable_levels() -> tuple[Target, ...]:
    """Those that this host's processor runs, best first."""
    processor = platform.machine()
    flags = set(_cpuinfo().get("Features" if processor == "aarch64" else "flags", "").split())
    own = (level for level in map(Target.named, reversed(LEVELS)) if level.processor == processor)
    return tuple(level for level in own if all(flags.issuperset(f.flags.split()) for f in level.features))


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
