"""Chooses a convolution's algorithm: a sliding window, dot products, Winograd's, or an implicit GEMM."""

from __future__ import annotations

from kiln.compiler.backends.cpu.conv.winograd import choose_tile_side, winograd_stages
from kiln.compiler.backends.cpu.conv.winograd_1d import choose_chunking, winograd_1d_stages
from kiln.compiler.backends.cpu.machine import machine_of
from kiln.compiler.backends.cpu.matmul.products import product_for
from kiln.compiler.fusion.buffers import Buffers
from kiln.compiler.fusion.contractions.conv import (
    depthwise_stages,
    dot_product_stages,
    has_dense_rows,
    implicit_gemm_stages,
    narrow_group_stages,
)
from kiln.compiler.fusion.contractions.windows import is_depthwise
from kiln.compiler.fusion.tuning import Tuning
from kiln.compiler.ir.program import Conv
from kiln.compiler.ir.stages import WIDEST_WINDOW, Stage

# With fewer channels than this, finding a tap's address costs as much as its arithmetic.
FEWEST_CHANNELS_IN_A_TAP = 16


def conv_stages(op: Conv, buffers: Buffers) -> list[Stage]:
    tuning = buffers.tuning
    product = product_for(op.image.dtype, machine_of(tuning), op.precision)
    if product.left == "float32" and is_depthwise(op):
        return depthwise_stages(op, buffers)
    if product.left == "float32" and _has_narrow_groups(op, tuning):
        return narrow_group_stages(op, buffers)
    if side := choose_tile_side(op, product, tuning):
        return winograd_stages(op, buffers, side)
    if chunking := choose_chunking(op, product, tuning):
        return winograd_1d_stages(op, buffers, chunking)
    if product.left == "float32" and _has_few_filters(op, tuning):
        return dot_product_stages(op, buffers)
    has_short_taps = tuning.expect(op.weights.shape[1] // product.group) < FEWEST_CHANNELS_IN_A_TAP
    return implicit_gemm_stages(op, buffers, merge_row=has_short_taps and has_dense_rows(op))


def _has_narrow_groups(op: Conv, tuning: Tuning) -> bool:
    """Whether a group's filters make a matmul's tile too narrow, and whole groups fill whole vectors."""
    lanes, (filters, _, *window) = machine_of(tuning).lanes, map(tuning.expect, op.weights.shape)
    members = filters // op.groups
    slides = len(window) == 2 and 1 < window[-1] <= WIDEST_WINDOW and op.weights.data is not None
    return slides and op.groups > 1 and members in (lanes // 4, lanes // 2, lanes) and members > 1


def _has_few_filters(op: Conv, tuning: Tuning) -> bool:
    """Whether vectors are much fuller along the channels than along the filters."""
    lanes, (filters, channels) = machine_of(tuning).lanes, map(tuning.expect, op.weights.shape[:2])
    return op.weights.data is not None and 4 * (filters // op.groups) <= lanes <= channels
