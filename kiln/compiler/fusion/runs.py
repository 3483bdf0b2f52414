"""Turns staged blocks into runs of kernel calls, for any backend."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

from kiln.compiler.fusion.fused import KernelCall, Run, Schedule
from kiln.compiler.fusion.grouping import Group
from kiln.compiler.fusion.staging import Staged


def schedule_groups(
    staged: Staged, groups: Sequence[Collection[Group]], call_of: Callable[[Group], KernelCall]
) -> Schedule:
    """`groups` has those of each block. A loop's calls are one run, and any other call is its own."""
    runs = []
    for block, members in zip(staged.blocks, groups, strict=True):
        calls = [
            replace(call, buffers=tuple(block.windows.get(buffer, buffer) for buffer in call.buffers))
            for call in map(call_of, members)
        ]
        runs += [Run(tuple(calls), block.turns)] if block.is_loop else [Run((call,)) for call in calls]
    return Schedule(tuple(runs), staged.inputs, staged.outputs, staged.buffers.constants)
