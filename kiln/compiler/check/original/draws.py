"""Make random ops repeat, so that the original and the artifact can be compared.

A seeded op's draws move on with each run, and only a new session repeats them. That is slow for a large
model, so where it can be done the op is replaced by a look-up in a table of draws.
"""

import math
import zlib

import numpy as np
import onnx
from onnx import helper, numpy_helper

from kiln.compiler.frontend.graph.model import Graph
from kiln.compiler.frontend.graph.protos import all_nodes
from kiln.compiler.frontend.infer.folding import RANDOM_OPS

_TABLE_SIZE = 4099  # a prime, so that rows of any usual length differ
_TABLED_OPS = ("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike")
_FIRST_WITH_ALLOWZERO, _FIRST_WITH_CAST_LIKE = 14, 15


def draws_at_random(graph: Graph) -> bool:
    return any(_is_random(node.op_type, len(node.inputs)) for node in graph.source.graph.all_nodes())


def needs_new_sessions(model: onnx.ModelProto) -> bool:
    """Whether some op is only seeded, after `make_repeatable`."""
    return any(_is_random(node.op_type, len(node.input)) for node in all_nodes(model.graph.node))


def make_repeatable(model: onnx.ModelProto) -> None:
    """Each op's draws follow from its output's name."""
    opset = max((each.version for each in model.opset_import if each.domain in ("", "ai.onnx")), default=0)
    _make_repeatable(model.graph, opset)


def _is_random(op_type: str, operands: int) -> bool:
    return op_type in RANDOM_OPS or (op_type == "Dropout" and operands > 2)


def _make_repeatable(graph: onnx.GraphProto, opset: int) -> None:
    for position in reversed(range(len(graph.node))):
        node = graph.node[position]
        for attribute in node.attribute:
            if attribute.HasField("g"):
                _make_repeatable(attribute.g, opset)
        if not _is_random(node.op_type, len(node.input)):
            continue
        seed, given = zlib.crc32(node.output[0].encode()) >> 8, {each.name for each in node.attribute}
        needed = _FIRST_WITH_CAST_LIKE if node.input and "dtype" not in given else _FIRST_WITH_ALLOWZERO
        if node.op_type in _TABLED_OPS and opset >= needed:
            *steps, last = _look_up(node, seed)
            node.CopyFrom(last)
            for step in reversed(steps):
                graph.node.insert(position, step)
        elif "seed" not in given:
            node.attribute.append(
                helper.make_attribute("seed", seed if node.op_type == "Dropout" else float(seed))
            )


def _look_up(node: onnx.NodeProto, seed: int) -> list[onnx.NodeProto]:
    settings = {each.name: helper.get_attribute_value(each) for each in node.attribute}
    random, nodes = np.random.default_rng(seed), list[onnx.NodeProto]()
    if "Normal" in node.op_type:
        draws = settings.get("mean", 0) + settings.get("scale", 1) * random.standard_normal(_TABLE_SIZE)
    else:
        low = settings.get("low", 0)
        draws = low + (settings.get("high", 1) - low) * random.random(_TABLE_SIZE, np.float32)

    def add(op_type: str, *inputs: str, **attributes: object) -> str:
        name = f"{node.output[0]}/draw {len(nodes)}"
        nodes.append(helper.make_node(op_type, inputs, [name], name))
        nodes[-1].attribute.extend(helper.make_attribute(*pair) for pair in attributes.items())
        return name

    def constant(values: object, dtype: str = "int64") -> str:
        return add("Constant", value=numpy_helper.from_array(np.array(values, dtype)))

    if node.input:
        shape, size = add("Shape", node.input[0]), add("Size", node.input[0])
    else:
        shape, size = constant(settings["shape"]), constant(math.prod(settings["shape"]))
    places = add("Mod", add("Range", constant(0), size, constant(1)), constant(_TABLE_SIZE))
    shaped = add("Reshape", places, shape, allowzero=1)
    values = add("Gather", constant(draws, "float32"), shaped)
    if node.input and "dtype" not in settings:
        add("CastLike", values, node.input[0])
    else:
        add("Cast", values, to=settings.get("dtype", onnx.TensorProto.FLOAT))
    nodes[-1].name, nodes[-1].output[0] = node.name, node.output[0]
    return nodes
