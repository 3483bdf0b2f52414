"""The model's inputs and outputs, as the hints, `constants` and `low_precision_io` change them."""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from kiln.base.errors import InvalidOptionsError, did_you_mean, quote
from kiln.compiler.frontend.graph.model import Value
from kiln.compiler.frontend.graph.scopes import unique_name
from kiln.compiler.frontend.graph.tensors import ELEMENT_TYPES, Array
from kiln.compiler.frontend.load.input_shapes import describe_inputs, dimension_name
from kiln.compiler.ir.dims import Dim, Symbol, symbols

_FLOAT32, _FLOAT16 = ir.TensorType(ir.DataType.FLOAT), ir.TensorType(ir.DataType.FLOAT16)
_CAST_OPSET = 13  # For a model that imports only other domains.


def declare_shapes(
    graph: ir.Graph,
    values: Mapping[ir.Value, Value],
    named: Mapping[str, Dim],
    given: set[Symbol],
    *,
    keep_edges: bool,
) -> None:
    """Fill in the sizes of inputs and outputs, as ORT plans memory by them. Forget inner ones, as stale."""
    edges = {*graph.inputs, *graph.outputs}
    # ORT shapes the results of a Scan, and of a Loop that never runs, by what the body declares.
    inner_edges = {value for body in graph.subgraphs() for value in (*body.inputs, *body.outputs)}
    for source, value in values.items():
        if source in edges or source in inner_edges:
            if source.type is None and value.dtype is not None:
                source.type = ir.TensorType(ir.DataType(ELEMENT_TYPES[value.dtype]))
            if source in edges and not keep_edges:
                source.shape = _edge_shape(source.shape, value, named, given)
        elif source.producer() is not None:
            source.shape = None


def _edge_shape(
    declared: ir.Shape | None, value: Value, named: Mapping[str, Dim], given: set[Symbol]
) -> ir.Shape | None:
    def hinted(dim: int | ir.SymbolicDim) -> int | ir.SymbolicDim:
        size = named.get(dimension_name(dim) or "")
        return size if isinstance(size, int) else dim

    if value.shape is None:
        return None if declared is None else ir.Shape([hinted(dim) for dim in declared])
    if declared is None or len(declared) != len(value.shape):
        declared = ir.Shape([None] * len(value.shape))
    dims: list[int | ir.SymbolicDim | None] = []
    for size, dim in zip(value.shape, declared, strict=True):
        if isinstance(size, int):
            dims.append(size)
        elif isinstance(dim, int) and dim >= 0 and given.issuperset(symbols([size])):
            dims.append(None)  # The size that the exporter happened to trace with.
        else:
            dims.append(dim)
    return ir.Shape(dims)


def pin_inputs(graph: ir.Graph, constants: Mapping[str, object]) -> dict[str, Array]:
    """Make these inputs initializers, to be folded. Returns each one's value, in its own type and shape."""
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


def names_in(model: ir.Model) -> set[str]:
    taken = {str(node.name) for node in model.graph.all_nodes()}
    taken.update(str(value.name) for node in model.graph.all_nodes() for value in node.outputs)
    taken.update(name for scope in model.graphs() for name in scope.initializers)
    taken.update(str(value.name) for scope in model.graphs() for value in scope.inputs)
    return taken


def with_float16_edges(model: ir.Model, origins: Mapping[ir.Node, int]) -> dict[ir.Node, int]:
    """Put a Cast just inside each float32 input and output, as part of the uploaded node next to it."""
    graph = model.graph
    if not origins:
        return {}
    found, first, taken = dict(origins), next(iter(origins)), names_in(model)

    def cast(value: ir.Value, to: ir.TensorType, neighbour: ir.Node | None) -> ir.Node:
        name = unique_name(f"{value.name}/Cast", taken)
        node = ir.node("Cast", [value], {"to": int(to.dtype)}, name=name)
        node.outputs[0].type = ir.TensorType(to.dtype)
        found[node] = origins.get(neighbour or first, origins[first])
        return node

    # An input with a default is a weight, which callers do not feed.
    for value in [each for each in graph.inputs if each.type == _FLOAT32 and not each.is_initializer()]:
        value.type = ir.TensorType(_FLOAT16.dtype)
        if uses := list(value.uses()):
            graph.insert_before(first, widen := cast(value, _FLOAT32, uses[0].node))
            widen.outputs[0].name = unique_name(f"{value.name}/float32", taken)
            for use in uses:
                use.node.replace_input_with(use.idx, widen.outputs[0])
    narrowed: dict[ir.Value, ir.Value] = {}
    for position, value in enumerate(list(graph.outputs)):
        if value.type != _FLOAT32 or value.is_graph_input():
            continue
        if value not in narrowed:
            graph.append(narrow := cast(value, _FLOAT16, value.producer()))
            result = narrowed[value] = narrow.outputs[0]
            name, value.name = value.name, unique_name(f"{value.name}/float32", taken)
            result.name, result.shape = name, value.shape
        graph.outputs[position] = narrowed[value]
    if not {"", "ai.onnx"} & set(model.opset_imports):
        model.opset_imports[""] = _CAST_OPSET
    return {node: found[node] for node in graph}
