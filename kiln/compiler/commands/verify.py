"""Recheck a finished artifact on this host: its checksums, its test vectors and its speed. Needs no TVM."""

import platform
import shutil
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median
from typing import Literal, TypeAlias

import numpy as np
from pydantic import ValidationError

from kiln import artifact
from kiln.base.errors import (
    ArtifactError,
    InvalidRequestError,
    InvalidTargetError,
    VerificationError,
    quote,
)
from kiln.compiler.check import Case, Checker, Outcome, Reference, Tolerance, run_reference
from kiln.compiler.check.cases.inputs import Feeds
from kiln.compiler.check.judge.compare import Difference, arrays_in
from kiln.compiler.check.original.runner import LOAD_SECONDS, RUN_SECONDS, Runner, Tensors, runs_of_each_case
from kiln.compiler.frontend.graph.model import PaddingMask
from kiln.compiler.frontend.load import load_graph
from kiln.compiler.frontend.load.expert_layout import with_stated_layouts
from kiln.compiler.frontend.load.samples import read_samples
from kiln.compiler.ir.stages import ForestWalk
from kiln.compiler.measure.stopwatch import HOST_STOPWATCH, Stopwatch
from kiln.compiler.output.portable_check import Vector, replay
from kiln.compiler.output.reporting import check_records, environment_record
from kiln.compiler.output.vectors import read_usual_inputs, read_vectors
from kiln.compiler.support.disposable import Failure, attempt
from kiln.spec.external_data import data_files, without_links
from kiln.spec.options import QUANTISED
from kiln.spec.report import Check, Environment, Record, Report, ReportWarning
from kiln.spec.request import CompileRequest
from kiln.target import CPU, Device, Target, can_run, core_count, joined_name, outdated_driver, processor_name
from kiln.target.gpu import CudaVersion

_PATIENCE_SECONDS = LOAD_SECONDS + RUN_SECONDS
_TIMING_SECONDS = 1.0  # for each vector
_FEWEST_RUNS, _ENOUGH_RUNS = 3, 41

_DO_NOT_USE = "Do not use the artifact here; compile it on this host."
_GIVE_THE_SOURCE = "Give the ONNX file that was compiled, or compile this one."

_Replayed: TypeAlias = list[tuple[str, str, Difference]]  # each output of each run, with its verdict


class VectorResult(Record):
    name: str
    input_shapes: dict[str, tuple[int, ...]]
    max_error: float
    compiled_ms: float
    original_ms: float | None = None
    speedup: float | None = None


class Verification(Record):
    files: int
    values: Literal["match", "unproved"]
    vectors: tuple[VectorResult, ...]
    checks: tuple[Check, ...] = ()  # on the caller's samples
    speedup: float | None = None  # beside the baseline
    warnings: tuple[ReportWarning, ...]
    target: str
    levels: tuple[str, ...] = ()  # those of the artifact's that ran; the last was timed
    environment: Environment


def verify_artifact(
    directory: Path,
    *,
    baseline: Path | None = None,
    samples: Sequence[Path] = (),
    threads: int | None = None,
    stopwatch: Stopwatch = HOST_STOPWATCH,
) -> Verification:
    """Raises KilnError unless the artifact is whole, loads, and repeats its test vectors. This forks."""
    if samples and not baseline:
        raise InvalidRequestError("--samples needs --baseline: the original model, to compare with.")
    where = artifact.locate(directory)
    manifest = runnable_manifest(where)
    with ExitStack() as copies:
        if baseline:
            data, device = data_files(baseline), manifest.requires.targets[0].device
            _require_source(manifest, baseline)
            baseline = copies.enter_context(without_links(baseline, data))
            baseline = copies.enter_context(with_stated_layouts(baseline, device))
        return _verify(where, manifest, baseline, samples, threads or core_count(), stopwatch)


def _require_source(manifest: artifact.Manifest, baseline: Path) -> None:
    if manifest.source_sha256 and (found := artifact.source_sha256(baseline)) != manifest.source_sha256:
        label = f" ({quote(manifest.model_id)})" if manifest.model_id else ""
        raise VerificationError(
            f"The baseline is not the model that was compiled{label}. With its data files, its SHA-256 is "
            f"{found}, and the manifest has {manifest.source_sha256}. {_GIVE_THE_SOURCE}"
        )


def _verify(
    where: artifact.Artifact,
    manifest: artifact.Manifest,
    baseline: Path | None,
    samples: Sequence[Path],
    threads: int,
    stopwatch: Stopwatch,
) -> Verification:
    report = read_report(where)
    levels = [level for level in manifest.requires.targets if can_run(level)]
    target, vectors = levels[-1], read_vectors(where, manifest.files, report)
    compiled = Runner(where / artifact.MODEL_FILE, threads, where / artifact.LIBRARY_FILE)
    original = None if baseline is None else Runner(baseline, threads, pinned=report.constants)

    runners = [replace(compiled, level=level.name) for level in levels]
    found = _replay(runners, vectors, target.device, manifest.requires.provider_device)
    if isinstance(found, Failure):
        raise VerificationError(
            f"The artifact does not run on this host: {found.message}. It needs glibc "
            f"{manifest.requires.glibc} and ONNX Runtime {manifest.requires.onnxruntime} or later."
        )
    doubts = _doubts(vectors, found)
    other_baseline = _check_baseline(original, vectors, manifest, report) if original else []
    checks: tuple[Check, ...] = ()
    if baseline and samples:
        checks, on_samples = _check_samples(where, report, baseline, samples, threads)
        doubts += on_samples
    elif not vectors:
        message = (
            "The artifact has no test vectors, so its values were not checked. Give a baseline and samples."
        )
        doubts.append(ReportWarning(code="no_test_vectors", message=message))

    def measure() -> tuple[tuple[VectorResult, ...], float | None]:
        results = tuple(
            _measure(
                Case(vector.folder.name, {}, vector.feeds),
                max((difference.error for *_, difference in verdicts), default=0.0),
                compiled,
                original,
                stopwatch,
            )
            for vector, verdicts in zip(vectors, found, strict=True)
        )
        if not original or (feeds := read_usual_inputs(where)) is None:
            return results, next((result.speedup for result in results), None)
        shapes = {name: array.shape for name, array in feeds.items()}
        usual = next((result for result in results if result.input_shapes == shapes), None)
        usual = usual or _measure(Case("usual", {}, feeds), 0.0, compiled, original, stopwatch)
        return results, usual.speedup

    with stopwatch.alone():
        measured = attempt(measure, _PATIENCE_SECONDS)
    if isinstance(measured, Failure):
        raise VerificationError(f"The artifact ran once, but failed while it was timed: {measured.message}.")
    return Verification(
        files=len(manifest.files),
        values="unproved" if doubts else "match",
        vectors=measured[0],
        checks=checks,
        speedup=measured[1],
        warnings=(*doubts, *other_baseline),
        target=target.name,
        levels=tuple(level.name for level in levels),
        environment=environment_record(threads, target),
    )


def runnable_manifest(where: artifact.Artifact) -> artifact.Manifest:
    """Raises unless the files are whole and built for this host."""
    manifest = artifact.verify_checksums(where.directory, where.name)
    requires = manifest.requires
    targets, built_by = requires.targets, requires.cuda_driver_for_ptx
    if requires.processor not in (None, platform.machine()):
        raise InvalidTargetError(
            f"The artifact is built for a host with an {quote(requires.processor)} processor, and this is "
            f"{platform.machine()}. Compile it on a host of this kind."
        )
    if problem := outdated_driver(targets[0], CudaVersion.parse(built_by) if built_by else None):
        raise InvalidTargetError(f"{problem} Upgrade the driver, or compile with an older nvcc.")
    if not any(map(can_run, targets)):
        raise InvalidTargetError(
            f"The artifact is built for {quote(joined_name(targets))}, which this host ({processor_name()}) "
            "cannot run. Verify it on a host that can, or compile for this one."
        )
    return manifest


def read_report(where: artifact.Artifact) -> Report:
    try:
        return Report.model_validate_json((where / artifact.REPORT_FILE).read_bytes())
    except ValidationError as error:
        reason = error.errors()[0]["msg"]
        raise ArtifactError(f"{artifact.REPORT_FILE} cannot be read ({reason}). Upgrade Kiln.") from None


def _replay(
    runners: Sequence[Runner], vectors: Sequence[Vector], device: Device = CPU, provider_of: Device = CPU
) -> list[_Replayed] | Failure:
    def run(runner: Runner, vector: Vector, feeds: Feeds) -> Tensors:
        found = runner.run(feeds)
        for name, expected in vector.outputs.items() if runner.library is None else ():
            # With low_precision_io, the baseline still answers in float32.
            if expected.dtype == np.float16 and isinstance(found.get(name), np.ndarray):
                found[name] = found[name].astype(np.float16)
        return found

    def replay_each() -> list[_Replayed]:
        on_gpu = [each for runner in runners for each in runner.under_provider_of(provider_of)]
        repeated = [*runners, *on_gpu] * runs_of_each_case(device)
        _ = runners[0].session  # Even without vectors, it has to load.
        return [replay(vector, [partial(run, each, vector) for each in repeated]) for vector in vectors]

    return attempt(replay_each, _PATIENCE_SECONDS)


def _doubts(vectors: Sequence[Vector], found: Sequence[_Replayed]) -> list[ReportWarning]:
    """Raises for a wrong output, and returns the reason why the vectors prove nothing, if there is one."""
    doubts = []
    for vector, verdicts in zip(vectors, found, strict=True):
        for name, verdict, difference in verdicts:
            miss = f"{quote(name)} differs from the original's in {vector.folder.name}: {difference}."
            if verdict == "fail":
                raise VerificationError(f"{miss} {_DO_NOT_USE}")
            if verdict == "unproved":
                message = f"{miss} The model amplifies rounding, so this does not show a fault."
                doubts.append(ReportWarning(code="amplifies_rounding", message=message))
    return doubts[:1]


def _check_samples(
    where: artifact.Artifact, report: Report, baseline: Path, samples: Sequence[Path], threads: int
) -> tuple[tuple[Check, ...], list[ReportWarning]]:
    """Raises for a wrong output, and returns the comparisons with any doubt about them."""
    reference, outcome = _compare_on_samples(where, report, baseline, samples, threads)
    if outcome.code == "run_failed":
        raise VerificationError(f"The artifact does not answer the samples: {outcome.fault}.")
    if outcome.fault and outcome.comparable:
        raise VerificationError(f"{outcome.fault}. Do not use the artifact; compile again with this sample.")
    doubts = []
    if not outcome.comparable:
        message = "Rounding decides the outputs on these samples, so they prove nothing."
        doubts.append(ReportWarning(code="amplifies_rounding", message=message))
    elif not any(
        array.size for each in reference.answers for array in arrays_in(list(each.outputs.values()))
    ):
        doubts.append(ReportWarning(code="needs_samples", message="Every output is empty on these samples."))
    return tuple(check_records(reference, outcome)), doubts


def _compare_on_samples(
    where: artifact.Artifact, report: Report, baseline: Path, paths: Sequence[Path], threads: int
) -> tuple[Reference, Outcome]:
    """With the original on the caller's inputs, as a compile does."""
    names = [tensor.name for tensor in report.outputs]
    precision = report.precision.name if report.precision and report.precision.nodes else "fp32"
    options: dict[str, object] = {"constants": report.constants}
    if report.precision and report.precision.low_precision_io:
        options |= {"precision": report.precision.name, "low_precision_io": True}
    request = CompileRequest.parse(None, None, options)
    zeroed = None
    if (padding := report.padding) and padding.zeroed_outputs:
        ranks = {x.name: len(x.shape or ()) for x in report.outputs if x.name in padding.zeroed_outputs}
        zeroed = PaddingMask(padding.mask, padding.value, None, ranks)
    graph = load_graph(baseline, request.shape_hints, request.options, zeroed=zeroed)
    if [value.name for value in graph.outputs] != names:  # The compile chose its own.
        request = CompileRequest.parse(None, None, options | {"outputs": names})
        graph = load_graph(baseline, request.shape_hints, request.options, zeroed=zeroed)
    samples = read_samples(graph, paths)
    with tempfile.TemporaryDirectory(prefix="kiln-") as scratch:
        folder = Path(scratch, "original")
        reference = run_reference(graph, baseline, folder, request.options, samples, threads, generates=False)
        directory = where.directory
        if reference.original.is_random:  # A seeded model is written beside the artifact's own.
            directory = shutil.copytree(directory, Path(scratch, "artifact"), copy_function=shutil.copyfile)
            directory.chmod(0o700)
        levels = tuple(level.target for level in report.levels if can_run(Target.named(level.target)))
        checker = Checker(
            graph,
            reference,
            Tolerance(report.rtol, report.atol, precision),
            frozenset(names if precision != "fp32" else ()),
            device=Target.named(str(report.target)).device,
            levels=levels or ("",),
            artifact_name=where.name,
            binds_in_place=False,  # Its caller may never do so.
        )
        return reference, checker.model(directory)


def _check_baseline(
    original: Runner, vectors: Sequence[Vector], manifest: artifact.Manifest, report: Report
) -> list[ReportWarning]:
    """Where the manifest has no checksum of the source, only its outputs tell another model."""
    if (padding := report.padding) and padding.zeroed_outputs:  # The baseline has no such zeros.
        vectors = [each for each in vectors if padding.value not in each.feeds[padding.mask]]
    if any(call.family == ForestWalk.family for each in report.partitions for call in each.calls):
        original = replace(original, threads=1)  # On more, ORT breaks ties between classes in another way.
    found = _replay([original], vectors)
    if isinstance(found, Failure):
        raise VerificationError(
            f"The baseline does not run on the artifact's test inputs: {found.message}. {_GIVE_THE_SOURCE}"
        )
    # Outside the calibrated ranges, a quantised model's values say nothing of the original's.
    is_quantised = bool(report.precision and report.precision.name in QUANTISED and report.precision.nodes)
    verdicts = [(verdict, difference) for each in found for _, verdict, difference in each]
    if all(verdict != "fail" or (is_quantised and not each.misfit) for verdict, each in verdicts):
        return []
    if manifest.source_sha256 is None:
        raise VerificationError(
            "The baseline is not the model that was compiled: its outputs differ from the test vectors. "
            f"{_GIVE_THE_SOURCE}"
        )
    message = "The baseline is the compiled model, but ONNX Runtime gives it other outputs on this host."
    return [ReportWarning(code="baseline_differs", message=message)]


def _measure(
    case: Case, max_error: float, compiled: Runner, original: Runner | None, stopwatch: Stopwatch
) -> VectorResult:
    run = compiled.bound(case.feeds)
    timing = stopwatch.race(original.bound(case.feeds), run, case, _TIMING_SECONDS) if original else None
    seconds: list[float] = []
    if timing is None:
        run()  # The first run at a shape allocates.
        while len(seconds) < _FEWEST_RUNS or (len(seconds) < _ENOUGH_RUNS and sum(seconds) < _TIMING_SECONDS):
            seconds.append(stopwatch.timer("compiled", run))
    return VectorResult(
        name=case.label,
        input_shapes={name: array.shape for name, array in case.feeds.items()},
        max_error=max_error,
        compiled_ms=timing.compiled_ms if timing else 1000 * median(seconds),
        original_ms=timing.original_ms if timing else None,
        speedup=timing.speedup if timing else None,
    )
