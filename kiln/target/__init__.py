"""The processors that Kiln builds for, and which of them this host runs."""

from kiln.target.features import GPU_ARCHITECTURES, LEVELS
from kiln.target.host import (
    can_run,
    core_count,
    gpu_for,
    levels_here,
    outdated_driver,
    processor_name,
    resolve_target,
    runnable_levels,
)
from kiln.target.names import DEFAULT_TARGET, TARGETS, canonical_target
from kiln.target.record import CPU, CUDA, Device, Target, best_last, joined_name, targets_in

__all__ = [
    "CPU",
    "CUDA",
    "DEFAULT_TARGET",
    "GPU_ARCHITECTURES",
    "LEVELS",
    "TARGETS",
    "Device",
    "Target",
    "best_last",
    "can_run",
    "canonical_target",
    "core_count",
    "gpu_for",
    "joined_name",
    "levels_here",
    "outdated_driver",
    "processor_name",
    "resolve_target",
    "runnable_levels",
    "targets_in",
]
