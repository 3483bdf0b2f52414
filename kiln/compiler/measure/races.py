"""Time an artifact beside the original: as a whole, by partition and by kernel."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

from kiln.compiler.check.cases.padding import PADDED
from kiln.compiler.check.cases.sizes import PHASES
from kiln.compiler.check.checker import Checker
from kiln.compiler.check.original import variants
from kiln.compiler.check.original.reference import Answer, Edges, Reference
from kiln.compiler.check.original.runner import Runner, Tensors
from kiln.compiler.frontend.analysis.decoders import find_decoder
from kiln.compiler.frontend.graph.model import Graph
from kiln.compiler.frontend.ort.sessions import has_provider, provider_loads
from kiln.compiler.ir import dims
from kiln.compiler.measure.kernel_times import PartitionTimes, partition_times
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
    checker: Checker,
    directory: Path,
    stopwatch: Stopwatch,
    *,
    baseline_on: Device,
    takes_provider: bool = True,
    rival: Path | None = None,
) -> tuple[Timing, ...]:
    """The whole artifact beside the original, or the `rival` build in its place, at the usual shape first.

    The original runs on that device if ONNX Runtime has a provider for it that works, and else on the CPU.
    An artifact that `takes_provider` is timed under both, wherever the original runs.
    """
    reference, loaded = checker.reference, checker.reference.original
    answers = _timed_cases(reference)

    def race(device: Device) -> tuple[Timing, ...]:
        original = Runner(reference.baseline, loaded.threads, device=device, pinned=loaded.graph.constants)
        if rival:
            original = replace(checker.artifact_runner(rival), device=device if takes_provider else CPU)
        from_host = checker.artifact_runner(directory)
        compiled = replace(from_host, device=_provided(baseline_on)) if takes_provider else from_host

        def timing(answer: Answer) -> Timing:
            case = answer.case
            baseline = _warmed(checker.device if rival else CPU, original.bound(case.feeds))
            is_usual = answer is answers[0]

            def against(runner: Runner, decides: bool) -> Timing:
                run = _warmed(checker.device, runner.bound(case.feeds))
                seconds = _USUAL_SECONDS if decides else _OTHER_SECONDS
                return stopwatch.race(baseline, run, case, seconds, decides=decides)

            return against(compiled, is_usual).model_copy(
                update={
                    "bodies": tuple(answer.entries),
                    "provider": device.provider,
                    "compiled_provider": compiled.device.provider,
                    "cpu_provider_ms": None
                    if compiled.device == CPU
                    else against(from_host, False).compiled_ms,
                }
            )

        return tuple(map(timing, answers))

    with stopwatch.alone():
        if baseline_on != CPU and has_provider(baseline_on):
            timings = attempt(lambda: race(_provided(baseline_on)), 4 * reference.timeout)
            if not isinstance(timings, Failure):
                return timings
            log.warning("The race with ONNX Runtime's CUDA provider failed: %s", timings.message)
        timings = attempt(partial(race, CPU), 4 * reference.timeout)
    if isinstance(timings, Failure):
        raise FailedWhileTimedError(timings)
    return timings


def deciding_cases(reference: Reference) -> Reference:
    """Only the usual case, and a decoder's phases."""
    usual, *others = reference.answers
    return replace(reference, answers=(usual, *(each for each in others if each.case.label in PHASES)))


def _provided(device: Device) -> Device:
    return device if provider_loads(device) else CPU


def _warmed(device: Device, run: Timed) -> Timed:
    """A race leaves out only a shape's first call, and a CUDA artifact builds its graph in the second."""
    if device.replays_graphs:
        run()
    return run


def _timed_cases(reference: Reference) -> list[Answer]:
    """The first case of each shape and each choice of branches, and the padded one."""
    usual, *others = reference.answers
    by_shape: dict[object, Answer] = {}
    others.sort(key=lambda each: each.case.label not in (*PHASES, PADDED))
    for answer in (usual, *(each for each in others if each.case.is_timed)):
        case = answer.case
        by_shape.setdefault((*case.dimensions.items(), *answer.entries, case.label == PADDED), answer)
    return list(by_shape.values())[:_MOST_TIMED_SHAPES]


def time_partitions(
    checker: Checker, directory: Path, partitions: Sequence[Edges], stopwatch: Stopwatch
) -> list[Timing | None]:
    """Each partition beside the nodes that it replaces, at the usual shape, in one shape's budget.

    Both run under the GPU's provider if there is one, as those would if the partition were given back.
    """
    reference = checker.reference
    slicers = cache(lambda: (variants.Slicer(directory), reference.original.slicer()))

    @cache
    def prepared(body: str) -> tuple[Reference, Tensors]:
        """In a body, the usual case is the first that enters it."""
        usual = reference.within(body).on_case(0)
        return usual, usual.edge_tensors([edges for edges in partitions if edges.body == body])[0]

    def race(edges: Edges) -> Timing | None:
        device = _provided(checker.device)
        try:
            (usual, tensors), (built, original) = prepared(edges.body), slicers()
            case = usual.answers[0].case
            given = {name: tensors[name] for name in edges.inputs}
            before = usual.original.runner(original.cut(edges.outputs, given), optimize=True)
            baseline = replace(before, device=device).resident(tensors)
            baseline()
        except Exception:  # The original's nodes do not run alone, and ORT's errors share no narrower base.
            return None
        after = replace(checker.partition_runner(directory, built.cut(edges.outputs, given)), device=device)
        budget = _USUAL_SECONDS / len(partitions)
        timing = stopwatch.race(baseline, _warmed(checker.device, after.resident(tensors)), case, budget)
        providers = {"provider": device.provider, "compiled_provider": device.provider}
        return timing.model_copy(update={"bodies": tuple(usual.answers[0].entries), **providers})

    with stopwatch.alone():
        results = attempt_each(race, partitions, reference.timeout, restarts=checker.device.keeps_faults)
    failed = {
        edges: each for edges, each in zip(partitions, results, strict=True) if isinstance(each, Failure)
    }
    if failed:
        raise FailedWhileTimedError(next(iter(failed.values())), list(failed))
    return [result for result in results if not isinstance(result, Failure)]


def time_kernels(reference: Reference, directory: Path, stopwatch: Stopwatch) -> Mapping[int, PartitionTimes]:
    """For each partition, its kernel calls in the usual case."""
    feeds, threads = reference.unpadded_feeds, reference.original.threads
    with stopwatch.alone():
        times = attempt(
            lambda: partition_times([directory], feeds, threads, _KERNEL_SECONDS, fewest_runs=2)[0],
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
        has_past = length > new or not (decoder.rooms or decoder.windows)  # A state does not tell its length.
        phase = "prefill" if new == length > 1 else "decode" if new == 1 and has_past else None
        if phase and (phase not in found or timing.label == phase):
            tokens = new * dims.evaluate(decoder.batch, sizes)
            found[phase] = Throughput(
                phase=phase,
                tokens=tokens,
                length=length,
                original_tokens_per_second=1000 * tokens / timing.original_ms,
                compiled_tokens_per_second=1000 * tokens / timing.compiled_ms,
                speedup=timing.speedup,
                speedup_interval=timing.speedup_interval,
                verdict=timing.verdict,
            )
    return tuple(found[phase] for phase in ("prefill", "decode") if phase in found)
