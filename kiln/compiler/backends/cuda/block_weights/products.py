"""Multiplies by weights in blocks straight from their codes, or after unpacking them at each call.

A decoder's phases choose differently, and must read the same constants so that those are stored once.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np

from kiln.compiler.backends.cuda.instructions import instruction_for
from kiln.compiler.fusion.contractions.block_matmul import float_activations
from kiln.compiler.fusion.tuning import Tuning
from kiln.compiler.ir import dims, expr
from kiln.compiler.ir.block_weights import BlockWeights
from kiln.compiler.ir.dims import Dim, Shape
from kiln.compiler.ir.expr import Call, Expr, Load, Tensor
from kiln.compiler.ir.program import Attention, BlockMatMul, Compute, MatMul, Op
from kiln.compiler.ir.program_builder import ProgramBuilder, constant

# A GEMV reads the codes again for each row, or on tensor cores for each eight. Up to here that is less than
# unpacking them once writes and reads.
MOST_ROWS_OF_A_GEMV, MOST_ROWS_OF_A_FLOAT16_GEMV = 8, 32


def native_block_matmul(
    b: ProgramBuilder, op: BlockMatMul, producers: Mapping[Tensor, Op], tuning: Tuning
) -> Op:
    """The op that gives its result, after any that it adds to `b`."""
    rows, left = tuning.expect(dims.product(op.output.shape[:-1])), float_activations(b, op)
    if op.halves and instruction_for("float16", "float16", tuning):
        left = b.compute(left.shape, lambda i: _in_float16(b, left[i], producers))
        if rows <= MOST_ROWS_OF_A_FLOAT16_GEMV:
            return BlockMatMul(op.output, (left,), op.halves)
        _after_unpacking(b, left, op.halves, "float16")
    elif rows <= MOST_ROWS_OF_A_GEMV:
        sum_over_words(b, left, in_words(op.weights), op.output.shape, lambda i: i[-1])
    else:
        _after_unpacking(b, left, in_words(op.weights), "float32")
    return replace(b.ops.pop(), output=op.output)


def in_words(weights: BlockWeights) -> BlockWeights:
    """With the codes as int32, over the same memory if each column's lie together."""
    codes = weights.codes.data
    assert codes is not None
    codes = codes if codes.strides[-1] == 1 else np.ascontiguousarray(codes)
    return replace(weights, codes=constant(codes.view(np.int32)))


def _in_float16(b: ProgramBuilder, element: Expr, producers: Mapping[Tensor, Op]) -> Expr:
    """Where the model has it in float16, it is read there."""
    match _definition(element, producers):
        case Call(op="cast", args=(Load(dtype="float16") as narrow,)):
            element = narrow
    match _definition(element, producers):
        # Rounded before its heads are merged, an attention's result is stored once, by its own epilogue.
        case Call("float16", "cast", (wide,)):
            source = _definition(wide, producers)
            if isinstance(source, Load) and isinstance(producers.get(source.tensor), Attention):
                return b.cast(source.tensor, "float16")[source.index]
    return element.astype("float16")


def _definition(element: Expr, producers: Mapping[Tensor, Op]) -> Expr:
    """What it is computed as, behind any views."""
    while isinstance(element, Load):
        op = producers.get(element.tensor)
        if not isinstance(op, Compute) or op.reducer:
            break
        element = op.at(element.index)
    return element


def _after_unpacking(b: ProgramBuilder, left: Tensor, weights: BlockWeights, precision: str) -> None:
    lead, columns = left.shape[:-1], weights.scales.shape[0]
    right = b.compute((weights.depth, columns), lambda i: weights.element(*i))
    rows = b.reshape(left, (dims.product(lead), left.shape[-1]))
    product = b.add(MatMul(Tensor((rows.shape[0], columns), "float32"), rows, right, precision=precision))
    b.compute((*lead, columns), lambda i: product[dims.ravel(i[:-1], lead), i[-1]])


def sum_over_words(
    b: ProgramBuilder, left: Tensor, weights: BlockWeights, shape: Shape, column: Callable[[Shape], Dim]
) -> None:
    """Each result is a sum over the 32-bit words of its column, so that a row reads each weight once."""
    words, in_a_word = weights.codes, 32 // weights.bits

    def term(i: Shape, r: Shape) -> Expr:
        block = column(i), r[0] * in_a_word // weights.block
        zero = weights.middle if weights.zeros is None else weights.zeros[block]
        total = expr.const(0, "float32")
        for nth in range(in_a_word):
            code = expr.call("shr", words[column(i), r[0]], nth * weights.bits) & ((1 << weights.bits) - 1)
            total = expr.fma(code.astype("float32") - zero, left[*i[:-1], r[0] * in_a_word + nth], total)
        return total * weights.scales[block].astype("float32")

    b.reduce("add", shape, words.shape[1:], term)
