"""Checks the library for Windows on the test vectors, and says how each system's was verified."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TypeAlias

import numpy as np

from kiln.artifact import DATA_FILE, LIBRARY_FILE, LIBRARY_FILES, MODEL_FILE, Artifact, files_in, named
from kiln.base.errors import VerificationError, quote
from kiln.base.versions import package_version
from kiln.compiler.check.judge.compare import Difference
from kiln.compiler.frontend.ort.error_text import without_ort_text
from kiln.compiler.frontend.ort.sessions import open_session
from kiln.compiler.output.portable_check import Vector
from kiln.compiler.output.vectors import read_vectors
from kiln.compiler.output.windows_runner import Call, RunError, WindowsRunner, windows_runner
from kiln.compiler.search.evaluation import Result
from kiln.compiler.support import wine
from kiln.compiler.support.disposable import Failure, attempt
from kiln.spec.report import Report, ReportWarning, System
from kiln.target.record import LINUX, WINDOWS

_DLL = LIBRARY_FILES[WINDOWS]
_FEWEST_THREADS = 2  # With one, no lock or barrier would be tried.
_PATIENCE_SECONDS = 600.0
_LINUX_DETAILS = {
    "model": "The whole model was compared with the original.",
    "partitions": "Its partitions were compared with the original.",
    "no": "It was not compared with the original.",
}

_Verdicts: TypeAlias = list[tuple[str, str, Difference]]  # where, the verdict and the difference


def verify_systems(result: Result, directory: Path, scratch: Path) -> tuple[System, ...]:
    """Those other than Linux, for the files in `directory`. Raises if a library is wrong."""
    if WINDOWS not in result.builder.options.os:
        return ()
    if not result.builder.options.verify:
        return (_not_run("the option verify is false"),)
    if not wine.is_installed():
        return (_not_run("the host that compiled it has no Wine"),)
    try:
        with (
            result.builder.stopwatch.sharing(),
            _loadable(directory, result.builder.options.name),
            windows_runner(scratch) as runner,
        ):
            return (_check_windows(runner, result, directory),)
    except wine.WineError as error:
        return (_not_run(str(error)),)


def with_systems(report: Report, others: Sequence[System]) -> Report:
    is_verified = report.summary.verified != "no"
    linux = System(
        os=LINUX,
        verified=is_verified,
        method="native" if is_verified else None,
        detail=_LINUX_DETAILS[report.summary.verified],
        onnxruntime_version=package_version("onnxruntime") if is_verified else None,
        max_error=report.summary.max_error,
    )
    warnings = (
        ReportWarning(
            code="os_not_verified",
            message=f"{LIBRARY_FILES[each.os]} is not verified. {each.detail} Check it before relying on it.",
        )
        for each in others
        if not each.verified
    )
    return report.model_copy(update={"systems": (linux, *others), "warnings": (*report.warnings, *warnings)})


def _not_run(reason: str) -> System:
    return System(os=WINDOWS, verified=False, detail=f"It was not run: {reason}.")


def _check_windows(runner: WindowsRunner, result: Result, directory: Path) -> System:
    vectors = read_vectors(Artifact(directory), files_in(directory), Report())
    calls, levels = [Call(each.feeds, list(each.outputs)) for each in vectors], result.checker.levels
    threads, verdicts, version = max(result.builder.threads, _FEWEST_THREADS), [], None
    doubt: str | None
    for level in levels:
        settings = {"KILN_CPU_LEVEL": level, "KILN_THREADS": str(threads), "KILN_RUN_TIMEOUT_MS": "0"}
        try:
            answers = runner.run(directory / MODEL_FILE, directory / _DLL, calls, threads, **settings)
            version = answers.onnxruntime_version
            verdicts += _judged(vectors, answers.outputs)
            fault, has_run = _first(verdicts, "fail"), True
        except RunError as error:
            fault, has_run = without_ort_text(str(error)), False
        if fault and not _fails_on_linux_too(directory, vectors, by_values=has_run):
            raise VerificationError(
                f"{_DLL} is wrong under Wine, at {level}: {fault}. Remove windows from the option os, or "
                "blocklist the nodes at fault."
            )
        if fault:
            doubt = f"Under Wine, {fault}. That shows no fault, as ONNX Runtime fails so on Linux too."
            break
    else:
        doubt = _doubt(verdicts)
    return System(
        os=WINDOWS,
        verified=not doubt,
        method="wine",
        detail=doubt
        or f"It matched the test vectors in ONNX Runtime {version} for Windows, under Wine, on {threads} "
        f"threads, at {', '.join(levels)}. It was not timed.",
        onnxruntime_version=version,
        max_error=max((difference.error for *_, difference in verdicts), default=None),
    )


@contextmanager
def _loadable(directory: Path, name: str | None) -> Iterator[None]:
    """Until an artifact is sealed, its weights lack the name that its model knows them by."""
    data = directory / DATA_FILE
    renamed = data.rename(directory / named(DATA_FILE, name)) if data.exists() else None
    try:
        yield
    finally:
        if renamed:
            renamed.rename(data)


def _judged(vectors: Sequence[Vector], found: Sequence[Mapping[str, np.ndarray]]) -> _Verdicts:
    verdicts: _Verdicts = []
    for vector, outputs in zip(vectors, found, strict=True):
        for name, expected in vector.outputs.items():
            verdict, difference = vector.allowances[name].judge(outputs[name], expected)
            verdicts.append((f"{quote(name)} in {vector.folder.name}", verdict, difference))
    return verdicts


def _first(verdicts: _Verdicts, wanted: str) -> str | None:
    misses = (
        f"{where} differs from the original's: {how}" for where, kind, how in verdicts if kind == wanted
    )
    return next(misses, None)


def _doubt(verdicts: _Verdicts) -> str | None:
    if not verdicts:
        return "It loaded under Wine, but the artifact has no test vectors to compare its values with."
    miss = _first(verdicts, "unproved")
    return miss and f"Under Wine, {miss}. The model amplifies rounding, so that shows no fault."


def _fails_on_linux_too(directory: Path, vectors: Sequence[Vector], *, by_values: bool) -> bool:
    """Checks make ONNX Runtime's own nodes exact. As deployed, they may miss a vector on any system."""

    def replay() -> _Verdicts:
        session = open_session(directory / MODEL_FILE, library=directory / LIBRARY_FILE)
        found = (zip(v.outputs, session.run(list(v.outputs), dict(v.feeds)), strict=True) for v in vectors)
        return _judged(vectors, list(map(dict, found)))

    verdicts = attempt(replay, _PATIENCE_SECONDS)
    if isinstance(verdicts, Failure):
        return not by_values
    return by_values and _first(verdicts, "fail") is not None
