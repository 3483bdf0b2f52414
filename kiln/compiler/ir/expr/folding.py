"""Works out what an expression's constants and positions already decide."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from kiln.compiler.ir import dims
from kiln.compiler.ir.dims import Dim
from kiln.compiler.ir.expr.nodes import Call, Const, Expr, Index, Load, const, index_value
from kiln.compiler.ir.expr.rewriting import looks_up, transform
from kiln.compiler.ir.expr.vocabulary import SIGNED

# numpy gives these the results that kernels do.
_EXACT: Mapping[str, Callable[..., Any]] = {
    "add": np.add, "sub": np.subtract, "mul": np.multiply, "neg": np.negative, "abs": np.abs,
    "min": np.minimum, "max": np.maximum, "eq": np.equal, "lt": np.less, "le": np.less_equal,
    "isnan": np.isnan, "and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor, "not": np.invert,
}  # fmt: skip
_ON_POSITIONS: Mapping[str, Callable[[Dim, Dim], Dim]] = {
    "add": operator.add, "sub": operator.sub, "mul": operator.mul,
}  # fmt: skip
_LARGEST_OFFSET = 2**31  # With a larger constant, a model may count on wrapping around.
_LARGEST_TABLE = 1 << 22


def fold(expr: Expr) -> Expr:
    """Arithmetic on positions becomes an index again, so that a lookup by it is a plain load."""

    def folded(node: Expr) -> Expr:
        if isinstance(node, Load):
            return _as_formula(node)
        return _folded(node) if isinstance(node, Call) else node

    return transform(expr, folded)


def _as_formula(load: Load) -> Expr:
    """At fixed sizes, a Range and the indices made from it are constants that step evenly on each axis."""
    table = load.tensor.data
    if table is None or load.dtype not in SIGNED or not 0 < table.size <= _LARGEST_TABLE:
        return load
    if any(isinstance(i, int) and not 0 <= i < size for i, size in zip(load.index, table.shape, strict=True)):
        return load  # It is never reached.
    table = table[tuple(i if isinstance(i, int) else slice(None) for i in load.index)].astype(np.int64)
    position: Dim = int(table.flat[0])
    for axis, i in enumerate(i for i in load.index if not isinstance(i, int)):
        steps = np.diff(table, axis=axis)
        if looks_up(i) or (steps != steps.flat[0]).any():
            return load
        position = position + i * int(steps.flat[0])
    return index_value(position).astype(load.dtype) if abs(table).max() < _LARGEST_OFFSET else load


def _folded(node: Call) -> Expr:
    known = [each for each in node.args if isinstance(each, Const)]
    if node.op in _EXACT and len(known) == len(node.args):
        with np.errstate(all="ignore"):
            result = _EXACT[node.op](*(np.array(each.value, each.dtype) for each in known))
        return const(result.item(), node.dtype)
    if node.op in ("and", "or") and node.dtype == "bool" and known:
        (other,) = (each for each in node.args if each is not known[0])
        return other if known[0].value == (node.op == "and") else known[0]
    positions = [position for position in map(_position, node.args) if position is not None]
    if len(positions) < len(node.args):
        return node
    if node.dtype == "int64" and node.op == "cast":
        return index_value(positions[0])
    if node.dtype == "int64" and node.op in _ON_POSITIONS:
        return index_value(_ON_POSITIONS[node.op](*positions))
    if node.op in ("lt", "le"):
        left, right = positions[0] + (node.op == "lt"), positions[1]
        if (holds := dims.at_most(left, right)) or dims.at_most(right + 1, left):
            return const(holds, "bool")
    return node


def _position(value: Expr) -> Dim | None:
    if isinstance(value, Index):
        return value.dim
    if value.dtype not in SIGNED:
        return None
    if isinstance(value, Const):
        return int(value.value) if abs(value.value) < _LARGEST_OFFSET else None
    if isinstance(value, Call) and value.op == "cast" and (inner := _position(value.args[0])) is not None:
        return inner if max(map(abs, dims.interval(inner))) <= np.iinfo(value.dtype).max else None
    return None
