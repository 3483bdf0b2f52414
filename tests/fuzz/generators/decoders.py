"""The ops of language models: weights in blocks, and attention over a cache."""

import numpy as np

from tests.fuzz.draft import size_at
from tests.fuzz.generators.registry import generates


def _bytes(g, *shape):
    return g.operand(shape, "uint8", constant=True, fill=lambda rng, actual, _: rng.integers(0, 256, actual))


@generates("", microsoft="MatMulNBits")
def matmul_n_bits(g):
    x = g.first(2, 3, fixed=[-1])
    depth, columns, bits, block = x.shape[-1], g.size(fixed=True), g.pick(4, 8), g.pick(16, 32, 64)
    blocks = -(-depth // block)
    codes, zeros = _bytes(g, columns, blocks, block * bits // 8), _bytes(g, columns, -(-blocks * bits // 8))
    scales, bias = (
        g.uniform([columns, blocks], -0.1, 0.1, x.dtype, constant=True),
        g.operand([columns], x.dtype),
    )
    sizes = {"K": depth, "N": columns, "bits": bits, "block_size": block, "weight_prepacked": None}
    return g.node(
        x, codes, scales, g.optional(zeros), None, g.optional(bias), accuracy_level=g.pick(0, 1), **sizes
    )


@generates("", microsoft="GatherBlockQuantized")
def gather_block_quantized(g):
    indices = g.indices([g.size(), g.size()], 9, wraps=True)
    bits, blocks = g.pick(4, 8), g.pick(1, 2, 3)
    table, zeros = _bytes(g, 9, blocks * 2 * bits), _bytes(g, 9, -(-blocks * bits // 8))
    scales = g.uniform([9, blocks], -1, 1, constant=True)
    return g.node(
        table, indices, scales, g.optional(zeros), bits=bits, block_size=16, gather_axis=0, quantize_axis=1
    )


@generates("", microsoft="RotaryEmbedding")
def rotary_embedding(g):
    x = g.first(4, 4, fixed=[1, 3], shape=[g.size(), g.pick(1, 2), g.size(), g.pick(2, 8, 18)])
    tables = (g.uniform([200, x.shape[3] // 2], -1, 1, x.dtype) for _ in range(2))
    positions = g.indices(g.pick([1], [x.shape[0], x.shape[2]]), 40)
    return g.node(x, positions, *tables, interleaved=g.pick(0, 1), num_heads=None, rotary_embedding_dim=None)


@generates("", microsoft="MRotaryEmbedding")
def multimodal_rotary_embedding(g):
    sections = [g.between(1, 4), g.between(0, 3), g.between(0, 3)]
    x = g.first(4, 4, fixed=[1, 3], shape=[g.size(), g.pick(1, 2), g.size(), 2 * sum(sections)])
    tables = (g.uniform([50, sum(sections)], -1, 1, x.dtype) for _ in range(2))
    positions = g.indices([3, x.shape[0], x.shape[2]], 40)
    unset = dict.fromkeys(("num_heads", "rotary_embedding_dim"))
    return g.node(x, positions, *tables, mrope_section=sections, interleaved=g.pick(0, 1), **unset)


def _hiding_bias(g, shape, dtype):
    """Hides each row's first keys, as left padding does, and some rows whole."""
    low = g.pick(np.finfo(dtype).min, -np.inf, -1e4)

    def fill(rng, actual, _):
        hidden = rng.integers(0, actual[-1] + 1, (*actual[:-1], 1))
        return np.where(np.arange(actual[-1]) < hidden, low, rng.standard_normal(actual))

    return g.operand(shape, dtype, fill=fill)


@generates("", microsoft="GroupQueryAttention")
def group_query_attention(g):
    new, room, group = g.pick(1, 1, 3, 20), g.pick(20, 45), g.pick(1, 3)
    is_packed = g.maybe()
    added = new if is_packed else g.pick(new, new, 0)
    total = g.pick(new, room, room + added)
    is_prompt = total == new
    batch = g.size() if is_prompt or new == 1 else 1
    query = g.first(3, 3, shape=[batch, new, (group + 2 * is_packed) * 2 * 16])
    dtype = query.dtype
    rows = (None if is_packed else g.operand([batch, added, 2 * 16], dtype) for _ in range(2))
    caches = (g.operand([batch, 2, room, 16], dtype, constant=False) for _ in range(2))
    last = g.indices([batch], total, "int32", low=0 if is_prompt else new - 1)
    tables = [g.uniform([100, 8], -1, 1, dtype) for _ in range(2)] if g.maybe() else [None, None]
    bias_shape = [g.pick(1, batch), g.pick(1, 2 * group), new, total]
    bias = _hiding_bias(g, bias_shape, dtype) if g.maybe(0.4) else None
    window = g.pick(-1, 2, 5)
    attributes = dict.fromkeys(g.rule.attributes) | {"num_heads": 2 * group, "kv_num_heads": 2}
    attributes |= {
        "do_rotary": int(tables[0] is not None),
        "local_window_size": window,
        "softcap": g.pick(0.0, 3.0),
        "causal": 0 if window < 0 and g.maybe(0.3) else None,
    }
    lengths = last, g.constant(total, "int32")
    positions = g.indices([batch, new], 60) if tables[0] is not None and g.maybe(0.3) else None
    sinks = g.uniform([2 * group], -3, 3, dtype) if g.maybe(0.3) else None
    if window > 0 and added and g.maybe(0.4):
        attributes["sliding_window_cache"], total = 1, total + 30 * (bias is None and not is_prompt)
        lengths = g.indices([batch], total, "int32", low=new - 1), g.constant(total, "int32")
    return g.node(query, *rows, *caches, *lengths, *tables, positions, bias, sinks, outputs=3, **attributes)


@generates("TensorScatter")
def tensor_scatter(g):
    cache = g.first(3, 4)
    new = g.pick(1, cache.shape[-2])

    def starts(rng, shape, sizes):
        return rng.integers(
            0, np.maximum(size_at(cache.shape[-2], sizes) - size_at(new, sizes), 0) + 1, shape
        )

    rows = g.operand([*cache.shape[:-2], new, cache.shape[-1]], cache.dtype)
    return g.node(cache, rows, g.optional(g.operand(cache.shape[:1], "int64", fill=starts)), axis=-2)
