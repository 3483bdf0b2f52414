"""Partition, build, check and time, until a build passes and is worth keeping."""

import logging
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import replace

from kiln.base.errors import NotFullyCompiledError, quote
from kiln.compiler import check
from kiln.compiler.check import Case, Checker, Tolerance
from kiln.compiler.check.coverage import never_entered, never_exercised
from kiln.compiler.frontend import partition
from kiln.compiler.frontend.graph.model import Node
from kiln.compiler.frontend.load import load_graph
from kiln.compiler.frontend.partition import Partitioning, Reason
from kiln.compiler.frontend.partition.verdicts import NOT_ENTERED
from kiln.compiler.measure import races
from kiln.compiler.measure.node_times import time_nodes
from kiln.compiler.search import autotuning, precision
from kiln.compiler.search.building import ArtifactBuilder, Built
from kiln.compiler.search.faults import Checked, after_failed_timing, after_fault, check_build, has_fault
from kiln.compiler.search.head_start import HeadStart
from kiln.compiler.search.keeping import quantised_too_slow, too_slow
from kiln.compiler.search.precision import Selection
from kiln.compiler.search.repair import NOT_COMPARABLE, FaultFinder, Finding
from kiln.compiler.search.result import Result
from kiln.compiler.support.disposable import Failure
from kiln.compiler.support.progress import StageClock
from kiln.spec.hints import ShapeHints
from kiln.spec.options import QUANTISED
from kiln.target import CPU

log = logging.getLogger("kiln")

_MOST_NODES_NAMED = 10
_NEEDS_SAMPLES = Reason(
    "needs_samples", "There are no inputs to check it on.", "Send samples of real inputs."
)
_ONLY_EMPTY = Reason(
    "needs_samples",
    "Its tensors were empty in every check, which proves nothing.",
    "Send samples on which they are not.",
)


def search(
    builder: ArtifactBuilder,
    strict: Checker,
    blocked: Mapping[Node, Reason],
    selection: Selection,
    stage: StageClock,
    head_start: HeadStart | None = None,
) -> Result:
    """Each retry has fewer nodes compiled, narrow or on tensor cores, so the loop ends."""
    graph, options = builder.graph, builder.options
    with stage("partition"):
        excluded = dict(head_start.excluded) if head_start else partition.judge(graph, blocked)
        if options.verify and not strict.reference.answers:
            excluded = dict.fromkeys(graph.nodes, _NEEDS_SAMPLES) | excluded
    if options.verify:
        with stage("reference"), builder.stopwatch.sharing():
            excluded = dict.fromkeys(never_exercised(graph, strict.reference), _ONLY_EMPTY) | excluded
        if strict.reference.answers:
            excluded |= dict.fromkeys(never_entered(graph, strict.reference), NOT_ENTERED) | dict(blocked)
    runs = builder.runs_here and bool(strict.reference.answers)
    must_tune = runs and options.tune_seconds > 0
    repair = FaultFinder(builder, strict if options.verify and runs else None)  # in fp32
    findings = [Finding((n,), why, (n,)) for n, why in excluded.items() if why.code == "build_failed"]
    while True:
        with stage("partition"):
            excluded |= {node: each.reason for each in findings if not each.is_rebuilt for node in each.nodes}
            plan = partition.plan_partitions(graph, options, excluded)
            if options.require_full:
                _require_full(plan)
        log.info("%d partitions; %d nodes stay on ONNX Runtime", len(plan.groups), len(plan.reasons))

        narrow = selection.compiled_in(plan)
        builder = replace(builder, narrow=selection.dtypes(narrow))
        checker = selection.loosened(strict, narrow)
        with stage("build"):
            built = (
                head_start.built if head_start and head_start.excluded == excluded else builder.artifact(plan)
            )
            head_start = None
            # The host can spoil one build, as when a cache is cleaned meanwhile, and no node is to blame.
            if isinstance(built, Failure) and built.kind != "timeout":
                built = builder.artifact(plan)
        result = _checked(plan, builder, checker, built, stage, verifies=repair.checker is not None)
        if not isinstance(result, Result):
            with stage("repair"):
                findings += after_fault(repair, selection, plan, result)
            plain = [node for finding in findings if finding.is_rebuilt for node in finding.nodes]
            builder = builder.without_tensor_cores(plain)
            repair = replace(repair, builder=repair.builder.without_tensor_cores(plain))
            continue

        if must_tune and plan.groups:
            with stage("tune"):
                result = autotuning.tune(result)
            builder, must_tune = result.builder, False

        with stage("time"):
            try:
                result = _timed(result) if runs else result
                if options.keep == "faster" and (slow := too_slow(result)):
                    shutil.rmtree(result.built.directory)
                    excluded = slow | excluded
                    continue
                result = _with_kernel_times(result)
            except races.FailedWhileTimedError as error:
                if plan.groups:
                    shutil.rmtree(result.built.directory)
                    findings += after_failed_timing(result, error)
                    continue
                log.warning("The original could not be timed: %s", error)
        selection.leave_to_onnxruntime(plan)
        return replace(result, findings=[each for each in findings if each.reason.code != NOT_COMPARABLE])


def search_quantised(
    builder: ArtifactBuilder,
    original: Checker,
    blocked: Mapping[Node, Reason],
    selection: Selection,
    hints: ShapeHints,
    samples: Sequence[Case],
    stage: StageClock,
) -> Result | None:
    """Compile a quantised model as any other, and hold the artifact to the original. None if none will do."""
    options, stopwatch = builder.options, builder.stopwatch
    quantiser = precision.Quantiser(selection, original, builder.targets, builder.scratch)
    while True:
        with stage("quantize"), stopwatch.sharing():
            if (quantised := quantiser.model()) is None:
                return None
            model, lineage = quantised
            graph = load_graph(model, hints, options, lineage)
            graph = check.with_usual_sizes(graph, options, samples)
        with stage("reference"), stopwatch.sharing():
            folder = model.parent / "reference"
            reference = check.run_reference(graph, model, folder, options, samples, builder.threads)
            reference = check.measure_sizes(graph, reference)
            graph = check.with_measured_sizes(graph, reference)
        fp32 = original.reference
        reference = replace(reference, rival=fp32.rival, device=fp32.device, levels=fp32.levels)
        checker = Checker(graph, reference, Tolerance())
        by_name = {node.name: why for node, why in blocked.items()}
        still_blocked = {node: by_name[node.name] for node in graph.nodes if node.name in by_name}
        unchanged = replace(selection, graph=graph, nodes=[], returned={})
        result = search(replace(builder, graph=graph), checker, still_blocked, unchanged, stage)
        if options.keep == "faster" and (slow := quantised_too_slow(result)):
            selection.demote(selection.nodes, slow)
        elif result.whole is None:
            return result
        else:
            with stage("check"), stopwatch.sharing():
                if quantiser.accepts(outcome := quantiser.compare(result.built.directory)):
                    return replace(result, against_fp32=outcome)
        shutil.rmtree(result.built.directory)
        shutil.rmtree(model.parent)


def _checked(
    plan: Partitioning,
    builder: ArtifactBuilder,
    checker: Checker,
    built: Built | Failure,
    stage: StageClock,
    *,
    verifies: bool,
) -> Result | Checked | Failure:
    """A build that has passed, or else how it failed."""
    if isinstance(built, Failure):
        return built
    if not verifies:
        return Result(plan, builder, checker, built)
    with stage("check"), builder.stopwatch.sharing():
        parts, whole = check_build(checker, plan, built)
    if has_fault(parts, whole):
        shutil.rmtree(built.directory)
        return parts, whole
    return Result(plan, builder, checker, built, parts, whole)


def _timed(result: Result) -> Result:
    reference, built, stopwatch = result.checker.reference, result.built, result.builder.stopwatch
    if not result.plan.groups and result.builder.options.precision not in QUANTISED:  # It is the original.
        return result
    device = reference.device if result.plan.groups else CPU  # With nothing compiled, it is a CPU model.
    timings = races.time_model(reference, built.directory, stopwatch, baseline_on=device)
    if not result.plan.reasons:  # One partition is the whole model.
        return replace(result, timings=timings, partition_timings=timings[:1])
    by_partition = races.time_partitions(reference, built.directory, built.edges, stopwatch)
    return replace(result, timings=timings, partition_timings=by_partition)


def _with_kernel_times(result: Result) -> Result:
    if not result.timings or not result.plan.groups:
        return result
    seconds = races.time_kernels(result.checker.reference, result.built.directory, result.builder.stopwatch)
    if result.plan.reasons:
        with result.builder.stopwatch.alone():
            result = replace(result, node_seconds=time_nodes(result.builder.graph, result.checker.reference))
    return replace(result, kernel_seconds=seconds)


def _require_full(plan: Partitioning) -> None:
    if not plan.reasons:
        return
    consequences = ("nothing_compiled", "size_arithmetic")
    causes = [(node, why) for node, why in plan.reasons.items() if why.code not in consequences]
    causes = causes or list(plan.reasons.items())
    lines = [
        f"{quote(node.name)} ({quote(node.op_type)}): {why.message} {why.remedy or ''}".strip()
        for node, why in causes[:_MOST_NODES_NAMED]
    ]
    if len(causes) > len(lines):
        lines.append(f"and {len(causes) - len(lines)} more.")
    raise NotFullyCompiledError("\n".join(["require_full is set, but these nodes are in the way:", *lines]))
