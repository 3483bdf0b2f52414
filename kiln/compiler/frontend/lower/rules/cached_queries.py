"""GroupQueryAttention's attention, over whichever rows its cache holds."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from kiln.compiler.frontend.lower.rules.attention import softmax_or_zeros
from kiln.compiler.frontend.lower.rules.heads import LOWEST, Heads, merge_heads
from kiln.compiler.frontend.lower.rules.normalization import softmax_along
from kiln.compiler.ir import dims
from kiln.compiler.ir.dims import Dim, Shape
from kiln.compiler.ir.expr import Expr, Tensor, call, if_less, index_value, lookup, select
from kiln.compiler.ir.program_builder import ProgramBuilder


@dataclass(frozen=True)
class CachedQueries:
    b: ProgramBuilder
    query: Tensor
    starts: Tensor  # for each sequence, the tokens before the new ones
    lengths: Tensor  # and with them
    scale: float
    softcap: float
    is_causal: bool
    window: int  # negative if there is none
    is_flash: bool  # whether to follow ORT's flash kernel, or its plain one
    bias: Tensor | None
    sinks: Tensor | None  # for each head, a score that takes its share of the softmax and has no value

    def attend(self, caches: Sequence[Tensor], dropped: Tensor | None = None) -> Tensor:
        """`dropped` counts each sequence's tokens before the caches' first row."""
        b, starts, lengths = self.b, self.starts, self.lengths
        if dropped:
            starts, lengths = (b.map(lambda x, gone: x - gone, each, dropped) for each in (starts, lengths))

        def is_used(sample: Dim, slot: Dim) -> Expr:
            return index_value(slot) < lengths[sample]

        # An unused slot may hold NaN, which a weight of 0 would not remove. A fused attention never reads it.
        keys, values = (b.cast(cache, "float32") for cache in caches)
        used_values = b.compute(values.shape, lambda i: select(is_used(i[0], i[2]), values[i], 0))
        heads = Heads(b, self.query, keys, used_values)
        scores = heads.scores(self.scale)
        if self.softcap > 0:
            scores = b.map(lambda x: call("tanh", x / self.softcap) * self.softcap, scores)
        if self.bias:
            scores = _with_bias(b, scores, self.bias, dropped)

        def visible(i: Shape) -> Expr:
            after, key_position = starts[i[0]] + index_value(i[2]) + 1, index_value(i[3])
            score = select(is_used(i[0], i[3]), scores[i], -math.inf)
            if self.is_causal:
                score = select(key_position < after, score, -math.inf)
            if self.window < 0:
                return score
            # In the plain kernel, the window of a padding token stops at the sequence's last one.
            window_end = after if self.is_flash else call("min", after, lengths[i[0]])
            return select(window_end - self.window <= key_position, score, -math.inf)

        return merge_heads(b, heads.blend(self._softmax(b.compute(heads.shape, visible))))

    def _softmax(self, scores: Tensor) -> Tensor:
        if sinks := self.sinks:
            self.b.require_shape(sinks.shape, scores.shape[1:2], "each head needs one sink")
            return softmax_or_zeros(self.b, scores, -math.inf, lambda i: sinks[i[1]])
        return (
            softmax_or_zeros(self.b, scores, LOWEST) if self.is_flash else softmax_along(self.b, scores, [3])
        )


def _with_bias(b: ProgramBuilder, scores: Tensor, bias: Tensor, dropped: Tensor | None) -> Tensor:
    """It spans the total length, which a cache may exceed."""
    total = bias.shape[3]
    b.require_broadcast(bias.shape, (*scores.shape[:3], total))
    spread = b.broadcast(bias, (*scores.shape[:3], total))
    if dropped is None:
        spread = b.lengthen(spread, 3, dims.maximum(scores.shape[3] - total, 0))
        return b.compute(scores.shape, lambda i: scores[i] + spread[i])

    def biased(i: Shape) -> Expr:
        position = lookup(dropped[i[0]], dims.LARGEST_SIZE) + i[3]
        return scores[i] + if_less(position, total, spread[*i[:3], position], 0)

    return b.compute(scores.shape, biased)
