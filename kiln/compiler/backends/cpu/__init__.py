"""The CPU backend: a schedule for each group of fused stages, written as vector TIR."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from kiln.compiler.backends.cpu.attention.tiling import accepts_attention, attention_kernel
from kiln.compiler.backends.cpu.conv.algorithms import conv_stages
from kiln.compiler.backends.cpu.forests.tiling import forest_kernel
from kiln.compiler.backends.cpu.kernel import cpu_kernel
from kiln.compiler.backends.cpu.machine import machine_of
from kiln.compiler.backends.cpu.matmul.block_panels import with_block_panels
from kiln.compiler.backends.cpu.matmul.panels import PanelContraction, with_panels
from kiln.compiler.backends.cpu.matmul.tied_weights import with_tied_weights
from kiln.compiler.backends.cpu.native_ops import native_ops
from kiln.compiler.backends.cpu.tasks import FEWEST_TILES_IN_A_GROUP
from kiln.compiler.fusion.fused import Invocation, Schedule, fuse_group
from kiln.compiler.fusion.passes.row_groups import StageGroup, group_stages, private_results
from kiln.compiler.fusion.runs import schedule_groups
from kiln.compiler.fusion.staging import StagingRules, stage_program
from kiln.compiler.fusion.tuning import Tuning
from kiln.compiler.ir import dims
from kiln.compiler.ir.dims import Shape
from kiln.compiler.ir.program import Program
from kiln.compiler.ir.stages import AttentionCore, ForestWalk, Stage

# Measured on attention as a row group: with more keys and values than this, separate kernels are as fast.
MOST_STREAMED_BYTES = 2 << 20
# Deeper products have too few results to amortise the loads, and those of fewer rows stay in cache anyway.
DEEPEST_STREAMED_PRODUCT = 128
FEWEST_STREAMED_ROWS = 512


def schedule_program(program: Program, tuning: Tuning) -> Schedule:
    staged = stage_program(program, tuning, StagingRules(native_ops, conv_stages, accepts_attention))
    staged = staged.rewrite(with_block_panels).rewrite(with_panels).rewrite(with_tied_weights)
    groups = [
        group_stages(block.stages, tuning, _avoids_a_barrier if block.is_loop else _stays_in_cache)
        for block in staged.blocks
    ]
    private = private_results([group for members in groups for group in members]) - set(staged.outputs)

    def call_of(group: StageGroup) -> Invocation:
        call = fuse_group(group, private)
        if isinstance(group.stages[0].core, AttentionCore):
            return replace(call, kernel=attention_kernel(call.kernel, tuning.at(call.site)))
        if isinstance(group.stages[0].core, ForestWalk):
            return replace(call, kernel=forest_kernel(call.kernel, tuning))
        return replace(call, kernel=cpu_kernel(call.kernel, group.rows, tuning.at(call.site)))

    return schedule_groups(staged, groups, call_of)


def _avoids_a_barrier(members: Sequence[Stage], rows: Shape, tuning: Tuning) -> bool:
    """A loop's steps are so short that the barriers between them cost more than any cache miss."""
    return True


def _stays_in_cache(members: Sequence[Stage], rows: Shape, tuning: Tuning) -> bool:
    """Whether rows are narrow enough to stay in cache, and many enough to share among the threads."""
    count = tuning.expect(dims.product(rows))
    elements = sum(tuning.expect(member.output.size) for member in members)
    cores = [member.core for member in members if isinstance(member.core, PanelContraction)]
    if not cores:
        is_small = 4 * elements <= machine_of(tuning).l2_bytes
        return is_small or (
            count >= 2 * tuning.threads and 4 * elements // count <= machine_of(tuning).l2_bytes
        )
    # Every block of rows reads the whole right operands again, so they must stay in cache beside it.
    matrices = tuning.expect(dims.product(rows[:-1]))
    right = sum(tuning.expect(core.right.tensor.size) for core in cores) // matrices
    height = max(core.tile.rows for core in cores)
    block = 4 * elements // count * height
    fits = 4 * right + block <= machine_of(tuning).l2_bytes * 3 // 4
    # In long attention, reading them from L3 still costs less than sending the scores through memory.
    has_wide_rows = right <= DEEPEST_STREAMED_PRODUCT * (elements // count)
    streams = has_wide_rows and 4 * right <= MOST_STREAMED_BYTES and count // matrices >= FEWEST_STREAMED_ROWS
    return (fits or streams) and count >= FEWEST_TILES_IN_A_GROUP * height * tuning.threads
