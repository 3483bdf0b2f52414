"""Compile one model: load it, then partition, build, check and time until an artifact passes."""

import logging
import shutil
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from kiln.compiler import check, partition, precision, tuning
from kiln.compiler.building import Builder, Built
from kiln.compiler.check import Case, Checker, Outcome, Stopwatch, Tolerance
from kiln.compiler.check.timing import HOST_STOPWATCH
from kiln.compiler.disposable import Failure
from kiln.compiler.faults import Checked, after_fault, check_build, has_fault
from kiln.compiler.graph import load_graph
from kiln.compiler.graph.model import Graph, Node
from kiln.compiler.keeping import quantised_too_slow, too_slow
from kiln.compiler.partition import Plan, Reason
from kiln.compiler.partition.arithmetic import has_byte_products
from kiln.compiler.precision import Selection
from kiln.compiler.repair import Finding, Repair, with_reproducers
from kiln.compiler.reporting import Evidence, assemble_report
from kiln.compiler.sealing import add_portable_check, gather, seal
from kiln.compiler.stages import Progress, Stages
from kiln.compiler.tvm_format import add_tvm_module
from kiln.errors import InvalidTargetError, NotFullyCompiledError, quote
from kiln.report import Report, Timing
from kiln.request import CompileRequest, Options, require_precision
from kiln.targets import can_run, core_count, is_gpu, resolve_target

log = logging.getLogger("kiln")


_NEEDS_SAMPLES = Reason(
    "needs_samples", "There are no inputs to check it on.", "Send samples of real inputs."
)


@dataclass(frozen=True)
class Result:
    """A build that has passed, with what made and checked it."""

    builder: Builder
    checker: Checker
    built: Built
    evidence: Evidence
    against_fp32: Outcome | None = None  # for a model that Kiln quantised


def compile_model(
    model: Path,
    request: CompileRequest,
    out_dir: Path,
    *,
    samples: Sequence[Path] = (),
    progress: Progress = lambda stage, fraction: None,
    stopwatch: Stopwatch = HOST_STOPWATCH,
) -> Report:
    """Write the unpacked artifact into `out_dir`. This forks, so call it from a process without threads."""
    options, stage = request.options, Stages(progress)
    _target(request, needs=None)  # Refuse what can be refused without loading.
    threads = options.threads or core_count()
    out_dir.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=out_dir.absolute(), prefix=".kiln-") as folder:
        scratch = Path(folder)
        with stage("load"):
            graph = load_graph(model, request.shape_hints, options)
            blocked = partition.blocklisted(graph, options)
            given = check.read_samples(graph, samples)
            graph = check.with_usual_sizes(graph, options, given)
            selection = precision.choose(graph, options, blocked, has_samples=bool(given))
            target = _target(request, _dot_products(graph, options))
            builder = Builder(graph, options, target, threads, scratch, stopwatch)
            builder = replace(builder, variants=tuning.variants_of(tuning.recall(builder)))
        with stage("reference"), stopwatch.sharing():
            reference = check.run_reference(graph, model, scratch / "original", options, given, threads)
            if options.low_precision_io:
                precision.require_float16_outputs(reference)
        checker = Checker(graph, reference, Tolerance(options.rtol, options.atol))
        result = None
        if options.precision == "int8":
            result = _search_quantised(builder, checker, blocked, selection, request, given, stage)
        result = result or _search(builder, checker, blocked, selection, stage)
        with stage("write"):
            evidence = _write(result, scratch / "artifact")
        graph, reference = result.builder.graph, result.checker.reference
        report = assemble_report(graph, target, reference, result.built, evidence, stage.durations())
        report = precision.with_precision(report, selection, result.against_fp32)
        seal(graph, report, scratch / "artifact", out_dir)
    return report


def _write(result: Result, directory: Path) -> Evidence:
    builder, checker, evidence = result.builder, result.checker, result.evidence
    gather(result.built, checker.reference, directory)
    if builder.options.format == "tvm":
        add_tvm_module(builder, checker if evidence.model else None, evidence.plan, directory)
    if is_gpu(builder.target):
        add_portable_check(checker.reference, directory)
    if builder.options.debug:
        return replace(evidence, findings=with_reproducers(checker, evidence.findings, directory))
    return evidence


def _search_quantised(
    builder: Builder,
    original: Checker,
    blocked: Mapping[Node, Reason],
    selection: Selection,
    request: CompileRequest,
    samples: Sequence[Case],
    stage: Stages,
) -> Result | None:
    """Compile a quantised model as any other, and hold the artifact to the original. None if none will do."""
    options, stopwatch = builder.options, builder.stopwatch
    quantiser = precision.Quantiser(selection, original, builder.target, builder.scratch)
    while True:
        with stage("quantize"), stopwatch.sharing():
            if (quantised := quantiser.model()) is None:
                return None
            model, lineage = quantised
            graph = load_graph(model, request.shape_hints, options, lineage)
            graph = check.with_usual_sizes(graph, options, samples)
        with stage("reference"), stopwatch.sharing():
            folder = model.parent / "reference"
            reference = check.run_reference(graph, model, folder, options, samples, builder.threads)
        checker = Checker(graph, replace(reference, rival=original.reference.rival), Tolerance())
        by_name = {node.name: why for node, why in blocked.items()}
        still_blocked = {node: by_name[node.name] for node in graph.nodes if node.name in by_name}
        unchanged = replace(selection, graph=graph, nodes=[], returned={})
        result = _search(replace(builder, graph=graph), checker, still_blocked, unchanged, stage)
        if options.keep == "faster" and (slow := quantised_too_slow(result.evidence.timings)):
            selection.give_back(selection.nodes, slow)
        elif result.evidence.model is None:
            return result
        else:
            with stage("check"), stopwatch.sharing():
                if quantiser.accepts(outcome := quantiser.compare(result.built.directory)):
                    return replace(result, against_fp32=outcome)
        shutil.rmtree(result.built.directory)
        shutil.rmtree(model.parent)


def _search(
    builder: Builder, strict: Checker, blocked: Mapping[Node, Reason], selection: Selection, stage: Stages
) -> Result:
    """Every round that does not return excludes or widens more nodes, and with all excluded none can fail."""
    graph, options, stopwatch = builder.graph, builder.options, builder.stopwatch
    with stage("partition"):
        excluded = partition.judge(graph, blocked)
        if options.verify and not strict.reference.answers:
            excluded = dict.fromkeys(graph.nodes, _NEEDS_SAMPLES) | excluded
    runs = can_run(builder.target) and bool(strict.reference.answers)
    verifies = options.verify and runs
    must_tune = runs and not is_gpu(builder.target) and options.tune_seconds > 0
    repair = Repair(builder, strict if verifies else None)  # in fp32
    findings = [
        Finding((node,), why, (node,)) for node, why in excluded.items() if why.code == "build_failed"
    ]
    while True:
        excluded |= {node: finding.reason for finding in findings for node in finding.nodes}
        with stage("partition"):
            plan = partition.plan_partitions(graph, options, excluded)
            _require_full(plan, options)
        log.info("%d partitions; %d nodes stay on ONNX Runtime", len(plan.groups), len(plan.reasons))
        narrow = selection.compiled_in(plan)
        builder, checker = (
            replace(builder, narrow=selection.dtypes(narrow)),
            selection.loosened(strict, narrow),
        )

        with stage("build"):
            built = builder.artifact(plan)
        result: Checked | Failure = built if isinstance(built, Failure) else ((), None)
        if verifies and isinstance(built, Built):
            with stage("check"), stopwatch.sharing():
                result = check_build(checker, plan, built)
        if isinstance(built, Failure) or isinstance(result, Failure) or has_fault(*result):
            with stage("repair"):
                if isinstance(built, Built):
                    shutil.rmtree(built.directory)
                findings += after_fault(repair, selection, plan, result)
            continue
        parts, whole = result

        if must_tune and plan.groups:
            must_tune = False
            with stage("tune"):
                builder, built, (parts, whole) = _tune(builder, checker, plan, built, (parts, whole))

        with stage("time"):
            timings, part_timings = _time(checker, plan, built, stopwatch) if runs else ((), ())
            again = partial(_time_partitions_again, checker, built, stopwatch)
            slow = too_slow(graph, plan, timings, part_timings, again) if options.keep == "faster" else {}
        if slow:
            shutil.rmtree(built.directory)
            excluded = slow | excluded
            continue
        selection.leave_to_onnxruntime(plan)
        evidence = Evidence(plan, parts, whole, timings, part_timings, findings)
        if timings and plan.groups and not is_gpu(builder.target):
            with stage("time"):
                evidence = replace(evidence, kernel_seconds=checker.time_kernels(built.directory, stopwatch))
        return Result(builder, checker, built, evidence)


def _dot_products(graph: Graph, options: Options) -> str | None:
    """The type that the artifact would use a processor's dot products for."""
    if options.precision in ("bf16", "int8"):
        return options.precision
    return "int8" if has_byte_products(graph) else None


def _target(request: CompileRequest, needs: str | None) -> str:
    if request.options.format == "tvm" and is_gpu(request.target):
        raise InvalidTargetError(
            'format "tvm" is for CPU targets. Choose one, or leave the format at "onnx".'
        )
    target = resolve_target(request.target, needs)
    require_precision(target, request.options.precision)
    if request.options.verify and not can_run(target):
        raise InvalidTargetError(
            f"This host cannot run {target}, so it cannot check the artifact. Compile on a host that can, "
            "or set the option verify to false."
        )
    return target


def _require_full(plan: Plan, options: Options) -> None:
    if not options.require_full or not plan.reasons:
        return
    consequences = ("nothing_compiled", "size_arithmetic")
    causes = [(node, why) for node, why in plan.reasons.items() if why.code not in consequences]
    causes = causes or list(plan.reasons.items())
    lines = [
        f"{quote(node.name)} ({quote(node.op_type)}): {why.message} {why.remedy or ''}".strip()
        for node, why in causes[:10]
    ]
    more = [f"and {len(causes) - 10} more."] if len(causes) > 10 else []
    raise NotFullyCompiledError(
        "\n".join(["require_full is set, but these nodes are in the way:", *lines, *more])
    )


def _tune(
    builder: Builder, checker: Checker, plan: Plan, built: Built, checked: Checked
) -> tuple[Builder, Built, Checked]:
    """A faster build that passes the same checks, or else the one that was given."""
    deadline = time.monotonic() + builder.options.tune_seconds
    search = tuning.Search(builder, plan, built, checker.reference.answers[0].case.feeds, deadline)
    tuned, results = search.run(tuning.recall(builder))
    if tuned is not built and builder.options.verify:
        with builder.stopwatch.sharing():
            parts, whole = check_build(checker, plan, tuned)
        if has_fault(parts, whole):
            log.warning("The tuned kernels failed their check, so the untuned ones stay")
            return builder, built, checked
        checked = parts, whole
    if results:
        tuning.remember(builder, results)
    return replace(builder, variants={**builder.variants, **tuning.variants_of(results)}), tuned, checked


def _time_partitions_again(
    checker: Checker, built: Built, stopwatch: Stopwatch, numbers: Sequence[int]
) -> Sequence[Timing | None]:
    return checker.time_partitions(built.directory, [built.edges[number] for number in numbers], stopwatch)


def _time(
    checker: Checker, plan: Plan, built: Built, stopwatch: Stopwatch
) -> tuple[Sequence[Timing], Sequence[Timing | None]]:
    timings = checker.time_model(built.directory, stopwatch)
    if isinstance(timings, Failure):
        log.warning("The artifact could not be timed: %s", timings.message)
        return (), ()
    if not plan.reasons:
        return timings, timings[:1]
    return timings, checker.time_partitions(built.directory, built.edges, stopwatch)
