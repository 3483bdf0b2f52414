"""The least and the most that an expression can be."""

from __future__ import annotations

import math
from collections.abc import Mapping
from itertools import product
from typing import TypeAlias

import numpy as np

from kiln.compiler.ir import dims
from kiln.compiler.ir.expr.nodes import Call, Const, Expr, Index, Load, When
from kiln.compiler.ir.expr.vocabulary import INTEGERS

Bounds: TypeAlias = tuple[float, float]

UNBOUNDED: Bounds = (-math.inf, math.inf)  # It may be NaN too.
FALSE, TRUE, EITHER = (0.0, 0.0), (1.0, 1.0), (0.0, 1.0)


class Bounder:
    """Up to the rounding of floats. `facts` bound any subexpressions."""

    def __init__(self, facts: Mapping[Expr, Bounds]) -> None:
        self._known = dict(facts)

    def __call__(self, node: Expr) -> Bounds:
        if node not in self._known:
            low, high = self._bounds(node)
            limits = np.iinfo(node.dtype) if node.dtype in INTEGERS else None
            if not low <= high or (limits and not limits.min <= low <= high <= limits.max):
                low, high = UNBOUNDED
            self._known[node] = (max(low, 0), min(high, 1)) if node.dtype == "bool" else (low, high)
        return self._known[node]

    def _bounds(self, node: Expr) -> Bounds:
        match node:
            case Const():
                return float(node.value), float(node.value)
            case Index():
                return dims.interval(node.dim)
            case Load() if node.tensor.data is not None and node.tensor.data.size:
                values = _reached(node, node.tensor.data)
                return float(values.min()), float(values.max())
            case When():
                return _hull(*self(node.then), *self(node.otherwise))
            case Call(op="select", args=(condition, then, otherwise)):
                chosen = {TRUE: [then], FALSE: [otherwise]}.get(self(condition), [then, otherwise])
                return _hull(*(end for each in chosen for end in self(each)))
            case Call() if len(node.args) == 1:
                return _unary(node, *self(node.args[0]))
            case Call() if len(node.args) == 2:
                return _binary(node, self(node.args[0]), self(node.args[1]))
        return UNBOUNDED


def _reached(load: Load, data: np.ndarray) -> np.ndarray:
    """All of it, unless the load walks a line, such as the diagonal of a causal mask."""
    flat = dims.ravel(load.index, data.shape)
    if len(found := dims.variables(flat)) == 1:
        (axis,) = found
        start, step = dims.substitute(flat, {axis: 0}), dims.stride_of(flat, axis)
        if isinstance(start, int) and isinstance(step, int) and step > 0 <= start < data.size:
            return np.asarray(data.flat[start::step])[: axis.interval()[1] + 1]
    return data


def _hull(*values: float) -> Bounds:
    return UNBOUNDED if any(map(math.isnan, values)) else (min(values), max(values))


def _decided(always: bool, never: bool) -> Bounds:
    return TRUE if always else FALSE if never else EITHER


def _unary(node: Call, low: float, high: float) -> Bounds:
    if node.op == "cast" and node.dtype == "bool":
        return _decided(low > 0 or high < 0, low == high == 0)
    if node.op == "cast":
        return _hull(*np.trunc([low, high]).tolist()) if node.dtype in INTEGERS else (low, high)
    if node.op == "not" and node.dtype == "bool":
        return 1 - high, 1 - low
    return {"neg": (-high, -low), "tanh": (math.tanh(low), math.tanh(high))}.get(node.op, UNBOUNDED)


def _binary(node: Call, left: Bounds, right: Bounds) -> Bounds:
    (a, b), (c, d), corners = left, right, list(product(left, right))
    if node.dtype == "bool" and node.op in ("and", "or"):
        return (min(a, c), min(b, d)) if node.op == "and" else (max(a, c), max(b, d))
    if UNBOUNDED in (left, right):
        return UNBOUNDED
    match node.op:
        case "add":
            return _hull(*(x + y for x, y in corners))
        case "sub":
            return _hull(*(x - y for x, y in corners))
        case "mul":
            return _hull(*(x * y for x, y in corners))
        case "div" if node.dtype not in INTEGERS and (c > 0 or d < 0):
            return _hull(*(x / y for x, y in corners))
        case "min":
            return min(a, c), min(b, d)
        case "max":
            return max(a, c), max(b, d)
        case "lt":
            return _decided(b < c, a >= d)
        case "le":
            return _decided(b <= c, a > d)
        case "eq":
            return _decided(a == b == c == d, b < c or d < a)
    return UNBOUNDED
