"""Compile one model: load it, then partition, build, check and time until an artifact passes."""

import logging
import shutil
import tempfile
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TypeAlias

from kiln.compiler import check, partition, tuning
from kiln.compiler.building import Builder, Built
from kiln.compiler.check import Checker, Outcome, Stopwatch, Tolerance
from kiln.compiler.check.timing import HOST_STOPWATCH
from kiln.compiler.disposable import Failure
from kiln.compiler.graph import load_graph
from kiln.compiler.graph.model import Node
from kiln.compiler.keeping import too_slow
from kiln.compiler.partition import Plan, Reason
from kiln.compiler.repair import Fault, Finding, Repair, with_reproducers
from kiln.compiler.reporting import Evidence, assemble_report
from kiln.compiler.sealing import add_portable_check, gather, seal
from kiln.compiler.stages import Progress, Stages
from kiln.compiler.tvm_format import add_tvm_module
from kiln.errors import CompileError, InvalidTargetError, NotFullyCompiledError, VerificationError, quote
from kiln.report import Report, Timing
from kiln.request import CompileRequest, Options
from kiln.targets import can_run, core_count, is_gpu, resolve_target

log = logging.getLogger("kiln")

Checked: TypeAlias = tuple[Sequence[Outcome], Outcome | None]  # each partition, and the whole model

_NEEDS_SAMPLES = Reason(
    "needs_samples", "There are no inputs to check it on.", "Send samples of real inputs."
)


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
    target, threads = _target(request), options.threads or core_count()
    out_dir.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=out_dir.absolute(), prefix=".kiln-") as folder:
        scratch = Path(folder)
        with stage("load"):
            graph = load_graph(model, request.shape_hints, options)
            blocked = partition.blocklisted(graph, options)
            given = check.read_samples(graph, samples)
            graph = check.with_usual_sizes(graph, options, given)
            builder = Builder(graph, options, target, threads, scratch, stopwatch)
            builder = replace(builder, variants=tuning.variants_of(tuning.recall(builder)))
        with stage("reference"), stopwatch.sharing():
            reference = check.run_reference(graph, model, scratch / "original", options, given, threads)
        with stage("partition"):
            excluded = partition.judge(graph, blocked)
            if options.verify and not reference.answers:
                excluded = dict.fromkeys(graph.nodes, _NEEDS_SAMPLES) | excluded
        checker = Checker(graph, reference, Tolerance(options.rtol, options.atol))
        builder, built, evidence = _search(builder, checker, excluded, stage)
        with stage("write"):
            directory = gather(built, reference, scratch / "artifact")
            if options.format == "tvm":
                add_tvm_module(builder, checker if evidence.model else None, evidence.plan, directory)
            if is_gpu(target):
                add_portable_check(reference, directory)
            if options.debug:
                evidence = replace(evidence, findings=with_reproducers(checker, evidence.findings, directory))
        report = assemble_report(graph, target, reference, built, evidence, stage.durations())
        seal(graph, report, directory, out_dir)
    return report


def _search(
    builder: Builder, checker: Checker, excluded: dict[Node, Reason], stage: Stages
) -> tuple[Builder, Built, Evidence]:
    """Every round that does not return excludes more nodes, and with all of them excluded none can fail."""
    graph, options, stopwatch = builder.graph, builder.options, builder.stopwatch
    runs = can_run(builder.target) and bool(checker.reference.answers)
    verifies = options.verify and runs
    must_tune = runs and not is_gpu(builder.target) and options.tune_seconds > 0
    repair = Repair(builder, checker if verifies else None)
    findings = [
        Finding((node,), why, (node,)) for node, why in excluded.items() if why.code == "build_failed"
    ]
    while True:
        excluded |= {node: finding.reason for finding in findings for node in finding.nodes}
        with stage("partition"):
            plan = partition.plan_partitions(graph, options, excluded)
            _require_full(plan, options)
        log.info("%d partitions; %d nodes stay on ONNX Runtime", len(plan.groups), len(plan.reasons))

        with stage("build"):
            built = builder.artifact(plan)
        if isinstance(built, Failure):
            with stage("repair"):
                findings += _after_failed_build(repair, plan, built)
            continue

        with stage("check"), stopwatch.sharing():
            parts, whole = _check(checker, plan, built) if verifies else ((), None)
        if _has_fault(parts, whole):
            with stage("repair"):
                shutil.rmtree(built.directory)
                findings += _after_failed_check(repair, plan, parts, whole)
            continue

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
        return builder, built, Evidence(plan, parts, whole, timings, part_timings, findings)


def _target(request: CompileRequest) -> str:
    if request.options.format == "tvm" and is_gpu(request.target):
        raise InvalidTargetError(
            'format "tvm" is for CPU targets. Choose one, or leave the format at "onnx".'
        )
    target = resolve_target(request.target)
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


def _check(checker: Checker, plan: Plan, built: Built) -> Checked:
    """The outcome for each partition, and for the whole model unless a partition has failed."""
    if plan.groups and not plan.reasons:  # One partition is the whole model, so one check serves for both.
        whole = checker.model(built.directory)
        if not whole.fault:
            return [whole], whole
    parts = checker.partitions(built.directory, built.edges)
    return parts, None if any(part.fault for part in parts) else checker.model(built.directory)


def _tune(
    builder: Builder, checker: Checker, plan: Plan, built: Built, checked: Checked
) -> tuple[Builder, Built, Checked]:
    """A faster build that passes the same checks, or else the one that was given."""
    deadline = time.monotonic() + builder.options.tune_seconds
    search = tuning.Search(builder, plan, built, checker.reference.answers[0].case.feeds, deadline)
    tuned, results = search.run(tuning.recall(builder))
    if tuned is not built and builder.options.verify:
        with builder.stopwatch.sharing():
            parts, whole = _check(checker, plan, tuned)
        if _has_fault(parts, whole):
            log.warning("The tuned kernels failed their check, so the untuned ones stay")
            return builder, built, checked
        checked = parts, whole
    if results:
        tuning.remember(builder, results)
    return replace(builder, variants={**builder.variants, **tuning.variants_of(results)}), tuned, checked


def _has_fault(parts: Sequence[Outcome], whole: Outcome | None) -> bool:
    return any(part.fault for part in parts) or bool(whole and whole.fault and whole.comparable)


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


def _after_failed_build(repair: Repair, plan: Plan, failure: Failure) -> list[Finding]:
    if plan.groups:
        return repair.after_failed_build(plan.groups, failure)
    repair.builder.require_toolchain()
    raise CompileError(f"The artifact cannot be written: {failure.message}.")


def _after_failed_check(
    repair: Repair, plan: Plan, parts: Sequence[Outcome], whole: Outcome | None
) -> list[Finding]:
    blamed: list[Finding] = []
    for group, part in zip(plan.groups, parts, strict=True):
        if fault := Fault.of(part):
            blamed += repair.nodes_at_fault(group, fault)
    if whole is None or (fault := Fault.of(whole)) is None:
        return blamed
    if plan.groups:
        errors = {group: part.max_error or 0.0 for group, part in zip(plan.groups, parts, strict=True)}
        return repair.give_back_half(sorted(errors, key=errors.__getitem__, reverse=True), fault)
    raise VerificationError(f"Even with nothing compiled, {fault.message}.")
