"""Assemble the report from the plan and from what checking found."""

from collections.abc import Iterator
from itertools import zip_longest

import numpy as np

from kiln.base.errors import quote
from kiln.base.versions import package_version
from kiln.compiler.check import Outcome, Reference
from kiln.compiler.check.cases.padding import PADDED, REALISTIC_PADDING
from kiln.compiler.frontend.graph.model import Graph, Node, PaddingMask, Value
from kiln.compiler.frontend.ort.sessions import has_provider
from kiln.compiler.frontend.partition import Partitioning
from kiln.compiler.frontend.partition.dataflow import ort_reads, writes
from kiln.compiler.frontend.partition.verdicts import NOT_ENTERED
from kiln.compiler.measure.races import throughput
from kiln.compiler.output.shares import Shares, root_causes
from kiln.compiler.search.building import Built
from kiln.compiler.search.evaluation import Result
from kiln.compiler.search.state import LOST_PASS, Level
from kiln.spec import report
from kiln.spec.report import Report, ReportWarning, StageTime
from kiln.target import CUDA, Target, gpu_for, processor_name

CPU_PROVIDER_ONLY = "cpu_provider_only"
_CLEAR_LOSS = 0.97
_HARD_CASE_SKIPPED = "on these values, rounding or a declared difference decides the outputs"
_REBUILT = {
    Level.MMA_SYNC: ("mma_sync", "with mma.sync in place of Hopper's wgmma, and may be slower"),
    Level.PLAIN: ("plain_schedule", "without tensor cores, and may be slow"),
}


def assemble_report(result: Result, stages: tuple[StageTime, ...]) -> Report:
    graph, plan, built, reference = result.builder.graph, result.plan, result.built, result.checker.reference
    shares = Shares(graph, reference.sizes, result.node_seconds)
    return Report(
        summary=_summary(result, shares),
        warnings=(*_coverage_warnings(graph, reference, result), *_warnings(reference, result)),
        target=result.builder.target.name,
        levels=tuple(_levels(result)),
        name=result.builder.options.name,
        rtol=result.builder.options.rtol,
        atol=result.builder.options.atol,
        inputs=tuple(map(tensor_record, graph.inputs)),
        outputs=tuple(map(tensor_record, graph.outputs)),
        constants={name: array.tolist() for name, array in graph.constants.items()},
        partitions=tuple(_partitions(result, shares)),
        fallback_nodes=fallback_records(graph, plan, shares),
        repairs=tuple(
            report.Repair(
                nodes=tuple(map(node_record, finding.nodes)),
                code=finding.reason.code,
                reason=finding.reason.message,
                outcome="plain_schedule" if finding.is_rebuilt else "onnxruntime",
                disabled_pass=LOST_PASS.get(finding.level),
                reproducer=finding.reproducer,
            )
            for finding in result.state.findings
        ),
        fusions=tuple(
            report.Fusion(kind=kernel.family, nodes=kernel.nodes, partition=f"partition_{number}")
            for number, kernels in enumerate(built.kernels)
            for kernel in kernels
            if len(kernel.nodes) > 1
        ),
        kernel_counts=_kernel_counts(built),
        checks=tuple(check_records(reference, result.whole)),
        timings=tuple(result.timings),
        throughput=throughput(graph, result.timings),
        environment=environment_record(result.builder.threads, result.builder.target),
        stages=stages,
        padding=_padding(graph.padding) if graph.padding else None,
    )


def _padding(mask: PaddingMask) -> report.Padding:
    gain = 1 / (1 - REALISTIC_PADDING * mask.share_for_padding)
    return report.Padding(
        mask=mask.name,
        value=mask.pad,
        zeroed_outputs=tuple(mask.token_outputs) if mask.zeroes_outputs else (),
        gain_if_zeroed=round(gain, 2) if mask.token_outputs and not mask.zeroes_outputs else None,
    )


def _summary(result: Result, shares: Shares) -> report.Summary:
    compared = [result.whole] if result.whole and result.whole.comparable else result.parts
    speedups = [timing.speedup for timing in result.timings]
    if not speedups and result.plan.is_original and result.whole:
        speedups = [1.0]  # It is not raced against itself.
    figures = {
        "verified": result.verified,
        "max_error": max((outcome.max_error or 0.0 for outcome in compared), default=None),
        "speedup": next(iter(speedups), None),
        "speedup_interval": result.timings[0].speedup_interval if result.timings else None,
        "speedup_min": min(speedups, default=None),
        "speedup_padded": next((each.speedup for each in result.timings if each.label == PADDED), None),
        "raced_cpu_only": _raced_cpu_only(result),
    }
    return shares.summary(result.plan).model_copy(update=figures)


def _raced_cpu_only(result: Result) -> bool:
    provider = result.builder.target.device.provider
    return bool(result.plan.groups) and any(timing.provider != provider for timing in result.timings)


def _cpu_race_warning() -> ReportWarning:
    if has_provider(CUDA):
        cause = "Its CUDA provider did not load, or failed on this model; the log says how."
        remedy = "If it lacks NVIDIA's libraries, run `pip install 'onnxruntime-gpu[cuda,cudnn]'`"
    else:
        cause = "The installed build has no CUDA provider."
        remedy = (
            "To race it on the GPU, run `pip uninstall -y onnxruntime onnxruntime-gpu` and then "
            "`pip install 'onnxruntime-gpu[cuda,cudnn]'`"
        )
    message = f"The speed-up is over ONNX Runtime on the CPU. {cause} {remedy} where Kiln compiles."
    return ReportWarning(code="raced_cpu_only", message=message)


def _levels(result: Result) -> Iterator[report.Level]:
    for level in result.builder.targets:
        yield report.Level(
            target=level.name,
            verified=result.verified != "no" and level.name in result.checker.levels,
        )


def _kernel_counts(built: Built) -> report.KernelCounts:
    distinct = {kernel.name: kernel for kernels in built.kernels for kernel in kernels}.values()
    reused = sum(kernel.reused for kernel in distinct)
    tuned = sum(kernel.tuned for kernel in distinct)
    return report.KernelCounts(built=len(distinct) - reused, reused=reused, tuned=tuned)


def _partitions(result: Result, shares: Shares) -> Iterator[report.Partition]:
    graph, built = result.builder.graph, result.built
    values = {value.name: value for node in graph.nodes for value in writes(node)}
    values |= {value.name: value for value in graph.inputs}
    values |= {value.name: value for body in graph.bodies for value in body.inputs}
    measurements = zip_longest(result.plan.groups, result.parts, result.partition_timings)
    for number, (group, outcome, timing) in enumerate(measurements):
        if group is None:
            continue
        seconds = result.kernel_seconds.get(number, ())
        yield report.Partition(
            name=f"partition_{number}",
            nodes=tuple(map(node_record, group.all_nodes)),
            kernels=tuple(kernel.name for kernel in built.kernels[number]),
            calls=tuple(
                report.KernelCall(
                    kernel=kernel.name,
                    family=kernel.family,
                    nodes=kernel.nodes,
                    flops=kernel.flops,
                    bytes=0 if kernel.is_idle else kernel.traffic,
                    milliseconds=1e3 * seconds[nth] if seconds and not kernel.is_idle else None,
                    idle=kernel.is_idle,
                )
                for nth, kernel in enumerate(built.kernels[number])
            ),
            inputs=tuple(
                tensor_record(values.get(name) or Value(name)) for name in built.edges[number].inputs
            ),
            outputs=tuple(map(tensor_record, group.outputs)),
            compiled_share=shares.of(group.all_nodes),
            max_error=outcome.max_error if outcome else None,
            timing=timing,
        )


def check_records(reference: Reference, outcome: Outcome | None) -> Iterator[report.Check]:
    for answer, errors in zip(reference.answers, outcome.errors if outcome else (), strict=False):
        feeds = answer.case.feeds
        yield report.Check(
            label=answer.case.label,
            bodies=tuple(answer.entries),
            dimensions=answer.case.dimensions,
            input_shapes={name: feed.shape for name, feed in feeds.items() if isinstance(feed, np.ndarray)},
            max_error=max(errors.values(), default=None),
            output_errors=dict(errors),
            skipped=_HARD_CASE_SKIPPED if answer.case.is_hard and not errors else None,
        )
    for label, why in reference.skipped.items():
        yield report.Check(label=label, skipped=why)


def _coverage_warnings(graph: Graph, reference: Reference, result: Result) -> Iterator[ReportWarning]:
    """The graph's own warnings say what would be checked. These follow what was."""
    cases = [answer.case for answer in reference.answers if not answer.case.is_hard]
    skipped = [label for label in reference.skipped if label != "empty"]  # Few models take an empty input.
    for warning in graph.warnings:
        if warning.code == "free_dimension" and cases and "usual" in skipped and not cases[0].is_sample:
            message = (
                "Dimensions without a hint stay free. The original rejects the sizes that Kiln guessed, "
                f"so the usual sizes for timing are {quote(cases[0].dimensions, 400)}. Hint the real ones."
            )
            yield ReportWarning(code=warning.code, message=message)
        else:
            yield warning
    if cases and skipped:
        ran = "; ".join(f"{case.label} {quote(case.dimensions, 200)}" for case in cases)
        message = (
            f"Skipped checks: {', '.join(skipped)}. In the first, {reference.skipped[skipped[0]]}. "
            f"Only these ran: {ran}. Hint the sizes that the model takes, or send samples."
        )
        yield ReportWarning(code="checks_skipped", message=message)
    if cases and (empty := [n.name for n, why in result.plan.reasons.items() if why.code == "needs_samples"]):
        message = (
            f"{quote(empty, 300)} met only empty tensors in the checks, so they stay on ONNX Runtime. "
            "Send samples on which those are not empty."
        )
        yield ReportWarning(code="needs_samples", message=message)


def _warnings(reference: Reference, result: Result) -> Iterator[ReportWarning]:
    plan = result.plan
    if not reference.answers:
        why = next(iter(reference.skipped.values()))
        message = f"No generated input could be used for checking: {why}. Send samples of real inputs."
        yield ReportWarning(code="needs_samples", message=message)
    elif result.verified == "no":
        message = (
            "The artifact was not compared with the original. Check it on the target before relying on it."
        )
        yield ReportWarning(code="not_verified", message=message)
    elif unrun := [level.target for level in _levels(result) if not level.verified]:
        message = (
            f"This host cannot run {', '.join(unrun)}. Run `kiln verify` on one that can before relying "
            "on it."
        )
        yield ReportWarning(code="level_not_verified", message=message)
    if _raced_cpu_only(result):
        yield _cpu_race_warning()
    if result.provider_fault:
        message = (
            f"With the nodes left to ONNX Runtime on its CUDA provider, {result.provider_fault}. "
            "Run the artifact under the CPU provider, as `kiln.load` does; its partitions still use the GPU."
        )
        yield ReportWarning(code=CPU_PROVIDER_ONLY, message=message)
    limit = result.builder.options.run_timeout_ms
    if limit and plan.groups and (late := next((t for t in result.timings if t.compiled_ms > limit), None)):
        message = (
            f"At the {late.label} shape a run takes {late.compiled_ms:.0f} ms here, so run_timeout_ms "
            "would stop it."
        )
        yield ReportWarning(code="over_run_timeout", message=message)
    for level, (code, how) in _REBUILT.items():
        if rebuilt := next((finding for finding in result.state.findings if finding.level is level), None):
            yield ReportWarning(
                code=code, message=f"Some kernels were rebuilt {how}. {rebuilt.reason.message}"
            )
    if repaired := [
        node.name for each in result.state.findings if not each.is_rebuilt for node in each.nodes
    ]:
        message = (
            f"Compiling {quote(repaired, 300)} failed, so they stay on ONNX Runtime. The report says how."
        )
        yield ReportWarning(code="repaired", message=message)
    if missed := [n.scope.name for n, why in plan.reasons.items() if n.scope and why == NOT_ENTERED]:
        names = quote(list(dict.fromkeys(missed)), 300)
        message = f"No check entered {names}, so those stay on ONNX Runtime. {NOT_ENTERED.remedy}"
        yield ReportWarning(code=NOT_ENTERED.code, message=message)
    if slow := next((why for why in plan.reasons.values() if why.code == "not_faster"), None):
        yield ReportWarning(code="not_faster", message=f"{slow.message} {slow.remedy}")
    elif plan.is_original and reference.answers:
        message = (
            "Nothing was compiled, so the artifact is the original. The report gives each node's reason."
        )
        yield ReportWarning(code="nothing_compiled", message=message)
    if result.verified == "partitions" or (result.whole and result.whole.amplifies):
        outcome = "only its partitions were" if result.verified == "partitions" else "it was"
        message = (
            "The model amplifies rounding: ONNX Runtime differs from itself by more than the tolerance when "
            f"last bits change. So {outcome} compared, with an allowance of that size."
        )
        yield ReportWarning(code="amplifies_rounding", message=message)
    for timing in result.timings:
        if plan.groups and timing.speedup < _CLEAR_LOSS:
            message = (
                f"At the {timing.label} shape the artifact has {timing.speedup:.2f}x the original's speed."
            )
            yield ReportWarning(code="slower", message=message)


def fallback_records(graph: Graph, plan: Partitioning, shares: Shares) -> tuple[report.FallbackNode, ...]:
    causes = root_causes(graph, plan)
    return tuple(
        report.FallbackNode(
            **dict(node_record(node)),
            code=why.code,
            reason=why.message,
            remedy=why.remedy,
            inputs=tuple(dict.fromkeys(value.name for value in ort_reads(node) if value.constant is None)),
            outputs=tuple(value.name for value in writes(node)),
            cause=causes[node].name if node in causes else None,
            share=shares.of([node]),
            milliseconds=shares.milliseconds(node),
        )
        for node in graph.nodes
        if (why := plan.reasons.get(node))
    )


def environment_record(threads: int, target: Target) -> report.Environment:
    gpu = gpu_for(target)
    return report.Environment(
        processor=processor_name(),
        threads=threads,
        onnxruntime_version=package_version("onnxruntime"),
        gpu=gpu.name if gpu else None,
    )


def node_record(node: Node) -> report.Node:
    return report.Node(
        name=node.name,
        op_type=node.op_type,
        position=node.origin,
        body=node.scope.name if node.scope else None,
    )


def tensor_record(value: Value) -> report.Tensor:
    shape = None if value.shape is None else tuple(d if isinstance(d, int) else str(d) for d in value.shape)
    return report.Tensor(name=value.name, dtype=value.dtype or "unknown", shape=shape)
