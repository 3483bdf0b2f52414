"""Turns staged blocks into runs of kernel calls, for any backend."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

from kiln.compiler.fusion.fused import Invocation, Repetition, Schedule
from kiln.compiler.fusion.passes.row_groups import StageGroup
from kiln.compiler.fusion.staging import Staged


def schedule_groups(
    staged: Staged, groups: Sequence[Collection[StageGroup]], call_of: Callable[[StageGroup], Invocation]
) -> Schedule:
    """`groups` has those of each block. A loop's calls are one run, and any other call is its own."""
    runs = []
    for block, members in zip(staged.blocks, groups, strict=True):
        calls = [
            replace(call, buffers=tuple(block.windows.get(buffer, buffer) for buffer in call.buffers))
            for call in map(call_of, members)
        ]
        copies = block.copies if block.copies and block.copies[1] in staged.outputs else None
        runs += (
            [Repetition(tuple(calls), block.iterations)]
            if block.is_loop
            else [Repetition((call,), block.iterations, copies) for call in calls]
        )
    return Schedule(
        tuple(runs), staged.inputs, staged.outputs, staged.buffers.constants, staged.buffers.identities
    )
