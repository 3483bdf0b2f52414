"""The CUDA backend: a schedule for each group of fused stages, written as TIR and printed by TVM."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from kiln.compiler import dims
from kiln.compiler.cuda.kernel import WARP, device_kernel
from kiln.compiler.cuda.native_ops import conv_stages, native_ops
from kiln.compiler.dims import Shape
from kiln.compiler.fusion.fused import KernelCall, Schedule, fuse_group
from kiln.compiler.fusion.grouping import Group, group_stages
from kiln.compiler.fusion.runs import schedule_groups
from kiln.compiler.fusion.stages import Contraction, Stage
from kiln.compiler.fusion.staging import StagingRules, stage_program
from kiln.compiler.fusion.tuning import Tuning
from kiln.compiler.program.ops import Program

# Past this, one warp for a row is slower than a launch for each stage.
LONGEST_ROW = 1 << 15


def schedule_program(program: Program, tuning: Tuning) -> Schedule:
    staged = stage_program(program, tuning, StagingRules(native_ops, conv_stages))
    groups = [group_stages(block.stages, tuning, _suits_a_warp) for block in staged.blocks]

    def call_of(group: Group) -> KernelCall:
        call = fuse_group(group, private=())
        return replace(call, kernel=device_kernel(call.kernel, group.rows, tuning), site="")

    return schedule_groups(staged, groups, call_of)


def _suits_a_warp(members: Sequence[Stage], rows: Shape, tuning: Tuning) -> bool:
    if any(isinstance(member.core, Contraction) for member in members):
        return False
    steps = (dims.product((*member.shape[len(rows) :], *member.extents)) for member in members)
    return WARP // 2 <= max(map(tuning.expect, steps)) <= LONGEST_ROW
