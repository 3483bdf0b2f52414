"""A thread for each row and target. It walks the trees that vote for its target, in order."""

from __future__ import annotations

from tvm import tirx

from kiln.compiler.backends.cuda.emitter import DeviceEmitter
from kiln.compiler.backends.tir.builder import Tir, int64
from kiln.compiler.backends.tir.forests import ForestTables, wide
from kiln.compiler.backends.tir.results import Point
from kiln.compiler.ir import expr
from kiln.compiler.ir.expr import Expr
from kiln.compiler.ir.forest import TreeField
from kiln.compiler.ir.program import axes_of, neutral
from kiln.compiler.ir.stages import ForestWalk, Stage


def walk_forest(code: DeviceEmitter, stage: Stage, core: ForestWalk, point: Point) -> Expr:
    tables, dtype, (column,) = ForestTables(code, core), core.votes.dtype, axes_of(core.extents, "r")
    total = code.local(dtype)
    code.set(total, code.value(neutral(core.reducer, dtype), 1))

    def key_in(_: int, index: Tir) -> Tir:
        return code.value(expr.substitute(core.key, point | {column: code.index(index, column.extent)}), 1)

    with code.loop(core.tree_count) as tree:
        target = code.integer(point[stage.axes[1]])
        vote = code.bind(tirx.Sub(target, wide(tables.of_tree(tree, TreeField.TARGET))))

        def walk() -> None:
            (leaf,) = tables.leaves_from([tables.of_tree(tree, TreeField.ROOT)], key_in)
            code.set(total, tables.with_votes(code.get(total), leaf, vote, 1))

        has_vote = tirx.And(tirx.GE(vote, int64(0)), tirx.LT(vote, int64(core.width)))
        code.emit(tirx.IfThenElse(has_vote, code.block(walk), None))
    return code.hold(code.get(total), dtype, 1)
