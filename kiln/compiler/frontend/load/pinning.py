"""The option `constants`: inputs become initializers, so that what depends on them can be folded."""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from kiln.base.errors import InvalidOptionsError, did_you_mean, quote
from kiln.compiler.frontend.graph.tensors import Array
from kiln.compiler.frontend.load.input_shapes import describe_inputs


def pin_inputs(graph: ir.Graph, constants: Mapping[str, object]) -> dict[str, Array]:
    """Rewrite the graph in place. Returns each pinned input's value, in its own type and shape."""
    inputs = {str(value.name): value for value in graph.inputs}
    for name in constants:
        if name not in inputs:
            raise InvalidOptionsError(
                f"Option constants names {quote(name)}, which is no input.{did_you_mean(name, inputs)} "
                f"{describe_inputs(graph.inputs)}"
            )
    arrays = {name: _as_declared(inputs[name], given) for name, given in constants.items()}
    for name, array in arrays.items():
        value = inputs[name]
        graph.inputs.remove(value)
        value.const_value, value.shape = ir.Tensor(array, name=name), ir.Shape(array.shape)
        if not value.is_initializer():
            graph.register_initializer(value)
    return arrays


def _as_declared(value: ir.Value, given: object) -> Array:
    start = f"Option constants gives {quote(value.name)} the value {quote(given)}"
    if not isinstance(value.type, ir.TensorType) or value.type.dtype.numpy().kind not in "biuf":
        raise InvalidOptionsError(f"{start}, but only a tensor of numbers or booleans can be pinned.")
    dtype = value.type.dtype.numpy()
    try:
        with np.errstate(all="ignore"):
            array = np.array(given, dtype)
    except OverflowError:
        array = None
    except ValueError:
        raise InvalidOptionsError(f"{start}, whose rows differ in length.") from None
    if array is None or not (np.isfinite(array).all() if dtype.kind == "f" else array.tolist() == given):
        raise InvalidOptionsError(f"{start}, which does not fit its type, {dtype.name}.")
    if value.shape is None:
        return array
    sizes = [size if isinstance(size, int) and size >= 0 else None for size in value.shape]
    if array.ndim == 0 and math.prod(1 if size is None else size for size in sizes) == 1:
        array = array.reshape([1] * len(sizes))  # One number needs no brackets.
    if array.ndim != len(sizes) or any(a not in (None, b) for a, b in zip(sizes, array.shape, strict=True)):
        raise InvalidOptionsError(f"{start}, of shape {list(array.shape)}. {describe_inputs([value])}")
    return array
