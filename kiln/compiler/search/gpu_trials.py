"""Times a GPU's candidates for each matmul, convolution and attention, apart from the rest of the model.

nvcc is too slow to build a model for each candidate. So only the kernels that a candidate changes are built,
each set as a small artifact of its own and on all cores. One process then times them all, because many CUDA
contexts stall each other.
"""

import io
import logging
import math
import tempfile
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
import onnx

from kiln.artifact import LIBRARY_FILE, MODEL_FILE
from kiln.compiler.fusion.fused import Schedule
from kiln.compiler.fusion.tuning import Variant
from kiln.compiler.measure.kernel_times import step_seconds
from kiln.compiler.search.building import BUILD_SECONDS
from kiln.compiler.search.evaluation import Result
from kiln.compiler.support.disposable import Failure, attempt, attempt_each, share_out
from kiln.target import core_count, levels_here

if TYPE_CHECKING:
    from kiln.compiler.link import BuildSettings
    from kiln.compiler.link.excerpts import Excerpt

log = logging.getLogger("kiln")

# Of the budget. The rest is for the builds that are under way by then, and for opening sessions.
_SHARE_FOR_BUILDS, _SHARE_FOR_TIMING = 0.6, 0.1
_LONGEST_HEAT_SECONDS = 2.0
_MOST_BUILDERS = 16
# The candidates of a heat take turns, so their weights are about as cold as in the model. All are in memory.
_BYTES_IN_A_HEAT = 1 << 30
_FLOPS_FOR_A_BYTE = 200  # what tensor cores do in the time that one takes to arrive


@dataclass(frozen=True)
class Measured:
    sites: frozenset[str]
    # For one run of the model. The present variant is first, and one of each set that gives the same kernels.
    seconds: Mapping[Variant, float]
    tried: int  # how many of the candidates that covers, from the first


@dataclass(frozen=True)
class _Entrant:
    variant: Variant
    directory: Path
    counts: tuple[int, ...]
    contents: Mapping[str, tuple[str, int]]
    nbytes: int


@dataclass(frozen=True)
class _Contest:
    sites: frozenset[str]
    entrants: tuple[_Entrant, ...]  # the present variant first
    tried: int


_Planned: TypeAlias = tuple[frozenset[str], list[tuple[_Entrant, "Excerpt"]]]


def measure(
    start: Result, sites: Collection[str], candidates: Sequence[Variant], seconds: float
) -> list[Measured]:
    """As many of the sites as the time allows, the costliest first. What fails is left out."""
    builder = start.builder
    with tempfile.TemporaryDirectory(dir=builder.scratch) as folder:
        with builder.stopwatch.sharing():
            contests = attempt(
                lambda: _built(start, sites, candidates, Path(folder), _SHARE_FOR_BUILDS * seconds),
                seconds + BUILD_SECONDS,
            )
        if isinstance(contests, Failure):
            log.warning("No schedule could be tried: %s", contests.message)
            return []
        found = [Measured(each.sites, {}, each.tried) for each in contests if len(each.entrants) == 1]
        heats = list(_heats([each for each in contests if len(each.entrants) > 1]))
        budget = min(_SHARE_FOR_TIMING * seconds / max(len(heats), 1), _LONGEST_HEAT_SECONDS)
        with builder.stopwatch.alone():
            timeout = start.checker.reference.timeout
            results = attempt_each(lambda heat: _timed(heat, budget), heats, timeout, restarts=True)
    for result in results:
        if isinstance(result, Failure):
            log.warning("Some schedules could not be timed: %s", result.message)
        else:
            found += result
    return found


def _built(
    start: Result, sites: Collection[str], candidates: Sequence[Variant], folder: Path, seconds: float
) -> list[_Contest]:
    builder, began = start.builder, time.monotonic()
    settings = replace(builder.settings(), target=levels_here(builder.target)[-1], other_levels=())
    planned = _planned(start, settings, sites, candidates, folder)
    # However long a large model takes to schedule, some sites get their turn.
    deadline = max(began + seconds, time.monotonic() + seconds / 2)
    work = [pair for _, pairs in planned if len(pairs) > 1 for pair in pairs]

    def build(pair: tuple[_Entrant, "Excerpt"]) -> None:
        if time.monotonic() < deadline:
            _write_artifact(pair[1], settings, pair[0].directory)

    share_out(build, work, min(core_count(), _MOST_BUILDERS))
    contests = []
    for siblings, pairs in planned:
        entrants = [entrant for entrant, _ in pairs]
        missing = [each for each in entrants if len(pairs) > 1 and not (each.directory / MODEL_FILE).exists()]
        if entrants[0] in missing:
            continue
        # One that did not build in good time never will, and need not be tried again.
        is_cut_short = missing and time.monotonic() >= deadline
        tried = candidates.index(missing[0].variant) if is_cut_short else len(candidates)
        contests.append(_Contest(siblings, tuple(each for each in entrants if each not in missing), tried))
    return contests


def _planned(
    start: Result,
    settings: "BuildSettings",
    sites: Collection[str],
    candidates: Sequence[Variant],
    folder: Path,
) -> list[_Planned]:
    """For the sites that are tuned as one, the variants that give different kernels."""
    from kiln.compiler import link
    from kiln.compiler.link.excerpts import excerpt, siblings_in

    builder, usual = start.builder, settings.usual
    programs = builder.programs([group for group in start.plan.groups if not builder.lost_passes(group)])
    present = link.schedules(programs, settings)
    every = {stage.site for each in present for call in each.calls for stage in call.kernel.stages} - {""}

    def with_everywhere(variant: Variant) -> list[Schedule]:
        if all(settings.tuning.at(site).variant == variant for site in every):
            return present
        return link.schedules(programs, replace(settings, variants=dict.fromkeys(every, variant)))

    changed = {variant: with_everywhere(variant) for variant in candidates}

    def work(program: "Excerpt") -> int:
        kernels, tuning = (call.kernel for call in program.schedule.calls), settings.tuning
        costs = (tuning.expect(each.flops) + _FLOPS_FOR_A_BYTE * each.traffic(tuning) for each in kernels)
        return sum(cost * count for cost, count in zip(costs, program.counts, strict=True))

    planned: list[_Planned] = []
    for siblings in siblings_in([*present, *(each for own in changed.values() for each in own)], usual):
        if siblings.sites.isdisjoint(sites):
            continue
        distinct: dict[object, tuple[_Entrant, Excerpt]] = {}
        for variant, schedules in [
            (settings.tuning.at(min(siblings.sites)).variant, present),
            *changed.items(),
        ]:
            program = excerpt(schedules, siblings, usual)
            buffers = {buffer for call in program.schedule.calls for buffer in call.buffers}
            nbytes = sum(settings.tuning.expect(b.size) * np.dtype(b.dtype).itemsize for b in buffers)
            directory = folder / f"{len(planned)}_{len(distinct)}"
            entrant = _Entrant(variant, directory, program.counts, program.contents, nbytes)
            distinct.setdefault(program.identity, (entrant, program))
        planned.append((siblings.sites, list(distinct.values())))
    return sorted(planned, key=lambda each: -work(each[1][0][1]))


def _write_artifact(program: "Excerpt", settings: "BuildSettings", directory: Path) -> None:
    from kiln.compiler import link

    directory.mkdir()
    library = link.build_library([program], settings, directory / LIBRARY_FILE)
    (op,), helper, byte, weights = library.ops, onnx.helper, onnx.TensorProto.UINT8, io.BytesIO()
    op.weights.write(weights)
    node = helper.make_node(op.op_type, [*op.inputs, "weights"], list(program.outputs), domain=library.domain)
    node.attribute.extend(helper.make_attribute(name, text) for name, text in op.attributes.items())
    inputs, outputs = (
        [helper.make_tensor_value_info(name, byte, [None]) for name in names]
        for names in (op.inputs, program.outputs)
    )
    stored = helper.make_tensor("weights", byte, [op.weights.nbytes], weights.getvalue(), raw=True)
    graph = helper.make_graph([node], "trial", inputs, outputs, [stored])
    imports = [helper.make_opsetid("", 17), helper.make_opsetid(library.domain, 1)]
    onnx.save(helper.make_model(graph, opset_imports=imports, ir_version=8), directory / MODEL_FILE)


def _heats(contests: Sequence[_Contest]) -> Iterator[list[_Contest]]:
    heat: list[_Contest] = []
    for contest in contests:
        if heat and sum(e.nbytes for each in (*heat, contest) for e in each.entrants) > _BYTES_IN_A_HEAT:
            yield heat
            heat = []
        heat.append(contest)
    if heat:
        yield heat


def _timed(heat: Sequence[_Contest], budget: float) -> list[Measured]:
    entrants = [entrant for contest in heat for entrant in contest.entrants]
    contents = {name: content for entrant in entrants for name, content in entrant.contents.items()}
    feeds = {name: _bytes_like(*content) for name, content in contents.items()}
    times = step_seconds([entrant.directory for entrant in entrants], feeds, 1, budget)
    seconds = {
        entrant.directory: math.fsum(n * each for n, each in zip(entrant.counts, steps[0], strict=True))
        for entrant, steps in zip(entrants, times, strict=True)
    }
    return [
        Measured(contest.sites, {e.variant: seconds[e.directory] for e in contest.entrants}, contest.tried)
        for contest in heat
    ]


def _bytes_like(dtype: str, count: int) -> np.ndarray[Any, Any]:
    """Floats are near 1 and vary, as the power that a GPU draws does. Ones leave every mask open."""
    values = np.random.default_rng(0).uniform(0.5, 1.5, 4096) if "float" in dtype else np.ones(4096)
    return np.resize(values.astype(dtype), count).view(np.uint8)
