"""Scaled dot-product attention, as ONNX and ONNX Runtime each define it, and rotary embeddings."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate

from kiln.compiler import dims
from kiln.compiler.dims import Dim, Shape
from kiln.compiler.lower.builder import Builder, Unsupported, constant, replaced
from kiln.compiler.lower.operation import Operation
from kiln.compiler.lower.registry import MICROSOFT, rule
from kiln.compiler.lower.rules.linear import scaled
from kiln.compiler.lower.rules.normalization import softmax_along
from kiln.compiler.lower.scalars import finite_range, size_as
from kiln.compiler.program.expr import Expr, Tensor, call, const, if_less, index_value, lookup, select
from kiln.compiler.program.ops import broadcast_index

_DTYPES = ("float16", "float32")
_LOWEST = finite_range("float32")[0]


@dataclass(frozen=True)
class _Heads:
    """Query, key and value as [batch, heads, length, width]. Several query heads may share a key head."""

    b: Builder
    query: Tensor
    key: Tensor
    value: Tensor

    @property
    def shape(self) -> Shape:
        """That of the scores."""
        return (*self.query.shape[:3], self.key.shape[2])

    def scores(self, scale: float | None) -> Tensor:
        self.b.require_shape(self.key.shape[:3], self.value.shape[:3], "each key needs one value")
        self.b.require(self.query.shape[0] - self.key.shape[0], "the batch sizes must be equal")
        product = self._product(self.query, self.b.transpose(self.key, (0, 1, 3, 2)))
        width = self.query.shape[3]
        if scale or isinstance(width, int):
            return scaled(self.b, product, scale or 1 / math.sqrt(max(dims.evaluate(width, {}), 1)))
        return self.b.map(lambda x: x / call("sqrt", size_as(width, x.dtype)), product)

    def blend(self, weights: Tensor) -> Tensor:
        return self._product(weights, self.value)

    def bias(self, x: Tensor) -> Callable[[Shape], Expr]:
        """Reads a tensor that broadcasts to the scores."""
        self.b.require_broadcast(x.shape, self.shape)
        return lambda i: x[broadcast_index(i, x.shape, self.shape)]

    def _product(self, left: Tensor, right: Tensor) -> Tensor:
        b, (batch, heads, length, width), shared = self.b, left.shape, right.shape[1]
        if heads == shared:
            return b.matmul(left, right, (batch, heads))
        groups = b.reshape(left, (batch, shared, heads // shared * length, width))
        return b.reshape(b.matmul(groups, right, (batch, shared)), (batch, heads, length, right.shape[3]))


def _split(b: Builder, x: Tensor, heads: int) -> Tensor:
    if x.rank == 4:
        return x
    if x.rank != 3 or heads < 1:
        raise Unsupported("it needs 4-D operands, or 3-D ones and a number of heads")
    return b.transpose(b.reshape(x, (*x.shape[:2], heads, x.shape[2] // heads)), (0, 2, 1, 3))


def _merged(b: Builder, x: Tensor) -> Tensor:
    batch, heads, length, width = x.shape
    return b.reshape(b.transpose(x, (0, 2, 1, 3)), (batch, length, heads * width))


def _after_past(b: Builder, op: Operation, position: int, x: Tensor) -> Tensor:
    if not op.has(position):
        return x
    past = op.tensor(position)
    length = past.shape[2]
    b.require_shape(past.shape, replaced(x.shape, 2, length), "the cache must fit the new keys and values")
    return b.compute(
        replaced(x.shape, 2, length + x.shape[2]),
        lambda i: if_less(i[2], length, past[i], x[replaced(i, 2, i[2] - length)]),
    )


@rule(
    "Attention",
    since=23,
    dtypes=_DTYPES,
    attributes={"softmax_precision": (1, 11), "qk_matmul_output_mode": (0, 1, 2, 3)},
)
def attention(
    b: Builder,
    op: Operation,
    *,
    q_num_heads: int = 0,
    kv_num_heads: int = 0,
    scale: float | None = None,
    softcap: float = 0.0,
    is_causal: int = 0,
    left_window_size: int = -1,
    right_window_size: int = -1,
    qk_matmul_output_mode: int = 0,
) -> list[Tensor]:
    if op.dtype == "float16" and op.wants(3) and qk_matmul_output_mode == 2:
        raise Unsupported("masked float16 scores as an output are not implemented")
    key, value = (_after_past(b, op, n + 3, _split(b, op.tensor(n), kv_num_heads)) for n in (1, 2))
    heads = _Heads(b, _split(b, op.tensor(0), q_num_heads), key, value)
    scores = heads.scores(scale)
    capped = b.map(lambda x: call("tanh", x / softcap) * softcap, scores) if softcap > 0 else scores
    # ORT's kernel hides a key with the lowest finite number. From opset 25, ORT follows the standard.
    hidden = _LOWEST if op.node.opset < 25 else const(-math.inf, "float32")
    bias = _bias(heads, op, hidden, left_window_size, 0 if is_causal else right_window_size)
    if bias is None:
        masked, weights = capped, softmax_along(b, capped, [3])
    else:
        masked = b.compute(heads.shape, lambda i: capped[i] + bias(i))
        weights = _softmax_or_zeros(b, masked, hidden)
    y = heads.blend(weights)
    stages = (scores, capped, masked, weights)
    return [_merged(b, y) if len(op.shape) == 3 else y, key, value, stages[qk_matmul_output_mode]]


def _bias(
    heads: _Heads, op: Operation, hidden: Expr, behind: int, ahead: int
) -> Callable[[Shape], Expr] | None:
    """What the mask, the window and the counts of valid keys add to a score. A negative reach is endless."""
    if behind < 0 and ahead < 0 and not op.has(3) and not op.has(6):
        return None
    mask = _mask(heads, op, hidden) if op.has(3) else lambda _: const(0, "float32")
    valid = op.tensor(6) if op.has(6) else None
    if valid is not None:
        heads.b.require_shape(valid.shape, heads.shape[:1], "each sequence needs one count of valid keys")
    past = op.tensor(4).shape[2] if op.has(4) else 0

    def bias(i: Shape) -> Expr:
        lead, result = index_value(i[3] - i[2] - past), mask(i)
        if valid is not None:
            count = valid[i[0]]
            if op.node.opset < 25:  # Only ORT's kernel refuses a count beyond the keys.
                count = index_value(lookup(count, heads.shape[3] + 1))
            lead = lead - count + index_value(heads.shape[2])
            result = select(index_value(i[3]) < count, result, hidden)
        if ahead >= 0:
            result = select(lead <= ahead, result, hidden)
        return select(lead >= -behind, result, hidden) if behind >= 0 else result

    return bias


def _mask(heads: _Heads, op: Operation, hidden: Expr) -> Callable[[Shape], Expr]:
    """A mask may stop short of the last keys, and then hides them."""
    mask = op.tensor(3)
    if mask.rank == 0 or mask.dtype not in ("bool", "float32"):
        raise Unsupported("its mask must be boolean or floating-point, and not a scalar")
    covered = (*heads.shape[:3], mask.shape[-1])
    heads.b.require_broadcast(mask.shape, covered)
    heads.b.require_at_most(covered[3], heads.shape[3], "the mask must not be longer than the keys")

    def read(i: Shape) -> Expr:
        element = mask[broadcast_index(i, mask.shape, covered)]
        if mask.dtype == "bool":
            element = select(element, 0, hidden)
        elif op.dtype == "float16" and hidden == _LOWEST:
            element = select(element <= finite_range("float16")[0].astype("float32"), hidden, element)
        return if_less(i[3], covered[3], element, hidden)

    return read


def _softmax_or_zeros(b: Builder, x: Tensor, hidden: Expr) -> Tensor:
    """A query whose keys are all hidden attends to nothing."""
    peak = b.reduce_axes("max", x.shape, [3], x.__getitem__)
    shift = b.map(lambda largest: select(largest <= hidden, 0, largest), peak)
    powers = b.compute(x.shape, lambda i: call("exp", x[i] - shift[i]))
    total = b.reduce_axes("add", x.shape, [3], powers.__getitem__)
    scale = b.compute(peak.shape, lambda i: select(peak[i] <= hidden, 0, 1 / total[i]))
    return b.compute(x.shape, lambda i: powers[i] * scale[i])


@rule("Attention", domain=MICROSOFT, dtypes=("float32",), attributes={"do_rotary": (0,)})
def projected_attention(
    b: Builder,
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
    heads = _Heads(b, *(_split(b, part, num_heads) for part in parts))
    return _attend(heads, op, 3, scale, mask_filter_value, 0 if unidirectional else None)


@rule("MultiHeadAttention", domain=MICROSOFT, dtypes=("float32",))
def multi_head_attention(
    b: Builder,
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
        _split(b, _plus_bias(b, op, 3, x, start), num_heads)
        for x, start in zip(operands, starts, strict=False)
    )
    if unidirectional:
        b.require(query.shape[2] - key.shape[2], "causal attention needs as many new keys as queries")
    heads = _Heads(b, query, _after_past(b, op, 6, key), _after_past(b, op, 7, value))
    past = heads.shape[3] - key.shape[2] if unidirectional else None
    return [_attend(heads, op, 4, scale, mask_filter_value, past), heads.key, heads.value]


def _columns(b: Builder, x: Tensor, start: Dim, count: Dim) -> Tensor:
    if x.data is not None and isinstance(start, int) and isinstance(count, int):
        return constant(x.data[..., start : start + count])
    return b.compute((*x.shape[:-1], count), lambda i: x[*i[:-1], start + i[-1]])


def _plus_bias(b: Builder, op: Operation, position: int, x: Tensor, start: Dim) -> Tensor:
    if not op.has(position):
        return x
    bias = op.tensor(position)
    b.require_at_most(start + x.shape[2], bias.shape[-1], "the bias must cover the three projections")
    return b.map(operator.add, x, _columns(b, bias, start, x.shape[2]), shape=x.shape)


def _attend(
    heads: _Heads, op: Operation, mask: int, scale: float, penalty: float, past: Dim | None
) -> Tensor:
    """What ORT's two ops share. `mask` is that input's position, and `past` is None unless it is causal."""
    b, scores = heads.b, heads.scores(scale)
    kept = _key_mask(heads, op.tensor(mask)) if op.has(mask) else None
    extra = heads.bias(op.tensor(5)) if op.has(5) else None

    def masked(i: Shape) -> Expr:
        zero = const(0, "float32")
        bias = zero if kept is None else select(kept(i), zero, penalty)
        if past is not None:
            bias = select(index_value(i[3] - i[2] - past) <= 0, bias, _LOWEST)
        return scores[i] + (bias if extra is None else bias + extra(i))

    return _merged(b, heads.blend(softmax_along(b, b.compute(heads.shape, masked), [3])))


def _key_mask(heads: _Heads, mask: Tensor) -> Callable[[Shape], Expr]:
    batch, _, queries, keys = heads.shape
    if mask.shape == (batch,):
        return lambda i: index_value(i[3]) < mask[i[0]].astype("int64")
    if mask.rank == 2 and (mask.shape[1] != 1 or keys == 1):
        heads.b.require_shape(mask.shape, (batch, keys), "the mask must have one value for each key")
        return lambda i: mask[i[0], i[3]] > 0
    if mask.rank == 3:
        heads.b.require_shape(mask.shape, (batch, queries, keys), "the mask must fit the scores")
        return lambda i: mask[i[0], i[2], i[3]] > 0
    raise Unsupported("this layout of the mask is not implemented")


@rule("RotaryEmbedding", since=23, dtypes=_DTYPES)
def rotary_embedding(
    b: Builder, op: Operation, *, interleaved: int = 0, num_heads: int = 0, rotary_embedding_dim: int = 0
) -> Tensor:
    x, cosines, sines = _split(b, op.tensor(0), num_heads), op.tensor(1), op.tensor(2)
    batch, _, length, width = x.shape
    turned = rotary_embedding_dim or width
    half = turned // 2
    b.require(turned % 2, "the rotated width must be even")
    b.require_at_most(turned, width, "the rotated width must fit in a head")
    positions = op.tensor(3) if op.has(3) else None
    rows = (batch, length) if positions is None else cosines.shape[:1]
    for table in (cosines, sines):
        b.require_shape(table.shape, (*rows, half), "the tables must have one angle for each pair")
    if positions is not None:
        b.require_shape(positions.shape, (batch, length), "each token needs one position")
        b.require_if_empty(rows[0], x.size, "the tables must not be empty")

    def element(i: Shape) -> Expr:
        row = (i[0], i[2]) if positions is None else (lookup(positions[i[0], i[2]], rows[0]),)

        def rotated(pair: Dim, partner: Dim, sign: int) -> Expr:
            return x[i] * cosines[*row, pair] + x[*i[:3], partner] * sines[*row, pair] * sign

        at = i[3]
        if interleaved:
            result = if_less(at % 2, 1, rotated(at // 2, at + 1, -1), rotated(at // 2, at - 1, 1))
        else:
            result = if_less(at, half, rotated(at, at + half, -1), rotated(at - half, at - half, 1))
        return if_less(at, turned, result, x[i])

    y = b.compute(x.shape, element)
    return _merged(b, y) if len(op.shape) == 3 else y
