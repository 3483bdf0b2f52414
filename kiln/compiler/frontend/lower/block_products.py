"""Products with weights that are quantised by block, however the graph spells them."""

from __future__ import annotations

import numpy as np

from kiln.compiler.ir import dims
from kiln.compiler.ir.block_weights import BlockWeights, unpacked
from kiln.compiler.ir.dims import Shape
from kiln.compiler.ir.expr import Expr, Tensor, call, select
from kiln.compiler.ir.program import BlockMatMul
from kiln.compiler.ir.program_builder import ProgramBuilder, constant


def block_matmul(b: ProgramBuilder, left: Tensor, weights: BlockWeights, *, in_bytes: bool) -> Tensor:
    """With `in_bytes`, each block of `left` is first rounded to int8, as ORT's accuracy level 4 does."""
    depth, columns = left.shape[-1], weights.scales.shape[0]
    parts = (weights.codes, weights.scales, weights.zeros or weights.scales)
    if any(part.data is None for part in parts) or weights.bits < 4 or left.size == 0:
        right = b.compute((depth, columns), lambda i: weights.element(*i))
        rows = b.reshape(left, (dims.product(left.shape[:-1]), depth))
        return b.reshape(b.matmul(rows, right), (*left.shape[:-1], columns))
    operands = block_operands(b, left, weights, in_bytes)
    return b.add(BlockMatMul(Tensor((*left.shape[:-1], columns), "float32"), operands, weights))


def block_operands(
    b: ProgramBuilder, left: Tensor, weights: BlockWeights, in_bytes: bool
) -> tuple[Tensor, ...]:
    """The `left` of a `BlockMatMul`."""
    key = left, weights.block, in_bytes and (weights.bits, weights.zeros is None)
    if key not in b.blocked:  # once for all products, such as a gated layer's two
        padded = b.lengthen(left, left.rank - 1, weights.depth - left.shape[-1])
        b.blocked[key] = _as_bytes(b, padded, weights) if in_bytes else (padded,)
    return b.blocked[key]


def unpacked_rows(b: ProgramBuilder, packed: Tensor, count: int, bits: int) -> Tensor:
    """The first `count` codes of each row, as floats."""
    if packed.data is None:
        return b.compute(
            (packed.shape[0], count), lambda i: unpacked(packed, i[:1], i[1], bits).astype("float32")
        )
    parts = packed.data[..., None] >> np.arange(0, 8, bits, dtype=np.uint8) & (1 << bits) - 1
    return constant(parts.reshape(len(parts), -1)[:, :count].astype(np.float32))


def _as_bytes(b: ProgramBuilder, x: Tensor, weights: BlockWeights) -> tuple[Tensor, ...]:
    *lead, depth = x.shape
    block, run = weights.block, weights.run
    blocks = b.reshape(x, (*lead, depth // block, block))
    peaks = b.reduce("max", blocks.shape[:-1], [block], lambda i, r: call("abs", blocks[*i, *r]))
    scales = b.map(lambda peak: peak / 127, peaks)
    inverses = b.map(lambda peak: select(peak > 0, 127 / peak, 0), peaks)

    def code(i: Shape) -> Expr:
        scaled = call("round", blocks[i] * inverses[i[:-1]])
        # A block with a NaN or an infinity has one for its scale, whatever its codes are.
        return select(call("abs", scaled) <= 127, scaled, 0).astype("int8")

    codes = b.reshape(b.compute(blocks.shape, code), x.shape)
    totals = b.reduce(
        "add", (*lead, depth // run), [run], lambda i, r: codes[*i[:-1], i[-1] * run + r[0]].astype("int32")
    )
    factor = -weights.middle if weights.zeros is None else -1
    sums = b.compute(
        totals.shape, lambda i: (totals[i] * factor).astype("float32") * scales[*i[:-1], i[-1] * run // block]
    )
    return codes, scales, sums
