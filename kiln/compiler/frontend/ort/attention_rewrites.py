"""Replaces each GroupQueryAttention of a model, in its bodies too, before ONNX Runtime opens it."""

from collections.abc import Callable
from pathlib import Path

import onnx

from kiln.base.file_contents import contains
from kiln.compiler.frontend.ort.unsigned_weights import parse

_ATTENTION = "GroupQueryAttention"

Rewrite = Callable[[onnx.NodeProto], list[onnx.NodeProto]]


def with_attention_rewritten(
    model: Path | bytes | onnx.ModelProto, *rewrites: Rewrite
) -> onnx.ModelProto | None:
    """None if they add no node."""
    if not isinstance(model, onnx.ModelProto):
        word = _ATTENTION.encode()
        if not (word in model if isinstance(model, bytes) else contains(model, word)):
            return None
        model = parse(model)
    changes = [_rewrite(model.graph, rewrite) for rewrite in rewrites]
    return model if any(changes) else None


def _rewrite(graph: onnx.GraphProto, rewrite: Rewrite) -> bool:
    changed = False
    for position, node in reversed(list(enumerate(graph.node))):
        for body in (each.g for each in node.attribute if each.HasField("g")):
            changed |= _rewrite(body, rewrite)
        if (node.domain, node.op_type) == ("com.microsoft", _ATTENTION) and len(made := rewrite(node)) > 1:
            for each in reversed(made):
                graph.node.insert(position + 1, each)
            del graph.node[position]
            changed = True
    return changed
