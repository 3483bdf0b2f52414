"""Follow the values of small integer tensors, so that shapes computed by the graph are known symbolically.

A rule returns its outputs' entries as Dims, with booleans as 0 and 1, in any shape of the right size.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np

from kiln.compiler.frontend.graph.geometry import truncated_div
from kiln.compiler.frontend.graph.model import Value
from kiln.compiler.frontend.graph.tensors import Array
from kiln.compiler.frontend.infer.node_view import MAX_FOLLOWED, NodeView, Registry, Undecided, fixed
from kiln.compiler.frontend.infer.shapes.arithmetic import reduced_axes
from kiln.compiler.frontend.infer.shapes.movement import slices
from kiln.compiler.ir.dims import Dim, Term, at_most, interval, maximum, minimum, product

LONGEST_SPELLING = 4000  # characters; past it, an expression costs more to carry than it is worth

_INTEGERS = frozenset(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))

value_rule: Registry[list[Any]] = Registry()


def follow(op: NodeView) -> None:
    """Fill in the outputs' `sizes`, or their `constant` if no entry is symbolic."""
    rule = value_rule.find(op.node)
    outputs = [value for value in op.node.outputs if value is not None]
    if rule is None or len(outputs) < len(op.node.outputs) or not all(map(_is_small_integer, outputs)):
        return
    for value, entries in zip(outputs, rule(op), strict=True):
        array = np.array(entries, dtype=object).reshape(_fixed_shape(value))
        if not all(_fits(entry, str(value.dtype)) for entry in array.flat):
            continue
        if any(isinstance(entry, Term) for entry in array.flat):
            value.sizes = array
        else:
            value.constant = array.astype(value.dtype)


def _is_small_integer(value: Value) -> bool:
    if value.shape is None or not (value.dtype == "bool" or value.dtype in _INTEGERS):
        return False
    return all(isinstance(size, int) for size in value.shape) and fixed(product(value.shape)) <= MAX_FOLLOWED


def _fixed_shape(value: Value | None) -> list[int]:
    if value is None or value.shape is None:
        raise Undecided
    return [fixed(size) for size in value.shape]


def _fits(entry: Dim, dtype: str) -> bool:
    """Dims do not wrap around, so they stand only for arithmetic that does not either."""
    if len(repr(entry)) > LONGEST_SPELLING:
        return False
    least, most = (0, 1) if dtype == "bool" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    low, high = interval(entry)
    if least <= low and high <= most:
        return True
    # Unbounded sizes have no proof, but a model that keeps them in these types relies on their fitting.
    is_modest = isinstance(entry, Term) and all(factor**2 <= most for _, factor in entry.parts)
    return is_modest and dtype in ("int32", "int64")


def _map(function: Callable[..., Dim], *arrays: Array) -> Array:
    return np.array(np.frompyfunc(function, len(arrays), 1)(*arrays), dtype=object)


@value_rule("Shape")
def _shape(op: NodeView) -> list[Any]:
    return [op.shape()[op.attribute("start", 0) : op.attribute("end")]]


@value_rule("Size")
def _size(op: NodeView) -> list[Any]:
    return [product(op.shape())]


@value_rule("Identity Reshape Flatten Squeeze Unsqueeze")
def _unchanged(op: NodeView) -> list[Any]:
    return [op.sizes()]


@value_rule("Cast CastLike")
def _cast(op: NodeView) -> list[Any]:
    output = op.node.outputs[0]
    if output is not None and output.dtype == "bool":
        return [_map(lambda entry: 1 - _equal(op, entry, 0), op.sizes())]
    return [op.sizes()]


@value_rule("Transpose")
def _transpose(op: NodeView) -> list[Any]:
    return [op.sizes().transpose(op.attribute("perm") or None)]


@value_rule("Gather")
def _gather(op: NodeView) -> list[Any]:
    return [op.sizes().take(op.constant(1), axis=op.attribute("axis", 0))]


@value_rule("Slice")
def _slice(op: NodeView) -> list[Any]:
    array = op.sizes()
    for axis, taken, step in slices(op):
        if taken is None:
            raise Undecided
        first, count = map(fixed, taken)
        array = array.take([first + step * index for index in range(count)], axis=axis)
    return [array]


@value_rule("Concat")
def _concat(op: NodeView) -> list[Any]:
    return [np.concatenate([op.sizes(position) for position in op.present], axis=op.attribute("axis"))]


@value_rule("Split")
def _split(op: NodeView) -> list[Any]:
    axis = op.attribute("axis", 0)
    ends = np.cumsum([_fixed_shape(value)[axis] for value in op.node.outputs])
    return list(np.split(op.sizes(), ends[:-1], axis=axis))


@value_rule("Expand")
def _expand(op: NodeView) -> list[Any]:
    return [np.broadcast_to(op.sizes(), _fixed_shape(op.node.outputs[0]))]


@value_rule("Tile")
def _tile(op: NodeView) -> list[Any]:
    return [np.tile(op.sizes(), op.ints(1))]


@value_rule("ConstantOfShape")
def _constant_of_shape(op: NodeView) -> list[Any]:
    return [np.full(op.ints(0), int(op.attribute("value").item()), dtype=object)]


@value_rule("ReduceProd ReduceSum ReduceMin ReduceMax")
def _reduce(op: NodeView) -> list[Any]:
    combine = {"Prod": operator.mul, "Sum": operator.add, "Min": minimum, "Max": maximum}
    function = np.frompyfunc(combine[op.node.op_type.removeprefix("Reduce")], 2, 1)
    array = op.sizes()
    for axis in reduced_axes(op):
        array = function.reduce(array, axis=axis, keepdims=True)
    return [array]


def _quotient(op: NodeView, a: Dim, b: Dim) -> Dim:
    if isinstance(b, int) and b < 0:
        a, b = -a, -b
    if b == 0 or not _is_nonnegative(op, b):
        raise Undecided
    return a // b if _is_nonnegative(op, a) else truncated_div(a, b)


def _remainder(op: NodeView, a: Dim, b: Dim) -> Dim:
    if op.attribute("fmod"):
        return a - _quotient(op, a, b) * b
    if b == 0 or not (isinstance(b, int) or _is_nonnegative(op, b)):
        raise Undecided
    return a % b


def _is_nonnegative(op: NodeView, dim: Dim) -> bool:
    return dim in op.facts.sizes or at_most(0, dim)


def _is_below(op: NodeView, a: Dim, b: Dim) -> bool:
    return at_most(a + 1, b) or (_is_nonnegative(op, b) and at_most(a, -1))


def _less(op: NodeView, a: Dim, b: Dim) -> Dim:
    if _is_below(op, a, b):
        return 1
    if _is_below(op, b - 1, a):
        return 0
    raise Undecided


def _equal(op: NodeView, a: Dim, b: Dim) -> Dim:
    if a != b and not (_is_below(op, a, b) or _is_below(op, b, a)):
        raise Undecided
    return int(a == b)


_BINARY: dict[str, Callable[[NodeView, Dim, Dim], Dim]] = {
    "Add": lambda _, a, b: a + b,
    "Sub": lambda _, a, b: a - b,
    "Mul": lambda _, a, b: a * b,
    "Div": _quotient,
    "Mod": _remainder,
    "Min": lambda _, a, b: minimum(a, b),
    "Max": lambda _, a, b: maximum(a, b),
    "And": lambda _, a, b: minimum(a, b),
    "Or": lambda _, a, b: maximum(a, b),
    "Equal": _equal,
    "Less": _less,
    "Greater": lambda op, a, b: _less(op, b, a),
    "LessOrEqual": lambda op, a, b: 1 - _less(op, b, a),
    "GreaterOrEqual": lambda op, a, b: 1 - _less(op, a, b),
}


@value_rule(" ".join(_BINARY))
def _binary(op: NodeView) -> list[Any]:
    function = _BINARY[op.node.op_type]
    arrays = [op.sizes(position) for position in op.present]
    return [reduce(lambda left, right: _map(lambda a, b: function(op, a, b), left, right), arrays)]


_UNARY: dict[str, Callable[[Dim], Dim]] = {
    "Neg": operator.neg,
    "Abs": lambda entry: maximum(entry, -entry),
    "Relu": lambda entry: maximum(entry, 0),
    "Not": lambda entry: 1 - entry,
}


@value_rule(" ".join(_UNARY))
def _unary(op: NodeView) -> list[Any]:
    return [_map(_UNARY[op.node.op_type], op.sizes())]


@value_rule("Clip")
def _clip(op: NodeView) -> list[Any]:
    array = _map(maximum, op.sizes(), op.sizes(1)) if op.has(1) else op.sizes()
    return [_map(minimum, array, op.sizes(2)) if op.has(2) else array]


@value_rule("Where")
def _where(op: NodeView) -> list[Any]:
    return [np.where(op.constant(0), op.sizes(1), op.sizes(2))]
