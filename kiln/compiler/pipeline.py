"""Compile one model: the stages from an ONNX file to an artifact, in order."""

import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from kiln.base.errors import InvalidTargetError
from kiln.compiler import check
from kiln.compiler.check import Checker, Tolerance
from kiln.compiler.frontend import partition
from kiln.compiler.frontend.analysis.loading import load_model, reload_zeroed
from kiln.compiler.frontend.graph.model import Graph, Node
from kiln.compiler.frontend.load.expert_layout import with_stated_layouts
from kiln.compiler.frontend.load.samples import Sample
from kiln.compiler.frontend.partition import Reason
from kiln.compiler.frontend.partition.work import has_byte_products
from kiln.compiler.measure.stopwatch import HOST_STOPWATCH, Stopwatch
from kiln.compiler.output.precision_section import with_precision
from kiln.compiler.output.reporting import assemble_report
from kiln.compiler.output.sealing import add_portable_check, gather, seal
from kiln.compiler.output.systems import verify_systems, with_systems
from kiln.compiler.output.tvm_format import add_tvm_module
from kiln.compiler.output.vectors import write_vectors
from kiln.compiler.search import autotuning, precision
from kiln.compiler.search.building import ArtifactBuilder
from kiln.compiler.search.candidates import suitable_precisions
from kiln.compiler.search.contest import Contest
from kiln.compiler.search.evaluation import Evaluator, Result, evaluator_for
from kiln.compiler.search.padding import with_padding_mask
from kiln.compiler.search.precision import Selection
from kiln.compiler.search.repair import with_reproducers
from kiln.compiler.search.rounds import Search
from kiln.compiler.support import nvcc
from kiln.compiler.support.progress import Progress, StageClock
from kiln.spec.options import AUTO, Options
from kiln.spec.report import Candidate, Report, ReportWarning
from kiln.spec.request import CompileRequest, require_precision, require_systems
from kiln.target import (
    CPU,
    Target,
    can_run,
    core_count,
    joined_name,
    levels_here,
    outdated_driver,
    resolve_target,
)
from kiln.target.record import WINDOWS


def compile_model(
    model: Path,
    request: CompileRequest,
    out_dir: Path,
    *,
    samples: Sequence[Path] = (),
    progress: Progress = lambda stage, fraction: None,
    stopwatch: Stopwatch = HOST_STOPWATCH,
    warnings: Sequence[ReportWarning] = (),
) -> Report:
    """Write the unpacked artifact into `out_dir`. This forks, so call it from a process without threads."""
    source, options, stage = model, request.options, StageClock(progress)
    stopwatch = replace(stopwatch, waiting=stage.waiting)
    _targets(request, needs=None)  # Refuse what can be refused without loading.
    out_dir.mkdir(parents=True, exist_ok=True)
    with (
        tempfile.TemporaryDirectory(dir=out_dir.absolute(), prefix=".kiln-") as folder,
        with_stated_layouts(model, request.device, Path(folder)) as model,
    ):
        scratch = Path(folder)
        with stage("load"):
            graph, given = load_model(model, request, samples, check.observe_types)
            graph = with_padding_mask(graph, options, partial(reload_zeroed, graph, model, request, given))
            blocked = partition.blocklisted(graph, options)
            first, *others = _requests(graph, request)
            selection = _selection(graph, first, blocked, given, 1 + len(others))
            builder = _builder(graph, first, scratch, stopwatch)

        stage.begin_part(0, 2 + len(others) if others else 1)
        run_original = partial(_checker, builder, model, given, scratch / "original")
        original = evaluator_for(builder, selection, blocked, run_original, stage)
        search = Search(original, request.shape_hints, given, stage)
        if options.precision == AUTO:
            search, result, candidates = _contest(search, others, scratch)
        else:
            result, candidates = search.run(), ()

        with stage("write"):
            result = _write(result, scratch / "artifact")
            systems = verify_systems(result, scratch / "artifact", scratch)

        report = with_systems(assemble_report(result, stage.durations()), systems)
        report = with_precision(report, search.original.selection, result.state, result)
        report = report.model_copy(
            update={"warnings": (*warnings, *report.warnings), "candidates": candidates}
        )
        seal(result.builder, report, scratch / "artifact", out_dir, source, request)
    return report


def _requests(graph: Graph, request: CompileRequest) -> list[CompileRequest]:
    """One for each precision to try. Those of "auto" have one budget."""
    if request.options.precision != AUTO:
        return [request]
    budget = {"min_cosine": request.options.min_cosine or precision.DEFAULT_COSINE}
    return [
        request.model_copy(
            update={"options": request.options.model_copy(update={**budget, "precision": name})}
        )
        for name in suitable_precisions(graph, request)
    ]


def _selection(
    graph: Graph,
    request: CompileRequest,
    blocked: Mapping[Node, Reason],
    samples: Sequence[Sample],
    count: int,
) -> Selection:
    """`count` precisions share the job's time."""
    options = request.options.model_copy(update={"timeout_seconds": request.options.timeout_seconds / count})
    return precision.choose(graph, options, blocked, has_samples=bool(samples), device=request.device)


def _contest(
    fp32: Search, others: Sequence[CompileRequest], scratch: Path
) -> tuple[Search, Result, tuple[Candidate, ...]]:
    """Every candidate is held to the one run of the original."""
    original, stage, count = fp32.original, fp32.stage, 1 + len(others)
    contest = Contest(fp32)
    for number, request in enumerate(others, 1):
        stage.begin_part(number, count + 1)
        selection = _selection(original.selection.graph, request, original.blocked, fp32.samples, count)
        if selection.start.narrow:
            builder = _builder(original.builder.graph, request, scratch, original.builder.stopwatch)
            checker = replace(original.checker, levels=_levels_to_check(builder))
            evaluator = Evaluator(builder, checker, selection, original.blocked, original.verdicts)
            contest.enter(Search(evaluator, fp32.hints, fp32.samples, stage))
    stage.begin_part(count, count + 1)
    return contest.finish()


def _builder(graph: Graph, request: CompileRequest, scratch: Path, stopwatch: Stopwatch) -> ArtifactBuilder:
    """It starts from the schedules that earlier searches on this kind of processor found."""
    options = request.options
    levels = _targets(request, _dot_products(graph, options))
    target = max(levels, key=lambda level: (can_run(level), levels.index(level)))
    others, threads = tuple(level for level in levels if level != target), options.threads or core_count()
    (own := scratch / options.precision).mkdir()
    builder = ArtifactBuilder(graph, options, target, threads, own, stopwatch, other_levels=others)
    return replace(builder, variants=autotuning.variants_of(autotuning.recall(builder)))


def _checker(builder: ArtifactBuilder, model: Path, samples: Sequence[Sample], folder: Path) -> Checker:
    graph, options = builder.graph, builder.options
    reference = check.run_reference(graph, model, folder, options, samples, builder.threads)
    if options.low_precision_io:
        precision.require_float16_outputs(reference)
    reference = check.measure_sizes(graph, reference)
    graph = check.with_measured_sizes(graph, reference)
    tolerance = Tolerance(options.rtol, options.atol)
    return Checker(
        graph, reference, tolerance, device=builder.target.device, levels=_levels_to_check(builder)
    )


def _levels_to_check(builder: ArtifactBuilder) -> tuple[str, ...]:
    runnable = (*reversed(levels_here(builder.target)), *filter(can_run, builder.other_levels))
    return tuple(level.name for level in runnable)


def _write(result: Result, directory: Path) -> Result:
    """Everything but the report and the manifest. The result's findings then name their reproducers."""
    builder, checker = result.builder, result.checker
    gather(result.built, directory, builder.options.name)
    write_vectors(checker, result.whole, directory)
    if WINDOWS in builder.options.os:
        builder.add_library(result.plan, result.built, WINDOWS, directory)
    if builder.options.format == "tvm":
        add_tvm_module(builder, checker if result.whole else None, result.plan, directory)
    if builder.target.device != CPU:
        add_portable_check(directory)
    if builder.options.debug:
        findings = tuple(with_reproducers(checker, result.state.findings, directory))
        return replace(result, state=replace(result.state, findings=findings))
    return result


def _dot_products(graph: Graph, options: Options) -> str | None:
    """The type that the artifact would use a processor's dot products for."""
    if options.precision in ("bf16", "int8"):
        return options.precision
    return "int8" if options.precision == "int4" or has_byte_products(graph) else None


def _targets(request: CompileRequest, needs: str | None) -> list[Target]:
    if request.options.format == "tvm" and not request.device.runs_tvm_modules:
        raise InvalidTargetError(
            'format "tvm" is for CPU targets. Choose one, or leave the format at "onnx".'
        )
    targets = [resolve_target(target, needs) for target in request.targets]
    toolkit = nvcc.toolkit() if request.options.verify and request.device.needs_nvcc else None
    require_precision(targets, request.options.precision)
    require_systems(targets, request.options.os)
    if problem := outdated_driver(targets[0], toolkit):
        raise InvalidTargetError(
            f"{problem} Upgrade the driver, install an older nvcc, or set the option verify to false."
        )
    if request.options.verify and not any(map(can_run, targets)):
        raise InvalidTargetError(
            f"This host cannot run {joined_name(targets)}, so it cannot check the artifact. Compile on a "
            "host that can, or set the option verify to false."
        )
    return targets
