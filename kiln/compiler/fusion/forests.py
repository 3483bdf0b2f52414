"""The walk of a forest as a stage. It computes its own keys, so a backend lays them out as it likes."""

from __future__ import annotations

from kiln.compiler.fusion.buffers import Buffers
from kiln.compiler.ir.expr import Load, Total
from kiln.compiler.ir.program import ForestVotes, axes_of, index_of
from kiln.compiler.ir.stages import ForestWalk, Stage


def forest_stage(op: ForestVotes, buffers: Buffers) -> Stage:
    forest, index = op.forest, index_of(axes_of(op.output.shape))
    (column,) = index_of(axes_of(forest.features.shape, "r"))
    key = buffers.flatten(forest.key(op.examples, index[0], column))
    starts = {forest.splits: forest.origin, forest.trees: 0, forest.votes: 0}
    splits, trees, votes = (Load(table.dtype, buffers.place(table), (at,)) for table, at in starts.items())
    core = ForestWalk(forest.features.shape, key, splits, trees, votes, forest.width, op.reducer)
    buffers.place(op.output)
    output, offset = buffers.locate(op.output, index)
    return Stage(output, op.output.shape, offset, Total(op.output.dtype), core)
