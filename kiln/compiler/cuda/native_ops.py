"""Rewrites ops so that their operands suit the GPU."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

from kiln.compiler.fusion.buffers import Buffers
from kiln.compiler.fusion.conv import depthwise_stages, implicit_gemm_stages
from kiln.compiler.fusion.integer_operands import EVERY_BYTE, IntegerDot, with_integer_operands
from kiln.compiler.fusion.stages import Stage
from kiln.compiler.fusion.tuning import Tuning
from kiln.compiler.fusion.windows import is_depthwise
from kiln.compiler.program.expr import Tensor
from kiln.compiler.program.ops import Conv, Op


def native_ops(
    ops: Sequence[Op], origins: Mapping[Tensor, str], outputs: Collection[Tensor], tuning: Tuning
) -> tuple[list[Op], Mapping[Tensor, str]]:
    return with_integer_operands(ops, origins, IntegerDot(EVERY_BYTE, ("uint8", "int8"), {1: 1, 2: 1}))


def conv_stages(op: Conv, buffers: Buffers) -> list[Stage]:
    if op.image.dtype == "float32" and is_depthwise(op):
        return depthwise_stages(op, buffers)
    return implicit_gemm_stages(op, buffers, merge_row=False)
