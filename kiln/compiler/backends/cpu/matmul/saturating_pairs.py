"""Keeps a product in bytes where only a few pairs of its weights could saturate, as with one scale for all.

One weight of each such pair leaves the product, and becomes a term of its epilogue.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from kiln.compiler.fusion.buffers import Array
from kiln.compiler.ir import expr
from kiln.compiler.ir.dims import Shape
from kiln.compiler.ir.expr import Expr, Tensor
from kiln.compiler.ir.program import Compute, Conv, MatMul, axes_of, broadcast_index, index_of
from kiln.compiler.ir.program_builder import ProgramBuilder, constant
from kiln.compiler.ir.short_sums import LARGEST_WEIGHT_SUM

MOST_TERMS = 8
DEPTH_FOR_A_TERM = 32  # Bytes save about as many instructions on this depth as a term costs.


def without_saturating_pairs(b: ProgramBuilder, op: MatMul | Conv) -> MatMul | Conv | Compute:
    """The op that now gives the result. Any product that it reads is added to `b`."""
    weights, zero = op.inputs[1].data, op.zeros[1].data
    is_one_matrix = op.groups == 1 if isinstance(op, Conv) else op.right.rank == 2
    if weights is None or zero is None or not is_one_matrix:
        return op
    main = weights.astype(np.int16) - zero.astype(np.int16)
    matrices = main.T if isinstance(op, Conv) else main  # [..., K, N], and a view
    places = _second_of_saturating_pairs(matrices)
    is_few = 0 < len(places) <= min(MOST_TERMS, main.size // matrices.shape[-1] // DEPTH_FOR_A_TERM)
    if not is_few or not np.array_equal(main, main.astype(np.int8)):
        return op
    moved = {place: constant(matrices[place].astype(np.int32)) for place in places}
    for place in places:
        matrices[place] = 0
    sums, rest = Tensor(op.output.shape, "int32"), constant(main.astype(np.int8))
    zeros = op.zeros[0], constant(np.zeros((), np.int32))
    if isinstance(op, Conv):
        b.add(replace(op, output=sums, weights=rest, zeros=zeros))
    else:
        b.add(replace(op, output=sums, right=rest, zeros=zeros))
    index = index_of(axes_of(sums.shape))
    total = sums[index]
    for place, row in moved.items():
        total = total + _activation(op, index, place) * row[index[1 if isinstance(op, Conv) else -1]]
    return Compute(op.output, total)


def _second_of_saturating_pairs(matrices: Array) -> list[tuple[int, ...]]:
    paired = matrices.shape[-2] // 2 * 2
    sums = matrices[..., 0:paired:2, :] + matrices[..., 1:paired:2, :]
    found = np.argwhere((abs(sums) > LARGEST_WEIGHT_SUM).any(-1)).tolist()
    return [(*taps, 2 * pair + 1) for *taps, pair in found]


def _activation(op: MatMul | Conv, index: Shape, place: tuple[int, ...]) -> Expr:
    """What the weights at `place` multiply, for the result at `index`."""
    x, zero = op.inputs[0], op.zeros[0]

    def centred(at: Shape) -> Expr:
        return x[at].astype("int32") - zero[broadcast_index(at, zero.shape, x.shape)]

    if isinstance(op, MatMul):
        return centred((*broadcast_index(index[:-1], x.shape[:-1], op.output.shape[:-1]), *place))
    channel, *taps = reversed(place)
    geometry = zip(index[2:], op.strides, taps, op.dilations, op.pads, strict=True)
    position = [at * stride + tap * gap - pad for at, stride, tap, gap, pad in geometry]
    return expr.if_inside(position, x.shape[2:], centred((index[0], channel, *position)), 0)
