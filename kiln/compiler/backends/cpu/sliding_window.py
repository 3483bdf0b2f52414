"""The schedule of a small window over a row of pixels, in which neighbours share their loads.

The first and last run of a row have code of their own, so that every test for padding along the row is
settled at compile time.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection
from dataclasses import dataclass
from functools import partial, reduce

import numpy as np

from kiln.compiler.backends.cpu.emitter import CpuEmitter
from kiln.compiler.backends.cpu.instructions import prefetch
from kiln.compiler.backends.cpu.kernel import CACHE_LINE
from kiln.compiler.backends.cpu.sweeps import sweep
from kiln.compiler.backends.tir.builder import Span
from kiln.compiler.backends.tir.emitter import lane_axis
from kiln.compiler.backends.tir.results import Point, accumulate, finish, new_totals, reduce_each_lane
from kiln.compiler.ir import dims, expr
from kiln.compiler.ir.dims import Dim
from kiln.compiler.ir.expr import When
from kiln.compiler.ir.program import axes_of
from kiln.compiler.ir.stages import Reduction, Stage

# With a row of a window's weights, these fit in sixteen registers.
PIXELS_IN_FLIGHT = 8


def slide_window(code: CpuEmitter, stage: Stage, core: Reduction, point: Point, channels: Span) -> None:
    row, width = _Row(code, stage, core, point, channels), stage.shape[-2]
    if isinstance(width, int):
        row.of_known_width(width)
    else:
        row.of_any_width(width)


@dataclass(frozen=True)
class _Row:
    code: CpuEmitter
    stage: Stage
    core: Reduction
    point: Point
    channels: Span

    def of_known_width(self, width: int) -> None:
        runs = -(-width // PIXELS_IN_FLIGHT)
        length = -(-width // runs)
        self._run(0, length)
        if runs > 2:
            with self.code.loop(runs - 2) as run:
                self._run((run + 1) * length, length)
        if runs > 1:
            self._run((runs - 1) * length, width - (runs - 1) * length)

    def of_any_width(self, width: Dim) -> None:
        """Runs overlap where the width is no multiple of theirs."""
        length, edge = PIXELS_IN_FLIGHT, min(self.stage.window - 1, PIXELS_IN_FLIGHT)
        pixel, tap = self.stage.axes[-2], axes_of(self.core.extents, "r")[-1]
        left, right = self._tests_of_edges()

        def in_runs() -> None:
            self._run(0, length, passed=right)
            with self.code.loop(dims.maximum(dims.ceil_div(width, length) - 2, 0)) as run:
                first = self.code.name(dims.minimum((run + 1) * length, width - length - edge), width)
                self._run(first, length, passed=[*left, *right])
            self._run(width - length, length, passed=left)

        # There is room for the runs, and only the `edge` outermost pixels reach into the padding.
        margins = [
            dims.substitute(margin, {pixel: position, tap: end})
            for tests, position in ((left, edge), (right, width - 1 - edge))
            for margin in tests
            for end in (0, self.stage.window - 1)
        ]
        self.code.branch(reduce(dims.minimum, margins, width - length - 2 * edge), in_runs, self._one_by_one)

    def _tests_of_edges(self) -> tuple[list[Dim], list[Dim]]:
        """The margins that only grow along the row, and those that only shrink."""
        pixel, tap = self.stage.axes[-2], axes_of(self.core.extents, "r")[-1]
        sides: tuple[list[Dim], list[Dim]] = [], []
        for margin in (node.margin for node in expr.walk(self.core.body) if isinstance(node, When)):
            strides = [dims.stride_of(margin, axis) for axis in (pixel, tap)]
            is_simple = margin.variables <= {pixel, tap, *dims.symbols([margin])} and margin.is_plain
            if is_simple and None not in strides and isinstance(strides[0], int) and strides[0]:
                sides[strides[0] < 0].append(margin)
        return sides

    def _run(self, first: Dim, count: int, passed: Collection[Dim] = ()) -> None:
        """The tests whose margins are in `passed` are known to hold."""
        code, stage, core = self.code, self.stage, self.core
        pixel_axis, channel_axis = stage.axes[-2:]
        *outer_taps, last_tap = axes_of(core.extents, "r")
        body = expr.transform(core.body, partial(_without_tests, passed))
        for channel, lanes in sweep(code, self.channels):
            points = [self.point | {pixel_axis: first + i, channel_axis: channel} for i in range(count)]
            self._prefetch(first + count, dims.substitute(channel, {lane_axis(lanes): 0}), count, lanes)
            totals = new_totals(code, core, count, lanes)
            with code.loops(outer_taps) as step:
                taps = list(itertools.product(range(count), range(stage.window)))
                terms = [expr.substitute(body, points[i] | step | {last_tap: tap}) for i, tap in taps]
                accumulate(code, core, [totals[i] for i, _ in taps], terms, lanes)
            for at, total in zip(points, totals, strict=True):
                finish(code, stage, at, code.hold(code.get(total), core.body.dtype, lanes), lanes)

    def _prefetch(self, first: Dim, channel: Dim, count: int, lanes: int) -> None:
        """A share of the next run's newest row and of its results. Each pixel is a stream of its own, and
        too short for the processor to follow."""
        stage, (pixel_axis, channel_axis) = self.stage, self.stage.axes[-2:]
        at = self.point | {pixel_axis: first, channel_axis: 0}
        at |= {tap: tap.extent - 1 for tap in axes_of(self.core.extents, "r")}
        places = [(load.tensor, load.index[0]) for load in expr.loads(self.core.body)]
        for tensor, offset in (*places, (stage.output, stage.offset)):
            stride = dims.stride_of(offset, pixel_axis)
            if not (stride and isinstance(offset, dims.Term) and offset.is_plain):
                continue
            if isinstance(pixels := dims.exact_div(stride * count, channel_axis.extent), int):
                start = dims.substitute(offset, at) + channel * pixels
                for line in range(0, pixels * lanes, CACHE_LINE // np.dtype(tensor.dtype).itemsize):
                    prefetch(self.code, self.code.arrays[tensor], start + line)

    def _one_by_one(self) -> None:
        pixel_axis, channel_axis = self.stage.axes[-2:]
        with self.code.loop(pixel_axis.extent) as pixel:
            for channel, lanes in sweep(self.code, self.channels):
                at = self.point | {pixel_axis: pixel, channel_axis: channel}
                (total,) = reduce_each_lane(self.code, self.core, [at], lanes)
                finish(self.code, self.stage, at, total, lanes)


def _without_tests(margins: Collection[Dim], node: expr.Expr) -> expr.Expr:
    return node.then if isinstance(node, When) and node.margin in margins else node
