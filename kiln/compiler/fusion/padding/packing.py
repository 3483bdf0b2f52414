"""Rewrites a program to compute only the kept tokens, in tensors of [kept, ...]."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from kiln.compiler.fusion.padding.demand import Demand
from kiln.compiler.fusion.padding.layouts import Place, TokenLayout
from kiln.compiler.fusion.padding.tables import Tables
from kiln.compiler.ir import dims, expr
from kiln.compiler.ir.dims import Atom, Dim, Shape
from kiln.compiler.ir.expr import Expr, Load, Tensor, Total, index_value, select
from kiln.compiler.ir.program import (
    Attention,
    BlockMatMul,
    Compute,
    MatMul,
    Op,
    Program,
    axes_of,
    index_of,
    live_ops,
)
from kiln.compiler.ir.program_builder import ProgramBuilder


def packed(demand: Demand) -> Program:
    packer, program = _Packer(demand), demand.program
    for op in program.ops:
        packer.b.start_node(program.origins.get(op.output, ""), "")
        packer.add(op)
    ops = live_ops(packer.b.ops, program.outputs.values())
    return replace(program, ops=tuple(ops), origins={x: name for x, name in packer.b.origins.items() if name})


class _Packer:
    def __init__(self, demand: Demand) -> None:
        self.b, self.layouts, self.key_rows = ProgramBuilder(), demand.layouts, demand.key_rows
        self.tables = Tables(self.b, demand.padding, demand.program.inputs[demand.padding.mask])
        self.packed: dict[Tensor, Tensor] = {}
        self.terms: dict[Expr, Tensor] = {}  # of scores, which the layers share

    def add(self, op: Op) -> None:
        layout = self.layouts.get(op.output)
        if isinstance(op, Attention) and op.output in self.key_rows:
            self._add_attention(op, layout)
        elif layout and isinstance(op, Compute):
            self.packed[op.output] = self._by_token(layout, op.at, op)
        elif layout:
            self.packed[op.output] = self._product(op, layout)
        elif isinstance(op, Compute):
            self.b.add(replace(op, body=self._reading(op.body)))
        elif isinstance(op, MatMul):
            self.b.add(replace(op, left=self._unpacked(op.left), right=self._unpacked(op.right)))
        else:
            self.b.add(op)

    def _reading(self, body: Expr, slot: Dim | None = None, token: tuple[Dim, Dim] | None = None) -> Expr:
        """With its loads from the packed tensors. Those of this token are at this slot."""

        def read(load: Load) -> Expr:
            if load.tensor not in self.packed:
                return load
            place = self.layouts[load.tensor].place(load.index)
            at = slot if slot is not None and place.token == token else self.tables.slot(*place.token)
            return self.packed[load.tensor][at, *place.rest]

        return expr.rewrite(body, read)

    def _of_slot(self, element: Callable[[Dim, Dim], Expr], slot: Dim, row: Dim | None = None) -> Expr:
        """`element(row, position)` for the token in this slot."""
        axes = axes_of(self.tables.batch, "token")
        own_row, position = index_of(axes)
        token = (own_row if row is None else row, position)
        body = self._reading(element(*token), slot, token)
        return expr.substitute(body, dict(zip(axes, self.tables.token(slot), strict=True)))

    def _by_token(
        self, layout: TokenLayout, element: Callable[[Shape], Expr], like: Compute | None = None
    ) -> Tensor:
        shape = (self.tables.kept, *layout.rest)
        slot, *rest = index_of(axes_of(shape))
        body = self._of_slot(lambda row, at: element(layout.index(Place(row, at, tuple(rest)))), slot)
        output = Tensor(shape, body.dtype)
        return self.b.add(replace(like, output=output, body=body) if like else Compute(output, body))

    def _unpacked(self, x: Tensor) -> Tensor:
        return self.b.compute(x.shape, lambda i: self._reading(x[i])) if x in self.packed else x

    def _product(self, op: Op, layout: TokenLayout) -> Tensor:
        def rows_of(x: Tensor) -> Tensor:
            own = TokenLayout((*layout.axes[:-1], ((layout.axes[-1][0][0], x.shape[-1]),)))
            return self.packed[x] if self.layouts.get(x) == own else self._by_token(own, x.__getitem__)

        output = Tensor((self.tables.kept, *layout.rest), op.output.dtype)
        if isinstance(op, MatMul):
            return self.b.add(replace(op, output=output, left=rows_of(op.left)))
        assert isinstance(op, BlockMatMul)
        return self.b.add(replace(op, output=output, left=tuple(map(rows_of, op.left))))

    def _add_attention(self, op: Attention, layout: TokenLayout | None) -> None:
        """Each row attends over `longest` slots, of which its window hides those of its neighbours."""
        tables, row, outer = self.tables, self.key_rows[op.output], op.output.shape[:-2]

        def from_base(x: Tensor) -> Tensor:
            shape = (*outer, tables.longest, x.shape[-1])
            *lead, nth, column = index_of(axes_of(shape))
            body = self._of_slot(lambda _, at: x[*lead, at, column], tables.base(row) + nth, row)
            return self.b.add(Compute(Tensor(shape, x.dtype), body, is_view=x in self.packed))

        query = from_base(op.query) if layout else op.query
        result = Tensor((*query.shape[:-1], op.output.shape[-1]), op.output.dtype) if layout else op.output
        *_, nth_query, nth_key = index_of(axes_of((*result.shape[:-1], tables.longest)))
        begin, end = tables.window(row)
        if layout:  # A neighbour's query sees no key, and so costs nothing.
            end = select((begin <= index_value(nth_query)) & (index_value(nth_query) < end), end, 0)
        score = self._score(op, row, result.shape[:-1], packs_queries=layout is not None)
        score = select(begin <= index_value(nth_key), score, -math.inf)
        score = select(index_value(nth_key) < end, score, -math.inf)
        key, value = from_base(op.key), from_base(op.value)
        self.b.add(replace(op, output=result, query=query, key=key, value=value, score=score))
        if layout:
            self.packed[op.output] = self._repacked(result, layout)

    def _repacked(self, result: Tensor, layout: TokenLayout) -> Tensor:
        def element(i: Shape) -> Expr:
            row, _ = self.tables.token(i[0])
            return result[layout.index(Place(row, self.tables.from_base(i[0], row), i[1:]))]

        return self.b.compute((self.tables.kept, *layout.rest), element)

    def _score(self, op: Attention, row: Dim, queries: Shape, *, packs_queries: bool) -> Expr:
        """Its masks and biases are gathered beforehand, in the order of the slots."""
        old, new = axes_of(op.score_shape), axes_of((*queries, self.tables.longest))
        moved = old[-1 - packs_queries :]

        def gathered(term: Expr) -> Expr:
            used = [n for n, axis in enumerate(old) if axis in term.variables | dims.variables(row)]
            shape = tuple(new[n].extent for n in used)
            if term not in self.terms:
                values: dict[Atom, Dim] = dict(
                    zip((old[n] for n in used), index_of(axes_of(shape)), strict=True)
                )
                base = self.tables.base(dims.substitute(row, values))
                values |= {
                    axis: self.tables.token(base + values[axis])[1] for axis in moved if axis in values
                }
                self.terms[term] = self.b.compute(shape, lambda _: expr.substitute(term, values))
            return self.terms[term][[index_of(new)[n] for n in used]]

        def visit(node: Expr) -> Expr:
            if node.variables.isdisjoint(moved):
                return node
            if Total("float32") not in expr.walk(node):
                return gathered(node)
            operands: Sequence[Expr] = list(map(visit, node.operands))
            return node.rebuild(operands, node.indices)

        return visit(op.score)
