"""Finds attention, however the graph spells it, and makes it one op.

A matmul starts an attention if all that is computed from its result ends in one other matmul, and the
expression of that one's operand is a softmax over the axis that it sums. Views are index arithmetic in that
expression, so reshapes, transposes and grouped heads need no case of their own.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass

from kiln.compiler.fusion.attention.key_window import window_conditions
from kiln.compiler.fusion.attention.operands import AttentionOperands, has_lookup
from kiln.compiler.fusion.attention.softmax import RESULT, Softmax, SoftmaxMatcher
from kiln.compiler.ir import dims, expr
from kiln.compiler.ir.dims import Atom, Dim, Shape
from kiln.compiler.ir.expr import Expr, Load, Tensor, Total, When
from kiln.compiler.ir.program import (
    Attention,
    Compute,
    MatMul,
    Op,
    Reducer,
    axes_of,
    broadcast_index,
    index_of,
    live_ops,
)

# These bound the search from each matmul, so that the pass takes linear time.
MOST_OPS_BETWEEN = 40
MOST_EXPANSIONS = 4 * MOST_OPS_BETWEEN


def with_attention(
    ops: Sequence[Op],
    origins: Mapping[Tensor, str],
    outputs: Collection[Tensor],
    accepts: Callable[[Attention], bool],
) -> tuple[list[Op], Mapping[Tensor, str]]:
    """`accepts` is the backend's say. What it refuses stays as it was."""
    producers = {op.output: op for op in ops}
    readers: defaultdict[Tensor, list[Op]] = defaultdict(list)
    for op in ops:
        for tensor in dict.fromkeys(op.inputs):
            readers[tensor].append(op)
    shared = {*outputs, *(tensor for tensor, reading in readers.items() if len(reading) > 1)}
    replacements: dict[Tensor, list[Op]] = {}
    for op in ops:
        if not isinstance(op, MatMul) or op.output in replacements:
            continue
        span = _span_from(op, readers, outputs)
        if span is None or span.last.output in replacements:
            continue
        made = _Fusion(span, producers, shared, origins).ops()
        if made and all(accepts(each) for each in made if isinstance(each, Attention)):
            replacements[span.last.output] = made
    if not replacements:
        return list(ops), origins
    named = {
        op.output: origins[last] for last, made in replacements.items() if last in origins for op in made
    }
    fused = [each for op in ops for each in replacements.get(op.output, [op])]
    return live_ops(fused, outputs), {**origins, **named}


@dataclass(frozen=True)
class _Span:
    """Two matmuls, and the ops that lie between them, whose results nothing else reads."""

    first: MatMul
    between: Mapping[Tensor, Compute]
    last: MatMul

    def holds(self, tensor: Tensor) -> bool:
        return tensor is self.first.output or tensor in self.between


def _span_from(
    first: MatMul, readers: Mapping[Tensor, Sequence[Op]], outputs: Collection[Tensor]
) -> _Span | None:
    between: dict[Tensor, Compute] = {}
    last: MatMul | None = None
    pending = [first.output]
    while pending:
        tensor = pending.pop()
        if tensor in outputs:
            return None
        for reader in readers.get(tensor, ()):
            if reader is last or reader.output in between:
                continue
            if isinstance(reader, Compute) and len(between) < MOST_OPS_BETWEEN:
                between[reader.output] = reader
                pending.append(reader.output)
            elif isinstance(reader, MatMul) and last is None:
                last = reader
            else:
                return None
    if last is None or first.precision != last.precision:
        return None
    span = _Span(first, between, last)
    # Products with weights are layers of a network, which gain more from packing them once and narrow.
    suits = all(
        x.dtype == "float32" and x.size != 0 and x.data is None for x in (*first.inputs, *last.inputs)
    )
    return span if suits and span.holds(last.left) != span.holds(last.right) else None


def _factor(op: MatMul, side: int, index: Sequence[Dim], step: Dim) -> Expr:
    """The element of an operand that goes into this step of the sum for op.output[index]."""
    operand = op.inputs[side]
    batch = broadcast_index(index[:-2], operand.shape[:-2], op.output.shape[:-2])
    return operand[(*batch, step, index[-1]) if side else (*batch, index[-2], step)]


class _Fusion:
    """Works in the axes of the scores: the last matmul's leading ones, the query and the key."""

    def __init__(
        self,
        span: _Span,
        producers: Mapping[Tensor, Op],
        shared: Collection[Tensor],
        origins: Mapping[Tensor, str],
    ) -> None:
        self.span, self.origins = span, origins
        self.side = int(span.holds(span.last.right))  # where the weights are; on the right, all is transposed
        weights = span.last.inputs[self.side]
        *self.lead, queries, self.width = self._turned(span.last.output.shape)
        self.keys = self._turned(weights.shape)[-1]
        self.axes = axes_of((*self.lead, queries, self.keys))
        self.query_axis, self.key_axis = self.axes[-2:]
        self.operands = AttentionOperands(producers, shared, self.query_axis, self.key_axis)
        self._expanded: dict[Load, Expr] = {}

    def ops(self) -> list[Op]:
        """Those that take the last matmul's place, or none if the span is no attention."""
        *outer, row, key = index_of(self.axes)
        weight = _factor(self.span.last, self.side, self._turned((*outer, row, 0)), key)
        softmax = SoftmaxMatcher(self.key_axis, self._term_of, self._is_per_row).match(self._expand(weight))
        product = self._only_product(softmax.score) if softmax else None
        if softmax is None or product is None:
            return []
        depth_axis = dims.Axis("depth", self.span.first.left.shape[-1])
        factors = [_factor(self.span.first, side, product.index, *index_of([depth_axis])) for side in (0, 1)]
        for query, key_element in (factors, factors[::-1]):
            if self.key_axis not in query.variables and self.query_axis not in key_element.variables:
                return self._attention(softmax, product, query, key_element, depth_axis)
        return []

    def _attention(
        self, softmax: Softmax, product: Load, query: Expr, key: Expr, depth: dims.Axis
    ) -> list[Op]:
        last, operands, outer = self.span.last, self.operands, self.axes[:-2]
        column = dims.Axis("column", self.width)
        *place, step, position = index_of((*outer, self.key_axis, column))
        value = _factor(last, 1 - self.side, self._turned((*place, 0, position)), step)
        # The product is a load here, which must not pass for a part of a bound.
        bare = expr.rewrite(softmax.score, lambda load: Total("float32") if load == product else load)
        value = operands.unzeroed(value, list(window_conditions(bare, self.key_axis, softmax.hidden)))
        views = [
            operands.view(query, (*outer, self.query_axis, depth), hoists_scale=True),
            operands.view(key, (*outer, self.key_axis, depth), hoists_scale=True),
            operands.view(value, (*outer, self.key_axis, column), hoists_scale=False),
        ]
        dot = Total("float32") if operands.scale == 1 else Total("float32") * operands.scale
        score = expr.rewrite(softmax.score, lambda load: dot if load == product else operands.mask(load))
        tensors = [self.span.first.output, *self.span.between, *operands.absorbed]
        names = (self.origins[x] for x in sorted(tensors, key=lambda x: x.serial) if x in self.origins)
        is_final = not self.side and softmax.epilogue == RESULT
        result = last.output if is_final else Tensor(self._turned(last.output.shape), "float32")
        attention = Attention(
            result,
            views[0],
            views[1],
            views[2],
            score,
            softmax.hidden,
            softmax.zeroes_nan,
            last.precision,
            tuple(dict.fromkeys(names)),
            self.span.first.declared if self.span.first.declared == last.declared else "float32",
            None if softmax.sink is None else expr.rewrite(softmax.sink, operands.mask),
        )
        if is_final:
            return [*operands.ops, attention]
        index = self._turned(index_of(axes_of(last.output.shape)))
        at: dict[Atom, Dim] = dict(zip(self.axes[:-1], index, strict=False))
        epilogue = expr.substitute(softmax.epilogue, at)
        body = expr.transform(epilogue, lambda node: result[index] if node == RESULT else node)
        return [*operands.ops, attention, Compute(last.output, body)]

    def _turned(self, items: Sequence[Dim]) -> Shape:
        return (*items[:-2], items[-1], items[-2]) if self.side else tuple(items)

    def _expand(self, body: Expr) -> Expr:
        """With the span's element-wise ops spelled out."""

        def expand(load: Load) -> Expr:
            op = self.span.between.get(load.tensor)
            if op is None or op.reducer is not None:
                return load
            if load not in self._expanded and len(self._expanded) < MOST_EXPANSIONS:
                self._expanded[load] = self._expand(op.at(load.index))
            return self._expanded.get(load, load)

        return expr.rewrite(body, expand)

    def _term_of(self, total: Expr, reducer: Reducer) -> Expr | None:
        if not isinstance(total, Load) or self.key_axis in total.variables:
            return None
        op = self.span.between.get(total.tensor)
        if op is None or op.reducer != reducer or dims.product(op.extents) != self.keys:
            return None
        steps = zip(axes_of(op.extents, "r"), dims.unravel(self.key_axis.dim, op.extents), strict=True)
        return self._expand(expr.substitute(op.at(total.index), dict(steps)))

    def _reads_span(self, body: Expr) -> list[Load]:
        return [load for load in expr.loads(body) if self.span.holds(load.tensor)]

    def _is_per_row(self, body: Expr) -> bool:
        return self.key_axis not in body.variables and not self._reads_span(body)

    def _only_product(self, score: Expr) -> Load | None:
        """The one element of the first matmul that a score is made of.

        It must be read unconditionally, since its operands may be out of bounds where it is not.
        """
        reads = self._reads_span(score)
        if len(reads) != 1 or reads[0].tensor is not self.span.first.output:
            return None
        guards = (node for node in expr.walk(score) if isinstance(node, When) or has_lookup(node))
        return None if any(self._reads_span(guard) for guard in guards) else reads[0]
