"""Matrix products."""

from __future__ import annotations

from kiln.compiler.frontend.lower import quantized
from kiln.compiler.frontend.lower.block_products import block_matmul
from kiln.compiler.frontend.lower.operation import Operation
from kiln.compiler.frontend.lower.registry import MICROSOFT, NUMBERS, rule
from kiln.compiler.frontend.lower.rules.block_quantization import becomes_matmul_n_bits
from kiln.compiler.ir.dims import Shape
from kiln.compiler.ir.expr import FLOATS, Tensor
from kiln.compiler.ir.program_builder import ProgramBuilder


@rule("MatMul", dtypes=NUMBERS)
def matmul(b: ProgramBuilder, op: Operation) -> Tensor:
    left, right = op.tensor(0), op.tensor(1)
    if weights := b.block_weights.get(right):
        b.require(left.shape[-1] - right.shape[0], "the contracted sizes must be equal")
        return block_matmul(b, left, weights, in_bytes=becomes_matmul_n_bits(op, weights))
    return vector_or_matrix_product(b, left, right, op.shape)


@rule("MatMulInteger16", domain=MICROSOFT, dtypes=("int16",))
def matmul_integer16(b: ProgramBuilder, op: Operation) -> Tensor:
    left, right = (b.cast(x, "int32") for x in op.tensors())
    return vector_or_matrix_product(b, left, right, op.shape)


def vector_or_matrix_product(b: ProgramBuilder, left: Tensor, right: Tensor, shape: Shape) -> Tensor:
    batch = shape[: max(left.rank, right.rank, 2) - 2]
    if left.rank == 1:
        left = quantized.reshape(b, left, (1, *left.shape))
    if right.rank == 1:
        right = quantized.reshape(b, right, (*right.shape, 1))
    return quantized.reshape(b, quantized.matmul(b, left, right, batch), shape)


@rule("Gemm", since=7, dtypes=FLOATS)
def gemm(
    b: ProgramBuilder,
    op: Operation,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    left = quantized.transpose(b, op.tensor(0), (1, 0) if transA else (0, 1))
    right = quantized.transpose(b, op.tensor(1), (1, 0) if transB else (0, 1))
    product = scaled(b, quantized.matmul(b, left, right), alpha)
    if not op.has(2) or beta == 0:
        return product
    bias = scaled(b, op.tensor(2), beta)
    return quantized.add_bias(b, product, bias, bias.shape)


def scaled(b: ProgramBuilder, x: Tensor, factor: float) -> Tensor:
    return x if factor == 1 else b.map(lambda element: element * factor, x)
