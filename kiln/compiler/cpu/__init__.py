"""The CPU backend: layouts, fusion, and a schedule for every kernel, written as TVM's TIR."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from kiln.compiler.cpu.buffers import Array
from kiln.compiler.cpu.epilogues import fuse_epilogues
from kiln.compiler.cpu.grouping import Group, group_stages
from kiln.compiler.cpu.kernel import KernelCall, kernel_call
from kiln.compiler.cpu.machine import Tuning
from kiln.compiler.cpu.staging import stage_program
from kiln.compiler.program.expr import Tensor
from kiln.compiler.program.ops import Program

PASSES = ("fuse", "winograd")


@dataclass(frozen=True)
class Schedule:
    """Kernel calls in order, on flat buffers. Those not named here live in the arena."""

    calls: tuple[KernelCall, ...]
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    constants: Mapping[Tensor, Callable[[], Array]]


def schedule_program(program: Program, tuning: Tuning) -> Schedule:
    staged = stage_program(program, tuning)
    stages = list(staged.stages)
    if "fuse" not in tuning.disabled_passes:
        stages = fuse_epilogues(stages, staged.outputs)
    groups = group_stages(stages, tuning)
    private = _private_results(groups) - set(staged.outputs)
    calls = tuple(kernel_call(group, private, tuning) for group in groups)
    return Schedule(calls, staged.inputs, staged.outputs, staged.constants)


def _private_results(groups: list[Group]) -> set[Tensor]:
    inside: set[Tensor] = set()
    outside: set[Tensor] = set()
    for group in groups:
        written = {stage.output for stage in group.stages}
        read = {load.tensor for stage in group.stages for load in stage.loads}
        inside |= read & written
        outside |= read - written
    return inside - outside
