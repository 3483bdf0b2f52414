"""The inner loop for Arm's smmla, whose register accumulates two rows by two columns."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import product

from tvm import tirx

from kiln.compiler.backends.cpu.matmul.panels import UNROLL
from kiln.compiler.backends.cpu.matmul.register_tile import RegisterTile, Stream
from kiln.compiler.backends.tir.builder import Tir, run
from kiln.compiler.ir.dims import Dim

# These turn four columns of two rows into two squares, and back.
_HALVES = ([0, 1, 4, 5], [2, 3, 6, 7])


class MatrixTile(RegisterTile):
    """Outside `accumulate`, accumulators lie in rows as in any tile. An odd last row is its own partner."""

    def accumulate(
        self, rows: Sequence[Stream], panel: Stream, depth: Dim, ahead: Stream | None = None, pace: int = 0
    ) -> None:
        code, vectors = self.code, self.tile.vectors
        pairs = [(top, min(top + 1, len(rows) - 1)) for top in range(0, len(rows), 2)]
        places = [[row * vectors + nth for row in pair] for pair, nth in product(pairs, range(vectors))]
        squares = self._registers(2 * len(places))
        for square, (place, half) in zip(squares, product(places, _HALVES), strict=True):
            code.set(square, tirx.Shuffle([code.get(self.accumulators[at]) for at in place], half))
        partners = [[rows[row] for row in pair] for pair in pairs]
        if (iterations := depth // UNROLL) != 0:
            with code.loop(iterations) as iteration:
                self._prefetch(ahead, pace, iteration)
                for k in range(0, UNROLL, 2):
                    self._two_steps(squares, partners, panel, iteration * UNROLL + k)
        done = iterations * UNROLL
        code.branch(depth - done - 1, lambda: self._two_steps(squares, partners, panel, done))
        for nth, place in enumerate(places):
            both = [code.get(square) for square in squares[2 * nth : 2 * nth + 2]]
            for at, half in zip(place, _HALVES, strict=True):
                code.set(self.accumulators[at], tirx.Shuffle(both, half))

    def _two_steps(
        self, squares: Sequence[Tir], partners: Sequence[Sequence[Stream]], panel: Stream, k: Dim
    ) -> None:
        code, across = self.code, 2 * self.tile.vectors

        def words(row: Stream) -> Tir:
            return tirx.BufferLoad(row.array, run(code.integer(row.start + k), 2))

        lefts = [code.bind(tirx.Shuffle(list(map(words, pair)), [0, 1, 2, 3])) for pair in partners]
        step = Stream(panel.array, panel.start + k * self.tile.columns)
        for nth in range(across):
            right = code.bind(tirx.BufferLoad(panel.array, self._vector(step, nth)))
            for left, square in zip(lefts, squares[nth::across], strict=True):
                code.set(square, self.product.multiply_add(self.tile.lanes, code.get(square), left, right))
