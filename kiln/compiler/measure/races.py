"""Time an artifact beside the original: as a whole, by partition and by kernel."""

import logging
from collections.abc import Mapping, Sequence
from functools import cache, partial
from pathlib import Path

from kiln.compiler.check.cases.inputs import Case
from kiln.compiler.check.cases.sizes import PHASES
from kiln.compiler.check.checker import Checker
from kiln.compiler.check.original import variants
from kiln.compiler.check.original.reference import Edges, Reference
from kiln.compiler.check.original.runner import Runner, Tensors
from kiln.compiler.frontend.analysis.decoders import find_decoder
from kiln.compiler.frontend.graph.model import Graph
from kiln.compiler.frontend.ort.sessions import has_provider
from kiln.compiler.ir import dims
from kiln.compiler.measure.kernel_times import step_seconds
from kiln.compiler.measure.stopwatch import Stopwatch, Timed
from kiln.compiler.support.disposable import Failure, attempt, attempt_each
from kiln.spec.report import Throughput, Timing
from kiln.target import CPU, Device

log = logging.getLogger("kiln")

_KERNEL_SECONDS = 0.1
_USUAL_SECONDS, _OTHER_SECONDS = 3.0, 0.7  # for timing one shape
_MOST_TIMED_SHAPES = 8


class FailedWhileTimedError(Exception):
    """Timing runs a build many times, so it can meet a fault that the checks did not."""

    def __init__(self, failure: Failure, partitions: Sequence[Edges] = ()) -> None:
        super().__init__(failure.message)
        self.failure = failure
        self.partitions = partitions  # those that failed alone


def time_model(
    checker: Checker, directory: Path, stopwatch: Stopwatch, *, baseline_on: Device
) -> tuple[Timing, ...]:
    """The whole artifact beside the original, at the usual shape first.

    The original runs on that device if ONNX Runtime has a provider for it that works, and else on the CPU.
    """
    reference, loaded = checker.reference, checker.reference.original
    cases = _timed_cases(reference)

    def race(device: Device) -> tuple[Timing, ...]:
        original = Runner(reference.baseline, loaded.threads, timed_on=device, pinned=loaded.graph.constants)
        compiled = checker.artifact_runner(directory)
        return tuple(
            stopwatch.race(
                original.bound(case.feeds),
                _warmed(checker.device, compiled.bound(case.feeds)),
                case,
                _USUAL_SECONDS if case is cases[0] else _OTHER_SECONDS,
                decides=case is cases[0],
            ).model_copy(update={"provider": original.timed_provider})
            for case in cases
        )

    with stopwatch.alone():
        if baseline_on != CPU and has_provider(baseline_on):
            timings = attempt(partial(race, baseline_on), 4 * reference.timeout)
            if not isinstance(timings, Failure):
                return timings
            log.warning("The race with ONNX Runtime's CUDA provider failed: %s", timings.message)
        timings = attempt(partial(race, CPU), 4 * reference.timeout)
    if isinstance(timings, Failure):
        raise FailedWhileTimedError(timings)
    return timings


def _warmed(device: Device, run: Timed) -> Timed:
    """A race leaves out only a shape's first call, and a CUDA artifact builds its graph in the second."""
    if device.replays_graphs:
        run()
    return run


def _timed_cases(reference: Reference) -> list[Case]:
    """The first case of each shape and each choice of branches."""
    usual, *others = reference.answers
    by_shape: dict[object, Case] = {}
    others.sort(key=lambda each: each.case.label not in PHASES)
    for answer in (usual, *(each for each in others if each.case.is_timed)):
        by_shape.setdefault((*answer.case.dimensions.items(), *answer.entries), answer.case)
    return list(by_shape.values())[:_MOST_TIMED_SHAPES]


def time_partitions(
    checker: Checker, directory: Path, partitions: Sequence[Edges], stopwatch: Stopwatch
) -> list[Timing | None]:
    """Each partition beside the nodes that it replaces, at the usual shape, in one shape's budget.

    Those run on the CPU for any target, as that is where they would run if the partition were given back.
    """
    reference = checker.reference
    slicers = cache(lambda: (variants.Slicer(directory), reference.original.slicer()))

    @cache
    def prepared(body: str) -> tuple[Reference, Tensors]:
        """In a body, the usual case is the first that enters it."""
        usual = reference.within(body).on_case(0)
        return usual, usual.edge_tensors([edges for edges in partitions if edges.body == body])[0]

    def race(edges: Edges) -> Timing | None:
        try:
            (usual, tensors), (built, original) = prepared(edges.body), slicers()
            case = usual.answers[0].case
            given = {name: tensors[name] for name in edges.inputs}
            before = usual.original.runner(original.cut(edges.outputs, given), optimize=True)
            baseline = before.bound(tensors)
            baseline()
        except Exception:  # The original's nodes do not run alone, and ORT's errors share no narrower base.
            return None
        after = checker.partition_runner(directory, built.cut(edges.outputs, given))
        budget = _USUAL_SECONDS / len(partitions)
        return stopwatch.race(baseline, _warmed(checker.device, after.bound(tensors)), case, budget)

    with stopwatch.alone():
        results = attempt_each(race, partitions, reference.timeout, restarts=checker.device.keeps_faults)
    failed = {
        edges: each for edges, each in zip(partitions, results, strict=True) if isinstance(each, Failure)
    }
    if failed:
        raise FailedWhileTimedError(next(iter(failed.values())), list(failed))
    return [result for result in results if not isinstance(result, Failure)]


def time_kernels(
    reference: Reference, directory: Path, stopwatch: Stopwatch
) -> Mapping[int, Sequence[float]]:
    """For each partition, the seconds of its kernel calls in the usual case."""
    feeds, threads = reference.answers[0].case.feeds, reference.original.threads
    with stopwatch.alone():
        times = attempt(
            lambda: step_seconds([directory], feeds, threads, _KERNEL_SECONDS, fewest_runs=2)[0],
            reference.timeout,
        )
    if isinstance(times, Failure):
        raise FailedWhileTimedError(times)
    return times


def throughput(graph: Graph, timings: Sequence[Timing]) -> tuple[Throughput, ...]:
    """A decoder's, prefill first. The case made for a phase stands for it, or else the first in it."""
    decoder = find_decoder(graph)
    if decoder is None or not decoder.caches:
        return ()
    found: dict[str, Throughput] = {}
    for timing in timings:
        sizes = graph.input_sizes(timing.dimensions)
        new, length = dims.evaluate(decoder.new, sizes), decoder.longest(sizes)
        phase = "prefill" if new == length > 1 else "decode" if new == 1 < length else None
        if phase and (phase not in found or timing.label == phase):
            tokens = new * dims.evaluate(decoder.batch, sizes)
            found[phase] = Throughput(
                phase=phase,
                tokens=tokens,
                length=length,
                original_tokens_per_second=1000 * tokens / timing.original_ms,
                compiled_tokens_per_second=1000 * tokens / timing.compiled_ms,
                speedup=timing.speedup,
            )
    return tuple(found[phase] for phase in ("prefill", "decode") if phase in found)
