"""Ops that write new rows into a cache of keys and values, in place where the caller binds one buffer to
both."""

from __future__ import annotations

import math
from collections.abc import Callable

from kiln.compiler.frontend.lower.operation import Operation, axis_in
from kiln.compiler.frontend.lower.registry import ANY_VALUE, MICROSOFT, rule
from kiln.compiler.frontend.lower.rules.attention import softmax_or_zeros
from kiln.compiler.frontend.lower.rules.heads import LOWEST, Heads, merge_heads, split_heads
from kiln.compiler.frontend.lower.rules.normalization import inverse_rms, softmax_along
from kiln.compiler.frontend.lower.rules.rotary import rotated_at
from kiln.compiler.ir import dims
from kiln.compiler.ir.dims import Dim, Shape
from kiln.compiler.ir.expr import Expr, Tensor, call, const, if_less, index_value, lookup, select
from kiln.compiler.ir.program_builder import ProgramBuilder, Unsupported, replaced

_QUERY, _KEY, _VALUE, _PAST_KEY, _PAST_VALUE, _LAST_KEYS, _TOTAL, _COSINES, _SINES, _POSITIONS, _BIAS = range(
    11
)
_QUERY_NORM, _KEY_NORM = 14, 15
_NOT_IMPLEMENTED = {
    _POSITIONS: "position_ids",
    11: "head_sink",
    12: "k_scale",
    13: "v_scale",
    16: "query_seqlens",
}


@rule(
    "GroupQueryAttention",
    domain=MICROSOFT,
    dtypes=("float16", "float32"),
    attributes={
        **dict.fromkeys(("qk_output", "sliding_window_cache"), (0,)),
        **dict.fromkeys(("k_quant_type", "v_quant_type"), ("NONE",)),
        "smooth_softmax": (-1, 0),
        "kv_cache_bit_width": ANY_VALUE,
    },
    widens=False,
)
def group_query_attention(
    b: ProgramBuilder,
    op: Operation,
    *,
    num_heads: int,
    kv_num_heads: int,
    scale: float = 0.0,
    softcap: float = 0.0,
    causal: int = 1,
    local_window_size: int = -1,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    qk_norm_epsilon: float = 1e-6,
) -> list[Tensor]:
    for position, name in _NOT_IMPLEMENTED.items():
        if op.has(position):
            raise Unsupported(f"GroupQueryAttention with {name} is not implemented")
    if not (op.wants(1) and op.wants(2)):
        raise Unsupported("GroupQueryAttention that returns no cache is not implemented")
    query, key, value = _projections(b, op, num_heads, kv_num_heads)
    batch, _, new, _ = query.shape
    (total,), last_keys = op.sizes(_TOTAL), b.reshape(op.tensor(_LAST_KEYS), (batch,))
    room = op.output_type(1)[0][2]
    before = op.tensor(_PAST_KEY).shape[2] if op.has(_PAST_KEY) else 0
    added = key.shape[2]  # A layer that reads another layer's cache adds none.
    b.require(added * (new - added), "there must be as many new keys as queries, or none")
    b.require_at_most(new, total, "the total length must include the new tokens")
    b.require_at_most(total - added, before, "the past must hold the tokens before the new ones")
    b.require_at_most(1, total, "the total length must not be 0")

    # A prompt starts at 0 and is padded at its end. Later tokens follow each sequence's own last one.
    lengths = b.compute([batch], lambda i: index_value(lookup(last_keys[i], room) + 1))
    starts = b.compute([batch], lambda i: if_less(new, total, lengths[i] - index_value(new), 0))
    kept = starts if added == new else b.compute([batch], lambda i: if_less(0, added, starts[i], lengths[i]))

    def start(sample: Dim) -> Dim:
        return lookup(kept[sample], dims.minimum(before, room - added) + 1)

    def is_used(sample: Dim, slot: Dim) -> Expr:
        return index_value(slot) < lengths[sample]

    def position_of(sample: Dim, token: Dim) -> Expr:
        return starts[sample] + index_value(token)

    if op.has(_QUERY_NORM):
        query = _normalised(b, query, op.tensor(_QUERY_NORM), qk_norm_epsilon)
        key = _normalised(b, key, op.tensor(_KEY_NORM), qk_norm_epsilon)
    if do_rotary:
        tables = [b.cast(op.tensor(position), "float32") for position in (_COSINES, _SINES)]
        query, key = (
            rotated_at(b, x, tables[0], tables[1], position_of, rotary_interleaved) for x in (query, key)
        )
    keys, values = _appended(b, op, 0, key, start), _appended(b, op, 1, value, start)

    # An unused slot may hold NaN, which a weight of 0 would not remove. A fused attention never reads it.
    wide = b.cast(values, "float32")
    used_values = b.compute(wide.shape, lambda i: select(is_used(i[0], i[2]), wide[i], 0))
    # ORT has a flash kernel and a plain one. They differ on padding, and on rows that a bias hides whole.
    is_flash = op.dtype == "float32" and causal and not softcap

    heads = Heads(b, query, b.cast(keys, "float32"), used_values)
    scores = heads.scores(scale)
    if softcap > 0:
        scores = b.map(lambda x: call("tanh", x / softcap) * softcap, scores)
    if op.has(_BIAS):
        bias = b.cast(op.tensor(_BIAS), "float32")
        if is_flash:  # A lone key goes to the plain kernel, where no finite bias hides it.
            bias = b.map(lambda x: if_less(1, total, x, x - x), bias)
        scores = _with_bias(b, scores, bias)

    def visible(i: Shape) -> Expr:
        after, key_position = position_of(i[0], i[2]) + 1, index_value(i[3])
        score = select(is_used(i[0], i[3]), scores[i], -math.inf)
        if causal:
            score = select(key_position < after, score, -math.inf)
        if local_window_size < 0:
            return score
        # In the plain kernel, the window of a padding token stops at the sequence's last one.
        window_end = after if is_flash else call("min", after, lengths[i[0]])
        return select(window_end - local_window_size <= key_position, score, -math.inf)

    masked = b.compute(heads.shape, visible)
    weights = softmax_or_zeros(b, masked, LOWEST) if is_flash else softmax_along(b, masked, [3])
    return [merge_heads(b, heads.blend(weights)), keys, values]


def _projections(b: ProgramBuilder, op: Operation, heads: int, kv_heads: int) -> list[Tensor]:
    """As float32 [batch, heads, length, width], whether they come apart or packed."""
    counts = heads, kv_heads, kv_heads
    if op.has(_KEY):
        return [split_heads(b, b.cast(op.tensor(n), "float32"), count) for n, count in enumerate(counts)]
    packed = split_heads(b, b.cast(op.tensor(_QUERY), "float32"), sum(counts))

    def part(first: int, count: int) -> Tensor:
        return b.compute(replaced(packed.shape, 1, count), lambda i: packed[replaced(i, 1, first + i[1])])

    return list(map(part, (0, heads, heads + kv_heads), counts))


def _normalised(b: ProgramBuilder, x: Tensor, gain: Tensor, epsilon: float) -> Tensor:
    b.require_shape(gain.shape, x.shape[3:], "a head's norm needs one weight for each of its values")
    inverse = inverse_rms(b, x.shape, [3], x.__getitem__, epsilon)
    return b.compute(x.shape, lambda i: x[i] * inverse[i] * gain[i[3]].astype("float32"))


def _appended(
    b: ProgramBuilder, op: Operation, side: int, rows: Tensor, start: Callable[[Dim], Dim]
) -> Tensor:
    """The cache with `rows` from each sequence's start. A copy has zeros after them, as ORT's has."""
    shape, dtype = op.output_type(1 + side)
    past = op.tensor(_PAST_KEY + side) if op.has(_PAST_KEY + side) else None
    base = b.zeros(shape, dtype)
    if past is not None:
        length = op.tensor(_PAST_KEY).shape[2]
        b.require_shape(
            past.shape, replaced(rows.shape, 2, length), "the cache must fit the new keys and values"
        )
        base = b.compute(shape, lambda i: if_less(i[2], start(i[0]), past[i], const(0, dtype)))
    return b.scatter(
        base, rows.shape, lambda i: (replaced(i, 2, start(i[0]) + i[2]), rows[i].astype(dtype)), past
    )


def _with_bias(b: ProgramBuilder, scores: Tensor, bias: Tensor) -> Tensor:
    """It spans the total length, which a cache may exceed."""
    covered = (*scores.shape[:3], bias.shape[3])
    b.require_broadcast(bias.shape, covered)
    spread = b.lengthen(b.broadcast(bias, covered), 3, dims.maximum(scores.shape[3] - covered[3], 0))
    return b.compute(scores.shape, lambda i: scores[i] + spread[i])


@rule("TensorScatter", since=24, attributes={"mode": ("linear", "circular")}, widens=False)
def tensor_scatter(b: ProgramBuilder, op: Operation, *, axis: int = -2, mode: str = "linear") -> Tensor:
    cache, rows = op.tensor(0), op.tensor(1)
    axis = axis_in(axis, cache.rank)
    room, new = cache.shape[axis], rows.shape[axis]
    b.require_shape(rows.shape, replaced(cache.shape, axis, new), "the update must fit the cache")
    b.require_at_most(new, room, "the update must not be longer than the cache")
    starts = op.tensor(2) if op.has(2) else b.zeros(cache.shape[:1], "int64")
    b.require_shape(starts.shape, cache.shape[:1], "each sequence needs one index")

    def write(i: Shape) -> tuple[Shape, Expr]:
        start = lookup(starts[i[0]], room - new + 1 if mode == "linear" else dims.LARGEST_SIZE)
        return replaced(i, axis, start + i[axis] if mode == "linear" else (start + i[axis]) % room), rows[i]

    return b.scatter(cache, rows.shape, write, cache)
