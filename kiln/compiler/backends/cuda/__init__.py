"""The CUDA backend: a schedule for each group of fused stages, written as TIR and printed by TVM.

What a warp does with its fragments does not depend on the model, and is C++ in the `.cuh` files.
"""

from __future__ import annotations

from collections.abc import Set
from dataclasses import replace

from kiln.compiler.backends.cuda.attention.native import suits_attention
from kiln.compiler.backends.cuda.attention.tiling import with_flash_attention
from kiln.compiler.backends.cuda.block_weights.gemv import with_block_gemv
from kiln.compiler.backends.cuda.kernel import device_kernel, on_chip
from kiln.compiler.backends.cuda.launches import (
    in_parts,
    in_rows_of_readers,
    suits_a_warp,
    with_siblings_merged,
)
from kiln.compiler.backends.cuda.matmul.narrow_storage import with_narrow_storage
from kiln.compiler.backends.cuda.matmul.tiling import with_gemms
from kiln.compiler.backends.cuda.native_ops import conv_stages, native_ops
from kiln.compiler.fusion.fused import Invocation, Schedule, fuse_group
from kiln.compiler.fusion.passes.row_groups import StageGroup, group_stages, private_results
from kiln.compiler.fusion.runs import schedule_groups
from kiln.compiler.fusion.staging import StagingRules, stage_program
from kiln.compiler.fusion.tuning import Tuning
from kiln.compiler.ir.expr import Tensor
from kiln.compiler.ir.program import Program


def schedule_program(program: Program, tuning: Tuning) -> Schedule:
    rules = StagingRules(native_ops, conv_stages, suits_attention, gathers=True)
    staged = with_gemms(with_narrow_storage(stage_program(program, tuning, rules), tuning))
    staged = staged.rewrite(with_block_gemv).rewrite(with_flash_attention).rewrite(in_parts)
    groups = [group_stages(in_rows_of_readers(block.stages), tuning, suits_a_warp) for block in staged.blocks]
    if "fuse" not in tuning.disabled_passes:
        groups = [with_siblings_merged(members) for members in groups]
    private = private_results([group for members in groups for group in members]) - set(staged.outputs)
    histories = {window: history for block in staged.blocks for window, history in block.windows.items()}

    def is_unchanging(buffer: Tensor, written: Set[Tensor]) -> bool:
        """Where launches overlap, the kernel before may still be writing anything but weights."""
        return (
            buffer in staged.buffers.constants if tuning.target.overlaps_launches else buffer not in written
        )

    def call_of(group: StageGroup) -> Invocation:
        call = fuse_group(group, on_chip(group, private))
        outputs = [stage.output for stage in group.stages]
        written = {*outputs, *(histories[each] for each in outputs if each in histories)}
        buffers = zip(call.kernel.parameters, call.buffers, strict=True)
        read_only = [parameter for parameter, buffer in buffers if is_unchanging(buffer, written)]
        return replace(call, kernel=device_kernel(call.kernel, group.rows, read_only, tuning))

    return schedule_groups(staged, groups, call_of)
