"""Spells out the norms of queries and keys that GroupQueryAttention takes on ORT's GPU providers alone.

GenAI's builder writes them for Qwen3 and Gemma on CUDA. The reference, ORT's CPU provider, refuses them.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import onnx

_GAINS = slice(14, 16)
_DEFAULT_EPSILON = 1e-6


def with_norms_apart(attention: onnx.NodeProto) -> list[onnx.NodeProto]:
    has_norms = sum(map(bool, attention.input[_GAINS])) == 2
    return [*(_norms_before(attention) if has_norms else ()), attention]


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
