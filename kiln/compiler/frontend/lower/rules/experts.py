"""Mixtures of experts: each token passes through the few of many small networks that its router chooses."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from kiln.compiler.frontend.lower import routing
from kiln.compiler.frontend.lower.block_products import block_operands
from kiln.compiler.frontend.lower.expert_layers import Layer, block_layers, float_layers, is_gated
from kiln.compiler.frontend.lower.operation import Operation
from kiln.compiler.frontend.lower.registry import ANY_VALUE, MICROSOFT, rule
from kiln.compiler.frontend.lower.rules.activations import gelu, swish
from kiln.compiler.frontend.lower.rules.block_quantization import rounds_to_bytes
from kiln.compiler.ir import dims
from kiln.compiler.ir.block_weights import BlockWeights
from kiln.compiler.ir.dims import Shape
from kiln.compiler.ir.expr import Expr, Tensor, call, lookup, select
from kiln.compiler.ir.program import StackedMatMul
from kiln.compiler.ir.program_builder import ProgramBuilder, Unsupported

_ACTIVATIONS: dict[str, Callable[[Expr], Expr]] = {
    "identity": lambda x: x,
    "relu": lambda x: select(x > 0, x, 0),
    "gelu": partial(gelu, approximate="tanh"),
    "silu": swish,
}
# What ORT's CPU kernels implement, since only they can vouch for a result.
_SHARED_ATTRIBUTES = {
    "activation_type": (*_ACTIVATIONS, "swiglu"),
    "swiglu_fusion": (0, 1),
    "swiglu_limit_after_activation": (0,),
    "use_sparse_mixer": (0,),
    **dict.fromkeys(["activation_alpha", "activation_beta", "swiglu_limit"], ANY_VALUE),
}
_DTYPES = ("float16", "float32")
_ROUTER_WEIGHTS = 14
_LEAST_QUANTIZED_SHARE = 1e-8  # QMoE skips an expert whose share is no more


@rule("MoE", domain=MICROSOFT, dtypes=_DTYPES, attributes=_SHARED_ATTRIBUTES)
def mixture(b: ProgramBuilder, op: Operation, *, k: int = 1, normalize_routing_weights: int = 0) -> Tensor:
    layers = float_layers(b, op)
    chosen, best = _route(b, op, k, ties_go_later=True)
    shares = routing.softmax_shares(b, best, best if normalize_routing_weights else op.tensor(1))
    return _mixed(b, op, _through_experts(b, op, layers, chosen), shares, 0)


@rule(
    "QMoE",
    domain=MICROSOFT,
    dtypes=_DTYPES,
    attributes={
        **_SHARED_ATTRIBUTES,
        "expert_weight_bits": (2, 4, 8),
        "quant_type": ("int",),
        "weights_prepacked": (-1, 0, 1),
    },
)
def quantized_mixture(
    b: ProgramBuilder,
    op: Operation,
    *,
    k: int = 1,
    normalize_routing_weights: int = 0,
    expert_weight_bits: int = 4,
    block_size: int = 0,
    accuracy_level: int = 0,
    weights_prepacked: int = -1,
) -> Tensor:
    """ORT has a kernel of its own for prepacked weights, which routes differently and rounds nothing."""
    bits, is_prepacked = expert_weight_bits, weights_prepacked == 1
    if is_prepacked and (bits != 4 or op.has(_ROUTER_WEIGHTS)):
        raise Unsupported("prepacked weights are implemented only with 4 bits and without router_weights")
    layers = block_layers(b, op, bits, block_size, is_prepacked)
    # ORT has no float kernel for blocks of 8 bits, and no integer one for those of 2.
    if block_size and not is_prepacked and rounds_to_bytes({8: 4, 4: accuracy_level, 2: 0}[bits], block_size):
        layers = [replace(layer, in_bytes=layer.sizes[2] % block_size == 0) for layer in layers]
    chosen, best = _route(b, op, k, ties_go_later=not is_prepacked)
    if op.has(_ROUTER_WEIGHTS):
        given = op.tensor(_ROUTER_WEIGHTS)
        b.require_shape(given.shape, op.tensor(1).shape, "each score of the router needs one weight")
        shares = routing.of_chosen(b, given, chosen)
        shares = routing.normalized(b, shares) if normalize_routing_weights else shares
    else:
        is_among_all = is_prepacked and not normalize_routing_weights
        shares = routing.softmax_shares(b, best, op.tensor(1) if is_among_all else best)
    return _mixed(b, op, _through_experts(b, op, layers, chosen), shares, _LEAST_QUANTIZED_SHARE)


def _route(b: ProgramBuilder, op: Operation, k: int, *, ties_go_later: bool) -> tuple[Tensor, Tensor]:
    """The chosen experts and their scores."""
    x, scores, experts = op.tensor(0), op.tensor(1), len(op.array(2))
    if x.rank not in (2, 3) or not 1 <= k <= experts:
        raise Unsupported("it needs an input of rank 2 or 3, and a k from 1 to the number of experts")
    shape = dims.product(x.shape[:-1]), experts
    b.require_shape(scores.shape, shape, "each token needs one score for each expert")
    scores = b.compute(shape, scores.__getitem__)
    chosen = routing.best_experts(b, scores, k, ties_go_later=ties_go_later)
    return chosen, routing.of_chosen(b, scores, chosen)


def _through_experts(b: ProgramBuilder, op: Operation, layers: Sequence[Layer], chosen: Tensor) -> Tensor:
    """[tokens, k, hidden]. A gate is a product of its own, so that the activation becomes an epilogue."""
    (first, second), x = layers, op.tensor(0)
    b.require(x.shape[-1] - first.sizes[2], "the input must be as wide as the experts")
    tokens = b.reshape(x, (chosen.shape[0], 1, first.sizes[2]))
    if is_gated(op):
        halves = (_projected(b, tokens, first.alternate_columns(nth), chosen) for nth in (0, 1))
        inner = b.map(partial(_swiglu, op.node.attributes), *halves)
    else:
        activation = _ACTIVATIONS[op.node.attributes.get("activation_type", "relu")]
        inner = b.map(activation, _projected(b, tokens, first, chosen))
    return _projected(b, inner, second, chosen)


def _swiglu(attributes: Mapping[str, Any], gate: Expr, linear: Expr) -> Expr:
    if (limit := attributes.get("swiglu_limit", math.inf)) < math.inf:
        gate, linear = call("min", gate, limit), call("max", call("min", linear, limit), -limit)
    alpha: float = attributes.get("activation_alpha", 1.0)
    beta: float = attributes.get("activation_beta", 0.0)
    return swish(gate, alpha=alpha) * (linear + beta)


def _projected(b: ProgramBuilder, x: Tensor, layer: Layer, chosen: Tensor) -> Tensor:
    weights, bias = layer.weights, layer.bias
    parts = block_operands(b, x, weights, layer.in_bytes) if isinstance(weights, BlockWeights) else (x,)
    left = tuple(b.broadcast(part, (*chosen.shape, part.shape[-1])) for part in parts)
    y = b.add(StackedMatMul(Tensor((*chosen.shape, layer.sizes[1]), "float32"), left, chosen, weights))
    if bias is None:
        return y
    return b.compute(y.shape, lambda i: y[i] + bias[lookup(chosen[i[:2]], bias.shape[0]), i[2]])


def _mixed(b: ProgramBuilder, op: Operation, results: Tensor, shares: Tensor, least: float) -> Tensor:
    """An expert whose share is not above `least` adds nothing, not even a NaN."""
    tokens, k, hidden = results.shape

    def term(i: Shape, r: Shape) -> Expr:
        share = shares[i[0], r[0]]
        return select(share > least, share * results[i[0], r[0], i[1]], 0)

    return b.reshape(b.reduce("add", (tokens, hidden), [k], term), op.shape)
