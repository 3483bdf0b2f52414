"""ONNX Runtime's ops on weights that are quantised by block."""

from __future__ import annotations

import operator

import numpy as np

from kiln.compiler.frontend.lower.block_products import block_matmul, unpacked_rows
from kiln.compiler.frontend.lower.operation import Operation, axis_in
from kiln.compiler.frontend.lower.registry import MICROSOFT, rule
from kiln.compiler.ir import dims
from kiln.compiler.ir.block_weights import BlockWeights, unpacked
from kiln.compiler.ir.dims import Shape
from kiln.compiler.ir.expr import Expr, Tensor, const, index_value, lookup, select
from kiln.compiler.ir.program_builder import ProgramBuilder, Unsupported, constant, replaced

_BITS = {"bits": (2, 4, 8)}
_INT8_ACTIVATIONS = 4  # the accuracy level
_LARGEST_BLOCK_IN_BYTES = 256  # ORT has no integer kernel beyond it
NIBBLES = ("int4", "uint4")


@rule(
    "MatMulNBits",
    domain=MICROSOFT,
    dtypes=("float16", "float32"),
    attributes={**_BITS, "weight_prepacked": (0,)},
)
def matmul_n_bits(
    b: ProgramBuilder,
    op: Operation,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
) -> Tensor:
    if op.has(4):
        raise Unsupported("MatMulNBits with g_idx is not implemented")
    left, blocks = op.tensor(0), -(-K // block_size)
    b.require(left.shape[-1] - K, "the contracted sizes must be equal")
    codes = b.reshape(op.tensor(1), (N, blocks * block_size * bits // 8))
    zeros, has_whole_zeros = None, not op.has(3) or op.value(3).dtype == "uint8"
    if op.has(3) and has_whole_zeros:
        zeros = unpacked_rows(b, b.reshape(op.tensor(3), (N, -(-blocks * bits // 8))), blocks, bits)
    elif op.has(3):
        zeros = b.reshape(op.tensor(3), (N, blocks))
    weights = BlockWeights(codes, b.reshape(op.tensor(2), (N, blocks)), zeros, bits, block_size)
    in_bytes = has_whole_zeros and rounds_to_bytes(accuracy_level, block_size)
    if in_bytes and (bits < 4 or codes.data is None):
        raise Unsupported("int8 activations need constant weights of 4 or 8 bits")
    product = block_matmul(b, left, weights, in_bytes=in_bytes)
    return b.map(operator.add, product, op.tensor(5), shape=product.shape) if op.has(5) else product


def rounds_to_bytes(accuracy_level: int, block_size: int) -> bool:
    return accuracy_level == _INT8_ACTIVATIONS and block_size <= _LARGEST_BLOCK_IN_BYTES


@rule("GatherBlockQuantized", domain=MICROSOFT, dtypes=("uint8", *NIBBLES), attributes=_BITS)
def gather_block_quantized(
    b: ProgramBuilder,
    op: Operation,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Tensor:
    """An index out of range gives zeros."""
    indices, scales, is_bytes = op.tensor(1), op.tensor(2), op.value(0).dtype == "uint8"
    bits = bits if is_bytes else 4
    codes, offset = _codes(op, 0)
    zeros = _codes(op, 3)[0] if op.has(3) else None
    shape = (*codes.shape[:-1], codes.shape[-1] * 8 // bits) if is_bytes else op.array(0).shape
    axis, blocked = axis_in(gather_axis, len(shape)), axis_in(quantize_axis, len(shape))
    end, count = axis + indices.rank, shape[axis]
    blocks = replaced(shape, blocked, dims.ceil_div(shape[blocked], block_size))
    b.require_shape(scales.shape, blocks, "each block needs one scale")
    b.require_at_most(1, count, "the table must not be empty")

    def element(i: Shape) -> Expr:
        index = indices[i[axis:end]].astype("int64")
        index = select(index < 0, index + index_value(count), index)
        is_inside = (index >= 0) & (index < index_value(count))
        at = (*i[:axis], lookup(select(is_inside, index, 0), count), *i[end:])
        block = replaced(at, blocked, at[blocked] // block_size)
        zero = const(1 << (bits - 1) if is_bytes else offset, "int32")
        if zeros is not None:
            zero = unpacked(zeros, block[:-1], block[-1], bits)
        return select(
            is_inside, (unpacked(codes, at[:-1], at[-1], bits) - zero).astype("float32") * scales[block], 0
        )

    return b.compute((*shape[:axis], *indices.shape, *shape[axis + 1 :]), element)


def _codes(op: Operation, position: int) -> tuple[Tensor, int]:
    """An input as rows of packed unsigned codes, and what was added to make them unsigned."""
    if op.value(position).dtype == "uint8":
        return op.tensor(position), 0
    return constant(as_codes(op.array(position))), 8 * (op.value(position).dtype == "int4")


def as_codes(values: np.ndarray) -> np.ndarray:
    """Integers of 4 or 8 bits as unsigned ones that are packed along the last axis."""
    codes = np.ascontiguousarray(values).view(np.uint8)
    if values.dtype.name not in NIBBLES:
        return codes ^ 128 if values.dtype == np.int8 else codes
    if codes.shape[-1] % 2:
        codes = np.pad(codes, [(0, 0)] * (codes.ndim - 1) + [(0, 1)])
    return (codes[..., ::2] & 15 | codes[..., 1::2] << 4) ^ (0x88 * (values.dtype.name == "int4"))


def blocked_weights(op: Operation, axis: int, block: int) -> BlockWeights | None:
    """What a DequantizeLinear makes, if it is a constant matrix of the kind that ORT gives to MatMulNBits."""
    given = [position for position in range(3) if op.has(position)]
    if any(op.value(position).constant is None for position in given):
        return None
    values, scales, *zeros = map(op.array, given)
    if values.ndim != 2 or values.itemsize != 1 or axis % 2 or block < 16 or block.bit_count() != 1:
        return None
    bits = 4 if values.dtype.name in NIBBLES else 8
    if scales.shape != (-(-len(values) // block), values.shape[1]):
        return None
    codes = as_codes(values.T)
    codes = np.pad(codes, [(0, 0), (0, -codes.shape[1] % (block * bits // 8))])
    is_signed = values.dtype.name.startswith("int")
    points = zeros[0].T.astype(np.float32) if zeros else np.zeros(scales.T.shape, np.float32)
    shifted = constant(points + is_signed * (1 << (bits - 1))) if points.any() or not is_signed else None
    return BlockWeights(constant(codes), constant(scales.T.astype(np.float32)), shifted, bits, block)


def becomes_matmul_n_bits(matmul: Operation, weights: BlockWeights) -> bool:
    """Whether ORT fuses a MatMul with the DequantizeLinear before it, and so rounds its activations to
    int8."""
    matrix = matmul.value(1)
    is_private = len(matmul.graph.readers[matrix]) == 1 and matrix not in matmul.graph.outputs
    return is_private and weights.block <= _LARGEST_BLOCK_IN_BYTES
