"""Finds when the ops that were hoisted out of a loop may run: only in calls in which the loop does.

Otherwise they could fail where the model does not, as a division by zero would, or rely on sizes that the
loop requires only if it has an iteration.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

from kiln.compiler.ir import dims
from kiln.compiler.ir.dims import Dim
from kiln.compiler.ir.expr import Tensor
from kiln.compiler.ir.program import Loop, Op


def unconditional_results(ops: Sequence[Op]) -> set[Tensor]:
    """Of the ops that lie in no loop of the model."""
    hoisted = {tensor for op in ops if isinstance(op, Loop) for tensor in op.hoisted}
    return {op.output for op in ops} - hoisted


def run_conditions(ops: Sequence[Op], unconditional: Collection[Tensor]) -> dict[Tensor, Dim]:
    """For each op's output, 1 in the calls that need it and 0 in the others.

    An op follows its readers, so this also covers those that a pass has added since lowering.
    """
    conditions: dict[Tensor, Dim] = {}
    for op in reversed(ops):
        if op.output in unconditional or op.output not in conditions:
            conditions[op.output] = 1
        for tensor in op.inputs:
            needed = conditions[op.output]
            if isinstance(op, Loop) and tensor is not op.initial:
                needed *= dims.minimum(op.iterations, 1)
            conditions[tensor] = dims.maximum(conditions.get(tensor, needed), needed)
    return conditions
