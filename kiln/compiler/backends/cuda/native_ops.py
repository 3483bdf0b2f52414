"""Rewrites ops for the GPU: attention, weights in blocks, integer operands, and channels in whole chunks."""

from __future__ import annotations

from collections.abc import Sequence

from kiln.compiler.backends.cuda.attention.native import native_attention
from kiln.compiler.backends.cuda.block_weights.products import native_block_matmul
from kiln.compiler.backends.cuda.instructions import CHUNK_BYTES, instruction_for
from kiln.compiler.backends.cuda.matmul.stacks import native_stacked_matmul
from kiln.compiler.fusion.buffers import Buffers
from kiln.compiler.fusion.contractions.conv import depthwise_stages, has_dense_rows, implicit_gemm_stages
from kiln.compiler.fusion.contractions.windows import is_depthwise, reach, with_channel_multiple
from kiln.compiler.fusion.passes.integer_operands import IntegerDot, with_integer_operands
from kiln.compiler.fusion.staging import Origins
from kiln.compiler.fusion.tuning import Tuning
from kiln.compiler.ir import dims
from kiln.compiler.ir.program import Attention, BlockMatMul, Compute, Conv, Op, StackedMatMul
from kiln.compiler.ir.program_builder import ProgramBuilder
from kiln.compiler.ir.stages import Stage

_INTEGER_DOT = IntegerDot(("uint8", "int8"), {1: CHUNK_BYTES, 2: 1})


def native_ops(ops: Sequence[Op], origins: Origins, tuning: Tuning) -> tuple[list[Op], Origins]:
    b, producers = ProgramBuilder(), {op.output: op for op in ops}
    for op in ops:
        b.start_node(origins.get(op.output, ""), "")
        if isinstance(op, BlockMatMul):
            op = native_block_matmul(b, op, producers, tuning)
        elif isinstance(op, StackedMatMul):
            op = native_stacked_matmul(b, op)
        elif isinstance(op, Attention):
            op = native_attention(op, producers, tuning)
        b.ops.append(op)
    return with_integer_operands(b.ops, {**b.origins, **origins}, _INTEGER_DOT)


def conv_stages(op: Conv, buffers: Buffers) -> list[Stage]:
    if op.image.dtype == "float32" and is_depthwise(op):
        return depthwise_stages(op, buffers)
    if _merges_rows(op, buffers.tuning):
        return implicit_gemm_stages(op, buffers, merge_row=True)
    # The added channels are inlined into the one copy that also puts the channels last.
    b = ProgramBuilder()
    op = with_channel_multiple(b, op, _chunk(op, buffers.tuning))
    buffers.inlined |= {each.output: each for each in b.ops if isinstance(each, Compute)}
    return implicit_gemm_stages(op, buffers, merge_row=False)


def _chunk(op: Conv, tuning: Tuning) -> int:
    instruction = instruction_for(op.image.dtype, op.precision, tuning)
    return instruction.chunk if instruction else 1


def _merges_rows(op: Conv, tuning: Tuning) -> bool:
    """Whether a pixel is no whole number of chunks but a row of the window is, as in a patch embedding."""
    channels, chunk = op.weights.shape[1], _chunk(op, tuning)
    spans = op.weights.shape[-1], op.strides[-1], reach(op)[-1]
    return (
        has_dense_rows(op)
        and dims.exact_div(channels, chunk) is None
        and all(dims.exact_div(pixels * channels, chunk) is not None for pixels in spans)
    )
