"""ONNX Runtime's own attention ops."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from itertools import accumulate

from kiln.compiler.frontend.lower.operation import Operation
from kiln.compiler.frontend.lower.registry import MICROSOFT, rule
from kiln.compiler.frontend.lower.rules.heads import LOWEST, Heads, after_past, merge_heads, split_heads
from kiln.compiler.frontend.lower.rules.normalization import softmax_along
from kiln.compiler.ir import dims
from kiln.compiler.ir.dims import Dim, Shape
from kiln.compiler.ir.expr import Expr, Tensor, const, if_less, index_value, select
from kiln.compiler.ir.program import broadcast_index
from kiln.compiler.ir.program_builder import ProgramBuilder, Unsupported, constant

_SCORE_BIAS = 5  # the position of that input, in both ops


@rule("Attention", domain=MICROSOFT, dtypes=("float32",), attributes={"do_rotary": (0,)})
def projected_attention(
    b: ProgramBuilder,
    op: Operation,
    *,
    num_heads: int,
    qkv_hidden_sizes: Sequence[Dim] = (),
    scale: float = 0.0,
    unidirectional: int = 0,
    mask_filter_value: float = -10000.0,
) -> Tensor:
    if op.has(4):
        raise Unsupported("Attention with a packed cache is not implemented")
    x, weights = op.tensor(0), op.tensor(1)
    widths = qkv_hidden_sizes or [weights.shape[1] // 3] * 3
    b.require(sum(widths) - weights.shape[1], "the weights must hold the three projections")
    parts = [
        _plus_bias(b, op, 2, b.matmul(x, _columns(b, weights, start, width)), start)
        for start, width in zip(accumulate(widths, initial=0), widths, strict=False)
    ]
    heads = Heads(b, *(split_heads(b, part, num_heads) for part in parts))
    return _attend(heads, op, 3, scale, mask_filter_value, 0 if unidirectional else None)


@rule("MultiHeadAttention", domain=MICROSOFT, dtypes=("float32",))
def multi_head_attention(
    b: ProgramBuilder,
    op: Operation,
    *,
    num_heads: int,
    scale: float = 0.0,
    unidirectional: int = 0,
    mask_filter_value: float = -10000.0,
) -> list[Tensor]:
    operands = [op.tensor(position) for position in range(3)]
    if op.has(8) or op.has(9) or any(x.rank != 3 for x in operands):
        raise Unsupported("MultiHeadAttention with packed operands or a shared cache is not implemented")
    if op.has(6) and not (op.wants(1) and op.wants(2)):
        raise Unsupported("MultiHeadAttention that reads a cache and returns none is not implemented")
    starts = accumulate((x.shape[2] for x in operands), initial=0)
    query, key, value = (
        split_heads(b, _plus_bias(b, op, 3, x, start), num_heads)
        for x, start in zip(operands, starts, strict=False)
    )
    heads = Heads(b, query, after_past(b, op, 6, key), after_past(b, op, 7, value))
    past = heads.shape[3] - key.shape[2] if unidirectional else None
    return [_attend(heads, op, 4, scale, mask_filter_value, past), heads.key, heads.value]


def _columns(b: ProgramBuilder, x: Tensor, start: Dim, count: Dim) -> Tensor:
    if x.data is not None and isinstance(start, int) and isinstance(count, int):
        return constant(x.data[..., start : start + count])
    return b.compute((*x.shape[:-1], count), lambda i: x[*i[:-1], start + i[-1]])


def _plus_bias(b: ProgramBuilder, op: Operation, position: int, x: Tensor, start: Dim) -> Tensor:
    if not op.has(position):
        return x
    bias = op.tensor(position)
    b.require_at_most(start + x.shape[2], bias.shape[-1], "the bias must cover the three projections")
    return b.map(operator.add, x, _columns(b, bias, start, x.shape[2]), shape=x.shape)


def _attend(heads: Heads, op: Operation, mask: int, scale: float, penalty: float, past: Dim | None) -> Tensor:
    """What ORT's two ops share. `mask` is that input's position, and `past` is None unless it is causal."""
    b, scores = heads.b, heads.scores(scale)
    kept = _key_mask(heads, op.tensor(mask)) if op.has(mask) else None
    extra = heads.bias(op.tensor(_SCORE_BIAS)) if op.has(_SCORE_BIAS) else None

    def masked(i: Shape) -> Expr:
        zero = const(0, "float32")
        bias = zero if kept is None else select(kept(i), zero, penalty)
        if past is not None:
            bias = select(_is_causally_visible(heads, past, i), bias, LOWEST)
        # In ORT's order, which decides the rounding in a row that is masked whole.
        return (scores[i] if extra is None else scores[i] + extra(i)) + bias

    return merge_heads(b, heads.blend(softmax_along(b, b.compute(heads.shape, masked), [3])))


def _is_causally_visible(heads: Heads, past: Dim, i: Shape) -> Expr:
    """Queries count from the first new key. ORT hides no key from the last query."""
    _, _, queries, keys = heads.shape
    is_visible = index_value(i[3] - i[2] - past) <= 0
    if dims.at_most(keys, past + queries):
        return is_visible
    return is_visible | (index_value(i[2] + 1 - queries) >= 0)


def _key_range(heads: Heads, bounds: Tensor) -> Callable[[Shape], Expr]:
    """Each sequence's end. Where there are exactly two values for each, their starts follow."""
    batch, count, always = heads.shape[0], bounds.shape[0], const(True, "bool")
    heads.b.require_at_most(batch, count, "the mask must have an end for each sequence")

    def is_within(i: Shape) -> Expr:
        key = index_value(i[3])
        is_before_end = key < bounds[i[0]].astype("int64")
        if count == batch:
            return is_before_end
        has_started = bounds[batch + i[0]].astype("int64") <= key
        return is_before_end & if_less(
            count, 2 * batch, always, if_less(2 * batch, count, always, has_started)
        )

    return is_within


def _key_mask(heads: Heads, mask: Tensor) -> Callable[[Shape], Expr]:
    batch, _, queries, keys = heads.shape
    if mask.rank == 1:
        return _key_range(heads, mask)
    if mask.shape == (batch, keys):
        return lambda i: mask[i[0], i[3]] > 0
    if mask.rank == 2:  # ORT ignores a mask of one column, which would lower every key alike.
        heads.b.require_broadcast(mask.shape, (batch, keys))
        return lambda i: if_less(
            1, mask.shape[1], mask[broadcast_index((i[0], i[3]), mask.shape, (batch, keys))] > 0, True
        )
    if mask.rank == 3:
        heads.b.require_shape(mask.shape, (batch, queries, keys), "the mask must fit the scores")
        return lambda i: mask[i[0], i[2], i[3]] > 0
    raise Unsupported("this layout of the mask is not implemented")
