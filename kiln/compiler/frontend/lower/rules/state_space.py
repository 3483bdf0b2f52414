"""The layers of linear-attention models, which carry a state of fixed size from call to call."""

from __future__ import annotations

import math
import operator
from functools import partial, reduce

from kiln.compiler.frontend.lower.delta_rule import Tokens, in_chunks, one_token
from kiln.compiler.frontend.lower.operation import Operation
from kiln.compiler.frontend.lower.registry import ANY_VALUE, MICROSOFT, rule
from kiln.compiler.frontend.lower.rules.activations import softplus, swish
from kiln.compiler.frontend.lower.rules.linear import scaled
from kiln.compiler.frontend.lower.rules.normalization import inverse_rms
from kiln.compiler.frontend.lower.token_forms import by_token_count
from kiln.compiler.ir import dims
from kiln.compiler.ir.dims import Dim, Shape
from kiln.compiler.ir.expr import Expr, Tensor, call, if_less
from kiln.compiler.ir.program_builder import ProgramBuilder, Unsupported

_TYPES = ("float16", "float32")
_BIAS, _PAST, _DECAY, _BETA = 2, 3, 4, 5
_MOST_UNROLLED_TAPS = 8
_ACTIVATIONS = {"activation": ("none", "silu", "swish")}
_RULES = {"update_rule": ("linear", "gated", "delta", "gated_delta"), "chunk_size": ANY_VALUE}
_ONE_STATE = {"state_window": (0,)}


@rule("CausalConvWithState", since=27, dtypes=_TYPES, attributes=_ACTIVATIONS)
@rule(
    "CausalConvWithState",
    domain=MICROSOFT,
    dtypes=_TYPES,
    attributes={**_ACTIVATIONS, **_ONE_STATE, "ndim": (1,), "channels_last": (0,)},
)
def causal_conv(
    b: ProgramBuilder, op: Operation, *, activation: str = "none", dilation: int = 1
) -> list[Tensor]:
    x, weights = op.tensor(0), op.tensor(1)
    if x.rank != 3:
        raise Unsupported("its input must be of batch, channels and length")
    batch, channels, length = x.shape
    taps = weights.shape[-1]
    reach = (taps - 1) * dilation
    b.require_shape(weights.shape, (channels, 1, taps), "there must be one filter for each channel")
    past = op.tensor(_PAST) if op.has(_PAST) else b.zeros((batch, channels, reach), x.dtype)
    b.require_shape(
        past.shape, (batch, channels, reach), "the state must be as long as a filter reaches back"
    )
    by_tap = b.transpose(b.reshape(weights, (channels, taps)), (1, 0))

    def joined(i: Shape, position: Dim) -> Expr:
        return if_less(position, reach, past[*i[:2], position], x[*i[:2], position - reach])

    def term(i: Shape, tap: Dim) -> Expr:
        return joined(i, i[2] + tap * dilation) * by_tap[tap, i[1]]

    if isinstance(taps, int) and 0 < taps <= _MOST_UNROLLED_TAPS:
        result = b.compute(x.shape, lambda i: reduce(operator.add, (term(i, tap) for tap in range(taps))))
    else:
        result = b.reduce("add", x.shape, (taps,), lambda i, r: term(i, *r))
    if op.has(_BIAS):
        result = b.map(operator.add, result, b.reshape(op.tensor(_BIAS), (channels, 1)))
    if activation != "none":
        result = b.map(swish, result)
    return [result, b.compute(past.shape, lambda i: joined(i, length + i[2]))]


@rule("LinearAttention", since=27, dtypes=_TYPES, attributes=_RULES, widens=False)
@rule("LinearAttention", domain=MICROSOFT, dtypes=_TYPES, attributes={**_RULES, **_ONE_STATE}, widens=False)
def linear_attention(
    b: ProgramBuilder,
    op: Operation,
    *,
    q_num_heads: int,
    kv_num_heads: int,
    scale: float = 0.0,
    update_rule: str = "gated_delta",
) -> list[Tensor]:
    batch, count, _ = op.tensor(0).shape
    heads, depth = kv_num_heads, op.tensor(0).shape[2] // q_num_heads
    key_heads = op.tensor(1).shape[2] // depth if isinstance(depth, int) and depth > 0 else None
    if not (isinstance(depth, int) and isinstance(key_heads, int) and key_heads > 0):
        raise Unsupported("the width of its heads is not fixed")
    query_heads, width = min(q_num_heads, heads), op.tensor(2).shape[2] // heads
    b.require(heads % query_heads + heads % key_heads, "the states must divide among the queries and keys")

    def by_head(position: int, *shape: Dim) -> Tensor:
        x = op.tensor(position)
        b.require_shape(
            x.shape, (batch, count, dims.product(shape)), f"input {position} must fit the queries"
        )
        return b.reshape(b.cast(x, "float32"), (batch, count, *shape))

    decay = rate = None
    if "gated" in update_rule:
        logs = by_head(_DECAY, heads, 1 if op.tensor(_DECAY).shape[-1] == heads else depth)
        decay = b.map(partial(call, "exp"), logs)
    if "delta" in update_rule:
        rate = by_head(_BETA, 1 if op.tensor(_BETA).shape[-1] == 1 else heads)
    query = by_head(0, query_heads, q_num_heads // query_heads, depth)
    tokens = Tokens(query, by_head(1, key_heads, depth), by_head(2, heads, width), decay, rate)
    past = op.tensor(_PAST) if op.has(_PAST) else b.zeros((batch, heads, depth, width), "float32")
    b.require_shape(past.shape, (batch, heads, depth, width), "the state must fit the keys and values")
    forms = (partial(form, b, tokens, past) for form in (in_chunks, one_token))
    results, state = by_token_count(b, count, *forms)
    return [b.reshape(scaled(b, results, scale or 1 / math.sqrt(depth)), op.shape), state]


@rule("LinearAttentionGate", domain=MICROSOFT, dtypes=_TYPES)
def linear_attention_gate(b: ProgramBuilder, op: Operation) -> list[Tensor]:
    gate, bias, scale, *rates = op.tensors()
    for each in (bias, scale):
        b.require_shape(each.shape, gate.shape[-1:], "each head needs one bias and one scale")
    decay = b.map(lambda x, shift, factor: factor * softplus(x + shift), gate, bias, scale)
    return [decay, *(b.map(partial(call, "sigmoid"), rate) for rate in rates)]


@rule(
    "GatedRMSNorm", domain=MICROSOFT, dtypes=_TYPES, attributes={"activation": ("silu", "swish", "sigmoid")}
)
def gated_rms_norm(
    b: ProgramBuilder, op: Operation, *, epsilon: float = 1e-5, activation: str = "silu"
) -> Tensor:
    x, gain, gate = op.tensors()
    b.require_shape(gate.shape, x.shape, "each value needs one gate")
    heads, gates = (
        b.reshape(each, (*x.shape[:-1], x.shape[-1] // gain.size, gain.size)) for each in (x, gate)
    )
    inverse = inverse_rms(b, heads.shape, [x.rank], heads.__getitem__, epsilon)
    opened = partial(call, "sigmoid") if activation == "sigmoid" else swish
    return b.reshape(b.map(lambda v, r, g, z: v * r * g * opened(z), heads, inverse, gain, gates), x.shape)


@rule("GatedAdd", domain=MICROSOFT, dtypes=_TYPES)
def gated_add(b: ProgramBuilder, op: Operation) -> Tensor:
    if op.has(3):
        raise Unsupported("GatedAdd with gate_weight is not implemented")
    x, y, gate = op.tensors()
    b.require_shape(y.shape, x.shape, "the terms must have one shape")
    b.require_shape(gate.shape, (*x.shape[:-1], 1), "each row needs one gate")
    return b.map(lambda a, c, g: a + (c * g).astype(op.dtype).astype(a.dtype), x, y, gate)
