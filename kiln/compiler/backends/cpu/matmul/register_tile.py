"""The inner loop of every matmul and convolution: a tile of accumulators, fed from a packed panel."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from tvm import tirx

from kiln.compiler.backends.cpu.emitter import CpuEmitter
from kiln.compiler.backends.cpu.instructions import add_short_products, prefetch, widen_shorts
from kiln.compiler.backends.cpu.kernel import CACHE_LINE
from kiln.compiler.backends.cpu.matmul.panels import FEWEST_ACCUMULATORS, UNROLL, Tile
from kiln.compiler.backends.cpu.matmul.products import Product
from kiln.compiler.backends.tir import operations
from kiln.compiler.backends.tir.builder import Tir, int64, run, splat, vector_type
from kiln.compiler.ir.dims import Dim
from kiln.compiler.ir.expr import Expr, Load, When


@dataclass(frozen=True)
class Stream:
    """The steps of a sum in an array: a row's elements, or a panel's vectors."""

    array: Tir
    start: Dim = 0
    dtype: str | None = None  # where it is not the product's own
    stride: Dim | None = None  # the elements from one step to the next, where they are not adjacent


def stream_from(code: CpuEmitter, first: Expr, product: Product, zeros: Tir) -> Stream:
    """A row's steps. A tap that falls in the padding reads `zeros`, so the image needs no padded copy."""
    width = np.dtype(product.left).itemsize

    def address(element: Expr) -> Tir:
        if isinstance(element, When):
            inside = tirx.GE(code.integer(element.margin), int64(0))
            return tirx.Select(inside, address(element.then), address(element.otherwise))
        if isinstance(element, Load):
            return tirx.Add(code.addresses[element.tensor], code.integer(width * element.index[0]))
        return zeros

    if isinstance(first, Load) and product.group == 1:
        return Stream(code.arrays[first.tensor], first.index[0])
    return Stream(code.array_at(address(first), product.left if product.group == 1 else "int32"))


class RegisterTile:
    def __init__(self, code: CpuEmitter, tile: Tile, product: Product, height: int) -> None:
        self.code, self.tile, self.product = code, tile, product
        count = height * tile.vectors
        self.accumulators = self._registers(count) if product.run == 1 else self._in_memory(count)

    def clear(self) -> None:
        self._clear(self.accumulators)

    def load(self, source: Stream) -> None:
        for position, total in enumerate(self.accumulators):
            self.code.set(total, tirx.BufferLoad(source.array, self._vector(source, position)))

    def save(self, target: Stream) -> None:
        for position, total in enumerate(self.accumulators):
            self.code.emit(
                tirx.BufferStore(target.array, self.code.get(total), self._vector(target, position))
            )

    def accumulate(
        self, rows: Sequence[Stream], panel: Stream, depth: Dim, ahead: Stream | None = None, pace: int = 0
    ) -> None:
        """Adds `depth` steps, and meanwhile fetches `pace` values of `ahead` into L2 in each iteration."""
        code, iterations = self.code, depth // UNROLL
        if iterations != 0:
            # A low tile, such as one row of panels packed for more, would wait on its own few accumulators.
            # So the steps of an iteration add into separate copies.
            wanted = FEWEST_ACCUMULATORS // len(self.accumulators) if self.product.run == 1 else 1
            count = min(max(wanted, 1), UNROLL)
            copies = [self.accumulators, *(self._registers(len(self.accumulators)) for _ in range(count - 1))]
            for copy in copies[1:]:
                self._clear(copy)
            with code.loop(iterations) as iteration:
                self._prefetch(ahead, pace, iteration)
                for k in range(0, UNROLL, self.product.run):
                    take = self._step if self.product.run == 1 else self._run
                    take(copies[k % count], rows, panel, iteration * UNROLL + k)
            for copy in copies[1:]:
                for total, part in zip(self.accumulators, copy, strict=True):
                    terms = [code.get(total), code.get(part)]
                    code.set(total, operations.operate("add", self.product.total, terms, self.tile.lanes))
        if (rest := depth - iterations * UNROLL) != 0:
            with code.loop(rest) as extra:
                self._step(self.accumulators, rows, panel, iterations * UNROLL + extra)

    def _prefetch(self, ahead: Stream | None, pace: int, iteration: Dim) -> None:
        for line in range(0, pace, CACHE_LINE // np.dtype(self.product.panel_dtype).itemsize):
            assert ahead is not None
            prefetch(self.code, ahead.array, ahead.start + iteration * pace + line)

    def _registers(self, count: int) -> list[Tir]:
        return [self.code.local(vector_type(self.product.total, self.tile.lanes)) for _ in range(count)]

    def _in_memory(self, count: int) -> list[Tir]:
        code, lanes, room = self.code, self.tile.lanes, self.code.aligned_room(count)
        dtype = vector_type(self.product.total, lanes)
        return [code.array_at(tirx.Add(room, int64(4 * lanes * nth)), dtype) for nth in range(count)]

    def _clear(self, accumulators: Sequence[Tir]) -> None:
        for total in accumulators:
            self.code.set(total, operations.constant(0, self.product.total, self.tile.lanes))

    def _vector(self, stream: Stream, nth: Dim) -> list[Tir]:
        return run(self.code.integer(stream.start + nth * self.tile.lanes), self.tile.lanes)

    def _step(self, accumulators: Sequence[Tir], rows: Sequence[Stream], panel: Stream, k: Dim) -> None:
        code = self.code
        for total, (value, weight) in zip(accumulators, self._operands(rows, panel, k), strict=False):
            code.set(total, self.product.multiply_add(self.tile.lanes, code.get(total), value, weight))

    def _run(self, accumulators: Sequence[Tir], rows: Sequence[Stream], panel: Stream, first: Dim) -> None:
        """The 16-bit accumulators take the registers, and the 32-bit ones are touched only once."""
        code, lanes, steps = self.code, self.tile.lanes, self.product.run
        shorts: list[Tir | None] = [None] * len(accumulators)
        for k in range(steps):
            for position, (value, weight) in enumerate(self._operands(rows, panel, first + k)):
                shorts[position] = short = code.bind(
                    add_short_products(lanes, shorts[position], value, weight)
                )
                if k == steps - 1:
                    total = accumulators[position]
                    code.set(total, tirx.Add(code.get(total), widen_shorts(lanes, short)))

    def _operands(self, rows: Sequence[Stream], panel: Stream, k: Dim) -> Iterator[tuple[Tir, Tir]]:
        """For each accumulator in turn. A row is loaded only when its turn comes."""
        code, tile, product = self.code, self.tile, self.product

        def load(stream: Stream, index: list[Tir], dtype: str, lanes: int) -> Tir:
            value = tirx.BufferLoad(stream.array, index)
            return value if product.group > 1 else operations.convert(value, dtype, product.total, lanes)

        step = Stream(panel.array, panel.start + k * (tile.columns if panel.stride is None else panel.stride))
        indices = (self._vector(step, nth) for nth in range(tile.vectors))
        weights = [
            code.bind(load(panel, index, panel.dtype or product.right, tile.lanes)) for index in indices
        ]
        for row in rows:
            at = row.start + k * (1 if row.stride is None else row.stride)
            value = code.bind(splat(load(row, [code.integer(at)], product.left, 1), tile.lanes))
            yield from ((value, weight) for weight in weights)
