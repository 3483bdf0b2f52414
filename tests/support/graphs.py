"""Short spellings for graphs that exercise many rules in one build."""

import ast
import re

import numpy as np
import onnx

from tests.support import model

SPECIAL = [np.nan, np.inf, -np.inf, 0.0, -0.0, 1.0, -1.0, 0.5, -0.5, 1.5, 2.5, -2.5, 1e-8, -3.0, 7.0]


def cases(inputs, *lines, opset=20, **weights):
    """A model with one output for each line of ONNX text, such as `Slice (x, [1], [-1])`.

    Numbers and lists among the arguments become int64 or float constants. A line may name its results, as in
    `a, b = Split (x)`; those that start with an underscore are not outputs.
    """
    initializers, outputs, body = dict(weights), [], []

    def literal(match):
        array, name = np.array(ast.literal_eval(match[0])), f"constant{len(initializers)}"
        initializers[name] = array.astype(np.float32) if array.dtype.kind == "f" else array
        return name

    for number, line in enumerate(lines):
        names, op, arguments = re.fullmatch(r"(?:([\w, ]+) = )?([^(]+)\((.*)\)", line).groups()
        names = names or f"{op.split()[0].split('.')[-1]}_{number}"
        arguments = re.sub(r"\[\[.*?\]\]|\[.*?\]|(?<!\w)-?\d[\d.]*", literal, arguments)
        body.append(f"{names} = {op}({arguments})")
        outputs += [name for name in names.split(", ") if not name.startswith("_")]
    text = f"cases ({inputs}) => ({', '.join(outputs)}) {{ {' '.join(body)} }}"
    built = model(text, opset=opset, initializers=initializers)
    # Only the element types are declared: the sizes are for Kiln to work out.
    for output, inferred in zip(
        built.graph.output, onnx.shape_inference.infer_shapes(built).graph.output, strict=True
    ):
        output.type.tensor_type.elem_type = inferred.type.tensor_type.elem_type or onnx.TensorProto.FLOAT
    return built


def normal(*shape, dtype=np.float32, seed=0):
    return np.asarray(np.random.default_rng([seed, *shape]).standard_normal(shape)).astype(dtype)


def integers(low, high, *shape, dtype=np.int64):
    return np.random.default_rng([1, *shape]).integers(low, high, shape).astype(dtype)


def every_pair(values, dtype):
    """Feeds for `x` and `y`."""
    x, y = np.meshgrid(np.array(values, dtype), np.array(values, dtype))
    return {"x": x.ravel(), "y": y.ravel()}
