"""Chooses the order of each stored tensor's axes, so that a transpose is rarely a copy.

Convolutions write channels last. Other ops follow their largest operand, which carries that layout
across layers. A batched matmul writes in the order that its readers address most simply.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from kiln.compiler.fusion.buffers import Order
from kiln.compiler.fusion.tuning import Tuning
from kiln.compiler.ir import dims, expr
from kiln.compiler.ir.dims import Atom, Dim, Shape
from kiln.compiler.ir.expr import Expr, Load, Lookup, Tensor
from kiln.compiler.ir.program import Compute, Op, axes_of


def channels_last(rank: int) -> Order:
    return (0, *range(2, rank), 1)


def main_offset(flat_body: Expr, tuning: Tuning) -> Dim:
    """Where `flat_body` reads the buffer of which it reads most, or 0 if it reads none."""

    def elements(load: Load) -> tuple[int, int]:
        size = tuning.expect(load.tensor.size)
        extents = (atom.extent for atom in load.variables if isinstance(atom, dims.Axis))
        return min(math.prod(map(tuning.expect, extents)), size), size

    loads = expr.loads(flat_body)
    return max(loads, key=elements).index[0] if loads else 0


def follow_operand(shape: Shape, flat_body: Expr, tuning: Tuning) -> Order:
    """The order in which the largest buffer that `flat_body` reads is walked front to back."""
    order = list(range(len(shape)))
    terms = dims.parts(main_offset(flat_body, tuning))
    offset = sum(dims.product(map(_as_position, atoms)) * factor for atoms, factor in terms)
    if expr.looks_up(offset):
        return tuple(order)
    origin: dict[Atom, Dim] = {
        # Sizes that are usually 1 still need their place in the order.
        atom: max(tuning.expect(atom.dim), 2) if isinstance(atom, dims.Symbol) else 0
        for atom in dims.variables(offset)
    }
    strides = {}
    for position, axis in enumerate(axes_of(shape)):
        steps = max(tuning.expect(axis.extent) - 1, 1)
        span = dims.substitute(offset, origin | {axis: steps}) - dims.substitute(offset, origin)
        if isinstance(span, int) and span:
            strides[position] = abs(span) / steps
    for slot, position in zip(strides, sorted(strides, key=lambda p: -strides[p]), strict=True):
        order[slot] = position
    return tuple(order)


def _as_position(atom: Atom) -> Dim:
    """An index that is looked up along one axis, as in resizing, takes that axis's place in the order."""
    axes = [variable for variable in atom.variables if isinstance(variable, dims.Axis)]
    return axes[0].dim if isinstance(atom, Lookup) and len(axes) == 1 else atom.dim


def view_indices(inlined: Mapping[Tensor, Compute], ops: Iterable[Op]) -> Mapping[Tensor, list[Shape]]:
    """For each op's result, the indices at which chains of inlined ops read it."""
    indices: defaultdict[Tensor, list[Shape]] = defaultdict(list)
    for op in reversed(list(ops)):
        if isinstance(op, Compute) and op.output in inlined:
            reads = indices[op.output]
            for load in expr.loads(op.at(reads[0]) if reads else op.body):
                indices[load.tensor].append(load.index)
    return indices


def suit_readers(shape: Shape, reads: Sequence[Shape]) -> Order:
    """The order, last axis last, that leaves the fewest divisions in the readers' addresses."""
    rank = len(shape)
    if rank > 5:
        return tuple(range(rank))

    def divisions(order: Order) -> int:
        offsets = (dims.ravel([index[a] for a in order], [shape[a] for a in order]) for index in reads)
        return sum(isinstance(atom, dims.Binary) for offset in offsets for atom in dims.atoms_in(offset))

    return min(((*leading, rank - 1) for leading in itertools.permutations(range(rank - 1))), key=divisions)
