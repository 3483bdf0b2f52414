"""Ops that run along an axis: scans, rankings, transforms and layers with a state."""

import numpy as np

from tests.fuzz.generators.registry import generates


@generates("CumProd CumSum")
def cumulative(g):
    x = g.first(1)
    return g.node(x, g.constant(g.axis(x)), exclusive=g.between(0, 1), reverse=g.between(0, 1))


@generates("TopK")
def top_k(g):
    x = g.first(1, shape=g.optional([g.size(), g.size(among=(300, 517))]))
    axis = g.axis(x)
    k = g.between(1, max(min(np.min(x.shape[axis]), g.pick(1, 40)), 1))
    inputs = [x, g.constant([k])] if g.opset >= 10 else [x]
    return g.node(*inputs, k=k, axis=axis, largest=g.between(0, 1), outputs=2)


@generates("DFT")
def dft(g):
    parts = g.between(1, 2)
    x = g.first(3, 3, fixed=[1, 2], shape=[g.size(), g.pick(1, 4, 7, 16, 256), parts])
    inverse, length = g.between(0, 1), g.optional(g.constant(g.pick(2, 5, 8)))
    return g.node(x, length, axis=1, inverse=inverse, onesided=int(parts == 1 and not inverse and g.maybe()))


@generates("STFT")
def stft(g):
    x, length = g.first(3, 3, shape=[g.size(), g.size(among=(16, 17, 50)), 1]), g.pick(4, 6, 16)
    window = g.optional(g.uniform([length], 0, 1, x.dtype))
    return g.node(x, g.constant(g.between(1, 5)), window, g.constant(length), onesided=g.between(0, 1))


@generates("CausalConvWithState", microsoft="CausalConvWithState")
def causal_conv(g):
    x, taps = g.first(3, 3, fixed=[1]), g.pick(1, 2, 3, 4, 9)
    dilation = g.pick(None, 2) if g.rule.domain else None
    (batch, channels, _), reach = x.shape, (taps - 1) * (dilation or 1)
    optional = (g.optional(g.operand(shape, x.dtype)) for shape in ([channels], [batch, channels, reach]))
    return g.node(x, g.operand([channels, 1, taps], x.dtype), *optional, outputs=2, dilation=dilation)


@generates("", microsoft="LinearAttentionGate")
def linear_attention_gate(g):
    x = g.first(3, 3, fixed=[2])
    bias, scale = (g.uniform(x.shape[2:], low, 1, "float32") for low in (-1, -8))
    return g.node(x, bias, scale, g.operand(x.shape, x.dtype), outputs=2)


@generates("", microsoft="GatedRMSNorm")
def gated_rms_norm(g):
    width = g.pick(2, 7, 16)
    x = g.first(2, 2, fixed=[1], shape=[g.size(), g.between(1, 3) * width])
    return g.node(x, g.operand([width], x.dtype), g.operand(x.shape, x.dtype), epsilon=g.pick(None, 0.1))


@generates("", microsoft="GatedAdd")
def gated_add(g):
    x = g.first(1)
    return g.node(x, g.operand(x.shape, x.dtype), g.operand([*x.shape[:-1], 1], x.dtype))


@generates("LinearAttention", microsoft="LinearAttention")
def linear_attention(g):
    heads, group, width = g.between(1, 2), g.between(1, 2), g.pick(1, 3, 17)
    query = g.first(
        3, 3, fixed=[2], shape=[g.size(), g.size(among=(1, 2, 5, 37)), heads * group * g.between(1, 4)]
    )
    *tokens, depth = *query.shape[:2], query.shape[2] // (heads * group)
    queries, keys = heads * group, heads
    if g.rule.domain and g.maybe():  # ORT's own op lets several states share a query or a key.
        heads *= 2 * group
    update_rule = g.pick("linear", "gated", "delta", "gated_delta")

    def each_token(size, low, high):
        return g.uniform([*tokens, size], low, high, query.dtype)

    return g.node(
        query,
        each_token(keys * depth, -0.5, 0.5),
        each_token(heads * width, -2, 2),
        g.optional(g.uniform([tokens[0], heads, depth, width], -2, 2, query.dtype)),
        each_token(heads * g.pick(1, depth), -2, 0) if "gated" in update_rule else None,
        each_token(g.pick(1, heads), 0, 1) if "delta" in update_rule else None,
        q_num_heads=queries,
        kv_num_heads=heads,
        update_rule=update_rule,
        outputs=2,
    )


@generates("", microsoft="DynamicQuantizeLSTM")
def quantized_lstm(g):
    x = g.first(3, 3, fixed=[2], shape=[g.size(among=(1, 2, 3)), g.size(among=(1, 2, 3)), g.size(fixed=True)])
    hidden, direction = g.pick(1, 5, 33), g.pick("forward", "reverse", "bidirectional")
    ways = 1 + (direction == "bidirectional")
    weights = [g.uniform([ways, size, 4 * hidden], -60, 60, "int8", True) for size in (x.shape[2], hidden)]
    shape = g.pick([ways], [ways, 4 * hidden])
    scale, zero = g.uniform(shape, 0.002, 0.008, constant=True), g.constant(np.zeros(shape, np.int8))
    optional = [
        g.uniform([ways, 8 * hidden], -1, 1),
        g.indices([x.shape[1]], x.shape[0], "int32", inclusive=True),
        *(g.uniform([ways, x.shape[1], hidden], -1, 1) for _ in range(2)),
    ]
    inputs = [x, *weights, *map(g.optional, optional), None, scale, zero, scale, zero]
    return g.node(*inputs, hidden_size=hidden, direction=direction, outputs=g.between(1, 3))


@generates("TfIdfVectorizer")
def tf_idf(g):
    x = g.first(1, 2)
    grams = [sorted({tuple(g.between(-1, 2, size)) for _ in range(4)}) for size in (1, 2, 3)]
    pools = [[word for gram in alike for word in gram] for alike in grams]
    count, shortest = sum(map(len, grams)), g.between(1, 3)
    return g.node(
        x,
        min_gram_length=shortest,
        max_gram_length=g.between(shortest, 3),
        max_skip_count=g.between(0, 2),
        ngram_counts=[0, len(pools[0]), len(pools[0] + pools[1])],
        ngram_indexes=g.random.sample(range(count), count),
        pool_int64s=[word for pool in pools for word in pool],
        weights=g.optional([n / 4 for n in g.between(1, 8, count)]),
    )
