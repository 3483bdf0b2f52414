"""Loops whose bodies are exact, so that any difference lies in how the iterations are strung together."""

from onnx import helper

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
    x = g.first(dtypes=_TYPES)
    state, after, result = ((name, x.dtype, [None] * x.rank) for name in ("state", "after", "result"))
    nodes = [
        ("still", "Identity", "on", {}),
        ("count", "Cast", "counter", {"to": element_type(x.dtype)}),
        ("after", "Sub", "count state", {}),
        ("result", "Add", "after count", {}),
    ]
    body = _body(
        nodes, [("counter", "int64", []), ("on", "bool", []), state], [("still", "bool", []), after, result]
    )
    return g.node(g.constant(g.between(1, 5), "int64"), g.constant(True), x, outputs=2, body=body)
