"""Matrix products and determinants."""

from __future__ import annotations

from kiln.compiler.frontend.lower import quantized
from kiln.compiler.frontend.lower.block_products import block_matmul
from kiln.compiler.frontend.lower.operation import Operation
from kiln.compiler.frontend.lower.registry import MICROSOFT, NUMBERS, rule
from kiln.compiler.frontend.lower.rules.block_quantization import becomes_matmul_n_bits
from kiln.compiler.frontend.lower.rules.reductions import position_of_extreme
from kiln.compiler.ir.dims import Shape
from kiln.compiler.ir.expr import FLOATS, Expr, Tensor, call, equal, index_value, lookup, select
from kiln.compiler.ir.program_builder import ProgramBuilder, Unsupported

_LARGEST_DETERMINANT = 8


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


@rule("Det", since=11, dtypes=FLOATS)
def determinant(b: ProgramBuilder, op: Operation) -> Tensor:
    """Gaussian elimination with partial pivoting, written out for small matrices."""
    x = op.tensor(0)
    size = x.shape[-1] if x.rank > 1 else 0
    if not isinstance(size, int) or not 0 < size <= _LARGEST_DETERMINANT:
        raise Unsupported(
            f"Det is implemented for matrices of a fixed size, up to {_LARGEST_DETERMINANT} rows"
        )
    b.require(x.shape[-2] - size, "the matrices must be square")
    return _determinant(b, x, size)


def _determinant(b: ProgramBuilder, x: Tensor, size: int) -> Tensor:
    lead = x.shape[:-2]
    if size == 1:
        return b.reshape(x, lead)
    best = position_of_extreme(b, "max", b.compute((*lead, size), lambda i: call("abs", x[*i, 0])), len(lead))

    def pivot_row(i: Shape, column: Shape) -> Expr:
        return x[*i, lookup(best[*i, 0], size), *column]

    def eliminated(i: Shape) -> Expr:
        matrix, row, column = i[:-2], i[-2] + 1, i[-1] + 1
        is_swapped = equal(best[*matrix, 0], index_value(row))
        first, element = (select(is_swapped, x[*matrix, 0, at], x[*matrix, row, at]) for at in (0, column))
        pivot = pivot_row(matrix, (0,))
        return element - first / select(equal(pivot, 0), 1, pivot) * pivot_row(matrix, (column,))

    rest = _determinant(b, b.compute((*lead, size - 1, size - 1), eliminated), size - 1)
    return b.compute(lead, lambda i: select(equal(best[*i, 0], 0), rest[i], -rest[i]) * pivot_row(i, (0,)))
