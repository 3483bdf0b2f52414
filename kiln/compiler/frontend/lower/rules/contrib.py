"""The fused ops that ORT's optimisers leave in models. Its attention ops are in `contrib_attention`."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence

from kiln.compiler.frontend.lower.operation import Operation, axis_in
from kiln.compiler.frontend.lower.registry import MICROSOFT, pointwise, rule
from kiln.compiler.frontend.lower.rules.activations import gelu, hard_sigmoid, leaky_relu, relu, swish
from kiln.compiler.frontend.lower.rules.convolution import WINDOW_ATTRIBUTES, conv
from kiln.compiler.frontend.lower.rules.gathering import fetch
from kiln.compiler.frontend.lower.rules.linear import scaled, vector_or_matrix_product
from kiln.compiler.frontend.lower.rules.normalization import inverse_rms, statistics
from kiln.compiler.frontend.lower.scalars import clip
from kiln.compiler.ir.dims import Shape
from kiln.compiler.ir.expr import FLOATS, Expr, Tensor, call, equal
from kiln.compiler.ir.program_builder import ProgramBuilder, Unsupported

# Each activation, with the number of parameters that it takes.
_ACTIVATIONS: Mapping[str, tuple[int, Callable[..., Expr]]] = {
    "Relu": (0, relu),
    "Tanh": (0, lambda x: call("tanh", x)),
    "Sigmoid": (0, lambda x: call("sigmoid", x)),
    "LeakyRelu": (1, lambda x, alpha: leaky_relu(x, alpha=alpha)),
    "Clip": (2, clip),
    "HardSigmoid": (2, lambda x, alpha, beta: hard_sigmoid(x, alpha=alpha, beta=beta)),
}


@pointwise("Gelu", "BiasGelu", domain=MICROSOFT, dtypes=FLOATS)
def bias_gelu(x: Expr, bias: Expr | None = None) -> Expr:
    return gelu(x if bias is None else x + bias)


@pointwise("FastGelu", domain=MICROSOFT, dtypes=FLOATS)
def fast_gelu(x: Expr, bias: Expr | None = None) -> Expr:
    return gelu(x if bias is None else x + bias, approximate="tanh")


@pointwise("QuickGelu", domain=MICROSOFT, dtypes=FLOATS)
def quick_gelu(x: Expr, *, alpha: float = 1.702) -> Expr:
    return swish(x, alpha=alpha)


@rule("FusedMatMul", "TransposeMatMul", domain=MICROSOFT, dtypes=FLOATS)
def fused_matmul(
    b: ProgramBuilder,
    op: Operation,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Tensor:
    def arranged(x: Tensor, swap: int, rotate: int) -> Tensor:
        order = list(range(x.rank))
        if rotate and x.rank > 2:
            order = [*order[1:-1], order[0], order[-1]]
        return b.transpose(x, order[:-2] + order[-2:][::-1] if swap else order)

    left, right = arranged(op.tensor(0), transA, transBatchA), arranged(op.tensor(1), transB, transBatchB)
    return scaled(b, vector_or_matrix_product(b, left, right, op.shape), alpha)


@rule(
    "FusedConv",
    domain=MICROSOFT,
    dtypes=("float32",),
    attributes={**WINDOW_ATTRIBUTES, "activation": tuple(_ACTIVATIONS)},
)
def fused_conv(
    b: ProgramBuilder,
    op: Operation,
    *,
    group: int = 1,
    activation: str = "",
    activation_params: Sequence[float] = (),
) -> Tensor:
    result = conv(b, op, group=group)
    if op.has(3):
        result = b.map(operator.add, result, op.tensor(3), shape=result.shape)
    if not activation:
        return result
    count, function = _ACTIVATIONS[activation]
    if len(activation_params) < count:
        raise Unsupported(f"{activation} needs {count} parameters")
    return b.map(lambda x: function(x, *activation_params[:count]), result)


@rule("SimplifiedLayerNormalization", dtypes=FLOATS, attributes={"stash_type": (1,)})
def simplified_layer_normalization(
    b: ProgramBuilder, op: Operation, *, axis: int = -1, epsilon: float = 1e-5
) -> list[Tensor]:
    x, scale = op.tensors()
    inverse = inverse_rms(b, x.shape, range(axis_in(axis, x.rank), x.rank), x.__getitem__, epsilon)
    return [b.map(lambda e, f, s: (e * f).astype(s.dtype) * s, x, inverse, scale, shape=x.shape), inverse]


@rule("SkipLayerNormalization", domain=MICROSOFT, dtypes=FLOATS)
def skip_layer_normalization(b: ProgramBuilder, op: Operation, *, epsilon: float = 1e-12) -> list[Tensor]:
    x = _with_skip(b, op, bias=4)
    mean, inverse = statistics(b, x, [x.rank - 1], epsilon)
    y = b.map(lambda e, m, f, s: (e - m) * f * s, x, mean, inverse, op.tensor(2), shape=x.shape)
    return [b.map(operator.add, y, op.tensor(3), shape=x.shape) if op.has(3) else y, mean, inverse, x]


@rule("SkipSimplifiedLayerNormalization", domain=MICROSOFT, dtypes=FLOATS)
def skip_simplified_layer_normalization(
    b: ProgramBuilder, op: Operation, *, epsilon: float = 1e-12
) -> list[Tensor]:
    x = _with_skip(b, op, bias=3)
    inverse = inverse_rms(b, x.shape, [x.rank - 1], x.__getitem__, epsilon)
    return [b.map(lambda e, f, s: e * f * s, x, inverse, op.tensor(2), shape=x.shape), inverse, inverse, x]


@rule("EmbedLayerNormalization", domain=MICROSOFT, dtypes=("int32",), attributes={"mask_index_type": (0, 1)})
def embed_layer_normalization(b: ProgramBuilder, op: Operation, *, epsilon: float = 1e-12) -> list[Tensor]:
    ids, words, positions, gamma, beta = map(op.tensor, (0, 2, 3, 5, 6))
    batch, length = ids.shape
    width = words.shape[1]

    def embedding(table: Tensor, rows: Tensor) -> Tensor:
        b.require_shape(table.shape[1:], (width,), "the embeddings must be equally wide")
        b.require_if_empty(table.shape[0], rows.size, "an index into an empty table is out of bounds")
        return b.compute(
            (*rows.shape, width), lambda i: fetch(table, (0, i[2]), {0: rows[i[:2]]}, wraps=False)
        )

    shape: Shape = (batch, length, width)
    if op.has(8):
        b.require_shape(op.tensor(8).shape[1:], (length,), "there must be one position for each token")
        placed = embedding(positions, op.tensor(8))
    else:
        b.require_at_most(length, positions.shape[0], "the sequence is longer than the table of positions")
        b.require_shape(positions.shape[1:], (width,), "the embeddings must be equally wide")
        placed = b.compute((length, width), positions.__getitem__)
    x = b.map(operator.add, embedding(words, ids), placed, shape=shape)
    if op.has(1):
        b.require_shape(op.tensor(1).shape, ids.shape, "there must be one segment for each token")
        x = b.map(operator.add, x, embedding(op.tensor(4), op.tensor(1)), shape=shape)
    mean, inverse = statistics(b, x, [2], epsilon)
    y = b.map(lambda e, m, f, s, t: (e - m) * f * s + t, x, mean, inverse, gamma, beta, shape=shape)
    if not op.has(7):
        return [y, b.zeros((batch,), "int32"), x]
    mask = op.tensor(7)
    b.require_shape(mask.shape, ids.shape, "the mask must have the shape of the ids")
    return [y, b.reduce("add", (batch,), (length,), lambda i, r: equal(mask[i + r], 1).astype("int32")), x]


def _with_skip(b: ProgramBuilder, op: Operation, bias: int) -> Tensor:
    if op.wants(1) or op.wants(2):
        raise Unsupported("its outputs for training are not implemented")
    x = b.map(operator.add, op.tensor(0), op.tensor(1), shape=op.shape)
    return b.map(operator.add, x, op.tensor(bias), shape=op.shape) if op.has(bias) else x
