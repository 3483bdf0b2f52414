"""Ops that write new rows into a cache of keys and values, in place where the caller binds one buffer to
both."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from kiln.compiler.frontend.lower.operation import Operation, axis_in
from kiln.compiler.frontend.lower.registry import ANY_VALUE, MICROSOFT, rule
from kiln.compiler.frontend.lower.rules.cached_queries import CachedQueries
from kiln.compiler.frontend.lower.rules.heads import split_heads
from kiln.compiler.frontend.lower.rules.normalization import inverse_rms
from kiln.compiler.frontend.lower.rules.rotary import rotated_at
from kiln.compiler.frontend.lower.token_forms import by_token_count
from kiln.compiler.frontend.lower.window_cache import WindowCache
from kiln.compiler.ir import dims
from kiln.compiler.ir.dims import Dim, Shape
from kiln.compiler.ir.expr import Expr, Tensor, const, if_less, index_value, lookup
from kiln.compiler.ir.program_builder import ProgramBuilder, Unsupported, replaced

_QUERY, _KEY, _VALUE, _PAST_KEY, _PAST_VALUE, _LAST_KEYS, _TOTAL, _COSINES, _SINES, _POSITIONS, _BIAS = range(
    11
)
_SINK, _QUERY_NORM, _KEY_NORM = 11, 14, 15
_MISFIT = "the cache must fit the new keys and values"
_NOT_IMPLEMENTED = {12: "k_scale", 13: "v_scale", 16: "query_seqlens"}


@rule(
    "GroupQueryAttention",
    domain=MICROSOFT,
    dtypes=("float16", "float32"),
    attributes={
        "qk_output": (0,),
        **dict.fromkeys(("k_quant_type", "v_quant_type"), ("NONE",)),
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
    smooth_softmax: int = 0,
    sliding_window_cache: int = 0,
) -> list[Tensor]:
    for position, name in _NOT_IMPLEMENTED.items():
        if op.has(position):
            raise Unsupported(f"GroupQueryAttention with {name} is not implemented")
    if not (op.wants(1) and op.wants(2)):
        raise Unsupported("GroupQueryAttention that returns no cache is not implemented")
    query, key, value = _projections(b, op, num_heads, kv_num_heads)
    batch, _, new, _ = query.shape
    (total,), last_keys = op.sizes(_TOTAL), b.reshape(op.tensor(_LAST_KEYS), (batch,))
    b.require_at_most(new, total, "the total length must include the new tokens")
    b.require_at_most(1, total, "the total length must not be 0")
    if sliding_window_cache:
        b.require_at_most(1, new, "there must be new tokens")
        first = functools.partial(lookup, extent=dims.LARGEST_SIZE)
        starts = b.map(
            lambda last: index_value(first(last.astype("int64") + index_value(1 - new))), last_keys
        )
        lengths = b.map(lambda start: start + index_value(new), starts)
    else:
        # A prompt starts at 0 and is padded at its end. Later tokens follow each sequence's own last one.
        lengths = b.map(lambda last: index_value(lookup(last, op.output_type(1)[0][2]) + 1), last_keys)
        starts = b.map(lambda length: if_less(new, total, length - index_value(new), 0), lengths)
    if op.has(_QUERY_NORM):
        query = _normalised(b, query, op.tensor(_QUERY_NORM), qk_norm_epsilon)
        key = _normalised(b, key, op.tensor(_KEY_NORM), qk_norm_epsilon)
    if do_rotary:
        tables = [b.cast(op.tensor(position), "float32") for position in (_COSINES, _SINES)]
        position_of = _positions(b, op, starts, new, total)
        query, key = (
            rotated_at(b, x, tables[0], tables[1], position_of, rotary_interleaved) for x in (query, key)
        )
    sinks = b.cast(op.tensor(_SINK), "float32") if op.has(_SINK) else None
    if sinks is None and smooth_softmax == 1:
        sinks = b.zeros([num_heads], "float32")
    bias = b.cast(op.tensor(_BIAS), "float32") if op.has(_BIAS) else None
    # ORT has a flash kernel and a plain one. They differ on padding, and on rows that a bias hides whole.
    is_flash = op.dtype == "float32" and bool(causal) and not softcap and sinks is None
    if bias and is_flash:  # A lone key goes to the plain kernel, where no finite bias hides it.
        bias = b.map(lambda x: if_less(1, total, x, x - x), bias)
    queries = CachedQueries(
        b, query, starts, lengths, scale, softcap, bool(causal), local_window_size, is_flash, bias, sinks
    )
    if sliding_window_cache:
        return _over_window(b, op, queries, [key, value])
    caches = _appended(b, op, queries, [key, value], total)
    return [queries.attend(caches), *caches]


def _positions(
    b: ProgramBuilder, op: Operation, starts: Tensor, new: Dim, total: Dim
) -> Callable[[Dim, Dim], Expr]:
    if not op.has(_POSITIONS):
        return lambda sample, token: starts[sample] + index_value(token)
    given = op.tensor(_POSITIONS)
    b.require_shape(given.shape[:-1], starts.shape, "each sequence needs a row of positions")
    b.require_at_most(new, given.shape[-1], "each token needs a position")
    flat = b.reshape(given, [given.size])
    # For a prompt, ORT counts every sequence from the first position of all.
    return lambda sample, token: if_less(new, total, flat[sample * new + token], flat[0] + index_value(token))


def _over_window(
    b: ProgramBuilder, op: Operation, queries: CachedQueries, rows: Sequence[Tensor]
) -> list[Tensor]:
    if queries.window < 1:
        raise Unsupported("a sliding_window_cache needs a local_window_size")
    pasts, new = [op.tensor(_PAST_KEY), op.tensor(_PAST_VALUE)], queries.query.shape[2]
    room = pasts[0].shape[2]
    for past, each in zip(pasts, rows, strict=True):
        b.require(each.shape[2] - new, "there must be as many new keys as queries")
        b.require_shape(past.shape, replaced(each.shape, 2, room), _MISFIT)
    cache = WindowCache(b, room, queries.window, queries.starts, new)

    @functools.cache
    def updated() -> list[Tensor]:
        return list(map(cache.updated, pasts, rows))

    # Several tokens may push out keys that the first of them sees, so they attend before the update.
    (result,) = by_token_count(
        b,
        new,
        lambda: [queries.attend(list(map(cache.joined, pasts, rows)), cache.dropped_before)],
        lambda: [queries.attend(updated(), cache.dropped_after)],
    )
    return [result, *updated()]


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
    b: ProgramBuilder, op: Operation, queries: CachedQueries, rows: Sequence[Tensor], total: Dim
) -> list[Tensor]:
    """The caches with `rows` from each sequence's start. A copy has zeros after them, as ORT's has."""
    new, room = queries.query.shape[2], op.output_type(1)[0][2]
    before = op.tensor(_PAST_KEY).shape[2] if op.has(_PAST_KEY) else 0
    added = rows[0].shape[2]  # A layer that reads another layer's cache adds none.
    b.require(added * (new - added), "there must be as many new keys as queries, or none")
    b.require_at_most(total - added, before, "the past must hold the tokens before the new ones")
    kept = queries.starts
    if added != new:
        kept = b.map(lambda first, length: if_less(0, added, first, length), kept, queries.lengths)

    def start(sample: Dim) -> Dim:
        return lookup(kept[sample], dims.minimum(before, room - added) + 1)

    def append(side: int, x: Tensor) -> Tensor:
        shape, dtype = op.output_type(1 + side)
        past = op.tensor(_PAST_KEY + side) if op.has(_PAST_KEY + side) else None
        base = b.zeros(shape, dtype)
        if past is not None:
            b.require_shape(past.shape, replaced(x.shape, 2, before), _MISFIT)
            base = b.compute(shape, lambda i: if_less(i[2], start(i[0]), past[i], const(0, dtype)))
        return b.scatter(
            base, x.shape, lambda i: (replaced(i, 2, start(i[0]) + i[2]), x[i].astype(dtype)), past
        )

    return [append(side, x) for side, x in enumerate(rows)]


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
