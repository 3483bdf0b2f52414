"""Loops whose bodies are exact, so that any difference lies in how the iterations are strung together."""

import numpy as np
from onnx import helper, numpy_helper

from tests.fuzz.cases import element_type
from tests.fuzz.generators.registry import generates

_TYPES = ("float32", "float64", "int32", "int64")


def _body(nodes, inputs, outputs):
    def declared(values):
        return [
            helper.make_tensor_value_info(name, element_type(dtype), shape) for name, dtype, shape in values
        ]

    made = [
        helper.make_node(op, reads.split(), [name], **attributes) for name, op, reads, attributes in nodes
    ]
    return helper.make_graph(made, "body", declared(inputs), declared(outputs))


@generates("Scan")
def scan(g):
    x = g.first(1, dtypes=_TYPES)
    axis, out_axis = g.axis(x), g.axis(x)
    step = [size for position, size in enumerate(x.shape) if position != axis % x.rank]
    state, row, after, result = (
        (name, x.dtype, [None] * len(step)) for name in ("state", "row", "after", "result")
    )
    nodes = [("after", "Sub", "row state", {}), ("result", "Mul", f"{g.pick('state', 'after')} row", {})]
    return g.node(
        g.operand(step, x.dtype),
        x,
        outputs=2,
        body=_body(nodes, [state, row], [after, result]),
        num_scan_inputs=1,
        scan_input_axes=[axis],
        scan_output_axes=[out_axis],
        scan_input_directions=g.optional([1]),
        scan_output_directions=g.optional([1]),
    )


@generates("Loop")
def loop(g):
    """Only a loop that is compiled whole, as the fuzzer builds one partition and nothing around it."""
    x, count = g.first(dtypes=_TYPES), g.pick(0, g.size(among=range(5)), g.between(1, 5))
    # With no iteration, ONNX Runtime stacks results of the sizes that the body declares.
    sizes = [size if isinstance(size, int) else None for size in x.shape]
    state, after, result = ((name, x.dtype, sizes) for name in ("state", "after", "result"))
    # The entry is the same in every iteration, and out of range if there are none.
    table, index = np.array([3, 1, 2], x.dtype), np.array(7 if count == 0 else g.between(0, 2))
    nodes = [
        ("still", "Identity", "on", {}),
        ("table", "Constant", "", {"value": numpy_helper.from_array(table)}),
        ("index", "Constant", "", {"value": numpy_helper.from_array(index)}),
        ("entry", "Gather", "table index", {}),
        ("count", "Cast", "counter", {"to": element_type(x.dtype)}),
        ("step", "Add", "count entry", {}),
        ("after", "Sub", "step state", {}),
        ("result", "Add", "after count", {}),
    ]
    body = _body(
        nodes, [("counter", "int64", []), ("on", "bool", []), state], [("still", "bool", []), after, result]
    )
    is_fixed = isinstance(count, int)
    trips = g.constant(count, "int64") if is_fixed else g.add("Size", g.operand([count], "float32"))
    return g.node(trips, g.constant(True), x, outputs=2, body=body)
