"""Makes the rows that a sliding_window_cache leaves unused keep the past's values, as Kiln's do.

ONNX Runtime returns whatever was in memory there, with which nothing can be compared.
"""

from typing import Any

import numpy as np
import onnx

_PASTS, _LAST_KEYS = slice(3, 5), 5


def with_unused_rows_kept(attention: onnx.NodeProto) -> list[onnx.NodeProto]:
    attributes = {each.name: onnx.helper.get_attribute_value(each) for each in attention.attribute}
    pasts = attention.input[_PASTS]
    if not (attributes.get("sliding_window_cache") and len(pasts) == 2 and all(pasts)):
        return [attention]
    nodes = [attention]

    def add(op_type: str, *inputs: str, **settings: Any) -> str:
        nodes.append(
            onnx.helper.make_node(op_type, inputs, [f"{attention.output[0]} (rows {len(nodes)})"], **settings)
        )
        return str(nodes[-1].output[0])

    def number(value: int | list[int]) -> str:
        return add("Constant", value=onnx.numpy_helper.from_array(np.array(value, np.int64)))

    zero, one = number(0), number(1)
    room = add("Gather", add("Shape", pasts[0]), number(2))
    last = add("Cast", attention.input[_LAST_KEYS], to=onnx.TensorProto.INT64)
    at_once = add("Sub", room, number(attributes.get("local_window_size", 0) - 1))
    # Rows are dropped that many at a time, once the last token has no room.
    excess = add("Sub", add("Add", last, at_once), room)
    dropped = add("Mul", add("Div", add("Max", excess, zero), at_once), at_once)
    last_row = add("Reshape", add("Sub", last, dropped), number([-1, 1, 1, 1]))
    is_unused = add("Greater", add("Reshape", add("Range", zero, room, one), number([-1, 1])), last_row)
    for position, (past, present) in enumerate(zip(pasts, attention.output[1:3], strict=False), 1):
        if present:
            attention.output[position] = f"{present} (with unused rows)"
            nodes.append(
                onnx.helper.make_node("Where", [is_unused, past, attention.output[position]], [present])
            )
    return nodes
