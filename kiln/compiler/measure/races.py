"""Time an artifact beside the original: as a whole, by partition and by kernel."""

import logging
from collections.abc import Mapping, Sequence
from functools import cache, partial
from pathlib import Path

from kiln.artifact import LIBRARY_FILE
from kiln.compiler.check import variants
from kiln.compiler.check.cases import Case
from kiln.compiler.check.decoder_sizes import PHASES
from kiln.compiler.check.reference import Edges, Reference, Tensors
from kiln.compiler.check.runner import Runner
from kiln.compiler.frontend.ort.sessions import has_provider
from kiln.compiler.measure.kernel_times import step_seconds
from kiln.compiler.measure.stopwatch import Stopwatch, Timed
from kiln.compiler.support.disposable import Failure, attempt, attempt_each
from kiln.spec.report import Timing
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
    reference: Reference, directory: Path, stopwatch: Stopwatch, *, baseline_on: Device
) -> tuple[Timing, ...]:
    """The whole artifact beside the original, at the usual shape first.

    The original runs on that device if ONNX Runtime has a provider for it that works, and else on the CPU.
    """
    cases = _timed_cases(reference)

    def race(device: Device) -> tuple[Timing, ...]:
        original = Runner(reference.rival, reference.threads, timed_on=device, pinned=reference.pinned)
        compiled = reference.artifact_runner(directory)
        return tuple(
            stopwatch.race(
                original.bound(case.feeds),
                _warmed(reference, compiled.bound(case.feeds)),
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


def _warmed(reference: Reference, run: Timed) -> Timed:
    """A race leaves out only a shape's first call, and a CUDA artifact builds its graph in the second."""
    if reference.device.replays_graphs:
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
    reference: Reference, directory: Path, partitions: Sequence[Edges], stopwatch: Stopwatch
) -> list[Timing | None]:
    """Each partition beside the nodes that it replaces, at the usual shape, in one shape's budget.

    Those run on the CPU for any target, as that is where they would run if the partition were given back.
    """
    slicers = cache(lambda: (variants.Slicer(directory), reference.slicer()))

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
            before = usual.variant_runner(usual.directory, original.cut(edges.outputs, given), optimize=True)
            rival = before.bound(tensors)
            rival()
        except Exception:  # The original's nodes do not run alone, and ORT's errors share no narrower base.
            return None
        after = usual.variant_runner(directory, built.cut(edges.outputs, given), directory / LIBRARY_FILE)
        budget = _USUAL_SECONDS / len(partitions)
        return stopwatch.race(rival, _warmed(reference, after.bound(tensors)), case, budget)

    with stopwatch.alone():
        results = attempt_each(race, partitions, reference.timeout, restarts=reference.device.keeps_faults)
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
    feeds = reference.answers[0].case.feeds
    with stopwatch.alone():
        times = attempt(
            lambda: step_seconds([directory], feeds, reference.threads, _KERNEL_SECONDS, fewest_runs=2)[0],
            reference.timeout,
        )
    if isinstance(times, Failure):
        raise FailedWhileTimedError(times)
    return times
