"""Two finished artifacts side by side on this host: their speed, outputs, size and requests. Needs no TVM."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from kiln import artifact
from kiln.base.errors import KilnError, VerificationError, quote
from kiln.compiler.check import Case, Tolerance
from kiln.compiler.check.judge.agreement import Agreement
from kiln.compiler.check.judge.compare import compare, worst
from kiln.compiler.check.original.runner import LOAD_SECONDS, RUN_SECONDS, Runner
from kiln.compiler.commands.shared_inputs import (
    NotComparableError,
    Opened,
    fitting_samples,
    pinned_inputs,
    sample_cases,
    shared_interface,
    stored_cases,
)
from kiln.compiler.measure.stopwatch import HOST_STOPWATCH, Stopwatch
from kiln.compiler.output.reporting import environment_record
from kiln.compiler.support.disposable import Failure, attempt
from kiln.spec.comparison import Comparison, Contender, OutputDifference, Race, RequestDifference
from kiln.spec.report import ReportWarning
from kiln.spec.request import Asked
from kiln.target import CPU, Target, can_run, core_count

_PATIENCE_SECONDS = 2 * (LOAD_SECONDS + RUN_SECONDS)
_FIRST_SECONDS, _OTHER_SECONDS = 3.0, 1.0  # for timing one shape
_MOST_TIMED_SHAPES = 4


def compare_artifacts(
    first: artifact.Artifact,
    second: artifact.Artifact,
    *,
    samples: Sequence[Path] = (),
    skips_unfit_samples: bool = False,
    threads: int | None = None,
    stopwatch: Stopwatch = HOST_STOPWATCH,
) -> Comparison:
    """Runs both on the samples, or else on the generated inputs that they hold. This forks."""
    a, b, threads = _open("A", first), _open("B", second), threads or core_count()
    interface, (names, warnings) = shared_interface(a, b), _shared_outputs(a, b)
    if skips_unfit_samples:
        samples = list(fitting_samples(interface, samples))
    cases = sample_cases(interface, samples) if samples else stored_cases(interface, a, b)

    def runners() -> list[Runner]:
        return [_runner(each, threads, pinned_inputs(a, b)) for each in (a, b)]

    with stopwatch.sharing():
        outputs = attempt(lambda: tuple(_output_differences(runners(), cases, names)), _PATIENCE_SECONDS)
    if isinstance(outputs, Failure):
        raise VerificationError(f"The two do not both run on these inputs: {outputs.message}.")
    with stopwatch.alone():
        races = attempt(lambda: tuple(_races(runners(), cases, stopwatch)), _PATIENCE_SECONDS)
    if isinstance(races, Failure):
        raise VerificationError(f"The two ran once, but failed while they were timed: {races.message}.")
    if any(race.busy_host for race in races):
        message = "Other work took processor time from the race. Compare again on a quiet host."
        warnings.append(ReportWarning(code="busy_host", message=message))
    level = max(_level(a), _level(b), key=lambda each: each.device != CPU)  # So that a GPU is named.
    sources = [each.manifest.source_sha256 for each in (a, b)]
    asked_a, asked_b = a.manifest.asked, b.manifest.asked
    return Comparison(
        a=_contender(a),
        b=_contender(b),
        same_source=sources[0] == sources[1] if all(sources) else None,
        differences=tuple(_request_differences(asked_a, asked_b)) if asked_a and asked_b else None,
        inputs="samples" if samples else "generated",
        cases=len(cases),
        races=races,
        outputs=outputs,
        warnings=tuple(warnings),
        environment=environment_record(threads, level),
    )


def _open(label: str, where: artifact.Artifact) -> Opened:
    try:
        return Opened.at(label, where)
    except KilnError as error:
        raise KilnError(f"{label}: {error.message}", code=error.code) from None


def _level(each: Opened) -> Target:
    return [level for level in each.manifest.requires.targets if can_run(level)][-1]


def _shared_outputs(a: Opened, b: Opened) -> tuple[list[str], list[ReportWarning]]:
    ours, theirs = ([tensor.name for tensor in each.report.outputs] for each in (a, b))
    if not (shared := [name for name in ours if name in theirs]):
        raise NotComparableError(
            f"A gives the outputs {quote(ours, 300)}, and B gives {quote(theirs, 300)}. "
            "Compare builds that have an output in common."
        )
    if alone := [name for name in (*ours, *theirs) if name not in shared]:
        message = f"Only one of the two gives {quote(alone, 300)}, so they do not do the same work."
        return shared, [ReportWarning(code="outputs_differ", message=message)]
    return shared, []


def _runner(each: Opened, threads: int, pinned: Mapping[str, Any]) -> Runner:
    """Under the provider that `kiln.load` would choose. Call it only in a disposable process."""
    where = each.where
    runner = Runner(where / artifact.MODEL_FILE, threads, where / artifact.LIBRARY_FILE, pinned=pinned)
    return next(iter(runner.under_provider_of(each.manifest.requires.provider_device)), runner)


def _output_differences(
    runners: Sequence[Runner], cases: Sequence[Case], names: Sequence[str]
) -> Iterator[OutputDifference]:
    answers = [[runner.run(case.feeds) for case in cases] for runner in runners]
    for name in names:
        ours, theirs = ([_widened(answer[name]) for answer in each] for each in answers)
        difference = worst([compare(b, a, Tolerance()) for a, b in zip(ours, theirs, strict=True)])
        if difference.misfit:
            yield OutputDifference(name=name, mismatch=f"In B, {difference.misfit}.")
            continue
        agreement = Agreement.of(theirs, ours)
        yield OutputDifference(
            name=name,
            max_error=difference.error,
            unequal=difference.unequal,
            cosine=agreement.cosine,
            top1_agreement=agreement.top1,
            rank_correlation=agreement.rank_correlation,
        )


def _widened(output: Any) -> Any:
    """With low_precision_io, one of them answers in float16."""
    is_narrow = isinstance(output, np.ndarray) and output.dtype == np.float16
    return output.astype(np.float32) if is_narrow else output


def _races(runners: Sequence[Runner], cases: Sequence[Case], stopwatch: Stopwatch) -> Iterator[Race]:
    by_shape: dict[object, Case] = {}
    for case in cases:
        by_shape.setdefault(frozenset((name, array.shape) for name, array in case.feeds.items()), case)
    for case in list(by_shape.values())[:_MOST_TIMED_SHAPES]:
        run_a, run_b = (runner.bound(case.feeds) for runner in runners)
        for run in (run_a, run_b):
            run()  # A race leaves out one call, and a CUDA artifact builds its graph in the second.
        timing = stopwatch.race(run_a, run_b, case, _FIRST_SECONDS if case is cases[0] else _OTHER_SECONDS)
        yield Race(
            label=case.label,
            input_shapes={name: array.shape for name, array in case.feeds.items()},
            a_ms=timing.original_ms,
            b_ms=timing.compiled_ms,
            speedup=timing.speedup,
            speedup_interval=timing.speedup_interval,
            verdict=timing.verdict,
            busy_host=timing.busy_host,
            pairs=timing.pairs,
        )


def _contender(each: Opened) -> Contender:
    manifest, precision = each.manifest, each.report.precision
    loaded = (
        (each.where / file).name for file in (artifact.MODEL_FILE, artifact.DATA_FILE, artifact.LIBRARY_FILE)
    )
    return Contender(
        model_id=manifest.model_id,
        source_sha256=manifest.source_sha256,
        asked=manifest.asked,
        target=_level(each).name,
        precision=precision.name if precision and precision.nodes else "fp32",
        size_bytes=sum(manifest.files[file].size for file in loaded if file in manifest.files),
    )


def _request_differences(a: Asked, b: Asked) -> Iterator[RequestDifference]:
    ours, theirs = ({"shape_hints": x.shape_hints or None, "target": x.target, **x.options} for x in (a, b))
    for name in ours | theirs:
        if ours.get(name) != theirs.get(name):
            yield RequestDifference(name=name, a=ours.get(name), b=theirs.get(name))
