"""A contraction's right operand as a stack of matrices, from which a backend makes its own packing."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass

from kiln.compiler.fusion.buffers import Array, Buffers
from kiln.compiler.ir import dims, expr
from kiln.compiler.ir.dims import Atom, Axis, Dim, Shape
from kiln.compiler.ir.expr import Expr, Load, Tensor
from kiln.compiler.ir.program import axes_of, index_of
from kiln.compiler.ir.stages import Contraction, Stage


@dataclass(frozen=True)
class ConstantMatrices:
    """A constant buffer of [count, K, N], of which a stage reads matrix `number`. K spans taps and depth."""

    buffer: Tensor
    shape: tuple[int, int, int]
    number: Dim

    def packed(
        self, buffers: Buffers, form: Hashable, size: int, pack: Callable[[Array], Array], dtype: str
    ) -> Tensor:
        """`form` names `pack`, which takes the array of `shape`."""
        source = buffers.constants[self.buffer]
        key = buffers.identities[self.buffer], self.shape, form
        return buffers.shared_constant(key, size, lambda: pack(source().reshape(self.shape)), dtype)


def constant_matrices(stage: Stage, core: Contraction, buffers: Buffers) -> ConstantMatrices | None:
    """None where the right operand has to be packed at each call."""
    right, depth, columns = core.right, dims.product(core.extents), stage.shape[-1]
    if not (isinstance(right, Load) and right.tensor in buffers.constants):
        return None
    size = right.tensor.size
    if not (isinstance(depth, int) and isinstance(columns, int) and isinstance(size, int)):
        return None
    within = (*axes_of(core.extents, "r"), stage.axes[-1])
    first = right.index[0] - dims.ravel(index_of(within), (*core.extents, columns))
    number = dims.exact_div(first, depth * columns)
    if number is None or size % (depth * columns) or not dims.variables(number).isdisjoint(within):
        return None
    return ConstantMatrices(right.tensor, (size // (depth * columns), depth, columns), number)


def matrix_axes(stage: Stage, core: Contraction) -> tuple[Axis, ...]:
    """The axes along which the stage reads different right matrices."""
    return tuple(axis for axis in stage.axes[:-1] if axis in core.right.variables)


def right_element(stage: Stage, core: Contraction, matrix: Shape, k: Dim, column: Dim) -> Expr:
    """`matrix` is an index along `matrix_axes`, and `k` spans taps and depth."""
    place: dict[Atom, Dim] = dict(zip(matrix_axes(stage, core), matrix, strict=True))
    place |= zip(axes_of(core.extents, "r"), dims.unravel(k, core.extents), strict=True)
    return expr.substitute(core.right, place | {stage.axes[-1]: column})
