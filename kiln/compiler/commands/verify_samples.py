"""Compare a finished artifact with its original on the caller's inputs, as a compile does."""

import shutil
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from kiln.artifact import Artifact
from kiln.compiler.check import Checker, Outcome, Reference, Tolerance, read_samples, run_reference
from kiln.compiler.frontend.load import load_graph
from kiln.spec.report import Report
from kiln.spec.request import CompileRequest
from kiln.target import Target, can_run


def check_samples(
    artifact: Artifact, report: Report, baseline: Path, paths: Sequence[Path], threads: int
) -> tuple[Reference, Outcome]:
    names = [tensor.name for tensor in report.outputs]
    precision = report.precision.name if report.precision and report.precision.nodes else "fp32"
    options: dict[str, object] = {"constants": report.constants}
    if report.precision and report.precision.low_precision_io:
        options |= {"precision": report.precision.name, "low_precision_io": True}
    request = CompileRequest.parse(None, None, options)
    graph = load_graph(baseline, request.shape_hints, request.options)
    if [value.name for value in graph.outputs] != names:  # The compile chose its own.
        request = CompileRequest.parse(None, None, options | {"outputs": names})
        graph = load_graph(baseline, request.shape_hints, request.options)
    samples = read_samples(graph, paths)
    with tempfile.TemporaryDirectory(prefix="kiln-") as scratch:
        folder = Path(scratch, "original")
        reference = run_reference(graph, baseline, folder, request.options, samples, threads, generates=False)
        levels = tuple(level.target for level in report.levels if can_run(Target.named(level.target))) or (
            "",
        )
        reference = replace(
            reference,
            device=Target.named(str(report.target)).device,
            levels=levels,
            artifact_name=artifact.name,
        )
        directory = artifact.directory
        if reference.is_random:  # A seeded model is written beside the artifact's own.
            directory = shutil.copytree(directory, Path(scratch, "artifact"), copy_function=shutil.copyfile)
            directory.chmod(0o700)
        narrowed = frozenset(names if precision != "fp32" else ())
        checker = Checker(graph, reference, Tolerance(report.rtol, report.atol, precision), narrowed)
        return reference, checker.model(directory)
