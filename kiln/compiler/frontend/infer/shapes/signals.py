"""Shapes of the operators on signals and sequences."""

from __future__ import annotations

from kiln.compiler.frontend.graph.model import Node
from kiln.compiler.frontend.infer.node_view import NodeView, Undecided, axis_in
from kiln.compiler.frontend.infer.shapes.registry import MICROSOFT, Shapes, shape_rule
from kiln.compiler.ir.dims import Dim, Shape


def default_dft_axis(node: Node) -> int:
    return 1 if node.opset < 20 else -2


@shape_rule("DFT")
def _dft(op: NodeView) -> Shapes:
    source = op.shape()
    axis = op.ints(2)[0] if op.has(2) else op.attribute("axis", default_dft_axis(op.node))
    axis = axis_in(axis, len(source))
    shape: list[Dim | None] = [*source[:-1], 2]
    if op.attribute("onesided") and op.attribute("inverse"):
        shape[axis] = shape[-1] = None
    else:
        shape[axis] = _bins(op.dims(1)[0] if op.has(1) else source[axis], op.attribute("onesided", 0))
    return [shape]


@shape_rule("STFT")
def _stft(op: NodeView) -> Shapes:
    signal, frames, bins = op.value(0).shape, None, None
    if op.has(2) or op.value(3).is_known:
        length = op.shape(2)[0] if op.has(2) else op.dims(3)[0]
        bins = _bins(length, op.attribute("onesided", 1))
        if signal and op.value(1).is_known:
            frames = (signal[1] - length) // op.dims(1)[0] + 1
    return [(signal[0] if signal else None, frames, bins, 2)]


def _bins(length: Dim, onesided: int) -> Dim:
    return length // 2 + 1 if onesided else length


@shape_rule("CausalConvWithState")
@shape_rule("CausalConvWithState", MICROSOFT)
def _causal_conv(op: NodeView) -> Shapes:
    if len(op.shape()) != 3 or any(map(op.attribute, ("channels_last", "input_channels"))):
        raise Undecided
    state = (*op.shape()[:2], (op.shape(1)[2] - 1) * op.attribute("dilation", 1))
    return [op.shape(), _state(op, state)]


@shape_rule("LinearAttention")
@shape_rule("LinearAttention", MICROSOFT)
def _linear_attention(op: NodeView) -> Shapes:
    batch, steps, width = op.shape()
    query_heads = op.attribute("q_num_heads")
    heads = op.attribute("v_num_heads") or op.attribute("kv_num_heads")
    value_width = op.shape(2)[2] // heads
    state = (heads, width // query_heads, value_width)
    results = (batch, steps, max(heads, query_heads) * value_width)
    return [results, _state(op, (batch, *state)), (batch, steps, *state)]


def _state(op: NodeView, shape: Shape) -> Shape | None:
    """The past's, where there is one, so that the two can be one buffer."""
    if op.has(3) and op.value(3).shape is not None:
        op.same(op.shape(3)[-len(shape)], shape[0])
        return op.shape(3)
    return None if op.attribute("state_window") else shape


@shape_rule("DynamicQuantizeLSTM", MICROSOFT)
def _quantized_lstm(op: NodeView) -> Shapes:
    steps, batch, _ = op.shape()
    state = (
        2 if op.attribute("direction") == "bidirectional" else 1,
        batch,
        op.node.attributes["hidden_size"],
    )
    return [(steps, *state), state, state]
