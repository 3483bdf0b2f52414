"""Which rule lowers which node, and what each rule declines."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

from kiln.compiler.frontend.graph.model import Node
from kiln.compiler.frontend.lower.operation import Operation
from kiln.compiler.ir.expr import DTYPES, FLOATS, INTEGERS, Expr, Tensor
from kiln.compiler.ir.program_builder import ProgramBuilder, Unsupported

Lowering: TypeAlias = Callable[..., Tensor | Sequence[Tensor]]
L = TypeVar("L", bound=Lowering)
F = TypeVar("F", bound=Callable[..., Expr])

NEWEST_OPSET = 28  # a later opset may change what an op means, so it is declined until the rules are reviewed
NUMBERS = FLOATS + INTEGERS
ANY_VALUE = None
MICROSOFT = "com.microsoft"
ML = "ai.onnx.ml"


@dataclass(frozen=True)
class Rule:
    op_type: str
    domain: str
    opsets: range
    dtypes: tuple[str, ...]  # of the first input
    attributes: Mapping[str, tuple[Any, ...] | None]  # the values implemented for each, or ANY_VALUE
    keywords: frozenset[str]  # the attributes that `function` takes as arguments
    widens: bool  # float16 inputs always arrive as float32; otherwise only where `float16.py` says so
    function: Lowering

    def check(self, node: Node) -> None:
        """Raises Unsupported for a dtype or an attribute that the rule does not implement."""
        first = node.inputs[0] if node.inputs else None
        if first is not None and first.dtype is not None and first.dtype not in self.dtypes:
            raise Unsupported(f"{self.op_type} on {first.dtype} is not implemented")
        for name, value in node.attributes.items():
            if name not in self.attributes:
                raise Unsupported(f"{self.op_type}'s attribute {name!r} is not implemented")
            choices = self.attributes[name]
            if choices is not None and value not in choices:
                raise Unsupported(f"{self.op_type} with {name}={value!r} is not implemented")

    def apply(self, builder: ProgramBuilder, operation: Operation) -> Sequence[Tensor]:
        given = {name: value for name, value in operation.node.attributes.items() if name in self.keywords}
        result = self.function(builder, operation, **given)
        return [result] if isinstance(result, Tensor) else result


_rules: dict[tuple[str, str], list[Rule]] = {}


def all_rules() -> list[Rule]:
    return [found for key in sorted(_rules) for found in _rules[key]]


def rule_for(node: Node) -> Rule:
    candidates = _rules.get((node.domain, node.op_type))
    if not candidates:
        raise Unsupported(f"there is no rule for {'.'.join(filter(None, (node.domain, node.op_type)))}")
    for candidate in candidates:
        if node.opset in candidate.opsets:
            candidate.check(node)
            return candidate
    raise Unsupported(f"{node.op_type} at opset {node.opset} is not implemented")


def missing_rule(node: Node) -> str | None:
    """Why no rule takes a node of this op, version, type and attributes, or None if one does."""
    try:
        rule_for(node)
    except Unsupported as error:
        return str(error)
    return None


def rule(
    *op_types: str,
    domain: str = "",
    since: int = 1,
    until: int = NEWEST_OPSET,
    dtypes: Sequence[str] = DTYPES,
    attributes: Mapping[str, tuple[Any, ...] | None] | None = None,
    widens: bool = True,
) -> Callable[[L], L]:
    """Registers `function(builder, operation, *, attribute=default, ...)`, which returns the node's outputs.

    The rule implements the attributes that it takes by keyword, and those in `attributes`, which can also
    narrow a keyword to some values. A node with any other attribute or value is declined.
    """

    def register(function: L) -> L:
        parameters = inspect.signature(function).parameters.values()
        keywords = frozenset(each.name for each in parameters if each.kind is each.KEYWORD_ONLY)
        implemented = {**dict.fromkeys(keywords, ANY_VALUE), **(attributes or {})}
        opsets = range(since, until + 1)
        for op_type in op_types:
            siblings = _rules.setdefault((domain, op_type), [])
            if any(set(opsets) & set(sibling.opsets) for sibling in siblings):
                raise ValueError(f"{op_type} already has a rule for some of opsets {since} to {until}")
            siblings.append(
                Rule(op_type, domain, opsets, tuple(dtypes), implemented, keywords, widens, function)
            )
        return function

    return register


def pointwise(*op_types: str, **scope: Any) -> Callable[[F], F]:
    """Registers `function(element, ..., *, attribute=default)` over broadcast inputs; `scope` is `rule`'s."""

    def register(function: F) -> F:
        @functools.wraps(function)
        def lower(b: ProgramBuilder, op: Operation, **attributes: Any) -> Tensor:
            return b.map(functools.partial(function, **attributes), *op.tensors(), shape=op.shape)

        rule(*op_types, **scope)(lower)
        return function

    return register
