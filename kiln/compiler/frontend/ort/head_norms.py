"""Spells out the norms of queries and keys that GroupQueryAttention takes on ORT's GPU providers alone.

GenAI's builder writes them for Qwen3 and Gemma on CUDA. The reference, ORT's CPU provider, refuses them.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import onnx

from kiln.base.file_contents import contains
from kiln.compiler.frontend.ort.unsigned_weights import parse

_ATTENTION = "GroupQueryAttention"
_GAINS = slice(14, 16)
_DEFAULT_EPSILON = 1e-6


def with_head_norms_apart(model: Path | bytes | onnx.ModelProto) -> onnx.ModelProto | None:
    """None if it has none."""
    if not isinstance(model, onnx.ModelProto):
        word = _ATTENTION.encode()
        if not (word in model if isinstance(model, bytes) else contains(model, word)):
            return None
        model = parse(model)
    return model if _rewrite(model.graph) else None


def _has_norms(node: onnx.NodeProto) -> bool:
    is_attention = (node.domain, node.op_type) == ("com.microsoft", _ATTENTION)
    return is_attention and sum(map(bool, node.input[_GAINS])) == 2


def _rewrite(graph: onnx.GraphProto) -> bool:
    """Whether it or a body had any."""
    changed = False
    for position, node in reversed(list(enumerate(graph.node))):
        for body in (each.g for each in node.attribute if each.HasField("g")):
            changed |= _rewrite(body)
        for made in reversed(list(_norms_before(node)) if _has_norms(node) else []):
            graph.node.insert(position, made)
            changed = True
    return changed


def _norms_before(attention: onnx.NodeProto) -> Iterator[onnx.NodeProto]:
    """The attention then reads their results."""
    attributes = {each.name: onnx.helper.get_attribute_value(each) for each in attention.attribute}
    heads, kv_heads = attributes["num_heads"], attributes["kv_num_heads"]
    query_gain, key_gain = attention.input[_GAINS]
    attention.input[_GAINS] = ["", ""]
    parts = [(heads, query_gain), (kv_heads, key_gain), (kv_heads, "")]
    is_packed = not attention.input[1]
    for position, held in enumerate([parts] if is_packed else [parts[:1], parts[1:2]]):
        name = f"{attention.output[0]} (normalised input {position})"
        epsilon = attributes.get("qk_norm_epsilon", _DEFAULT_EPSILON)
        yield from _normalised(attention.input[position], name, held, epsilon)
        attention.input[position] = name


def _normalised(x: str, y: str, parts: Sequence[tuple[int, str]], epsilon: float) -> Iterator[onnx.NodeProto]:
    """Along its last axis `x` has so many heads for each gain. Those with none stay as they are."""
    node, counts = onnx.helper.make_node, [count for count, _ in parts]
    for name, values in (("lead", [0, 0, sum(counts)]), ("counts", counts)):
        yield node("Constant", [], [f"{y} {name}"], value=onnx.numpy_helper.from_array(np.array(values)))
    yield node("Shape", [parts[0][1]], [f"{y} width"])
    yield node("Concat", [f"{y} lead", f"{y} width"], [f"{y} in heads"], axis=0)
    yield node("Reshape", [x, f"{y} in heads"], [f"{y} heads"])
    pieces = [f"{y} part {nth}" for nth in range(len(parts))]
    yield node("Split", [f"{y} heads", f"{y} counts"], pieces, axis=2)
    results = [f"{piece} scaled" if gain else piece for piece, (_, gain) in zip(pieces, parts, strict=True)]
    for piece, (_, gain), result in zip(pieces, parts, results, strict=True):
        if gain:
            yield node("SimplifiedLayerNormalization", [piece, gain], [result], axis=-1, epsilon=epsilon)
    yield node("Concat", results, [f"{y} joined"], axis=2)
    yield node("Shape", [x], [f"{y} shape"])
    yield node("Reshape", [f"{y} joined", f"{y} shape"], [y])
