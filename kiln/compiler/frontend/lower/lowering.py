"""Runs the rules over a partition's nodes and works out the program's edges."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from kiln.compiler.frontend.analysis.decoders import new_tokens
from kiln.compiler.frontend.graph.model import Body, Graph, Node, Value, at_any_depth
from kiln.compiler.frontend.lower.float16 import reads_unrounded
from kiln.compiler.frontend.lower.narrowing import Narrowing
from kiln.compiler.frontend.lower.operation import Operation, type_of
from kiln.compiler.frontend.lower.registry import rule_for
from kiln.compiler.frontend.lower.scalars import piecewise, size_as
from kiln.compiler.ir import dims
from kiln.compiler.ir.dims import Dim, Shape
from kiln.compiler.ir.expr import FLOATS, Tensor, walk
from kiln.compiler.ir.program import (
    ITERATION,
    BlockMatMul,
    Compute,
    Conv,
    Loop,
    MatMul,
    Op,
    Program,
    Scatter,
    live_ops,
)
from kiln.compiler.ir.program_builder import ProgramBuilder, Unsupported, constant


def lower_nodes(
    graph: Graph, nodes: Sequence[Node], outputs: Sequence[Value], narrow: Mapping[Node, str] | None = None
) -> Program:
    """The program that computes `outputs` with `nodes`, which are in topological order.

    `narrow` gives "float16" or "bfloat16" for the nodes that may work in that type.
    """
    lowering = _Lowering(graph, narrow or {}, {*outputs, *_operands(nodes)})
    for node in nodes:
        lowering.add(node)
    return lowering.finish(outputs)


def refusal(graph: Graph, node: Node) -> str | None:
    """Why the node cannot be lowered, or None if it can."""
    try:
        lower_nodes(graph, [node], [value for value in node.outputs if value is not None])
    except Unsupported as error:
        return str(error)
    return None


def _operands(nodes: Sequence[Node]) -> Iterator[Value]:
    for node in at_any_depth(nodes):
        if not all(value.is_known for value in node.outputs if value):
            yield from filter(None, node.inputs)
            yield from (value for body in node.bodies for value in body.outputs)


class _Lowering:
    def __init__(self, graph: Graph, narrow: Mapping[Node, str], needed: set[Value]) -> None:
        self.graph, self.narrow, self.needed = graph, narrow, needed
        self.builder = ProgramBuilder()
        self.narrowing = Narrowing(self.builder)
        self.tensors: dict[Value, Tensor] = {}
        self.widened: dict[Value, Tensor] = {}  # float16 values as float32
        self.unrounded: dict[Value, Tensor] = {}  # the same, as they were computed
        self.outside: dict[str, Tensor] = {}

    def add(self, node: Node) -> None:
        wanted = {position: value for position, value in enumerate(node.outputs) if value is not None}
        if all(value.is_known for value in wanted.values()):
            return
        rule = rule_for(node)
        self.builder.start_node(node.name, rule.op_type)
        for value in wanted.values():
            self._check_sizes(value)
        first = len(self.builder.ops)
        operation = Operation(
            node, self._reader(node, rule.widens), self.graph, self._lower_body, self.needed
        )
        results = rule.apply(self.builder, operation)
        results = self.narrowing.apply(node, first, results, self.narrow.get(node))
        for position, value in wanted.items():
            if position >= len(results):
                raise Unsupported(f"{rule.op_type}'s output {position} is not implemented")
            if not value.is_known:
                result = self._as_declared(results[position], value)
                self.tensors[value] = self.builder.cast(result, type_of(value)[1])
                if (value.dtype, result.dtype) == ("float16", "float32"):
                    self.unrounded[value] = result

    def finish(self, outputs: Sequence[Value]) -> Program:
        results = {}
        for value in outputs:
            self.builder.start_node(value.producer.name if value.producer else value.name, "")
            results[value.name] = self._read(value)
        ops = tuple(live_ops(self.builder.ops, results.values()))
        live = {*results.values(), *(tensor for op in ops for tensor in op.inputs)}
        requirements = tuple(self.builder.requirements.values())
        inputs = {name: tensor for name, tensor in self.outside.items() if tensor in live}
        sizes = [requirement.zero for requirement in requirements]
        sizes += [size for tensor in live for size in tensor.shape]
        sizes += [size for op in ops for size in _inner_sizes(op)]
        self._add_symbol_sources(inputs, sizes)
        origins = {op.output: self.builder.origins[op.output] for op in ops}
        rows = (op.output.shape[-2] for op in ops if _multiplies_by_weights(op) and op.output.rank == 3)
        tokens = new_tokens(self.graph, (tensor.shape for tensor in inputs.values()), rows)
        return Program(inputs, results, ops, requirements, origins, new_tokens=tokens)

    def _lower_body(self, body: Body, inputs: Sequence[Tensor]) -> list[Tensor]:
        self.tensors.update(zip(body.inputs, inputs, strict=True))
        for node in body.nodes:
            self.add(node)
        self.builder.start_node(body.owner.name, body.owner.op_type)
        return list(map(self._read, body.outputs))

    def _check_sizes(self, output: Value) -> None:
        shape, _ = type_of(output)
        for symbol in dims.symbols(shape):
            if self.graph.symbols[symbol].value.producer is output.producer:
                raise Unsupported(f"the size of {output.name!r} is known only once it has been computed")
        for size in shape:
            self.builder.require_at_most(0, size, "a size of the result would be negative")

    def _as_declared(self, result: Tensor, value: Value) -> Tensor:
        """Checks a rule's result against the value, and spells its sizes as the graph does."""
        shape, dtype = type_of(value)
        if result.dtype != dtype and not (result.dtype in FLOATS and dtype in FLOATS):
            raise Unsupported(f"{value.name!r} is declared as {dtype}, but would be {result.dtype}")
        self.builder.require_shape(result.shape, shape, "the result must have the shape that was inferred")
        if result.shape != shape:
            result = self.builder.compute(shape, result.__getitem__)
        return result

    def _read(self, value: Value) -> Tensor:
        if value not in self.tensors:
            shape, dtype = type_of(value)
            if value.constant is not None:
                self.tensors[value] = constant(value.constant)
            elif value.sizes is not None:
                self.tensors[value] = self._tensor_of_sizes(list(value.sizes.flat), shape, dtype)
            else:
                self.tensors[value] = self.outside[value.name] = Tensor(shape, dtype)
        return self.tensors[value]

    def _reader(self, node: Node, widens: bool) -> Callable[[Value], Tensor]:
        halves = (value for value in node.inputs if value in self.unrounded)
        exact = {value for value in halves if value and reads_unrounded(self.graph, node, value)}
        if not (widens or exact):
            return self._read
        return lambda value: self.unrounded[value] if value in exact else self._read_widened(value)

    def _read_widened(self, value: Value) -> Tensor:
        if value.dtype != "float16":
            return self._read(value)
        if value not in self.widened:
            self.widened[value] = self.builder.cast(self._read(value), "float32")
        return self.widened[value]

    def _tensor_of_sizes(self, sizes: Sequence[Dim], shape: Shape, dtype: str) -> Tensor:
        if not sizes:
            return self.builder.zeros(shape, dtype)
        starts = range(len(sizes))
        return self.builder.compute(
            shape, lambda i: piecewise(dims.ravel(i, shape), starts, lambda n: size_as(sizes[n], dtype))
        )

    def _add_symbol_sources(self, inputs: dict[str, Tensor], sizes: Iterable[Dim]) -> None:
        """Adds inputs until every symbol is a whole dimension of one."""
        readable = {dims.as_atom(size) for tensor in inputs.values() for size in tensor.shape}
        pending = dims.symbols(sizes)
        while pending:
            symbol = pending.pop()
            if symbol in readable or symbol == ITERATION:
                continue
            source = self.graph.symbols[symbol].value
            if source.shape is None or source.dtype is None:
                raise Unsupported(f"the size {symbol} comes from {source.name!r}, which is not a tensor")
            inputs[source.name] = self.outside.get(source.name) or Tensor(source.shape, source.dtype)
            readable |= {symbol, *map(dims.as_atom, source.shape)}
            pending += dims.symbols(source.shape)


def _multiplies_by_weights(op: Op) -> bool:
    return isinstance(op, BlockMatMul) or (isinstance(op, MatMul) and op.right.data is not None)


def _inner_sizes(op: Op) -> Iterator[Dim]:
    """The dims that an op uses besides its tensors' shapes."""
    if isinstance(op, Conv):
        yield from op.pads
    elif isinstance(op, Loop):
        yield from (op.iterations, *(index for update in op.updates for index in update.index))
        for inner in op.body:
            yield from (*inner.output.shape, *_inner_sizes(inner))
    elif isinstance(op, Scatter):
        yield from (*op.shape, *op.steps, *(index for expr in walk(*op.exprs) for index in expr.indices))
    elif isinstance(op, Compute):
        yield from op.extents
        for expr in walk(op.body):
            yield from expr.indices
