"""Proves, from the outputs backwards, of which tensors only the kept tokens are needed.

Each read of such a tensor is one of these:

- by an op that needs only its own kept tokens, at the same token;
- by an attention that gives padding no weight;
- where the mask cancels it, as in a masked mean or maximum;
- at one fixed position, which is then always kept.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from kiln.compiler.fusion.attention.matching import with_attention
from kiln.compiler.fusion.contractions.matmul import as_reduction
from kiln.compiler.fusion.padding.layouts import Place, Role, TokenLayout, token_layouts
from kiln.compiler.fusion.padding.masks import Mask, Speller, paddings_read
from kiln.compiler.fusion.passes.unread_rows import without_unread_rows
from kiln.compiler.fusion.tuning import Tuning
from kiln.compiler.ir import dims, expr
from kiln.compiler.ir.dims import Axis, Dim, Symbol
from kiln.compiler.ir.expr import Const, Expr, Index, Load, Lookup, Tensor
from kiln.compiler.ir.padding import Padding
from kiln.compiler.ir.program import (
    Attention,
    BlockMatMul,
    Compute,
    Loop,
    MatMul,
    Op,
    Program,
    axes_of,
    index_of,
    live_ops,
)


@dataclass(frozen=True)
class Demand:
    program: Program  # with its attentions fused
    padding: Padding
    layouts: Mapping[Tensor, TokenLayout]  # of the results that are needed at kept tokens only
    key_rows: Mapping[Tensor, Dim]  # for each attention that sees kept keys only, their row, in its own axes
    scores: Mapping[Attention, Expr]  # spelled out down to the inputs
    share: float  # of the products' arithmetic, in those results


def find_demand(program: Program, tuning: Tuning, accepts: Callable[[Attention], bool]) -> Demand | None:
    """None without a mask that an attention obeys."""
    if program.new_tokens or any(isinstance(op, Loop) for op in program.ops):
        return None
    program = without_unread_rows(program, tuning)
    ops, origins = with_attention(program.ops, program.origins, set(program.outputs.values()), accepts)
    program = replace(program, ops=tuple(ops), origins=origins)
    if any(isinstance(op, Attention) and op.sink is not None for op in ops):
        return None
    spell = Speller({op.output: op for op in ops})
    scores = {op: spell(op.score) for op in ops if isinstance(op, Attention)}
    guesses = dict.fromkeys(
        each for op, score in scores.items() for each in paddings_read(program, op, score)
    )
    for guess in guesses:
        found = _Proof(program, guess, scores).demand(tuning)
        if len(found.key_rows) < len(scores):
            # Under a causal mask, a first token that is read sees no key but itself.
            anchored = _Proof(program, replace(guess, anchor=0), scores).demand(tuning)
            found = max(found, anchored, key=lambda each: each.share)
        if found.key_rows:
            return found
    return None


def with_zeroed_outputs(demand: Demand, tuning: Tuning) -> tuple[dict[str, int], Demand]:
    """The rank of each output that has a value for every token, and the demand if those need no padded ones.

    A shape does not show which they are, as a pooled vector may be as long as the rows. Their ancestry does.
    """
    program, padding = demand.program, demand.padding

    def prove(outputs: Mapping[str, Tensor], zeroed: Collection[Tensor]) -> Demand:
        pruned = replace(program, outputs=outputs, ops=tuple(live_ops(program.ops, outputs.values())))
        return _Proof(pruned, padding, demand.scores).demand(tuning, zeroed)

    found = {}
    for name, x in program.outputs.items():
        if x.shape[:2] == program.inputs[padding.mask].shape and x.rank >= 2:
            alone = prove({name: x}, [x])
            if alone.layouts.keys() & alone.key_rows.keys():
                found[name] = x
    return {name: x.rank for name, x in found.items()}, prove(program.outputs, set(found.values()))


@dataclass(frozen=True)
class _Read:
    load: Load
    token: tuple[Dim, Dim] | None = None  # the reader's own, which is kept
    body: Expr | None = None  # what the load is a part of


class _Proof:
    def __init__(self, program: Program, padding: Padding, scores: Mapping[Attention, Expr]) -> None:
        self.program, self.padding, self.scores = program, padding, scores
        self.mask = Mask(padding, program.inputs[padding.mask])
        self.spell = Speller(_made_from(self.mask.tensor, program.ops))
        self.reads: defaultdict[Tensor, list[_Read]] = defaultdict(list)
        self.whole: set[Tensor] = set()
        self.layouts: dict[Tensor, TokenLayout] = {}
        self.key_rows: dict[Tensor, Dim] = {}

    def demand(self, tuning: Tuning, zeroed: Collection[Tensor] = ()) -> Demand:
        for x in self.program.outputs.values():
            index = index_of(axes_of(x.shape))
            if x in zeroed and isinstance(load := x[index], Load):
                self.reads[x].append(_Read(load, (index[0], index[1])))
            else:
                self.whole.add(x)
        for op in reversed(self.program.ops):
            layout = self._layout_of(op.output)
            if isinstance(op, Attention):
                self._attend(op, layout)
            elif layout and is_tokenwise(op, layout):
                self.layouts[op.output] = layout
                self._read_tokens(op, layout)
            else:
                self._read_all(op)
        work = {op.output: tuning.expect(_products(op)) for op in self.program.ops if _products(op) != 0}
        share = sum(work.get(tensor, 0) for tensor in self.layouts) / max(sum(work.values()), 1)
        return Demand(self.program, self.padding, self.layouts, self.key_rows, self.scores, share)

    def _layout_of(self, x: Tensor) -> TokenLayout | None:
        reads = self.reads.pop(x, [])
        if x in self.whole or not reads or x in self.spell:  # What the mask makes is what does the hiding.
            return None
        for layout in self._candidates(x, reads):
            places = [(read, layout.place(read.load.index)) for read in reads]
            loose = [place for read, place in places if not self._is_of_kept_token(read, place)]
            anchors = {_fixed(place.position) for place in loose}
            known = {self.padding.anchor} - {None}
            if None not in anchors and len(anchors | known) <= 1:
                self.padding = replace(self.padding, anchor=next(iter(anchors | known), None))
                return layout
        return None

    def _candidates(self, x: Tensor, reads: Sequence[_Read]) -> Iterator[TokenLayout]:
        rows, length = self.padding.rows, self.padding.length
        for read in reads:
            if read.token:
                axes = [
                    [n for n, i in enumerate(read.load.index) if _varies_with(i, at)] for at in read.token
                ]
                return token_layouts(x.shape, rows, length, *axes)
        axes = [
            [n for n, size in enumerate(x.shape) if size in (each, rows * length)] for each in (rows, length)
        ]
        return token_layouts(x.shape, rows, length, *axes)

    def _is_of_kept_token(self, read: _Read, place: Place) -> bool:
        if place.token == read.token:
            return True
        return read.body is not None and self.mask.hides(self.spell(read.body), read.load.tensor, place)

    def _read_tokens(self, op: Op, layout: TokenLayout) -> None:
        place = self._any_place(layout)
        index = layout.index(place)
        if isinstance(op, Compute):
            for load in expr.loads(op.at(index)):
                self.reads[load.tensor].append(_Read(load, place.token))
            return
        rowwise = op.left if isinstance(op, BlockMatMul) else op.inputs[:1]
        self.whole.update(x for x in op.inputs if x not in rowwise)
        for x in rowwise:
            self._read_row(x, index[:-1], place.token)

    def _read_row(self, x: Tensor, leading: Sequence[Dim], token: tuple[Dim, Dim]) -> None:
        if isinstance(load := x[*leading, Axis("depth", x.shape[-1]).dim], Load):
            self.reads[x].append(_Read(load, token))

    def _any_place(self, layout: TokenLayout) -> Place:
        row, position = index_of(axes_of((self.padding.rows, self.padding.length), "token"))
        return Place(row, position, index_of(axes_of(layout.rest, "rest")))

    def _read_all(self, op: Op) -> None:
        plain = as_reduction(op) if isinstance(op, MatMul) and not op.zeros else op
        if not isinstance(plain, Compute):
            return self.whole.update(op.inputs)
        for load in expr.loads(plain.body):
            self.reads[load.tensor].append(_Read(load, body=plain.body))
        return None

    def _attend(self, op: Attention, layout: TokenLayout | None) -> None:
        *outer, query, key = index_of(axes_of(op.score_shape))
        is_by_query = layout and layout.is_only(-2, Role.POSITION) and layout.is_only(-1, Role.REST)
        place = layout.place((*outer, query, 0)) if layout and is_by_query else None
        has_keys = op.key.shape[-2] == self.padding.length
        row = self.mask.row_hidden_by(op, self.scores[op], place) if has_keys else None
        self.whole.update(load.tensor for load in expr.loads(op.score))
        if row is None:
            return self.whole.update(op.inputs)
        self.key_rows[op.output] = row
        for x in (op.key, op.value):
            self._read_row(x, (*outer, key), (row, key))
        if layout and place and place.row == row:
            self.layouts[op.output] = layout
            return self._read_row(op.query, (*outer, query), place.token)
        return self.whole.add(op.query)


def is_tokenwise(op: Op, layout: TokenLayout) -> bool:
    """Whether it can be computed for any list of tokens."""
    if isinstance(op, Compute):
        return True
    if isinstance(op, MatMul):
        has_plain_zeros = not op.zeros or (op.zeros[0].size == 1 and max(x.rank for x in op.zeros) <= 2)
        lefts = [op.left] * (op.right.rank == 2 and has_plain_zeros)
    else:
        lefts = list(op.left) if isinstance(op, BlockMatMul) else []
    return (
        bool(lefts)
        and layout.is_only(-1, Role.REST)
        and all(x.shape[:-1] == op.output.shape[:-1] for x in lefts)
    )


def _made_from(mask: Tensor, ops: Sequence[Op]) -> dict[Tensor, Op]:
    """The element-wise ops that read nothing but the mask and constants."""
    made: dict[Tensor, Op] = {}
    for op in ops:
        is_elementwise = isinstance(op, Compute) and op.reducer is None
        if is_elementwise and all(x is mask or x.data is not None or x in made for x in op.inputs):
            made[op.output] = op
    return made


def _varies_with(index: Dim, coordinate: Dim) -> bool:
    return any(isinstance(each, Axis) for each in dims.variables(index) & dims.variables(coordinate))


def _fixed(position: Dim) -> Dim | None:
    """The position, if sizes alone decide it."""
    if isinstance(found := dims.as_atom(position), Lookup) and isinstance(found.value, Const | Index):
        position = expr.as_dim(found.value)
    is_fixed = not expr.looks_up(position) and all(isinstance(x, Symbol) for x in dims.variables(position))
    return position if is_fixed else None


def _products(op: Op) -> Dim:
    if isinstance(op, Attention):
        return dims.product(op.score_shape) * (op.key.shape[-1] + op.value.shape[-1])
    return op.output.size * op.inputs[0].shape[-1] if isinstance(op, MatMul | BlockMatMul) else 0
