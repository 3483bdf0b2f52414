"""The processors that Kiln builds for, and which of them this host runs."""

import os
import platform
from functools import cache
from pathlib import Path

from kiln.errors import InvalidTargetError, did_you_mean, quote

DEFAULT_TARGET = "cpu"

# The levels of the x86-64 psABI, lowest first, each with what it adds, in /proc/cpuinfo's words.
_X86_LEVELS = {
    "x86-64-v2": {"cx16", "lahf_lm", "popcnt", "pni", "sse4_1", "sse4_2", "ssse3"},
    "x86-64-v3": {"abm", "avx", "avx2", "bmi1", "bmi2", "f16c", "fma", "movbe", "xsave"},
    "x86-64-v4": {"avx512bw", "avx512cd", "avx512dq", "avx512f", "avx512vl"},
}
CPU_TARGETS = (*_X86_LEVELS, "aarch64")
TARGETS = (DEFAULT_TARGET, *CPU_TARGETS)

_CPUINFO = Path("/proc/cpuinfo")
_CPU_QUOTA = Path("/sys/fs/cgroup/cpu.max")


def canonical_target(name: str | None) -> str:
    """Check a target's name without asking this host, so `cpu` stays `cpu`."""
    spelled = (name or "").strip().lower().replace("_", "-") or DEFAULT_TARGET
    if spelled == "arm64":
        return "aarch64"
    if spelled in TARGETS:
        return spelled
    choices = f"Choose one of {', '.join(TARGETS)}."
    if spelled.startswith("cuda"):
        raise InvalidTargetError(f"This version of Kiln builds for CPUs only, not {quote(name)}. {choices}")
    raise InvalidTargetError(f"Unknown target {quote(name)}.{did_you_mean(spelled, TARGETS)} {choices}")


def resolve_target(name: str | None) -> str:
    """Return one of CPU_TARGETS; `cpu` becomes the best level that this host runs."""
    target = canonical_target(name)
    if target != DEFAULT_TARGET:
        return target
    if runnable := runnable_targets():
        return runnable[0]
    raise InvalidTargetError(
        f"This processor ({processor_name()}) runs none of {', '.join(CPU_TARGETS)}. "
        "Name one of them and set the option verify to false."
    )


def runnable_targets() -> tuple[str, ...]:
    """The members of CPU_TARGETS that this host runs, best first."""
    if platform.machine() == "aarch64":
        return ("aarch64",)
    flags = set(_cpuinfo().get("flags", "").split())
    levels: list[str] = []
    for level, needed in _X86_LEVELS.items():
        if not needed <= flags:
            break
        levels.append(level)
    return tuple(reversed(levels))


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
