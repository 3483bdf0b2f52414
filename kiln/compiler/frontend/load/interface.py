"""Bring the shapes that the ONNX model declares into line with the hints, since ORT plans memory by them."""

from __future__ import annotations

from collections.abc import Mapping

import onnx_ir as ir

from kiln.compiler.frontend.graph.model import Value
from kiln.compiler.frontend.graph.tensors import ELEMENT_TYPES
from kiln.compiler.frontend.load.input_shapes import dimension_name
from kiln.compiler.ir.dims import Dim, Symbol, symbols


def declare_shapes(
    graph: ir.Graph,
    values: Mapping[ir.Value, Value],
    named: Mapping[str, Dim],
    given: set[Symbol],
    *,
    keep_edges: bool,
) -> None:
    """Fill in the sizes of inputs and outputs, and forget those of inner tensors, which may be stale."""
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
