"""One forward pass that gives every value its type, its shape and, where it can be known, its content."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable, Mapping
from typing import TypeVar

import onnx_ir as ir

from kiln.base.errors import quote
from kiln.compiler.frontend.graph.model import Body, Node, Observed, SymbolSource, Value
from kiln.compiler.frontend.graph.protos import declared_type
from kiln.compiler.frontend.graph.scopes import captured, unique_name
from kiln.compiler.frontend.graph.tensors import DTYPE_NAMES, Array, TensorReader
from kiln.compiler.frontend.infer.bodies import infer_bodies
from kiln.compiler.frontend.infer.folding import Folder, literal
from kiln.compiler.frontend.infer.node_view import Contradiction, Facts, NodeView, PartialShape, Undecided
from kiln.compiler.frontend.infer.schemas import SchemaInference
from kiln.compiler.frontend.infer.shapes import shape_rule
from kiln.compiler.frontend.infer.size_values import LONGEST_SPELLING, follow
from kiln.compiler.ir.dims import Dim, Shape, Symbol, as_atom

logger = logging.getLogger("kiln")

_Result = TypeVar("_Result")


class Inference:
    """Add the inputs and initializers, then the nodes in order."""

    def __init__(
        self, model: ir.Model, *, fold_constants: bool, observed: Observed, earlier: Inference | None = None
    ) -> None:
        """`earlier` is a pass that assumed no more than this one. The two share its constants."""
        known = earlier.values.items() if earlier else ()
        self._constants = {source: value.constant for source, value in known if value.constant is not None}
        self._observed = observed
        self.values: dict[ir.Value, Value] = {}
        self.symbols: dict[Symbol, SymbolSource] = {}
        self.facts = Facts()
        self.contradictions: list[str] = []
        self.scope: Body | None = None
        self._opsets: Mapping[str, int] = {
            "" if domain == "ai.onnx" else domain: version for domain, version in model.opset_imports.items()
        }
        self._symbol_names: set[str] = set()
        self._reader = TensorReader()
        self._schemas = SchemaInference(self._opsets, model.ir_version)
        folder = Folder(self._opsets, model.ir_version, _weight_bytes(model.graph))
        self._evaluators = (follow, folder.fold) if fold_constants else (follow,)

    def add_input(self, source: ir.Value, shape: Shape | None) -> Value:
        value = self.values[source] = Value(str(source.name), _declared_dtype(source), shape)
        if value.dtype is None and (declared := declared_type(source)).WhichOneof("value"):
            self._schemas.declare_container(value, declared)
        for axis, size in enumerate(shape or ()):
            if isinstance(symbol := as_atom(size), Symbol):
                self.symbols.setdefault(symbol, SymbolSource(value, axis))
                self._symbol_names.add(symbol.name)
        return value

    def add_body_input(self, source: ir.Value, dtype: str | None, shape: PartialShape) -> Value:
        value = self.add_input(source, None)
        value.dtype = dtype or value.dtype
        if shape is not None and value.dtype is not None:
            value.shape = tuple(
                self._fresh(value, n) if size is None else size for n, size in enumerate(shape)
            )
        return value

    def forget(self, symbols: Iterable[Symbol]) -> None:
        """Before the body that they come from is inferred again."""
        for symbol in symbols:
            del self.symbols[symbol]
            self._symbol_names.discard(symbol.name)

    def add_initializer(self, source: ir.Value) -> None:
        assert source.const_value is not None
        value = self.values[source] = Value(str(source.name))
        known = self._constants.get(source)
        _set_constant(value, self._reader.array(source.const_value) if known is None else known)

    def add_node(self, source: ir.Node, origin: int, *, is_from_branch: bool = False) -> Node:
        self.values.update({output: Value(output.name) for output in source.outputs if output.name})
        node = Node(
            name=str(source.name),
            op_type=source.op_type,
            domain=source.domain,
            opset=self._opsets.get(source.domain, 1),
            inputs=tuple(None if value is None else self.values[value] for value in source.inputs),
            outputs=tuple(self.values.get(value) for value in source.outputs),
            attributes=self._reader.attributes(source),
            captured=tuple(self.values[value] for value in captured(source)),
            origin=origin,
            source=source,
            scope=self.scope,
            is_from_branch=is_from_branch,
        )
        node.bodies.extend(infer_bodies(self, node))
        outputs = [value for value in node.outputs if value is not None]
        for value in outputs:
            value.producer = node
        if all(output in self._constants for output in source.outputs) and not node.bodies:
            for output in source.outputs:
                _set_constant(self.values[output], self._constants[output])
        elif (node.domain, node.op_type) == ("", "Constant"):
            _set_constant(outputs[0], literal(node))
        else:
            self._infer(NodeView(node, self.facts))
        return node

    def _infer(self, op: NodeView) -> None:
        node, rule = op.node, shape_rule.find(op.node)
        inferred = self._schemas.infer(node, use_constants=rule is None)
        shapes = [each.shape for each in inferred]
        if rule is not None:
            ranks: list[PartialShape] = [None if shape is None else [None] * len(shape) for shape in shapes]
            ruled = self._attempt(rule, op) or []
            shapes = [*ruled, *ranks[len(ruled) :]]
        partial: dict[Value, list[Dim | None]] = {}
        for value, source, found, shape in zip(
            node.outputs, node.source.outputs, inferred, shapes, strict=False
        ):
            if value is None:
                continue
            # ORT has checked the declared types, as it has not the declared shapes.
            value.dtype = found.dtype or _declared_dtype(source)
            if value.name in self._observed and may_be_observed(node):
                dtype, rank = self._observed[value.name]
                value.dtype, shape = value.dtype or dtype, [None] * rank if shape is None else shape
            if shape is not None and value.dtype is not None:
                partial[value] = sizes = [size if _is_usable(size) else None for size in shape]
                if None not in sizes:
                    value.shape = tuple(size for size in sizes if size is not None)
        for evaluate in self._evaluators:
            if not any(value.is_known for value in node.outputs if value is not None):
                self._attempt(evaluate, op)
        for value, sizes in partial.items():
            if value.shape is None:
                value.shape = tuple(
                    self._fresh(value, axis) if size is None else size for axis, size in enumerate(sizes)
                )
            self.facts.sizes.update(value.shape)

    def _attempt(self, rule: Callable[[NodeView], _Result], op: NodeView) -> _Result | None:
        node = op.node
        try:
            return rule(op)
        except Undecided:
            pass
        except Contradiction as error:
            shapes = " and ".join(_show(op.value(position).shape) for position in op.present[:4])
            self.contradictions.append(
                f"the {node.op_type} node {quote(node.name)} gets {shapes}, but {error}"
            )
        except (ValueError, IndexError, KeyError, ArithmeticError) as error:
            # Operands of the wrong rank or length. ORT will say so when the node runs.
            logger.debug("Nothing is derived for %r: %r", node.name, error)
        return None

    def _fresh(self, value: Value, axis: int) -> Dim:
        symbol = Symbol(unique_name(f"{value.name}_dim{axis}", self._symbol_names))
        self.symbols[symbol] = SymbolSource(value, axis)
        return symbol.dim


def may_be_observed(node: Node) -> bool:
    """Whether a result's rank can be unknown only for want of a rule, and not because calls change it.

    They do where a standard op's own rule gives none, as for a Squeeze without axes, and with a branch.
    """
    if node.scope or node.bodies or (not node.domain and shape_rule.find(node)):
        return False
    return all(value is None or value.dtype is None or value.shape is not None for value in node.inputs)


def _is_usable(size: Dim | None) -> bool:
    return size >= 0 if isinstance(size, int) else len(repr(size)) <= LONGEST_SPELLING


def _show(shape: Shape | None) -> str:
    return "any shape" if shape is None else quote(f"[{', '.join(map(str, shape))}]")[1:-1]


def _declared_dtype(source: ir.Value) -> str | None:
    return DTYPE_NAMES.get(source.type.dtype) if isinstance(source.type, ir.TensorType) else None


def _set_constant(value: Value, array: Array) -> None:
    value.shape = array.shape
    if array.dtype.kind in "OSU":
        value.dtype = "string"  # No partition can make one, so it does not count as known.
    else:
        value.dtype, value.constant = array.dtype.name, array


def _weight_bytes(graph: ir.Graph) -> int:
    scopes = (graph, *graph.subgraphs())
    tensors = [value.const_value for scope in scopes for value in scope.initializers.values()]
    for node in graph.all_nodes():
        tensors += [each.value for each in node.attributes.values() if each.type == ir.AttributeType.TENSOR]
    return sum(each.nbytes for each in tensors if each is not None and each.dtype != ir.DataType.STRING)
