"""Chooses a convolution's algorithm: a depthwise sum, Winograd's, or an implicit GEMM."""

from __future__ import annotations

from kiln.compiler.backends.cpu.machine import machine_of
from kiln.compiler.backends.cpu.products import product_for
from kiln.compiler.backends.cpu.winograd import choose_tile_side, winograd_stages
from kiln.compiler.fusion.buffers import Buffers
from kiln.compiler.fusion.conv import depthwise_stages, has_dense_rows, implicit_gemm_stages
from kiln.compiler.fusion.windows import is_depthwise
from kiln.compiler.ir.program import Conv
from kiln.compiler.ir.stages import Stage

# With fewer channels than this, finding a tap's address costs as much as its arithmetic.
FEWEST_CHANNELS_IN_A_TAP = 16


def conv_stages(op: Conv, buffers: Buffers) -> list[Stage]:
    tuning = buffers.tuning
    product = product_for(op.image.dtype, machine_of(tuning), op.precision)
    if product.left == "float32" and is_depthwise(op):
        return depthwise_stages(op, buffers)
    if side := choose_tile_side(op, product, tuning):
        return winograd_stages(op, buffers, side)
    has_short_taps = tuning.expect(op.weights.shape[1] // product.group) < FEWEST_CHANNELS_IN_A_TAP
    return implicit_gemm_stages(op, buffers, merge_row=has_short_taps and has_dense_rows(op))
