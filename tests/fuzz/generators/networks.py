"""Matrix products, convolutions, pools, attention and recurrent ops."""

from tests.fuzz.draft import size_at
from tests.fuzz.generators.registry import generates


def right_shape(g, x):
    batch = [g.pick(size, size, 1) for size in x.shape[:-2]] if g.maybe(0.4) else []
    return [*batch, x.shape[-1], g.size()]


@generates("MatMul", microsoft="MatMulInteger16")
def matmul(g):
    x = g.first(1)
    if g.maybe(0.2):
        return g.node(g.operand([g.size(), x.shape[-min(x.rank, 2)]], x.dtype), x)
    return g.node(x, g.operand(x.shape[-1:] if g.maybe(0.1) else right_shape(g, x), x.dtype))


@generates("Gemm", microsoft="FusedMatMul TransposeMatMul")
def gemm(g):
    is_gemm = g.rule.op_type == "Gemm"
    x, (flip_left, flip_right), columns = g.first(2, 2 if is_gemm else 4), g.between(0, 1, 2), g.size()
    rows, depth = x.shape[-2:][:: -1 if flip_left else 1]
    right = g.operand([*x.shape[:-2], *[depth, columns][:: -1 if flip_right else 1]], x.dtype)
    bias = g.operand(g.pick([], [columns], [rows, 1], [rows, columns]), x.dtype)
    return g.node(x, right, bias if is_gemm and g.maybe(0.7) else None, transA=flip_left, transB=flip_right)


@generates("Einsum")
def einsum(g):
    x = g.first(1, 3)
    sizes = dict(zip("abc", x.shape, strict=False))
    terms, operands = ["".join(sizes)], [x]
    sizes["d"] = g.size()
    for _ in range(g.pick(0, 1, 1, 2)):
        terms.append("".join(g.random.choices(list(sizes), k=g.between(1, 3))))
        operands.append(g.operand([sizes[label] for label in terms[-1]], x.dtype))
    labels = sorted(set("".join(terms)))
    result = "".join(g.random.sample(labels, g.between(0, len(labels))))
    return g.node(*operands, equation=",".join(terms) + g.pick("", f"->{result}", f"->{result}"))


def image(g, fixed=()):
    spatial = [g.size(among=(3, 4, 5, 7, 8, 9, 13)) for _ in range(g.pick(1, 2, 2, 2, 2, 3))]
    channels = g.size(1 in fixed, (1, 2, 3, 4, 6, 8, 17, 32))
    return g.first(3, 5, fixed=fixed, shape=[g.size(among=(1, 1, 2, 3)), channels, *spatial])


def window(g, x):
    rank = x.rank - 2
    kernel = g.pick([1] * rank, [3] * rank, g.between(1, 3, rank), g.between(1, 4, rank))
    pads = [g.between(0, size - 1) for size in kernel * 2] if g.maybe(0.6) else None
    return {
        "kernel_shape": kernel,
        "strides": g.optional(g.between(1, 3, rank)),
        "dilations": g.between(1, 2, rank) if g.maybe(0.25) and "Linear" not in g.rule.op_type else None,
        "pads": pads,
        "auto_pad": None if pads else g.pick(None, "VALID", "SAME_UPPER", "SAME_LOWER"),
    }


def filters(g, x):
    """The shape of a convolution's weights, and its attributes."""
    group = g.pick(1, 1, x.shape[1] or 1, g.divisor(x.shape[1]))
    attributes = window(g, x) | {"group": group}
    count = group * (g.pick(1, 1, 2, 3) if group > 1 else g.pick(1, 2, 3, 8, 17, 32))
    return [count, x.shape[1] // group, *attributes["kernel_shape"]], attributes


@generates("Conv", microsoft="FusedConv")
def conv(g):
    x = image(g, [1])
    shape, attributes = filters(g, x)
    if g.rule.domain:
        attributes["activation_params"] = g.pick([0.25], [0.25, 0.5], None)
    weights = g.operand(shape, x.dtype, constant=g.maybe(0.8))
    return g.node(x, weights, g.optional(g.operand(shape[:1], x.dtype)), **attributes)


@generates("ConvTranspose")
def conv_transpose(g):
    x = image(g, [1])
    group, count, attributes = g.pick(1, g.divisor(x.shape[1])), g.between(1, 4), window(g, x)
    extra = g.optional([g.between(0, stride - 1) for stride in attributes["strides"] or [1] * (x.rank - 2)])
    weights = g.operand([x.shape[1], count, *attributes["kernel_shape"]], x.dtype)
    bias = g.optional(g.operand([count * group], x.dtype))
    return g.node(x, weights, bias, group=group, output_padding=extra, **attributes)


@generates("AveragePool LpPool MaxPool")
def pool(g):
    x = image(g)
    return g.node(x, outputs=g.pick(1, 1, 2) if g.rule.op_type == "MaxPool" else 1, **window(g, x))


@generates("GlobalAveragePool GlobalLpPool GlobalMaxPool")
def global_pool(g):
    return g.node(g.first(3, 5))


@generates("Attention")
def attention(g):
    shape = [g.size(among=(1, 2, 3)), g.pick(1, 2, 4), g.size(), g.pick(2, 4, 8, 17)]
    q = g.first(4, 4, fixed=[1, 3], shape=shape)
    batch, heads, queries, width = q.shape
    shared, keys, value_width = g.divisor(heads), g.pick(queries, g.size()), g.pick(width, 3)
    k, v = (g.operand([batch, shared, keys, size], q.dtype) for size in (width, value_width))
    if g.maybe(0.25):
        past = g.size()
        cache = (g.operand([batch, shared, past, size], q.dtype) for size in (width, value_width))
        return g.node(q, k, v, None, *cache, outputs=3)
    mask = g.operand(g.pick([queries, keys], [batch, 1, queries, keys]), g.pick("bool", q.dtype))
    valid = g.indices([batch], keys, inclusive=True) if g.maybe(0.3) else None
    outputs = g.pick(1, 1, 1, (True, False, False, True))
    return g.node(q, k, v, g.optional(mask), nonpad_kv_seqlen=valid, outputs=outputs)


@generates("", microsoft="Attention MultiHeadAttention")
def contrib_attention(g):
    x = g.first(3, 3, fixed=[2], shape=[g.size(among=(1, 2, 3)), g.size(), g.pick(4, 6, 16)])
    batch, length, width = x.shape
    heads, bias = g.divisor(width), g.operand([3 * width], x.dtype)
    keys = length if g.rule.op_type == "Attention" else g.pick(length, g.size())
    mask = g.pick(
        None, g.indices([batch], keys, "int32", inclusive=True), g.indices([batch, keys], 2, "int32")
    )
    extra = g.operand([batch, heads, length, keys], x.dtype) if g.maybe(0.3) else None
    if g.rule.op_type == "Attention":
        return g.node(x, g.operand([width, 3 * width], x.dtype), bias, mask, None, extra, num_heads=heads)
    k, v = (g.operand([batch, keys, width], x.dtype) for _ in range(2))
    if g.maybe(0.25):
        shape = [batch, heads, g.size(), width // heads]
        past = (g.operand(shape, x.dtype) for _ in range(2))
        return g.node(x, k, v, g.optional(bias), None, None, *past, num_heads=heads, outputs=3)
    return g.node(x, k, v, g.optional(bias), mask, extra, num_heads=heads)


@generates("RotaryEmbedding")
def rotary_embedding(g):
    x = g.first(4, 4, fixed=[3], shape=[g.size(), g.pick(1, 2), g.size(), g.pick(2, 4, 8, 18)])
    batch, _, length, width = x.shape
    turned, positions = g.pick(0, 2), g.optional(g.indices([batch, length], 40))
    shape = [*([40] if positions else [batch, length]), (turned or width) // 2]
    tables = (g.uniform(shape, -1, 1, x.dtype) for _ in range(2))
    return g.node(x, *tables, positions, rotary_embedding_dim=turned)


@generates("", microsoft="EmbedLayerNormalization")
def embed_layer_normalization(g):
    shape, width = g.first(2, 2).shape, g.size(fixed=True)
    longest = max(size_at(shape[1], sizes) for sizes in range(3))
    words, places, segments = (g.operand([rows, width], "float32") for rows in (9, longest + 1, 2))
    ids, kinds, mask = (g.indices(shape, limit, "int32") for limit in (9, 2, 2))
    kinds, segments = g.pick((kinds, segments), (None, None))
    scale, bias = (g.operand([width], "float32") for _ in range(2))
    return g.node(ids, kinds, words, places, segments, scale, bias, g.optional(mask), outputs=g.between(2, 3))


@generates("GRU LSTM RNN")
def recurrent(g):
    x = g.first(3, 3, fixed=[2], shape=[g.size(among=(1, 2, 3, 5)), g.size(), g.size(fixed=True)])
    steps, batch, width = x.shape
    gates, hidden = {"RNN": 1, "GRU": 3, "LSTM": 4}[g.rule.op_type], g.pick(1, 2, 5, 17)
    direction = g.pick("forward", "forward", "reverse", "bidirectional")
    ways = 1 + (direction == "bidirectional")
    weights = [g.uniform([ways, gates * hidden, size], -0.5, 0.5, x.dtype, True) for size in (width, hidden)]
    optional = [
        g.uniform([ways, 2 * gates * hidden], -1, 1, x.dtype),
        g.indices([batch], steps, "int32", inclusive=True),
        *(g.operand([ways, batch, hidden], x.dtype) for _ in range(1 + (gates == 4))),
        *([g.uniform([ways, 3 * hidden], -1, 1, x.dtype)] if gates == 4 else []),
    ]
    outputs = g.between(1, 2 + (gates == 4))
    return g.node(
        x, *weights, *map(g.optional, optional), hidden_size=hidden, direction=direction, outputs=outputs
    )
