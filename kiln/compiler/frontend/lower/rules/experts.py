"""Mixtures of experts: each token passes through the few of many small networks that its router chooses."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from kiln.compiler.frontend.lower import routing
from kiln.compiler.frontend.lower.block_products import block_operands, unpacked_rows
from kiln.compiler.frontend.lower.operation import Operation
from kiln.compiler.frontend.lower.registry import ANY_VALUE, MICROSOFT, rule
from kiln.compiler.frontend.lower.rules.activations import gelu
from kiln.compiler.frontend.lower.rules.block_quantization import rounds_to_bytes
from kiln.compiler.ir import dims
from kiln.compiler.ir.block_weights import LONGEST_RUN, BlockWeights
from kiln.compiler.ir.dims import Shape
from kiln.compiler.ir.expr import Expr, Tensor, call, lookup, select
from kiln.compiler.ir.program import StackedMatMul
from kiln.compiler.ir.program_builder import ProgramBuilder, Unsupported, constant

_ACTIVATIONS: dict[str, Callable[[Expr], Expr]] = {
    "identity": lambda x: x,
    "relu": lambda x: select(x > 0, x, 0),
    "gelu": partial(gelu, approximate="tanh"),
    "silu": lambda x: x * call("sigmoid", x),
}
# What ORT's CPU kernels implement, since only they can vouch for a result.
_SHARED_ATTRIBUTES = {
    "activation_type": (*_ACTIVATIONS, "swiglu"),
    "swiglu_fusion": (0, 1),
    "swiglu_limit_after_activation": (0,),
    "use_sparse_mixer": (0,),
    **dict.fromkeys(["activation_alpha", "activation_beta", "swiglu_limit"], ANY_VALUE),
}
_BITS = (2, 4, 8)
_DTYPES = ("float16", "float32")
_ROUTER_WEIGHTS = 14
_LEAST_QUANTIZED_SHARE = 1e-8  # QMoE skips an expert whose share is no more


@dataclass(frozen=True)
class _Layer:
    """One projection of every expert."""

    weights: Tensor | BlockWeights  # as in `StackedMatMul`
    columns: int
    bias: Tensor | None
    in_bytes: bool = False

    def alternate_columns(self, first: int) -> _Layer:
        def halved(x: Tensor, axis: int) -> Tensor:
            assert x.data is not None
            return constant(x.data[:, first::2] if axis else x.data[first::2])

        weights = self.weights
        if isinstance(weights, BlockWeights):
            codes, scales = halved(weights.codes, 0), halved(weights.scales, 0)
            weights = replace(
                weights, codes=codes, scales=scales, zeros=weights.zeros and halved(weights.zeros, 0)
            )
        else:
            weights = halved(weights, 1)
        return _Layer(weights, self.columns // 2, self.bias and halved(self.bias, 1), self.in_bytes)


@rule("MoE", domain=MICROSOFT, dtypes=_DTYPES, attributes=_SHARED_ATTRIBUTES)
def mixture(b: ProgramBuilder, op: Operation, *, k: int = 1, normalize_routing_weights: int = 0) -> Tensor:
    layers = []
    for position, shape in zip((2, 4), _layer_shapes(op, 4, 1, third=6), strict=True):
        weights = constant(op.array(position))
        b.require_shape(weights.shape, shape, "the experts' weights must be [experts, outputs, inputs]")
        layers.append(_Layer(weights, shape[1], _bias(b, op, position + 1, shape)))
    chosen, best = _route(b, op, k)
    shares = routing.softmax_shares(b, best, best if normalize_routing_weights else op.tensor(1))
    return _mixed(b, op, _through_experts(b, op, layers, chosen), shares, 0)


@rule(
    "QMoE",
    domain=MICROSOFT,
    dtypes=_DTYPES,
    attributes={
        **_SHARED_ATTRIBUTES,
        "expert_weight_bits": _BITS,
        "quant_type": ("int",),
        "weights_prepacked": (-1, 0),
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
) -> Tensor:
    """Unlike MoE's, its softmax is always over the chosen experts alone."""
    layers, bits = [], expert_weight_bits
    for nth, shape in enumerate(_layer_shapes(op, 5, 8 // bits, third=8)):
        weights = _block_weights(b, op, nth, shape, bits, block_size)
        has_whole_blocks = block_size > 0 and shape[2] % block_size == 0
        # ORT has no float kernel for blocks of 8 bits, and no integer one for those of 2.
        level = {8: 4, 4: accuracy_level, 2: 0}[bits]
        in_bytes = has_whole_blocks and rounds_to_bytes(level, block_size)
        layers.append(_Layer(weights, shape[1], _bias(b, op, 4 + 3 * nth, shape), in_bytes))
    chosen, best = _route(b, op, k)
    if op.has(_ROUTER_WEIGHTS):
        given = op.tensor(_ROUTER_WEIGHTS)
        b.require_shape(given.shape, op.tensor(1).shape, "each score of the router needs one weight")
        shares = routing.of_chosen(b, given, chosen)
        shares = routing.normalized(b, shares) if normalize_routing_weights else shares
    else:
        shares = routing.softmax_shares(b, best, best)
    return _mixed(b, op, _through_experts(b, op, layers, chosen), shares, _LEAST_QUANTIZED_SHARE)


def _is_gated(op: Operation) -> bool:
    return bool(op.node.attributes.get("activation_type") == "swiglu")


def _layer_shapes(op: Operation, position: int, in_an_element: int, third: int) -> list[tuple[int, int, int]]:
    """The [experts, outputs, inputs] of both layers, from the weights of the second, at `position`."""
    second = op.array(position)
    if op.has(third) or (_is_gated(op) and not op.node.attributes.get("swiglu_fusion")):
        raise Unsupported("a gate in weights of its own is not implemented, as in ORT on a CPU")
    if op.node.attributes.get("swiglu_fusion") and not _is_gated(op):
        raise Unsupported("swiglu_fusion is implemented only for swiglu")
    if second.ndim != 3 or second.size == 0:
        raise Unsupported("its experts' weights are no stack of matrices")
    experts, hidden, inner = len(second), second.shape[1], second.shape[2] * in_an_element
    width = op.tensor(0).shape[-1]
    if width != hidden and width == inner:
        raise Unsupported(
            "its weights are [experts, inputs, outputs], as when prepacked for ORT's CUDA kernel"
        )
    return [(experts, inner * (1 + _is_gated(op)), hidden), (experts, hidden, inner)]


def _block_weights(
    b: ProgramBuilder, op: Operation, nth: int, shape: tuple[int, int, int], bits: int, block_size: int
) -> BlockWeights:
    """A scale for each column is one block that is as deep as the matrix."""
    experts, columns, depth = shape
    if block_size and (block_size < 16 or block_size.bit_count() != 1):
        raise Unsupported("its block size is no power of two from 16 up")
    block = block_size or depth + -depth % LONGEST_RUN
    rows, blocks = experts * columns, -(-depth // block)
    codes, scales = (constant(op.array(position + 3 * nth)) for position in (2, 3))
    b.require_shape(codes.shape, (experts, columns, depth * bits // 8), "the weights must suit the sizes")
    codes = b.lengthen(b.reshape(codes, (rows, codes.shape[2])), 1, (blocks * block - depth) * bits // 8)
    zeros = None
    if op.has(11 + nth):
        lead, count = (rows, blocks) if block_size else (experts, columns)
        packed = b.reshape(constant(op.array(11 + nth)), (lead, -(-count * bits // 8)))
        zeros = b.reshape(unpacked_rows(b, packed, count, bits), (rows, blocks))
    return BlockWeights(codes, b.reshape(scales, (rows, blocks)), zeros, bits, block)


def _bias(b: ProgramBuilder, op: Operation, position: int, shape: Shape) -> Tensor | None:
    """GenAI's builder writes zeros where a model has none."""
    if not op.has(position):
        return None
    b.require_shape(op.array(position).shape, shape[:2], "each column of an expert needs one bias")
    return op.tensor(position) if op.array(position).any() else None


def _route(b: ProgramBuilder, op: Operation, k: int) -> tuple[Tensor, Tensor]:
    """The chosen experts and their scores."""
    x, scores, experts = op.tensor(0), op.tensor(1), len(op.array(2))
    if x.rank not in (2, 3) or not 1 <= k <= experts:
        raise Unsupported("it needs an input of rank 2 or 3, and a k from 1 to the number of experts")
    shape = dims.product(x.shape[:-1]), experts
    b.require_shape(scores.shape, shape, "each token needs one score for each expert")
    scores = b.compute(shape, scores.__getitem__)
    chosen = routing.best_experts(b, scores, k)
    return chosen, routing.of_chosen(b, scores, chosen)


def _through_experts(b: ProgramBuilder, op: Operation, layers: Sequence[_Layer], chosen: Tensor) -> Tensor:
    """[tokens, k, hidden]. A gate is a product of its own, so that the activation becomes an epilogue."""
    (first, second), x = layers, op.tensor(0)
    b.require(x.shape[-1] - second.columns, "the input must be as wide as the experts")
    tokens = b.reshape(x, (chosen.shape[0], 1, second.columns))
    if _is_gated(op):
        halves = (_projected(b, tokens, first.alternate_columns(nth), chosen) for nth in (0, 1))
        inner = b.map(partial(_swiglu, op.node.attributes), *halves)
    else:
        activation = _ACTIVATIONS[op.node.attributes.get("activation_type", "relu")]
        inner = b.map(activation, _projected(b, tokens, first, chosen))
    return _projected(b, inner, second, chosen)


def _swiglu(attributes: Mapping[str, Any], gate: Expr, linear: Expr) -> Expr:
    if (limit := attributes.get("swiglu_limit", math.inf)) < math.inf:
        gate, linear = call("min", gate, limit), call("max", call("min", linear, limit), -limit)
    alpha, beta = attributes.get("activation_alpha", 1.0), attributes.get("activation_beta", 0.0)
    return gate * call("sigmoid", gate * alpha) * (linear + beta)


def _projected(b: ProgramBuilder, x: Tensor, layer: _Layer, chosen: Tensor) -> Tensor:
    weights, bias = layer.weights, layer.bias
    parts = block_operands(b, x, weights, layer.in_bytes) if isinstance(weights, BlockWeights) else (x,)
    left = tuple(b.broadcast(part, (*chosen.shape, part.shape[-1])) for part in parts)
    y = b.add(StackedMatMul(Tensor((*chosen.shape, layer.columns), "float32"), left, chosen, weights))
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
