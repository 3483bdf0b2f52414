"""Scaled dot-product attention, as ONNX defines it."""

from __future__ import annotations

import math
from collections.abc import Callable

from kiln.compiler.frontend.lower.operation import Operation
from kiln.compiler.frontend.lower.registry import rule
from kiln.compiler.frontend.lower.rules.heads import LOWEST, Heads, after_past, merge_heads, split_heads
from kiln.compiler.frontend.lower.rules.normalization import softmax_along
from kiln.compiler.frontend.lower.scalars import finite_range
from kiln.compiler.ir.dims import Dim, Shape
from kiln.compiler.ir.expr import Expr, Tensor, call, const, if_less, index_value, lookup, select
from kiln.compiler.ir.program import broadcast_index
from kiln.compiler.ir.program_builder import ProgramBuilder, Unsupported

_QUERY, _KEY, _VALUE, _MASK, _PAST_KEY, _PAST_VALUE, _VALID_KEYS = range(7)


@rule(
    "Attention",
    since=23,
    dtypes=("float16", "float32"),
    attributes={"softmax_precision": (1, 11), "qk_matmul_output_mode": (0, 1, 2, 3)},
)
def attention(
    b: ProgramBuilder,
    op: Operation,
    *,
    q_num_heads: int = 0,
    kv_num_heads: int = 0,
    scale: float | None = None,
    softcap: float = 0.0,
    is_causal: int = 0,
    left_window_size: int = -1,
    right_window_size: int = -1,
    qk_matmul_output_mode: int = 0,
) -> list[Tensor]:
    if op.dtype == "float16" and op.wants(3) and qk_matmul_output_mode == 2:
        raise Unsupported("masked float16 scores as an output are not implemented")
    key = after_past(b, op, _PAST_KEY, split_heads(b, op.tensor(_KEY), kv_num_heads))
    value = after_past(b, op, _PAST_VALUE, split_heads(b, op.tensor(_VALUE), kv_num_heads))
    query = split_heads(b, op.tensor(_QUERY), q_num_heads)
    heads = Heads(b, query, *(_for_each_sequence(b, op, x, query.shape[0]) for x in (key, value)))
    scores = heads.scores(scale)
    capped = b.map(lambda x: call("tanh", x / softcap) * softcap, scores) if softcap > 0 else scores
    # ORT's kernel hides a key with the lowest finite number. From opset 25, ORT follows the standard.
    hidden = LOWEST if op.node.opset < 25 else const(-math.inf, "float32")
    bias = _bias(heads, op, hidden, left_window_size, 0 if is_causal else right_window_size)
    if bias is None:
        masked, weights = capped, softmax_along(b, capped, [3])
    else:
        masked = b.compute(heads.shape, lambda i: _unless_unused(op, i, capped[i] + bias(i), hidden))
        weights = softmax_or_zeros(b, masked, hidden)
    y = heads.blend(weights)
    stages = (scores, capped, masked, weights)
    return [merge_heads(b, y) if len(op.shape) == 3 else y, key, value, stages[qk_matmul_output_mode]]


def _for_each_sequence(b: ProgramBuilder, op: Operation, x: Tensor, batch: Dim) -> Tensor:
    """From opset 25, ORT lets an operand with a batch of one serve every sequence."""
    return b.broadcast(x, (batch, *x.shape[1:])) if op.node.opset >= 25 else x


def _unless_unused(op: Operation, i: Shape, score: Expr, hidden: Expr) -> Expr:
    """A cache's slots past the valid length may hold anything, so their scores are replaced."""
    if not op.has(_VALID_KEYS) or op.node.opset >= 25:
        return score
    return select(index_value(i[3]) < op.tensor(_VALID_KEYS)[i[0]], score, hidden)


def _bias(
    heads: Heads, op: Operation, hidden: Expr, behind: int, ahead: int
) -> Callable[[Shape], Expr] | None:
    """What the mask, the window and the counts of valid keys add to a score. A negative reach is endless."""
    if behind < 0 and ahead < 0 and not op.has(_MASK) and not op.has(_VALID_KEYS):
        return None
    mask = _mask(heads, op, hidden) if op.has(_MASK) else lambda _: const(0, "float32")
    valid = op.tensor(_VALID_KEYS) if op.has(_VALID_KEYS) else None
    if valid is not None:
        valid = _for_each_sequence(heads.b, op, valid, heads.shape[0])
        heads.b.require_shape(valid.shape, heads.shape[:1], "each sequence needs one count of valid keys")
    past = op.tensor(_PAST_KEY).shape[2] if op.has(_PAST_KEY) else 0

    def bias(i: Shape) -> Expr:
        lead, result = index_value(i[3] - i[2] - past), mask(i)
        if valid is not None:
            count = valid[i[0]]
            if op.node.opset < 25:  # Only ORT's kernel refuses a count beyond the keys.
                count = index_value(lookup(count, heads.shape[3] + 1))
            lead = lead - count + index_value(heads.shape[2])
            result = select(index_value(i[3]) < count, result, hidden)
        if ahead >= 0:
            result = select(lead <= ahead, result, hidden)
        return select(lead >= -behind, result, hidden) if behind >= 0 else result

    return bias


def _mask(heads: Heads, op: Operation, hidden: Expr) -> Callable[[Shape], Expr]:
    """A mask may stop short of the last keys, and then hides them."""
    mask = op.tensor(_MASK)
    if mask.rank == 0 or mask.dtype not in ("bool", "float32"):
        raise Unsupported("its mask must be boolean or floating-point, and not a scalar")
    covered = (*heads.shape[:3], mask.shape[-1])
    heads.b.require_broadcast(mask.shape, covered)
    if op.node.opset < 25:  # Later, ORT cuts a longer one short.
        heads.b.require_at_most(covered[3], heads.shape[3], "the mask must not be longer than the keys")

    def read(i: Shape) -> Expr:
        element = mask[broadcast_index(i, mask.shape, covered)]
        if mask.dtype == "bool":
            element = select(element, 0, hidden)
        elif op.dtype == "float16" and hidden == LOWEST:
            element = select(element <= finite_range("float16")[0].astype("float32"), hidden, element)
        return if_less(i[3], covered[3], element, hidden)

    return read


def softmax_or_zeros(
    b: ProgramBuilder, x: Tensor, hidden: Expr | float, sink: Callable[[Shape], Expr] | None = None
) -> Tensor:
    """A query whose keys are all hidden attends to nothing. A row's `sink` is one more score."""
    peak = b.reduce_axes("max", x.shape, [3], x.__getitem__)
    shift = b.map(lambda largest: select(largest <= hidden, 0, largest), peak)
    powers = b.compute(x.shape, lambda i: call("exp", x[i] - shift[i]))
    total = b.reduce_axes("add", x.shape, [3], powers.__getitem__)

    def whole(i: Shape) -> Expr:
        return total[i] + call("exp", sink(i) - shift[i]) if sink else total[i]

    scale = b.compute(peak.shape, lambda i: select(peak[i] <= hidden, 0, 1 / whole(i)))
    return b.compute(x.shape, lambda i: powers[i] * scale[i])
