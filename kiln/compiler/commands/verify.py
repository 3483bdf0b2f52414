"""Recheck a finished artifact on this host: its checksums, its test vectors and its speed. Needs no TVM."""

import platform
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from statistics import median
from typing import Literal

import numpy as np
import onnx
from pydantic import ValidationError

from kiln import artifact
from kiln.compiler.check import Case, Tolerance
from kiln.compiler.check.compare import Difference, compare, worst_of_runs
from kiln.compiler.check.reference import LOAD_SECONDS, RUN_SECONDS
from kiln.compiler.check.runner import Runner, runs_of_each_case
from kiln.compiler.measure.stopwatch import HOST_STOPWATCH, Stopwatch
from kiln.compiler.output.reporting import environment_record
from kiln.compiler.output.sealing import USUAL_INPUTS_FOLDER, VECTORS_FOLDER
from kiln.compiler.support.disposable import Failure, attempt
from kiln.errors import ArtifactError, InvalidModelError, InvalidTargetError, VerificationError, quote
from kiln.gpu import CudaVersion
from kiln.report import Environment, Record, Report, ReportWarning
from kiln.targets import can_run, core_count, is_gpu, outdated_driver, processor_name

_PATIENCE_SECONDS = LOAD_SECONDS + RUN_SECONDS
_TIMING_SECONDS = 1.0  # for each vector
_FEWEST_RUNS, _ENOUGH_RUNS = 3, 41
# A compile may have allowed more than the default, by rtol or for noise. Another host rounds differently.
_RECORDED_ERROR_MARGIN = 4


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
    speedup: float | None = None  # beside the baseline
    warnings: tuple[ReportWarning, ...]
    target: str
    environment: Environment


@dataclass(frozen=True)
class _Vector:
    case: Case
    outputs: Mapping[str, np.ndarray]

    def differences(self, runner: Runner, tolerance: Tolerance) -> dict[str, Difference]:
        actual = runner.run(self.case.feeds)
        is_baseline = runner.library is None  # With low_precision_io, it still answers in float32.
        for name, array in self.outputs.items():
            if is_baseline and array.dtype == np.float16 and isinstance(actual.get(name), np.ndarray):
                actual[name] = actual[name].astype(np.float16)
        return {name: compare(actual.get(name), array, tolerance) for name, array in self.outputs.items()}


def verify_artifact(
    directory: Path,
    *,
    baseline: Path | None = None,
    threads: int | None = None,
    stopwatch: Stopwatch = HOST_STOPWATCH,
) -> Verification:
    """Raises KilnError unless the artifact is whole, loads, and repeats its test vectors. This forks."""
    manifest = runnable_manifest(directory)
    target, threads = manifest.requires.target, threads or core_count()
    report, vectors = read_report(directory), _read_vectors(directory, manifest)
    compiled = Runner(directory / artifact.MODEL_FILE, threads, directory / artifact.LIBRARY_FILE)
    original = None if baseline is None else Runner(baseline, threads)

    found = _replay(compiled, vectors, _tolerance(report), on_gpu=is_gpu(target))
    if isinstance(found, Failure):
        raise VerificationError(
            f"The artifact does not run on this host: {found.message}. It needs glibc "
            f"{manifest.requires.glibc} and ONNX Runtime {manifest.requires.onnxruntime} or later."
        )
    doubts = _judge(vectors, found, report)
    warnings = [*doubts, *(_check_baseline(original, vectors, report) if original else ())]

    def measure() -> tuple[tuple[VectorResult, ...], float | None]:
        results = tuple(
            _measure(vector, differences, compiled, original, stopwatch)
            for vector, differences in zip(vectors, found, strict=True)
        )
        if not original or (feeds := read_usual_inputs(directory)) is None:
            return results, next((result.speedup for result in results), None)
        shapes = {name: array.shape for name, array in feeds.items()}
        usual = next((result for result in results if result.input_shapes == shapes), None)
        usual = usual or _measure(_Vector(Case("usual", {}, feeds), {}), {}, compiled, original, stopwatch)
        return results, usual.speedup

    with stopwatch.alone():
        measured = attempt(measure, _PATIENCE_SECONDS)
    if isinstance(measured, Failure):
        raise VerificationError(f"The artifact ran once, but failed while it was timed: {measured.message}.")
    return Verification(
        files=len(manifest.files),
        values="unproved" if doubts else "match",
        vectors=measured[0],
        speedup=measured[1],
        warnings=tuple(warnings),
        target=target,
        environment=environment_record(threads, target),
    )


def runnable_manifest(directory: Path) -> artifact.Manifest:
    """Raises unless the files are whole and built for this host."""
    manifest = artifact.verify_checksums(directory)
    requires = manifest.requires
    target, built_by = requires.target, requires.cuda_driver_for_ptx
    if requires.processor not in (None, platform.machine()):
        raise InvalidTargetError(
            f"The artifact is built for a host with an {quote(requires.processor)} processor, and this is "
            f"{platform.machine()}. Compile it on a host of this kind."
        )
    if problem := outdated_driver(target, CudaVersion.parse(built_by) if built_by else None):
        raise InvalidTargetError(f"{problem} Upgrade the driver, or compile with an older nvcc.")
    if not can_run(target):
        raise InvalidTargetError(
            f"The artifact is built for {quote(target)}, which this host ({processor_name()}) cannot run. "
            "Verify it on a host that can, or compile for this one."
        )
    return manifest


def read_report(directory: Path) -> Report:
    try:
        return Report.model_validate_json((directory / artifact.REPORT_FILE).read_bytes())
    except ValidationError as error:
        reason = error.errors()[0]["msg"]
        raise ArtifactError(f"{artifact.REPORT_FILE} cannot be read ({reason}). Upgrade Kiln.") from None


def read_usual_inputs(directory: Path) -> dict[str, np.ndarray] | None:
    if not (folder := directory / USUAL_INPUTS_FOLDER).is_dir():
        return None
    protos = map(onnx.load_tensor, folder.glob("*.pb"))
    return {proto.name: onnx.numpy_helper.to_array(proto) for proto in protos}


def _read_vectors(directory: Path, manifest: artifact.Manifest) -> list[_Vector]:
    """Only those that the manifest lists: no checksum vouches for other files."""
    paths = [path for path in map(PurePosixPath, manifest.files) if path.match(f"{VECTORS_FOLDER}/*/*.pb")]

    def tensors(folder: PurePosixPath, role: str) -> dict[str, np.ndarray]:
        protos = (onnx.load_tensor(directory / path) for path in paths if path.match(f"{folder}/{role}_*"))
        return {proto.name: onnx.numpy_helper.to_array(proto) for proto in protos}

    return [
        _Vector(Case(folder.name, {}, tensors(folder, "input")), tensors(folder, "output"))
        for folder in sorted({path.parent for path in paths})
    ]


def _tolerance(report: Report) -> Tolerance:
    """The vectors hold the fp32 original's outputs, or for int8 those of the quantised model."""
    precision = report.precision
    if precision is None or precision.name == "int8" or not precision.nodes:
        return Tolerance()
    return Tolerance(precision=precision.name)


def _replay(
    runner: Runner, vectors: Sequence[_Vector], tolerance: Tolerance, *, on_gpu: bool = False
) -> list[dict[str, Difference]] | Failure:
    def replay() -> list[dict[str, Difference]]:
        runs = runs_of_each_case(on_gpu)
        _ = runner.session  # Even without vectors, it has to load.
        return [worst_of_runs([each.differences(runner, tolerance) for _ in range(runs)]) for each in vectors]

    return attempt(replay, _PATIENCE_SECONDS)


def _judge(
    vectors: Sequence[_Vector], found: Sequence[Mapping[str, Difference]], report: Report
) -> list[ReportWarning]:
    """Raises for a wrong output, and returns the reasons why the vectors prove nothing, if there are any."""
    if not vectors:
        message = "The artifact has no test vectors, so it was loaded, but neither run nor timed."
        return [ReportWarning(code="no_test_vectors", message=message)]
    recorded = max((check.max_error or 0.0 for check in report.checks), default=0.0)
    allowed = _RECORDED_ERROR_MARGIN * recorded if report.summary.verified == "model" else 0.0
    amplifies = any(warning.code == "amplifies_rounding" for warning in report.warnings)
    doubts = []
    for vector, differences in zip(vectors, found, strict=True):
        for name, difference in differences.items():
            is_inexact = not (difference.misfit or difference.unequal)
            if difference.passes or (is_inexact and difference.error <= allowed):
                continue
            miss = f"{quote(name)} differs from the original's in {vector.case.label}: {difference}."
            if not amplifies or (difference.misfit and report.summary.verified == "model"):
                raise VerificationError(f"{miss} Do not use the artifact here; compile it on this host.")
            message = f"{miss} The model amplifies rounding, so this does not show a fault."
            doubts.append(ReportWarning(code="amplifies_rounding", message=message))
    return doubts[:1]


def _check_baseline(original: Runner, vectors: Sequence[_Vector], report: Report) -> list[ReportWarning]:
    found = _replay(original, vectors, Tolerance())
    if isinstance(found, Failure):
        raise InvalidModelError(
            f"The baseline does not run on the artifact's test inputs: {found.message}. "
            "Give the ONNX file that was compiled."
        )
    # Outside the calibrated ranges, a quantised model's values say nothing of the original's.
    is_quantised = bool(report.precision and report.precision.name == "int8" and report.precision.nodes)
    differences = [difference for each in found for difference in each.values()]
    if all(each.passes or (is_quantised and not each.misfit) for each in differences):
        return []
    message = "The baseline's outputs differ from the test vectors, so it may not be the compiled model."
    return [ReportWarning(code="baseline_differs", message=message)]


def _measure(
    vector: _Vector,
    differences: Mapping[str, Difference],
    compiled: Runner,
    original: Runner | None,
    stopwatch: Stopwatch,
) -> VectorResult:
    case = vector.case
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
        max_error=max((difference.error for difference in differences.values()), default=0.0),
        compiled_ms=timing.compiled_ms if timing else 1000 * median(seconds),
        original_ms=timing.original_ms if timing else None,
        speedup=timing.speedup if timing else None,
    )
