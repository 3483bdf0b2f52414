"""What every walk of a forest does: read its tables, follow its links, and count a leaf's votes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial, reduce

from tvm import tirx

from kiln.compiler.backends.tir.builder import Tir, int64, run
from kiln.compiler.backends.tir.emitter import Emitter
from kiln.compiler.ir.dims import Dim
from kiln.compiler.ir.forest import SplitField, TreeField
from kiln.compiler.ir.stages import ForestWalk


def wide(value: Tir) -> Tir:
    return tirx.Cast("int64", value)


class ForestTables:
    """The compiler made these tables, so no index from them needs a check."""

    def __init__(self, code: Emitter, core: ForestWalk) -> None:
        self.code, self.core = code, core
        origin = tirx.BufferLoad(code.arrays[core.splits.tensor], [code.integer(core.splits.index[0])])
        self.splits = code.array_behind(tirx.address_of(origin), core.splits.dtype)

    def of_tree(self, tree: Dim, field: TreeField) -> Tir:
        at = self.code.integer(tree * len(TreeField) + field.value)
        return self.code.bind(tirx.BufferLoad(self.code.arrays[self.core.trees.tensor], [at]))

    def of_split(self, link: Tir, field: SplitField | Tir) -> Tir:
        at = tirx.Add(wide(link), int64(field.value) if isinstance(field, SplitField) else field)
        return self.code.bind(tirx.BufferLoad(self.splits, [at]))

    def leaves_from(self, starts: Sequence[Tir], key_in: Callable[[int, Tir], Tir]) -> list[Tir]:
        """Takes these walks in step until all are at leaves. `key_in` is of a walk and a column."""
        code = self.code
        signs, links = code.local("int64"), [code.local("int64") for _ in starts]
        for link, start in zip(links, starts, strict=True):
            code.set(link, wide(start))

        def step_each() -> None:
            for walk, link in enumerate(links):
                code.set(link, wide(self._step(code.get(link), partial(key_in, walk))))
            code.set(signs, reduce(tirx.BitwiseAnd, map(code.get, links)))

        # The test follows the step. Were it first, LLVM would keep each link's address, and spill.
        code.set(signs, int64(0))
        code.emit(tirx.While(tirx.GE(tirx.BufferLoad(signs, [int64(0)]), int64(0)), code.block(step_each)))
        return [code.get(link) for link in links]

    def _step(self, link: Tir, key_in: Callable[[Tir], Tir]) -> Tir:
        """The next link. The comparison is part of its address, so that no compiler makes a branch of it."""
        key = key_in(wide(self.of_split(link, SplitField.COLUMN)))
        is_above = tirx.Select(tirx.GT(key, self.of_split(link, SplitField.BOUND)), int64(1), int64(0))
        return self.of_split(link, tirx.Add(is_above, int64(SplitField.BELOW.value)))

    def with_votes(self, total: Tir, leaf: Tir, first: Tir, lanes: int) -> Tir:
        """`total` after the leaf's votes from the `first` on."""
        code, votes = self.code, self.core.votes
        nth = tirx.RShift(tirx.BitwiseNot(wide(leaf)), int64(len(SplitField).bit_length() - 1))
        at = tirx.Add(tirx.Mul(nth, int64(self.core.width)), first)
        cast = code.bind(tirx.BufferLoad(code.arrays[votes.tensor], run(at, lanes)))
        return code.operate(self.core.reducer, votes.dtype, [total, cast], lanes)
