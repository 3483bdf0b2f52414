"""Matrix products."""

from __future__ import annotations

import operator

from kiln.compiler.dims import Shape
from kiln.compiler.lower.builder import Builder
from kiln.compiler.lower.operation import Operation
from kiln.compiler.lower.registry import NUMBERS, rule
from kiln.compiler.program.expr import FLOATS, Tensor


@rule("MatMul", dtypes=NUMBERS)
def matmul(b: Builder, op: Operation) -> Tensor:
    return vector_or_matrix_product(b, op.tensor(0), op.tensor(1), op.shape)


def vector_or_matrix_product(b: Builder, left: Tensor, right: Tensor, shape: Shape) -> Tensor:
    batch = shape[: max(left.rank, right.rank, 2) - 2]
    if left.rank == 1:
        left = b.reshape(left, (1, *left.shape))
    if right.rank == 1:
        right = b.reshape(right, (*right.shape, 1))
    return b.reshape(b.matmul(left, right, batch), shape)


@rule("Gemm", since=7, dtypes=FLOATS)
def gemm(
    b: Builder, op: Operation, *, alpha: float = 1.0, beta: float = 1.0, transA: int = 0, transB: int = 0
) -> Tensor:
    left = b.transpose(op.tensor(0), (1, 0) if transA else (0, 1))
    right = b.transpose(op.tensor(1), (1, 0) if transB else (0, 1))
    product = scaled(b, b.matmul(left, right), alpha)
    if not op.has(2) or beta == 0:
        return product
    return b.map(operator.add, product, scaled(b, op.tensor(2), beta), shape=product.shape)


def scaled(b: Builder, x: Tensor, factor: float) -> Tensor:
    return x if factor == 1 else b.map(lambda element: element * factor, x)
