"""Take ONNX Runtime's own words, with their status codes and C++ signatures, out of a message."""

import re

from kiln.base.errors import quote

_ORT_TEXT = re.compile(r"""[\s:('"]*(?:\b[A-Z]\w+: )?\[ONNXRuntimeError\].*""", re.DOTALL)
_FAILED_NODE = re.compile(r"while running (\w+) node\. Name:\\?'(.*?)\\?'")


def without_ort_text(message: str) -> str:
    """Of a message that ends in such words, there stays only the node that they name."""
    if not (found := _ORT_TEXT.search(message)):
        return message
    own = message[: found.start()] or "ONNX Runtime failed"
    if nodes := _FAILED_NODE.findall(found[0]):
        op_type, name = nodes[-1]  # Those before it own the bodies around it.
        return f"{own} at the {op_type} node {quote(name)}" if name else f"{own} at a {op_type} node"
    return own
