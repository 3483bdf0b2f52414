"""The inner loops of a product with block-quantised weights.

With int8 activations, a run of integer dot products is scaled into the float sums. The codes are unsigned, so
the zero point comes off there, times the run's sum of activations. With float activations the weights are
dequantised. Several row tiles share one unpacking of a panel in scratch memory; a few unpack in registers.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
from tvm import tirx

from kiln.compiler.backends.cpu.instructions import add_nibble_products, prefetch, widen_shorts
from kiln.compiler.backends.cpu.kernel import CACHE_LINE
from kiln.compiler.backends.cpu.matmul.block_panels import BlockPanels
from kiln.compiler.backends.cpu.matmul.panels import UNROLL
from kiln.compiler.backends.cpu.matmul.products import product_for
from kiln.compiler.backends.cpu.matmul.register_tile import RegisterTile, Stream, stream_from
from kiln.compiler.backends.cpu.matmul.tiles import ContractionWriter, DepthBlock
from kiln.compiler.backends.tir import operations
from kiln.compiler.backends.tir.builder import Tir, splat, vector_type
from kiln.compiler.backends.tir.emitter import lanes_from
from kiln.compiler.backends.tir.results import Point
from kiln.compiler.ir import dims, expr
from kiln.compiler.ir.dims import Dim
from kiln.compiler.ir.expr import Call, Expr, Load, fma
from kiln.compiler.ir.program import axes_of

# Far enough ahead to cover the latency of main memory, and past the page's end, where the hardware stops.
PREFETCH_BYTES = 4096
_NIBBLES = 0x0F0F0F0F
_BITS_OF_2_TO_THE_23 = 0x4B000000


class BlockWriter(ContractionWriter):
    """A `start` counts the elements of unpacked panels, as it does for any other product."""

    core: BlockPanels

    def _weights(self, start: Dim, steps: Dim) -> Stream:
        code, core, tile = self.code, self.core, self.tile
        if self.block.widened is None:
            return Stream(code.arrays[core.right.tensor], start)
        copy = code.array_at(self.block.widened, "int32" if core.is_integer else "float32")
        with code.loop(steps // core.run_steps) as nth:
            run = self._run(start, nth)
            for step in self._each_step():
                for vector in range(tile.vectors):
                    at = (nth * core.run_steps + step) * tile.columns + vector * tile.lanes
                    index = code.vector_index(lanes_from(at, tile.lanes), tile.lanes)
                    code.emit(tirx.BufferStore(copy, self._unpacked(run, step, vector), index))
        return Stream(copy, start, "float32")

    def _each_step(self) -> Iterator[Dim]:
        """Those of a run. Floats take so many that only those of one word are written out."""
        core = self.core
        together = core.run_steps if core.is_integer else core.steps_in_a_word
        with self.code.loop(core.run_steps // together) as nth:
            yield from (nth * together + step for step in range(together))

    def _sum(self, registers: RegisterTile, k_block: DepthBlock, rows: Sequence[Dim], nth_tile: Dim) -> None:
        code, core, tile, panel = self.code, self.core, self.tile, k_block.weights
        depth_axis = axes_of(core.extents, "r")[1]
        product = product_for("int8" if core.is_integer else "float32", code.machine)
        places: list[Point] = [{self.row_axis: row, depth_axis: k_block.depth.start} for row in rows]
        lefts = [
            stream_from(code, expr.substitute(core.left, at), product, self.block.zeros) for at in places
        ]
        if panel.dtype and not core.is_integer:
            registers.accumulate(
                lefts, Stream(panel.array), k_block.depth.count, *self._ahead(k_block, nth_tile)
            )
            return
        with code.loop(k_block.depth.count // core.run_steps) as nth:
            first, run = nth * core.run_steps, self._run(panel.start, nth, prefetches=not panel.dtype)

            def weight(step: Dim, vector: int) -> Tir:
                if not panel.dtype:
                    return self._unpacked(run, step, vector)
                at = lanes_from((first + step) * tile.columns + vector * tile.lanes, tile.lanes)
                return code.bind(tirx.BufferLoad(panel.array, code.vector_index(at, tile.lanes)))

            def activation(step: Dim, row: int) -> Tir:
                at = code.integer(lefts[row].start + first + step)
                return code.bind(splat(tirx.BufferLoad(lefts[row].array, [at]), tile.lanes))

            if core.is_integer:
                totals = self._integer_run(len(rows), weight, activation)
                self._scale(registers, totals, rows, run, k_block.depth.start // core.run_steps + nth)
            elif len(rows) == 1:
                self._run_of_one_row(registers, run, replace(lefts[0], start=lefts[0].start + first))
            else:
                self._steps(registers.accumulators, weight, activation, self._multiply_add)

    def _ahead(self, k_block: DepthBlock, nth_tile: Dim) -> tuple[Stream, int]:
        """The codes that this tile fetches for the next unpacking, and how many words in each iteration."""
        core, line = self.core, CACHE_LINE // 4
        words = UNROLL * self.tile.columns // core.steps_in_a_word
        pace = min(words, line)
        share = dims.minimum(nth_tile, -(-words // pace) - 1)
        start = k_block.prefetch // core.steps_in_a_word + share * (k_block.depth.count // UNROLL) * pace
        return Stream(self.code.arrays[core.right.tensor], self.code.name(start, dims.LARGEST_SIZE)), pace

    def _run_of_one_row(self, registers: RegisterTile, run: Dim, left: Stream) -> None:
        """Unpacking is most of the work here, so the scale is applied once, to the run's sums.

        Two neighbours in a word share a shift. They then differ by a power of two, and are summed apart.
        """
        code, core, lanes, vectors = self.code, self.core, self.tile.lanes, self.tile.vectors
        apart = 2 if 3 * vectors + 6 <= code.machine.registers else 1
        sums = RegisterTile(code, self.tile, core.product, apart)
        sums.clear()
        for step in self._each_step():
            place = dims.evaluate(step % core.steps_in_a_word, {}) % apart
            value = code.bind(splat(tirx.BufferLoad(left.array, [code.integer(left.start + step)]), lanes))
            for vector, total in enumerate(sums.accumulators[place * vectors :][:vectors]):
                weight = code.value(self._centred(run, step - place, vector, place * core.bits), lanes)
                code.set(total, self._multiply_add(code.get(total), weight, value))
        parts = [code.hold(code.get(total), "float32", lanes) for total in sums.accumulators]
        for vector, total in enumerate(registers.accumulators):
            part = (
                fma(parts[vectors + vector], 2.0**-core.bits, parts[vector]) if apart > 1 else parts[vector]
            )
            scale = code.value(self._column_factors(run, vector)[0], lanes)
            code.set(total, self._multiply_add(code.get(total), code.value(part, lanes), scale))

    def _run(self, start: Dim, nth: Dim, *, prefetches: bool = True) -> Dim:
        """The number of the nth run from `start`, counted over all panels."""
        code, core, width = self.code, self.core, self.tile.columns
        run = code.name(start // (width * core.run_steps) + nth, dims.LARGEST_SIZE)
        words = width * core.run_steps // core.steps_in_a_word
        for line in range(0, words * prefetches, CACHE_LINE // 4):
            prefetch(code, code.arrays[core.right.tensor], run * words + line + PREFETCH_BYTES // 4)
        for first in core.column_factors if prefetches else ():
            ahead = run + PREFETCH_BYTES // (4 * words)
            start = ahead // (core.block_steps // core.run_steps) * width
            for line in range(0, width, CACHE_LINE // np.dtype(first.dtype).itemsize):
                prefetch(code, code.arrays[first.tensor], start + line)
        return run

    def _in_panel(self, first: Load, row: Dim, vector: int) -> Expr:
        return first.tensor[lanes_from(row * self.tile.columns + vector * self.tile.lanes, self.tile.lanes)]

    def _column_factors(self, run: Dim, vector: int) -> list[Expr]:
        block = run // (self.core.block_steps // self.core.run_steps)
        return [self._in_panel(first, block, vector).astype("float32") for first in self.core.column_factors]

    def _shifted(self, run: Dim, step: Dim, vector: int) -> Expr:
        """The word that holds a step, with that in its low bits."""
        core, nth = self.core, dims.evaluate(step % self.core.steps_in_a_word, {})
        word = self._in_panel(core.right, (run * core.run_steps + step) // core.steps_in_a_word, vector)
        return expr.call("shr", word, nth * core.bits) if nth else word

    def _unpacked(self, run: Dim, step: Dim, vector: int) -> Tir:
        """Four bytes in each lane, or a dequantised weight."""
        if self.core.is_integer:
            word = self._shifted(run, step, vector)
            return self.code.value(word & _NIBBLES if self.core.bits == 4 else word, self.tile.lanes)
        scale = self._column_factors(run, vector)[0]
        return self.code.value(self._centred(run, step, vector) * scale, self.tile.lanes)

    def _centred(self, run: Dim, step: Dim, vector: int, offset: int = 0) -> Expr:
        """The code that lies `offset` bits above a step's, less its zero point, times 2 ** offset."""
        bits, (_, *zero) = self.core.bits, self._column_factors(run, vector)
        code = self._shifted(run, step, vector) & ((1 << bits) - 1 << offset)
        if zero:
            return code.astype("float32") - zero[0] * (1 << offset)
        # As the low bits of 2 ** 23, it needs no conversion.
        return Call("float32", "bits", (code | _BITS_OF_2_TO_THE_23,)) - (2**23 + (1 << bits - 1 + offset))

    def _multiply_add(self, total: Tir, weight: Tir, activation: Tir) -> Tir:
        return operations.operate("fma", "float32", [activation, weight, total], self.tile.lanes)

    def _steps(
        self,
        totals: Sequence[Tir],
        weight: Callable[[Dim, int], Tir],
        activation: Callable[[Dim, int], Tir],
        add: Callable[[Tir, Tir, Tir], Tir],
    ) -> None:
        code, vectors = self.code, self.tile.vectors
        for step in self._each_step():
            weights = [weight(step, vector) for vector in range(vectors)]
            for row in range(len(totals) // vectors):
                value = activation(step, row)
                for total, each in zip(totals[row * vectors :], weights, strict=False):
                    code.set(total, add(code.get(total), each, value))

    def _integer_run(
        self, height: int, weight: Callable[[Dim, int], Tir], activation: Callable[[Dim, int], Tir]
    ) -> list[Expr]:
        """Only VNNI takes whole unsigned bytes. Elsewhere their two nibbles are summed apart."""
        code, lanes, dot = self.code, self.tile.lanes, self.code.machine.instruction("int8", most_steps=1)
        assert dot is not None
        add = partial(add_nibble_products, lanes) if dot.saturates else partial(dot.emit, dot, lanes)

        def accumulated(of: Callable[[Dim, int], Tir]) -> list[Expr]:
            totals = [code.local(vector_type("int32", lanes)) for _ in range(height * self.tile.vectors)]
            for total in totals:
                code.set(total, operations.constant(0, "int32", lanes))
            self._steps(totals, of, activation, add)
            results = (widen_shorts(lanes, each) if dot.saturates else each for each in map(code.get, totals))
            return [code.hold(each, "int32", lanes) for each in results]

        def nibbles(shift: int) -> list[Expr]:
            def of(step: Dim, vector: int) -> Tir:
                word = code.hold(weight(step, vector), "int32", lanes)
                return code.value(expr.call("shr", word, shift) & _NIBBLES, lanes)

            return accumulated(of)

        if self.core.bits == 4 or (dot.left == "uint8" and not dot.saturates):
            return accumulated(weight)
        return [low + expr.call("shl", high, 4) for low, high in zip(nibbles(0), nibbles(4), strict=True)]

    def _scale(
        self, registers: RegisterTile, totals: Sequence[Expr], rows: Sequence[Dim], run: Dim, in_row: Dim
    ) -> None:
        code, core, lanes = self.code, self.core, self.tile.lanes
        positions = in_row // (core.block_steps // core.run_steps), in_row
        for nth, (total, before) in enumerate(zip(totals, registers.accumulators, strict=True)):
            row, vector = divmod(nth, self.tile.vectors)
            firsts = expr.loads(*(expr.substitute(x, {self.row_axis: rows[row]}) for x in core.row_factors))
            row_scale, row_sum = (x.tensor[x.index[0] + at] for x, at in zip(firsts, positions, strict=True))
            scale, *zero = self._column_factors(run, vector)
            if zero:
                centred = fma(zero[0], row_sum, total.astype("float32") * row_scale)
            else:
                centred = fma(total.astype("float32"), row_scale, row_sum)
            code.set(
                before, code.value(fma(centred, scale, code.hold(code.get(before), "float32", lanes)), lanes)
            )
