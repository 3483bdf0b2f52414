"""The products of DynamicQuantizeLSTM: 8-bit weights, with the input and each state quantised by its
range."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from kiln.compiler.frontend.lower import quantized
from kiln.compiler.frontend.lower.recurrence import INPUT_WEIGHTS, STATE_WEIGHTS, Recurrence
from kiln.compiler.frontend.lower.rules.quantization import quantize_by_range
from kiln.compiler.ir.dims import Shape
from kiln.compiler.ir.expr import Expr, Tensor, if_less, index_value, select
from kiln.compiler.ir.program import ITERATION
from kiln.compiler.ir.program_builder import Quantized, Unsupported, constant

_INPUT_SCALE, _INPUT_ZERO, _STATE_SCALE, _STATE_ZERO = range(8, 12)


class QuantizedRecurrence(Recurrence):
    def _input(self, position: int, shape: Shape) -> Tensor:
        """In the layouts of LSTM, with a scale and a zero point for each column."""
        if position >= _INPUT_SCALE:
            array, columns = self.op.array(position), self.gates * self.hidden
            if array.shape not in ((self.directions,), (self.directions, columns)):
                raise Unsupported("it needs a scale and a zero point for each direction, or for each column")
            return constant(np.broadcast_to(array.reshape(self.directions, -1), (self.directions, columns)))
        if position not in (INPUT_WEIGHTS, STATE_WEIGHTS):
            return super()._input(position, shape)
        weights = self.op.array(position)
        self.b.require_shape(
            weights.shape, (shape[0], shape[2], shape[1]), "the weights must fit hidden_size"
        )
        if position == STATE_WEIGHTS:  # Floats hold these integers and their sums exactly.
            zeros = self._input(_STATE_ZERO, shape).data
            assert zeros is not None
            weights = weights.astype(np.float32) - zeros[:, None]
        return constant(weights.transpose(0, 2, 1))

    def _product(self, x: Tensor, weights: Tensor) -> Tensor:
        b, lengths = self.b, self.lengths
        if lengths is not None:  # Steps that no sequence reaches do not count towards the range.
            whole, longest = x, b.reduce("max", (), lengths.shape, lambda _, r: lengths[r].astype("int64"))
            x = b.compute(x.shape, lambda i: select(index_value(i[0]) < longest[()], whole[i], 0))
        scale, zero = (
            b.reshape(self.parameter(position, self.gates), (1, weights.shape[1]))
            for position in (_INPUT_SCALE, _INPUT_ZERO)
        )
        right = quantized.dequantize(b, Quantized(weights, scale, b.cast(zero, "int32")))
        return quantized.matmul(b, quantized.dequantize(b, quantize_by_range(b, x)), right)

    def times(
        self, weights: Tensor, factor: Callable[[Shape], Expr] | None = None
    ) -> Callable[[Shape, int], Expr]:
        b, scales = self.b, self.parameter(_STATE_SCALE, self.gates)

        def element(i: Shape) -> Expr:
            state = self.state((i[0], i[3] // self.width, i[2], i[3] % self.width))
            return if_less(ITERATION.dim, self._length(i[2]) + 1, state, 0)

        x = quantize_by_range(b, b.compute((self.directions, 1, self.batch, self.hidden), element), apart=1)
        centred = b.map(lambda v, z: (v.astype("int32") - z).astype("float32"), x.values, x.zero)
        sums = b.matmul(centred, weights)
        return lambda i, gate: (
            sums[*i[:3], gate * self.width + i[3]] * (x.scale[i] * scales[*i[:2], gate, i[3]])
        )
