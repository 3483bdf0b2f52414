"""Rewrites ops for the GPU: integer operands, and channels in whole chunks."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from kiln.compiler.backends.cuda.instructions import CHUNK_BYTES, instruction_for
from kiln.compiler.fusion.buffers import Buffers
from kiln.compiler.fusion.contractions.block_matmul import as_gemv, as_matmul
from kiln.compiler.fusion.contractions.conv import depthwise_stages, has_dense_rows, implicit_gemm_stages
from kiln.compiler.fusion.contractions.windows import is_depthwise, reach, with_channel_multiple
from kiln.compiler.fusion.passes.integer_operands import IntegerDot, with_integer_operands
from kiln.compiler.fusion.staging import Origins
from kiln.compiler.fusion.tuning import Tuning
from kiln.compiler.ir import dims
from kiln.compiler.ir.program import BlockMatMul, Compute, Conv, Op
from kiln.compiler.ir.program_builder import ProgramBuilder
from kiln.compiler.ir.stages import Stage

# Each row reads the packed weights again, which up to here is less than unpacking them once writes and reads.
MOST_ROWS_OF_A_GEMV = 8
_INTEGER_DOT = IntegerDot(("uint8", "int8"), {1: CHUNK_BYTES, 2: 1})


def native_ops(ops: Sequence[Op], origins: Origins, tuning: Tuning) -> tuple[list[Op], Origins]:
    b = ProgramBuilder()
    for op in ops:
        b.start_node(origins.get(op.output, ""), "")
        if isinstance(op, BlockMatMul):
            is_decoding = tuning.expect(dims.product(op.output.shape[:-1])) <= MOST_ROWS_OF_A_GEMV
            (as_gemv if is_decoding else as_matmul)(b, op)
            op = replace(b.ops.pop(), output=op.output)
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
