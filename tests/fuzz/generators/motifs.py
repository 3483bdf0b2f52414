"""Runs of nodes that a pass looks for, which chance alone would seldom draw."""

from tests.fuzz.generators.quantized import BYTES, grid, weights

_FLOATS = ("float32", "float16")


def attention(g):
    q, keys = g.first(3, 4, dtypes=_FLOATS), g.size()
    k, v = (g.operand([*q.shape[:-2], *tail], q.dtype) for tail in ([q.shape[-1], keys], [keys, g.size()]))
    scores = g.add("Mul", g.add("MatMul", q, k), g.constant(0.25, q.dtype))
    if g.maybe():
        scores = g.add("Add", scores, g.partner(scores, widens=False))
    return g.add("MatMul", g.add("Softmax", scores, axis=q.rank - 1), v)


def normalization(g):
    x = g.first(2, dtypes=_FLOATS)
    centred = g.add("Sub", x, g.add("ReduceMean", x, axes=[x.rank - 1]))
    variance = g.add("ReduceMean", g.add("Mul", centred, centred), axes=[x.rank - 1])
    return g.add("Div", centred, g.add("Sqrt", g.add("Add", variance, g.constant(1e-3, x.dtype))))


def embedding_bag(g):
    table = g.first(2, 2, dtypes=_FLOATS)
    return g.add(
        "ReduceSum", g.add("Gather", table, g.indices([g.size(), g.size()], table.shape[0])), axes=[1]
    )


def dequantized_product(g):
    x = g.first(2, 3, dtypes=BYTES)
    w = weights(g, [x.shape[-1], g.size()], x.dtype)
    return g.add("MatMul", *(g.add("DequantizeLinear", each, *grid(g, each.dtype)) for each in (x, w)))


def difference_of_squares(g):
    x = g.first(dtypes=(*_FLOATS, "float64"))
    y = g.operand(x.shape, x.dtype, constant=False)
    return g.add("Sub", g.add("Mul", x, x), g.add("Mul", y, y))


def magnified_convolution(g):
    """Large enough for Winograd, whose error beside a region of zeros the last op would magnify."""
    spatial, kernel = g.pick(([24, 24], [3, 3]), ([400], [5]), ([400], [3]))
    x = g.operand([1, 32, *spatial], "float32", constant=False)
    filters = g.uniform([32, 32, *kernel], 0, 0.01, constant=True)
    energy = g.add("Conv", g.add("Mul", x, x), filters, pads=[size // 2 for size in kernel * 2])
    if g.maybe():
        energy = g.add("Add", energy, g.constant(1e-6, "float32"))
    op = g.pick("Log", "Sqrt", "Reciprocal", "Div")
    return g.add(op, x, energy) if op == "Div" else g.add(op, energy)


MOTIFS = (
    attention,
    normalization,
    embedding_bag,
    dequantized_product,
    difference_of_squares,
    magnified_convolution,
)
