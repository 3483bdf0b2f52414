"""The layers of linear-attention models, which carry a state of fixed size from call to call."""

from __future__ import annotations

import math
import operator
from functools import partial

from kiln.compiler.frontend.lower.operation import Operation
from kiln.compiler.frontend.lower.registry import ANY_VALUE, rule
from kiln.compiler.frontend.lower.scalars import piecewise
from kiln.compiler.ir import dims
from kiln.compiler.ir.dims import Shape
from kiln.compiler.ir.expr import Expr, Tensor, call, const, if_less
from kiln.compiler.ir.program_builder import ProgramBuilder, Unsupported

_TYPES = ("float16", "float32")
_PAST, _DECAY, _BETA = 3, 4, 5


@rule("CausalConvWithState", since=27, dtypes=_TYPES, attributes={"activation": ("none", "silu", "swish")})
def causal_conv(b: ProgramBuilder, op: Operation, *, activation: str = "none") -> list[Tensor]:
    x, weights = op.tensor(0), op.tensor(1)
    batch, channels, length = x.shape
    taps = weights.shape[-1]
    b.require_shape(weights.shape, (channels, 1, taps), "there must be one filter for each channel")
    past = op.tensor(_PAST) if op.has(_PAST) else b.zeros((batch, channels, taps - 1), x.dtype)
    b.require_shape(past.shape, (batch, channels, taps - 1), "the state must be one shorter than a filter")
    joined = b.compute(
        (batch, channels, taps - 1 + length),
        lambda i: if_less(i[2], taps - 1, past[i], x[*i[:2], i[2] - taps + 1]),
    )
    result = b.reduce(
        "add", x.shape, (taps,), lambda i, r: joined[*i[:2], i[2] + r[0]] * weights[i[1], 0, r[0]]
    )
    if op.has(2):
        result = b.map(operator.add, result, b.reshape(op.tensor(2), (channels, 1)))
    if activation != "none":
        result = b.map(lambda z: z * call("sigmoid", z), result)
    return [result, b.compute(past.shape, lambda i: joined[*i[:2], length + i[2]])]


@rule(
    "LinearAttention",
    since=27,
    dtypes=_TYPES,
    attributes={"update_rule": ("linear", "gated", "delta", "gated_delta"), "chunk_size": ANY_VALUE},
)
def linear_attention(
    b: ProgramBuilder,
    op: Operation,
    *,
    q_num_heads: int,
    kv_num_heads: int,
    scale: float = 0.0,
    update_rule: str = "gated_delta",
) -> list[Tensor]:
    """The columns of a head's state are independent, so they are the lanes, and it is updated in place.

    Below its rows lie one for what it recalls of a key, and then those of the results. Each token takes
    passes over the state: to recall, to update, and one for each query.
    """
    batch, steps, _ = op.tensor(0).shape
    heads, group = kv_num_heads, q_num_heads // kv_num_heads
    depth, width = op.tensor(0).shape[2] // q_num_heads, op.tensor(2).shape[2] // heads
    if not isinstance(depth, int) or depth < 1:
        raise Unsupported("the width of its heads is not fixed")

    def by_head(position: int, *shape: dims.Dim) -> Tensor:
        x = op.tensor(position)
        b.require_shape(
            x.shape, (batch, steps, dims.product(shape)), f"input {position} must fit the queries"
        )
        return b.reshape(x, (batch, steps, *shape))

    query, key, value = by_head(0, heads, group, depth), by_head(1, heads, depth), by_head(2, heads, width)
    decay = rates = None
    if "gated" in update_rule:
        logs = by_head(_DECAY, heads, 1 if op.tensor(_DECAY).shape[-1] == heads else depth)
        decay = b.map(partial(call, "exp"), logs)
    if "delta" in update_rule:
        rates = by_head(_BETA, 1 if op.tensor(_BETA).shape[-1] == 1 else heads)
    past = op.tensor(_PAST) if op.has(_PAST) else b.zeros((batch, heads, depth, width), value.dtype)
    b.require_shape(past.shape, (batch, heads, depth, width), "the state must fit the keys and values")
    start = b.lengthen(past, 2, 1 + steps * group)
    rows, skipped = Tensor(start.shape, start.dtype), int(rates is None)

    def write(i: Shape, r: Shape) -> tuple[Shape, Expr]:
        (n, head, column), (step, phase, row) = i, (r[0], r[1] + skipped, r[2])
        token, result = (n, step, head), depth + 1 + step * group + phase - 2
        state, recalled = rows[n, head, row, column], rows[n, head, depth, column]
        kept = state * decay[*token, row] if decay else state
        news = rates[token] * (value[*token, column] - recalled) if rates else value[*token, column]
        values = [
            if_less(0, row, recalled, const(0, rows.dtype)) + kept * key[*token, row],
            kept + key[*token, row] * news,
            rows[n, head, result, column] + query[*token, phase - 2, row] * state,
        ]
        target = depth + dims.minimum(phase, 1) * (row - depth) + dims.clamp(phase - 1, 0, 1) * (result - row)
        return (n, head, target, column), piecewise(phase, range(3), values.__getitem__)

    b.scatter_in_order(rows, start, (batch, heads, width), (steps, 2 + group - skipped, depth), write)
    factor = scale or 1 / math.sqrt(depth)
    output = b.compute(
        (batch, steps, heads, group, width),
        lambda i: rows[i[0], i[2], depth + 1 + i[1] * group + i[3], i[4]] * factor,
    )
    return [b.reshape(output, op.shape), b.compute(past.shape, rows.__getitem__)]
