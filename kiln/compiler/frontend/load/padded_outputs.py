"""The option `padded_outputs`: nodes that write zeros at the padded positions of outputs.

They are part of the graph, so the checks' original has them too, and the compiler proves the rest as usual.
"""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from kiln.base.errors import InvalidOptionsError
from kiln.compiler.frontend.graph.model import PaddingMask
from kiln.compiler.frontend.graph.scopes import unique_name
from kiln.compiler.frontend.load.interface import names_in

_OLDEST_OPSET = 11  # for Equal on floats


def with_zeros_at_padding(
    model: ir.Model, origins: Mapping[ir.Node, int], mask: PaddingMask
) -> dict[ir.Node, int]:
    """The new nodes count as part of the uploaded node that made the output."""
    if model.opset_imports.get("", model.opset_imports.get("ai.onnx", 0)) < _OLDEST_OPSET:
        raise InvalidOptionsError(
            f"padded_outputs needs opset {_OLDEST_OPSET}. Export the model with a later one."
        )
    graph, found, taken = model.graph, dict(origins), names_in(model)
    (given,) = (value for value in graph.inputs if value.name == mask.name)

    def add(
        output: ir.Value, op_type: str, *inputs: ir.Value, **attributes: ir.TensorProtocol | int
    ) -> ir.Value:
        node = ir.node(op_type, inputs, attributes, name=unique_name(f"{output.name}/{op_type}", taken))
        node.outputs[0].name = unique_name(f"{node.name}/result", taken)
        graph.append(node)
        found[node] = origins[output.producer() or next(iter(origins))]
        return node.outputs[0]

    for position, value in enumerate(list(graph.outputs)):
        if (rank := mask.token_outputs.get(str(value.name))) and value.dtype is not None:
            arrays = (
                np.array(mask.pad),
                np.array([0, 0] + [1] * (rank - 2)),
                np.zeros((), value.dtype.numpy()),
            )
            pad, shape, zero = (add(value, "Constant", value=ir.tensor(array)) for array in arrays)
            is_pad = add(value, "Equal", add(value, "Cast", given, to=int(ir.DataType.DOUBLE)), pad)
            result = add(value, "Where", add(value, "Reshape", is_pad, shape), zero, value)
            name, value.name = value.name, unique_name(f"{value.name}/unpadded", taken)
            result.name, result.type, result.shape = name, value.type, value.shape
            graph.outputs[position] = result
    return {node: found[node] for node in graph}
