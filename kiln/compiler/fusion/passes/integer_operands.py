"""Converts the operands of integer matmuls and convolutions to the types that the device multiplies.

- Bytes stay bytes where the weights are constant and the sums are exact. The zero points then become a
  correction of the result, since (a - x)(b - y) = ab - xb - y(a - x).
- Other integer operands are widened to int16, less their zero points.

The conversions are ordinary ops, so they fuse with their neighbours.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from kiln.compiler.fusion.contractions.windows import is_depthwise, reach, with_channel_multiple
from kiln.compiler.ir import dims, expr
from kiln.compiler.ir.dims import Dim, Shape
from kiln.compiler.ir.expr import Expr, Tensor
from kiln.compiler.ir.program import Compute, Conv, MatMul, Op, broadcast_index
from kiln.compiler.ir.program_builder import ProgramBuilder, constant
from kiln.compiler.ir.short_sums import LARGEST_WEIGHT_SUM, peak_sums

# Products of bytes that float32 sums exactly.
MOST_EXACT_TERMS = 2**24 // 255**2
_EVERY_BYTE = range(-128, 128)


@dataclass(frozen=True)
class IntegerDot:
    """What a device's integer instructions take. The right operand's bytes are signed."""

    left_dtypes: tuple[str, ...]  # the bytes that the left operand may have; empty: no bytes at all
    steps: Mapping[int, int]  # by the operands' size in bytes: the depth must be a multiple of this
    saturates: bool = False  # whether it adds pairs of products in 16 bits


def with_integer_operands(
    ops: Sequence[Op], origins: Mapping[Tensor, str], dot: IntegerDot, widened: Collection[Tensor] = ()
) -> tuple[list[Op], Mapping[Tensor, str]]:
    """The convolutions whose results are in `widened` take int16 even where bytes would do."""
    b = _Converter(dot)
    for op in ops:
        b.start_node(origins.get(op.output, ""), "")
        if isinstance(op, MatMul) and op.zeros:
            b.convert_matmul(op)
        elif isinstance(op, Conv) and op.zeros:
            b.convert_conv(op, widens=op.output in widened)
        else:
            b.ops.append(op)
    return b.ops, {**b.origins, **origins}


class _Converter(ProgramBuilder):
    def __init__(self, dot: IntegerDot) -> None:
        super().__init__()
        self.dot = dot
        self._made: dict[tuple[Shape, Expr], Tensor] = {}

    def compute(self, shape: Sequence[Dim], element: Callable[[Shape], Expr]) -> Tensor:
        """Products that share an operand, as attention's projections do, share its conversion."""
        made = super().compute(shape, element)
        op = self.ops[-1]
        assert isinstance(op, Compute)
        return self._made.setdefault((made.shape, op.body), made)

    def convert_matmul(self, op: MatMul) -> None:
        left_zero, right_zero = op.zeros
        as_bytes = self._weight_bytes(op.right, right_zero, lambda matrices: matrices)
        if as_bytes is None:
            left, right = self._centred(op.left, left_zero), self._centred(op.right, right_zero)
        else:
            (left, left_zero), (right, right_zero) = self._image_bytes(op.left, left_zero), as_bytes
        extra = -left.shape[-1] % self._step(left)
        operands = self.lengthen(left, left.rank - 1, extra), self.lengthen(right, right.rank - 2, extra)
        if as_bytes is None:
            self.add(MatMul(op.output, *operands))
            return
        assert right.data is not None and right_zero.data is not None
        result = self.add(MatMul(Tensor(op.output.shape, "int32"), *operands))
        if right_zero.data.any():
            centred = self.map(lambda a, x: a.astype("int32") - x, left, left_zero, shape=left.shape)
            row_sums = self.reduce_axes("add", left.shape, [left.rank - 1], centred.__getitem__)
            result = self.map(lambda s, y, a: s - y * a, result, right_zero, row_sums, shape=result.shape)
        self._correct(op.output, result, left_zero, right.data.sum(-2, np.int32, keepdims=True))

    def convert_conv(self, op: Conv, *, widens: bool) -> None:
        filters, _, *window = op.weights.shape
        image_zero, weight_zero = op.zeros
        if is_depthwise(op) and dims.at_most(dims.product(window), MOST_EXACT_TERMS):
            # No dot product helps a sum that has no channels, and floats multiply faster than int32.
            image = self._centred(op.image, image_zero, "float32")
            weights = self._centred(op.weights, weight_zero, "float32")
            floats = Tensor(op.output.shape, "float32")
            self.add(replace(op, output=floats, image=image, weights=weights, zeros=()))
            self._define(op.output, self.cast(floats, "int32"))
            return
        as_bytes = None if widens else self._weight_bytes(op.weights, weight_zero, lambda filters: filters.T)
        if as_bytes is None or np.any(as_bytes[1].data):
            image, weights = self._centred(op.image, image_zero), self._centred(op.weights, weight_zero)
            self.add(self._with_whole_steps(replace(op, image=image, weights=weights, zeros=())))
            return
        (image, image_zero), (weights, _) = self._image_bytes(op.image, image_zero), as_bytes
        raw = replace(op, output=Tensor(op.output.shape, "int32"), image=image, weights=weights, zeros=())
        if image_zero.data is None or image_zero.data.any():
            raw = self._padded_with(raw, image_zero)
        assert weights.data is not None and isinstance(filters, int)
        sums = weights.data.reshape(filters, -1).sum(1, np.int32).reshape(filters, *[1] * len(window))
        self._correct(op.output, self.add(self._with_whole_steps(raw)), image_zero, sums)

    def _weight_bytes(
        self, weights: Tensor, zero: Tensor, as_matrices: Callable[[np.ndarray], np.ndarray]
    ) -> tuple[Tensor, Tensor] | None:
        """The weights as int8, with what remains of their zero point; None if bytes cannot be multiplied."""
        if weights.data is None or zero.data is None or not self.dot.left_dtypes:
            return None
        centred = (
            weights.data.astype(np.int16) - zero.data.astype(np.int16) if zero.data.any() else weights.data
        )
        if self.dot.saturates and peak_sums(as_matrices(centred), 1).max() > LARGEST_WEIGHT_SUM:
            return None
        if int(centred.min()) in _EVERY_BYTE and int(centred.max()) in _EVERY_BYTE:
            return constant(centred.astype(np.int8, copy=False)), constant(np.zeros((), np.int32))
        if self.dot.saturates:
            return None
        shift = 128 * (weights.dtype == "uint8")
        moved = (weights.data.astype(np.int16) - shift).astype(np.int8)
        return constant(moved), constant(np.asarray(zero.data - shift))

    def _image_bytes(self, x: Tensor, zero: Tensor) -> tuple[Tensor, Tensor]:
        if x.dtype in self.dot.left_dtypes:
            return x, zero
        dtype, shift = ("uint8", 128) if x.dtype == "int8" else ("int8", -128)
        moved = self.map(lambda value: (value.astype("int32") + shift).astype(dtype), x)
        if zero.data is not None:
            return moved, constant(np.asarray(zero.data + shift))
        return moved, self.map(lambda value: value + shift, zero)

    def _centred(self, x: Tensor, zero: Tensor, dtype: str = "int16") -> Tensor:
        if x.data is not None and zero.data is not None:
            return constant(x.data.astype(dtype) - zero.data.astype(dtype))
        return self.compute(
            x.shape,
            lambda i: (x[i].astype("int32") - zero[broadcast_index(i, zero.shape, x.shape)]).astype(dtype),
        )

    def _step(self, left: Tensor) -> int:
        return self.dot.steps[np.dtype(left.dtype).itemsize]

    def _with_whole_steps(self, op: Conv) -> Conv:
        return with_channel_multiple(self, op, self._step(op.image))

    def _padded_with(self, op: Conv, zero: Tensor) -> Conv:
        """The convolution of a copy that has its padding, for which the zero point stands."""
        image, sides = op.image, op.image.shape[2:]
        if not any(pad != 0 for pad in op.pads) and all(map(dims.at_most, reach(op), sides)):
            return op

        def pixel(i: Shape) -> Expr:
            inside = [position - pad for position, pad in zip(i[2:], op.pads, strict=True)]
            outside = zero[(0,) * zero.rank].astype(image.dtype)
            return expr.if_inside(inside, sides, image[*i[:2], *inside], outside)

        return replace(op, image=self.compute((*image.shape[:2], *reach(op)), pixel), pads=(0,) * len(sides))

    def _correct(self, output: Tensor, raw: Tensor, zero: Tensor, weight_sums: np.ndarray) -> None:
        if zero.data is not None and zero.data.size == 1:
            offsets = constant(weight_sums * np.int32(zero.data.item()))
            corrected = self.map(lambda total, offset: total - offset, raw, offsets, shape=raw.shape)
        else:
            sums = constant(weight_sums)
            corrected = self.map(lambda total, x, b: total - x * b, raw, zero, sums, shape=raw.shape)
        self._define(output, corrected)

    def _define(self, output: Tensor, value: Tensor) -> None:
        """Hands the last op's result, `value`, to the tensor that the rest of the program reads."""
        assert self.ops[-1].output is value
        self.ops[-1] = replace(self.ops[-1], output=output)
