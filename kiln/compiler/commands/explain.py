"""Say how a model would be partitioned, and why, without building anything."""

import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path

from kiln.compiler import check
from kiln.compiler.frontend import partition
from kiln.compiler.frontend.analysis.loading import load_model
from kiln.compiler.frontend.graph.model import Graph, Value
from kiln.compiler.frontend.load.expert_layout import with_stated_layouts
from kiln.compiler.frontend.load.samples import Sample
from kiln.compiler.frontend.partition.dataflow import reads
from kiln.compiler.measure.node_times import time_nodes
from kiln.compiler.output.precision_section import with_precision
from kiln.compiler.output.reporting import fallback_records, node_record, tensor_record
from kiln.compiler.output.shares import Shares
from kiln.compiler.search import precision
from kiln.spec import report
from kiln.spec.external_data import data_files, without_links
from kiln.spec.options import Options
from kiln.spec.report import Report, ReportWarning
from kiln.spec.request import CompileRequest
from kiln.target import core_count


def explain_model(model: Path, request: CompileRequest, samples: Sequence[Path] = ()) -> Report:
    """The report that a compile starts from: checking and timing may yet return nodes to ONNX Runtime.

    With `samples` it runs the original on them. This forks, so call it from a process without threads.
    """
    with (
        without_links(model, data_files(model)) as readable,
        with_stated_layouts(readable, request.device) as stated,
    ):
        return _explain(stated, request, samples)


def _explain(model: Path, request: CompileRequest, samples: Sequence[Path]) -> Report:
    options = request.options
    graph, given = load_model(model, request, samples, check.observe_types)
    blocked = partition.blocklisted(graph, options)
    shares = _measured_shares(graph, model, options, given) if given else Shares(graph, {}, {})
    selection = precision.choose(graph, options, blocked, has_samples=bool(given), device=request.device)
    plan = partition.plan_partitions(graph, options, partition.judge(graph, blocked), request.device)

    warnings = list(graph.warnings)
    if options.require_full and plan.reasons:
        message = "require_full is set and some nodes stay on ONNX Runtime, so a compile would fail."
        warnings.append(ReportWarning(code="not_fully_compiled", message=message))
    foretold = Report(
        summary=shares.summary(plan),
        warnings=tuple(warnings),
        inputs=tuple(map(tensor_record, graph.inputs)),
        outputs=tuple(map(tensor_record, graph.outputs)),
        partitions=tuple(
            report.Partition(
                name=f"partition_{number}",
                nodes=tuple(map(node_record, group.all_nodes)),
                inputs=tuple(map(tensor_record, _data_read(group))),
                outputs=tuple(map(tensor_record, group.outputs)),
                compiled_share=shares.of(group.all_nodes),
            )
            for number, group in enumerate(plan.groups)
        ),
        fallback_nodes=fallback_records(graph, plan, shares),
    )
    return with_precision(foretold, selection, selection.as_run(selection.start, plan))


def _measured_shares(graph: Graph, model: Path, options: Options, samples: Sequence[Sample]) -> Shares:
    with tempfile.TemporaryDirectory(prefix="kiln-") as scratch:
        folder, threads = Path(scratch, "original"), options.threads or core_count()
        reference = check.run_reference(graph, model, folder, options, samples, threads, generates=False)
        return Shares(graph, check.measure_sizes(graph, reference).sizes, time_nodes(graph, reference))


def _data_read(group: partition.Group) -> Iterable[Value]:
    inside = set(group.nodes)
    read = dict.fromkeys(value for node in group.nodes for value in reads(node))
    return (value for value in read if value.producer not in inside and not value.is_known)
