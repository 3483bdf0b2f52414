"""Assemble the report from the plan and from what checking found."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from importlib.metadata import version
from itertools import zip_longest
from typing import Literal

import numpy as np

from kiln import report
from kiln.compiler.building import Built
from kiln.compiler.check import Outcome, Reference
from kiln.compiler.graph.model import Graph, Node, Value
from kiln.compiler.partition import Plan, arithmetic
from kiln.compiler.partition.edges import reads, writes
from kiln.compiler.repair import Finding
from kiln.errors import quote
from kiln.report import Report, ReportWarning, Stage, Timing
from kiln.targets import processor_name

_CLEAR_LOSS = 0.97


@dataclass(frozen=True)
class Evidence:
    """The plan that was kept, and its measurements. Those that were not made are empty."""

    plan: Plan
    partitions: Sequence[Outcome]
    model: Outcome | None
    timings: Sequence[Timing]
    partition_timings: Sequence[Timing | None]
    findings: Sequence[Finding]
    kernel_seconds: Mapping[int, Sequence[float]] = field(default_factory=dict)  # by partition

    @property
    def verified(self) -> Literal["model", "partitions", "no"]:
        if self.model is None:
            return "no"
        return "model" if self.model.comparable else "partitions"


def assemble_report(
    graph: Graph,
    target: str,
    reference: Reference,
    built: Built,
    evidence: Evidence,
    stages: tuple[Stage, ...],
) -> Report:
    plan = evidence.plan
    work = {node: arithmetic(node, graph.usual) for node in graph.nodes}
    total = sum(work.values())
    shares = {node: work[node] / total if total else 1 / len(work) for node in work}
    return Report(
        summary=_summary(
            evidence, 0.0 if plan.is_original else 1 - sum(shares[node] for node in plan.reasons)
        ),
        warnings=(*graph.warnings, *_warnings(reference, evidence)),
        target=target,
        inputs=tuple(map(tensor_record, graph.inputs)),
        outputs=tuple(map(tensor_record, graph.outputs)),
        partitions=tuple(_partitions(graph, built, evidence, shares)),
        fallback_nodes=fallback_records(graph, plan),
        repairs=tuple(
            report.Repair(
                nodes=tuple(map(node_record, finding.nodes)),
                code=finding.reason.code,
                reason=finding.reason.message,
                reproducer=finding.reproducer,
            )
            for finding in evidence.findings
        ),
        fusions=tuple(
            report.Fusion(kind=kernel.family, nodes=kernel.nodes, partition=f"partition_{number}")
            for number, kernels in enumerate(built.kernels)
            for kernel in kernels
            if len(kernel.nodes) > 1
        ),
        kernel_counts=_kernel_counts(built),
        checks=tuple(_checks(reference, evidence.model)),
        timings=tuple(evidence.timings),
        environment=report.Environment(
            processor=processor_name(), threads=reference.threads, onnxruntime_version=version("onnxruntime")
        ),
        stages=stages,
    )


def _summary(evidence: Evidence, share: float) -> report.Summary:
    compared = [evidence.model] if evidence.model and evidence.model.comparable else evidence.partitions
    speedups = [timing.speedup for timing in evidence.timings]
    return report.Summary(
        verified=evidence.verified,
        max_error=max((outcome.max_error or 0.0 for outcome in compared), default=None),
        speedup=next(iter(speedups), None),
        speedup_min=min(speedups, default=None),
        compiled_share=max(share, 0.0),
    )


def _kernel_counts(built: Built) -> report.KernelCounts:
    distinct = {kernel.name: kernel for kernels in built.kernels for kernel in kernels}.values()
    reused = sum(kernel.reused for kernel in distinct)
    tuned = sum(kernel.tuned for kernel in distinct)
    return report.KernelCounts(built=len(distinct) - reused, reused=reused, tuned=tuned)


def _partitions(
    graph: Graph, built: Built, evidence: Evidence, shares: Mapping[Node, float]
) -> Iterator[report.Partition]:
    values = {value.name: value for node in graph.nodes for value in writes(node)}
    values |= {value.name: value for value in graph.inputs}
    measurements = zip_longest(evidence.plan.groups, evidence.partitions, evidence.partition_timings)
    for number, (group, outcome, timing) in enumerate(measurements):
        if group is None:
            continue
        seconds = evidence.kernel_seconds.get(number, ())
        yield report.Partition(
            name=f"partition_{number}",
            nodes=tuple(map(node_record, group.nodes)),
            kernels=tuple(kernel.name for kernel in built.kernels[number]),
            calls=tuple(
                report.KernelCall(
                    kernel=kernel.name,
                    family=kernel.family,
                    nodes=kernel.nodes,
                    flops=kernel.flops,
                    bytes=kernel.traffic,
                    milliseconds=1e3 * seconds[nth] if seconds else None,
                )
                for nth, kernel in enumerate(built.kernels[number])
            ),
            inputs=tuple(
                tensor_record(values.get(name) or Value(name)) for name in built.edges[number].inputs
            ),
            outputs=tuple(map(tensor_record, group.outputs)),
            compiled_share=min(sum(shares[node] for node in group.nodes), 1.0),
            max_error=outcome.max_error if outcome else None,
            timing=timing,
        )


def _checks(reference: Reference, outcome: Outcome | None) -> Iterator[report.Check]:
    for answer, errors in zip(reference.answers, outcome.errors if outcome else (), strict=False):
        feeds = answer.case.feeds
        yield report.Check(
            label=answer.case.label,
            dimensions=answer.case.dimensions,
            input_shapes={name: feed.shape for name, feed in feeds.items() if isinstance(feed, np.ndarray)},
            max_error=max(errors.values(), default=None),
            output_errors=dict(errors),
        )
    for label, why in reference.skipped.items():
        yield report.Check(label=label, skipped=why)


def _warnings(reference: Reference, evidence: Evidence) -> Iterator[ReportWarning]:
    plan = evidence.plan
    if not reference.answers:
        why = next(iter(reference.skipped.values()))
        message = f"No generated input could be used for checking: {why}. Send samples of real inputs."
        yield ReportWarning(code="needs_samples", message=message)
    elif evidence.model is None:
        message = (
            "The artifact was not compared with the original. Check it on the target before relying on it."
        )
        yield ReportWarning(code="not_verified", message=message)
    if repaired := [node.name for finding in evidence.findings for node in finding.nodes]:
        message = (
            f"Compiling {quote(repaired, 300)} failed, so they stay on ONNX Runtime. The report says how."
        )
        yield ReportWarning(code="repaired", message=message)
    if slow := next((why for why in plan.reasons.values() if why.code == "not_faster"), None):
        yield ReportWarning(code="not_faster", message=f"{slow.message} {slow.remedy}")
    elif plan.is_original and reference.answers:
        message = (
            "Nothing was compiled, so the artifact is the original. The report gives each node's reason."
        )
        yield ReportWarning(code="nothing_compiled", message=message)
    if evidence.verified == "partitions" or (evidence.model and evidence.model.amplifies):
        outcome = "only its partitions were" if evidence.verified == "partitions" else "it was"
        message = (
            "The model amplifies rounding: ONNX Runtime differs from itself by more than the tolerance when "
            f"last bits change. So {outcome} compared, with an allowance of that size."
        )
        yield ReportWarning(code="amplifies_rounding", message=message)
    for timing in evidence.timings if plan.groups else ():
        if timing.speedup < _CLEAR_LOSS:
            message = (
                f"At the {timing.label} shape the artifact has {timing.speedup:.2f}x the original's speed."
            )
            yield ReportWarning(code="slower", message=message)


def fallback_records(graph: Graph, plan: Plan) -> tuple[report.FallbackNode, ...]:
    return tuple(
        report.FallbackNode(
            **dict(node_record(node)),
            code=why.code,
            reason=why.message,
            remedy=why.remedy,
            inputs=tuple(dict.fromkeys(value.name for value in reads(node) if value.constant is None)),
            outputs=tuple(value.name for value in writes(node)),
        )
        for node in graph.nodes
        if (why := plan.reasons.get(node))
    )


def node_record(node: Node) -> report.Node:
    return report.Node(name=node.name, op_type=node.op_type, position=node.origin)


def tensor_record(value: Value) -> report.Tensor:
    shape = None if value.shape is None else tuple(d if isinstance(d, int) else str(d) for d in value.shape)
    return report.Tensor(name=value.name, dtype=value.dtype or "unknown", shape=shape)
