"""Assemble the report from the plan and from what checking found."""

from collections.abc import Iterator
from itertools import zip_longest

from kiln.base.versions import package_version
from kiln.compiler.check import Outcome, Reference
from kiln.compiler.check.cases.padding import PADDED, REALISTIC_PADDING
from kiln.compiler.check.comparison import worst_first
from kiln.compiler.frontend.graph.model import Graph, Node, PaddingMask, Value
from kiln.compiler.frontend.partition import Partitioning
from kiln.compiler.frontend.partition.dataflow import ort_reads, writes
from kiln.compiler.measure.races import throughput
from kiln.compiler.output.report_warnings import warnings_of
from kiln.compiler.output.shares import Shares, root_causes
from kiln.compiler.search.building import Built
from kiln.compiler.search.evaluation import Result
from kiln.compiler.search.state import LOST_PASS
from kiln.spec import report
from kiln.spec.report import Report, StageTime
from kiln.target import Target, gpu_for, processor_name


def assemble_report(result: Result, stages: tuple[StageTime, ...]) -> Report:
    graph, plan, built, reference = result.builder.graph, result.plan, result.built, result.checker.reference
    scopes = {number: group.nodes[0].scope for number, group in enumerate(plan.groups)}
    body_runs = {body: times.runs for n, times in result.kernel_seconds.items() if (body := scopes[n])}
    shares = Shares(graph, reference.sizes, result.node_seconds, body_runs)
    facts = Report(
        summary=_summary(result, shares),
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
        checks=tuple(_checks(result)),
        timings=tuple(result.timings),
        throughput=throughput(graph, result.timings),
        environment=environment_record(result.builder.threads, result.builder.target),
        stages=stages,
        padding=_padding(graph.padding) if graph.padding else None,
    )
    return facts.model_copy(update={"warnings": warnings_of(result, facts)})


def _padding(mask: PaddingMask) -> report.Padding:
    gain = 1 / (1 - REALISTIC_PADDING * mask.share_for_padding)
    return report.Padding(
        mask=mask.name,
        value=mask.pad,
        zeroed_outputs=tuple(mask.token_outputs) if mask.zeroes_outputs else (),
        gain_if_zeroed=round(gain, 2) if mask.token_outputs and not mask.zeroes_outputs else None,
    )


def _summary(result: Result, shares: Shares) -> report.Summary:
    whole, usual = result.against_fp32 or result.whole, next(iter(result.timings), None)
    speedups = [timing.speedup for timing in result.timings]
    if not speedups and result.plan.is_original and result.whole:
        speedups = [1.0]  # It is not raced against itself.
    figures = {
        "verified": result.verified,
        "max_error": (whole.max_error or 0.0) if whole else None,
        "margin": _worst_margin(whole),
        "partitions_margin": _worst_margin(*result.parts) if result.verified == "partitions" else None,
        "speedup": next(iter(speedups), None),
        "speedup_interval": usual.speedup_interval if usual else None,
        "speedup_verdict": usual.verdict if usual else None,
        "speedup_min": min(speedups, default=None),
        "speedup_padded": next((each.speedup for each in result.timings if each.label == PADDED), None),
        "raced_cpu_only": _raced_cpu_only(result),
    }
    return shares.summary(result.plan).model_copy(update=figures)


def _raced_cpu_only(result: Result) -> bool:
    provider = result.builder.target.device.provider
    return bool(result.plan.groups) and any(timing.provider != provider for timing in result.timings)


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
        times = result.kernel_seconds.get(number)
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
                    count=times.calls[nth] if times else None,
                    milliseconds=1e3 * times.seconds[nth] if times and not kernel.is_idle else None,
                    idle=kernel.is_idle,
                )
                for nth, kernel in enumerate(built.kernels[number])
            ),
            inputs=tuple(
                tensor_record(values.get(name) or Value(name)) for name in built.edges[number].inputs
            ),
            outputs=tuple(map(tensor_record, group.outputs)),
            compiled_share=shares.of(group.all_nodes),
            runs=times.runs if times else 0 if group.body and result.timings else None,
            max_error=outcome.max_error if outcome else None,
            margin=_worst_margin(outcome),
            timing=timing,
        )


def _checks(result: Result) -> Iterator[report.Check]:
    """A quantised artifact is held to the original, and more tightly to the quantised model."""
    own = check_records(result.checker.reference, result.whole)
    if result.against_fp32 is None:
        yield from own
        return
    yield from (check for check in result.against_fp32.checks if not check.skipped)
    yield from (check.model_copy(update={"against": "quantised"}) for check in own)


def check_records(reference: Reference, outcome: Outcome | None) -> Iterator[report.Check]:
    yield from outcome.checks if outcome else ()
    for label, why in reference.skipped.items():
        yield report.Check(label=label, against="original", skipped=why)


def _worst_margin(*outcomes: Outcome | None) -> report.Margin | None:
    return next(iter(worst_first(margin for each in outcomes if each for margin in each.margins)), None)


def fallback_records(graph: Graph, plan: Partitioning, shares: Shares) -> tuple[report.FallbackNode, ...]:
    causes = root_causes(graph, plan)
    return tuple(
        report.FallbackNode(
            **dict(node_record(node)),
            code=why.code,
            reason=why.message,
            remedy=why.remedy,
            inputs=_input_names(node),
            outputs=tuple(value.name for value in writes(node)),
            cause=causes[node].name if node in causes else None,
            share=shares.of([node]),
            milliseconds=shares.milliseconds(node),
        )
        for node in graph.nodes
        if (why := plan.reasons.get(node))
    )


def _input_names(node: Node) -> tuple[str, ...]:
    read = (*ort_reads(node), *(value for body in node.bodies for value in body.outputs))
    return tuple(dict.fromkeys(value.name for value in read if value.constant is None))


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
        position=node.position,
        body=node.scope.name if node.scope else None,
    )


def tensor_record(value: Value) -> report.Tensor:
    shape = None if value.shape is None else tuple(d if isinstance(d, int) else str(d) for d in value.shape)
    return report.Tensor(name=value.name, dtype=value.dtype or "unknown", shape=shape)
