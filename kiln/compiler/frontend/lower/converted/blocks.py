"""Translate a legalized Relax module into Kiln's ops: one for each block that fills a whole buffer."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
from tvm import tirx

from kiln.compiler.frontend.lower.converted.scalars import Scope, Tir, dtype_of, kind_of
from kiln.compiler.ir import dims
from kiln.compiler.ir.dims import Dim, Shape
from kiln.compiler.ir.expr import Call, Const, Expr, Load, Tensor
from kiln.compiler.ir.program import Reducer, axes_of, index_of
from kiln.compiler.ir.program_builder import ProgramBuilder, Unsupported, constant

_REDUCERS: dict[str, Reducer] = {"Add": "add", "Max": "max"}


def translate(b: ProgramBuilder, module: Tir, operands: Sequence[Tensor]) -> list[Tensor]:
    """The results of the module's `main`."""
    main = module["main"]
    values: dict[Tir, list[Tensor]] = {var: [x] for var, x in zip(main.params, operands, strict=True)}

    def evaluate(node: Tir) -> list[Tensor]:
        kind = kind_of(node)
        if node in values:
            return values[node]
        if kind == "Tuple":
            return [tensor for field in node.fields for tensor in evaluate(field)]
        if kind == "TupleGetItem":
            return [evaluate(node.tuple_value)[node.index]]
        if kind == "Call" and node.op.name == "relax.call_tir":
            return _function(b, module[node.args[0]], evaluate(node.args[1]))
        if kind.endswith("Const"):
            return [constant(node.value.numpy())]
        raise Unsupported(f"TVM computes it with {node.op.name if kind == 'Call' else kind}, which is opaque")

    for block in main.body.blocks:
        for binding in block.bindings:
            values[binding.var] = evaluate(binding.value)
    return evaluate(main.body.body)


def _function(b: ProgramBuilder, function: Tir, arguments: Sequence[Tensor]) -> list[Tensor]:
    """Its parameters are the arguments' buffers and then the results'."""
    parameters = list(function.params)
    buffers = dict(zip(parameters, arguments, strict=False))
    variables: dict[Tir, Dim] = {
        size: actual
        for buffer, tensor in buffers.items()
        for size, actual in zip(buffer.shape, tensor.shape, strict=True)
        if isinstance(size, tirx.Var)
    }
    scope = Scope(b, variables, buffers)
    for buffer, tensor in buffers.items():
        b.require_shape(tensor.shape, [scope.size(size) for size in buffer.shape], "the sizes must agree")
    for block in _blocks(function.body):
        if block.body.buffer in buffers:
            raise _opaque("write a buffer twice")
        buffers[block.body.buffer] = _block(scope, block)
    return [buffers[result] for result in parameters[len(arguments) :]]


def _blocks(statement: Tir) -> Iterator[Tir]:
    kind = kind_of(statement)
    if kind == "SeqStmt":
        for each in statement.seq:
            yield from _blocks(each)
    elif kind == "For":
        yield from _blocks(statement.body)
    elif kind != "SBlockRealize" or kind_of(statement.predicate) != "IntImm":
        raise _opaque(f"hold a {kind}")
    elif kind_of(statement.block.body) == "BufferStore":
        yield statement.block
    elif statement.block.iter_vars:
        raise _opaque("do several things in a step")
    else:
        yield from _blocks(statement.block.body)


def _block(scope: Scope, block: Tir) -> Tensor:
    store = block.body
    shape = tuple(scope.size(size) for size in store.buffer.shape)
    reduced = [axis for axis in block.iter_vars if axis.iter_type == tirx.IterVar.CommReduce]
    spatial = [axis for axis in block.iter_vars if axis.iter_type == tirx.IterVar.DataPar]
    extents = tuple(scope.size(axis.dom.extent) for axis in reduced)
    if (
        len(spatial) + len(reduced) != len(block.iter_vars)
        or any(scope.size(axis.dom.min) != 0 for axis in block.iter_vars)
        or tuple(scope.size(axis.dom.extent) for axis in spatial) != shape
        or not all(axis.var.same_as(index) for axis, index in zip(spatial, store.indices, strict=True))
    ):
        raise _opaque("do not fill their result element by element")

    def at(node: Tir, index: Shape) -> Expr:
        bound = {axis.var: position for axis, position in zip([*spatial, *reduced], index, strict=True)}
        inside = replace(scope, variables={**scope.variables, **bound}, elements=dims.product(shape))
        return inside.value(node)

    if not reduced:
        return scope.builder.compute(shape, lambda i: at(store.value, i))
    reducer = _reducer(scope, block)
    term = at(store.value.b, index_of(axes_of(shape) + axes_of(extents, "r")))
    if reducer == "add" and (product := _as_matmul(scope.builder, term, shape, extents)):
        return product
    return scope.builder.reduce(reducer, shape, extents, lambda i, r: at(store.value.b, i + r))


def _reducer(scope: Scope, block: Tir) -> Reducer:
    """The block must be `result = result (op) term`, starting from the op's identity."""
    store, dtype = block.body, dtype_of(block.body.value)
    reducer = _REDUCERS.get(kind_of(store.value))
    if reducer and kind_of(block.init) == "BufferStore" and kind_of(store.value.a) == "TensorLoad":
        start = scope.value(block.init.value)
        if store.value.a.source.same_as(store.buffer) and isinstance(start, Const):
            is_lowest = dtype.startswith("float") and start.value <= float(np.finfo(dtype).min)
            if is_lowest if reducer == "max" else start.value == 0:
                return reducer
    raise _opaque("are not a plain sum or maximum")


def _as_matmul(b: ProgramBuilder, term: Expr, shape: Shape, extents: Shape) -> Tensor | None:
    """A matrix product as such, since it gets packed weights and register tiles."""
    i, r = index_of(axes_of(shape)), index_of(axes_of(extents, "r"))
    if not (isinstance(term, Call) and term.op == "mul" and len(i) >= 2 and len(r) == 1):
        return None
    left, right = term.args
    if not (isinstance(left, Load) and isinstance(right, Load) and left.index == (*i[:-1], *r)):
        return None
    if right.index[:-2] not in ((), i[:-2]):
        return None
    if right.index[-2:] == (*r, i[-1]):
        weights = right.tensor
    elif right.index[-2:] == (i[-1], *r):
        rank = right.tensor.rank
        weights = b.transpose(right.tensor, [*range(rank - 2), rank - 1, rank - 2])
    else:
        return None
    is_whole = left.tensor.shape == shape[:-1] + extents and weights.shape[-2:] == extents + shape[-1:]
    return b.matmul(left.tensor, weights, shape[:-2]) if is_whole else None


def _opaque(what: str) -> Unsupported:
    return Unsupported(f"TVM's loops for it {what}, so they cannot be fused")
