"""Rewrites ops so that their operands have the types that the processor multiplies.

With bfloat16 weights, the left operand is rounded too where the processor has a dot product for that.
`product_for` follows the types that result.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache, partial

import numpy as np

from kiln.compiler.backends.cpu.conv.winograd import choose_tile_side
from kiln.compiler.backends.cpu.machine import Machine, machine_of
from kiln.compiler.backends.cpu.matmul.products import (
    FEWEST_WEIGHTS_TO_NARROW,
    Product,
    lossless_type,
    product_for,
)
from kiln.compiler.backends.cpu.matmul.saturating_pairs import without_saturating_pairs
from kiln.compiler.fusion.contractions.block_matmul import float_activations
from kiln.compiler.fusion.contractions.stacked_matmul import sort_rows
from kiln.compiler.fusion.passes.integer_operands import IntegerDot, with_integer_operands
from kiln.compiler.fusion.tuning import Tuning
from kiln.compiler.ir import dims
from kiln.compiler.ir.expr import Tensor
from kiln.compiler.ir.program import BlockMatMul, Conv, MatMul, Op, StackedMatMul
from kiln.compiler.ir.program_builder import ProgramBuilder, constant
from kiln.compiler.ir.short_sums import LONGEST_RUN, longest_run

# Fewer rows wait for the weights to arrive from memory, so rounding them would only add error.
FEWEST_ROWS_TO_ROUND = 4


def native_ops(
    ops: Sequence[Op], origins: Mapping[Tensor, str], tuning: Tuning
) -> tuple[list[Op], Mapping[Tensor, str]]:
    machine, b = machine_of(tuning), ProgramBuilder()
    rounded = cache(lambda x: b.cast(x, "bfloat16"))  # once for all products, such as attention's projections
    sorted_rows = cache(partial(sort_rows, b))  # likewise
    widened: set[Tensor] = set()
    byte_dot = machine.instruction("int8")
    for op in ops:
        b.start_node(origins.get(op.output, ""), "")
        if isinstance(op, MatMul | Conv) and not op.zeros:
            if (weights := op.inputs[1].data) is None:
                op = replace(op, precision="float32")
            elif _rounds(op, tuning):
                left = rounded(op.inputs[0])
                op = replace(op, left=left) if isinstance(op, MatMul) else replace(op, image=left)
            elif (
                isinstance(op, MatMul)
                and op.precision == "float32"
                and weights.size >= FEWEST_WEIGHTS_TO_NARROW
            ):
                op = replace(op, precision=lossless_type(weights, machine))
        elif isinstance(op, MatMul | Conv) and byte_dot and byte_dot.saturates:
            if isinstance(op, Conv) and _is_faster_by_winograd(op, tuning):
                widened.add(op.output)
            else:
                op = without_saturating_pairs(b, op)
        elif isinstance(op, BlockMatMul | StackedMatMul) and not byte_dot:
            op = replace(op, left=(float_activations(b, op),))
        if isinstance(op, StackedMatMul):
            rows = None if _shares_few_matrices(op, tuning) else sorted_rows(op.choices, op.matrices)
            op = replace(op, precision=_panel_type(op, machine), sorted_rows=rows)
        b.ops.append(op)
    return with_integer_operands(b.ops, {**b.origins, **origins}, _integer_dot(machine), widened)


def _shares_few_matrices(op: StackedMatMul, tuning: Tuning) -> bool:
    """Whether sorting the rows would gain nothing. Those of one token all choose differently."""
    tokens = op.choices.shape[0]
    return (tuning.expect(tokens) if tuning.is_decoding else dims.interval(tokens)[1]) == 1


def _panel_type(op: StackedMatMul, machine: Machine) -> str:
    if not isinstance(op.weights, Tensor) or op.weights.data is None:
        return op.precision
    weights = op.weights.data
    is_wide = weights.dtype == np.float32 and weights.size >= FEWEST_WEIGHTS_TO_NARROW
    return lossless_type(weights, machine) if is_wide else op.weights.dtype


def _is_faster_by_winograd(op: Conv, tuning: Tuning) -> bool:
    """On int16, and than bytes whose sums must be widened often."""
    weights, zero = op.weights.data, op.zeros[1].data
    if weights is None or zero is None:
        return False
    centred = weights.astype(np.int16) - zero.astype(np.int16)
    side = choose_tile_side(
        replace(op, weights=constant(centred)), product_for("int16", machine_of(tuning)), tuning
    )
    return side is not None and longest_run(centred.T) < LONGEST_RUN


def _rounds(op: MatMul | Conv, tuning: Tuning) -> bool:
    if isinstance(op, MatMul):
        rows, depth = dims.product(op.output.shape[:-1]), op.left.shape[-1]
    else:
        rows, depth = op.output.shape[0] * dims.product(op.output.shape[2:]), op.weights.shape[1]
    return (
        op.precision == "bfloat16"
        and machine_of(tuning).instruction("bfloat16") is not None
        and depth % 2 == 0
        and dims.interval(rows)[1] >= FEWEST_ROWS_TO_ROUND
        # F(4, 3) saves more products than the instruction does.
        and not (isinstance(op, Conv) and choose_tile_side(op, Product(), tuning) == 4)
    )


def _integer_dot(machine: Machine) -> IntegerDot:
    products = {size: product_for(f"int{8 * size}", machine) for size in (1, 2)}
    steps = {size: product.group * product.steps_at_once for size, product in products.items()}
    byte_dot = products[1].instruction
    return IntegerDot((byte_dot.left,), steps, byte_dot.saturates) if byte_dot else IntegerDot((), steps)
