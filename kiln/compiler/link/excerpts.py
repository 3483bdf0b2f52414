"""Cuts the calls that a site's variant decides out of a model's schedules, as programs that run alone."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from kiln.compiler.fusion.buffers import flat_buffer
from kiln.compiler.fusion.fused import Invocation, Repetition, Schedule
from kiln.compiler.ir import dims
from kiln.compiler.ir.dims import Symbol
from kiln.compiler.ir.expr import Tensor
from kiln.compiler.ir.program import ITERATION, Program
from kiln.compiler.ir.stages import AttentionCore

Sizes = Mapping[Symbol, int]


@dataclass(frozen=True, kw_only=True)
class Excerpt(Program):
    """It has no ops, and calls each of its kernels once. Its inputs are bytes, and its output is a dummy."""

    schedule: Schedule
    counts: tuple[int, ...]  # how often the model calls each kernel, or 0 if it only feeds the others
    contents: Mapping[str, tuple[str, int]]  # the type and count of each input's elements

    @property
    def identity(self) -> frozenset[tuple[str, int]]:
        return frozenset(zip((repr(call.kernel) for call in self.schedule.calls), self.counts, strict=True))


@dataclass(frozen=True)
class Siblings:
    """Sites that share a launch under some variant, and so are tuned as one."""

    sites: frozenset[str]
    # Those whose work is in their launches under some variant, as a normalisation is after split-K.
    nodes: frozenset[str]

    def has(self, call: Invocation) -> bool:
        return call.site in self.sites if call.site else not self.nodes.isdisjoint(call.origins)


def siblings_in(schedules: Collection[Schedule], usual: Sizes) -> list[Siblings]:
    found: list[Siblings] = []
    for call, _ in _usual_calls(schedules, usual):
        if sites := frozenset(stage.site for stage in call.kernel.stages if stage.site):
            joined = [each for each in found if each.sites & sites]
            nodes = frozenset(call.origins).union(*(each.nodes for each in joined))
            found = [each for each in found if each not in joined]
            found.append(Siblings(sites.union(*(each.sites for each in joined)), nodes))
    return found


def excerpt(schedules: Collection[Schedule], siblings: Siblings, usual: Sizes) -> Excerpt:
    every = list(_usual_calls(schedules, usual))
    firsts: dict[str, int] = {}
    counts: Counter[int] = Counter()
    for position, (call, iterations) in enumerate(every):
        if siblings.has(call):
            counts[firsts.setdefault(repr(call.kernel), position)] += iterations
    positions = sorted({*counts, *_sources_of_lengths([call for call, _ in every], counts)})
    calls = [every[position][0] for position in positions]
    used = {buffer for call in calls for buffer in call.buffers}
    constants = {b: pack for schedule in schedules for b, pack in schedule.constants.items() if b in used}
    given = [buffer for buffer in _read_first(calls) if buffer not in constants]
    sizes = [
        *(symbol.dim for call in calls for symbol in call.kernel.symbols),
        *(b.size for call in calls for b in call.buffers),
    ]
    # The host reads each symbol from the shape of an input.
    given += [flat_buffer(symbol.dim, "uint8") for symbol in dims.symbols(sizes) if symbol != ITERATION]
    contents = [(buffer.dtype, dims.evaluate(buffer.size, usual)) for buffer in given]
    names = [f"{dtype}_{count}_{number}" for number, (dtype, count) in enumerate(contents)]
    inputs = (flat_buffer(buffer.size * np.dtype(buffer.dtype).itemsize, "uint8") for buffer in given)
    dummy = flat_buffer(1, "uint8")
    runs = tuple(Repetition((call,)) for call in calls)
    return Excerpt(
        inputs=dict(zip(names, inputs, strict=True)),
        outputs={"dummy": dummy},
        ops=(),
        requirements=(),
        origins={},
        schedule=Schedule(runs, tuple(given), (dummy,), constants, {}),
        counts=tuple(counts[position] for position in positions),
        contents=dict(zip(names, contents, strict=True)),
    )


def _usual_calls(schedules: Collection[Schedule], usual: Sizes) -> Iterator[tuple[Invocation, int]]:
    """Those that run at the usual sizes, with how often."""
    for run in (run for schedule in schedules for run in schedule.runs):
        if (iterations := dims.evaluate(run.iterations, usual)) > 0:
            yield from ((call, iterations) for call in run.calls)


def _sources_of_lengths(calls: Sequence[Invocation], chosen: Collection[int]) -> Iterator[int]:
    """The calls that work out which keys an attention visits. On made-up lengths its time means nothing."""
    own = [calls[position] for position in chosen]
    if any(isinstance(stage.core, AttentionCore) for call in own for stage in call.kernel.stages):
        wanted = {buffer for buffer in _read_first(own) if buffer.dtype in ("int32", "int64")}
        for position in reversed(range(max(chosen))):
            if not calls[position].site and wanted & _written(calls[position]):
                wanted.update(calls[position].buffers)
                yield position


def _written(call: Invocation) -> set[Tensor]:
    outputs = {stage.output for stage in call.kernel.stages}
    return {
        b for parameter, b in zip(call.kernel.parameters, call.buffers, strict=True) if parameter in outputs
    }


def _read_first(calls: Sequence[Invocation]) -> list[Tensor]:
    """The buffers that are read before any of the calls has written them."""
    is_read: dict[Tensor, bool] = {}
    for call in calls:
        for buffer in call.buffers:
            is_read.setdefault(buffer, buffer not in _written(call))
    return [buffer for buffer in is_read if is_read[buffer]]
