"""Shapes of ONNX Runtime's own operators, which its optimisers and quantisers leave in models."""

from __future__ import annotations

from kiln.compiler.frontend.graph.geometry import window
from kiln.compiler.frontend.infer.node_view import NodeView, Undecided, axis_in
from kiln.compiler.frontend.infer.shapes.arithmetic import matrix_product
from kiln.compiler.frontend.infer.shapes.movement import concatenated
from kiln.compiler.frontend.infer.shapes.registry import MICROSOFT, Shapes, shape_rule
from kiln.compiler.ir.dims import Dim, Shape, maximum


@shape_rule("MoE QMoE", MICROSOFT)
@shape_rule("Gelu FastGelu BiasGelu QuickGelu BiasSoftmax BiasAdd GroupNorm RotaryEmbedding Trilu", MICROSOFT)
@shape_rule("QuantizeLinear DequantizeLinear QLinearSigmoid QLinearLeakyRelu QLinearSoftmax", MICROSOFT)
@shape_rule("GatedAdd GatedRMSNorm", MICROSOFT)
def _like_input(op: NodeView) -> Shapes:
    return [op.shape()]


@shape_rule("MRotaryEmbedding", MICROSOFT)
def _multimodal_rotary_embedding(op: NodeView) -> Shapes:
    shape, positions = op.shape(), op.value(1).shape
    if positions and len(positions) == 3:
        op.same(positions[1], shape[0])
        op.same(positions[2], shape[-2])
    return [shape]


@shape_rule("LinearAttentionGate", MICROSOFT)
def _linear_attention_gate(op: NodeView) -> Shapes:
    return [op.shape(), op.shape()]


@shape_rule("QLinearAdd QLinearMul", MICROSOFT)
def _quantized_binary(op: NodeView) -> Shapes:
    return [op.broadcast(op.shape(0), op.shape(3))]


@shape_rule("QLinearConcat", MICROSOFT)
def _quantized_concat(op: NodeView) -> Shapes:
    return concatenated(op, [op.shape(position) for position in op.present[2::3]])


@shape_rule("QLinearAveragePool", MICROSOFT)
def _quantized_pool(op: NodeView) -> Shapes:
    shape, first = op.shape(), 1 if op.attribute("channels_last") else 2
    kernel = op.attribute("kernel_shape")
    end = first + len(kernel)
    return [shape[:first] + window(op.node, shape[first:end], kernel).output + shape[end:]]


@shape_rule("QLinearGlobalAveragePool", MICROSOFT)
def _quantized_global_pool(op: NodeView) -> Shapes:
    shape = op.shape()
    ones = (1,) * (len(shape) - 2)
    return [(shape[0], *ones, shape[-1]) if op.attribute("channels_last") else (*shape[:2], *ones)]


@shape_rule("SkipLayerNormalization SkipSimplifiedLayerNormalization", MICROSOFT)
def _skip_layer_normalization(op: NodeView) -> Shapes:
    return [op.shape(), None, None, op.shape()]


@shape_rule("EmbedLayerNormalization", MICROSOFT)
def _embed_layer_normalization(op: NodeView) -> Shapes:
    shape = (*op.shape(0), op.shape(2)[1])
    return [shape, shape[:1], shape]


@shape_rule("FusedMatMul TransposeMatMul", MICROSOFT)
def _fused_matmul(op: NodeView) -> Shapes:
    def arranged(shape: Shape, side: str) -> Shape:
        if len(shape) > 2 and op.attribute(f"transBatch{side}"):
            shape = (*shape[1:-1], shape[0], shape[-1])
        if len(shape) > 1 and op.attribute(f"trans{side}"):
            shape = (*shape[:-2], shape[-1], shape[-2])
        return shape

    return [matrix_product(op, arranged(op.shape(0), "A"), arranged(op.shape(1), "B"))]


@shape_rule("MatMulNBits", MICROSOFT)
def _matmul_n_bits(op: NodeView) -> Shapes:
    return [matrix_product(op, op.shape(), (op.attribute("K"), op.attribute("N")))]


@shape_rule("GatherBlockQuantized", MICROSOFT)
def _gather_block_quantized(op: NodeView) -> Shapes:
    table = op.shape()
    if op.value(0).dtype == "uint8":
        table = (*table[:-1], table[-1] * (8 // op.attribute("bits", 4)))
    axis = axis_in(op.attribute("gather_axis", 0), len(table))
    return [table[:axis] + op.shape(1) + table[axis + 1 :]]


@shape_rule("Attention QAttention", MICROSOFT)
def _attention(op: NodeView) -> Shapes:
    widths = op.attribute("qkv_hidden_sizes")
    return [(*op.shape(0)[:2], widths[2] if widths else op.shape(1)[1] // 3), [None] * 5]


@shape_rule("MultiHeadAttention", MICROSOFT)
def _multi_head_attention(op: NodeView) -> Shapes:
    query, value = op.shape(0), op.shape(2)
    if len(query) != 3:
        raise Undecided
    width = value[2] if len(value) == 3 else value[1] * value[3]
    heads = op.attribute("num_heads")
    cache: list[Dim | None] = [query[0], heads, None]
    if len(value) == 3 and not op.has(8):
        cache[2] = value[1] + (op.shape(6)[2] if op.has(6) else 0)
    return [(*query[:2], width), (*cache, query[2] // heads), (*cache, width // heads)]


@shape_rule("GroupQueryAttention", MICROSOFT)
def _group_query_attention(op: NodeView) -> Shapes:
    batch, length, width = op.shape()
    heads, kv_heads = op.attribute("num_heads"), op.attribute("kv_num_heads")
    head_width = width // (heads if op.has(1) else heads + 2 * kv_heads)
    past = op.shape(3) if op.has(3) else None
    for position in (1, 2, 3, 4, 5):
        shape = op.value(position).shape if op.has(position) else None
        if shape and not isinstance(shape[0], int):
            op.same(shape[0], batch)
    for position in (3, 4) if past else ():
        op.same(op.shape(position)[3], head_width)
    (total,) = op.dims(6) if op.value(6).is_known else [None]
    # A past that is longer than the total is a buffer with room, and the present is as long.
    room = None if total is None else maximum(total, past[2] if past else 0)
    if past and op.attribute("sliding_window_cache"):
        room = past[2]
    cache = (batch, kv_heads, room, head_width)
    return [(batch, length, heads * head_width), cache, cache]
