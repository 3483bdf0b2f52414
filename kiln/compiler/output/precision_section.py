"""The report's section on precision, and its warnings."""

from collections.abc import Iterator
from dataclasses import asdict

import numpy as np

from kiln.base.errors import quote
from kiln.compiler.frontend.partition.work import has_byte_products
from kiln.compiler.output.reporting import node_record
from kiln.compiler.search.evaluation import Result
from kiln.compiler.search.precision.selection import Selection
from kiln.compiler.search.state import Level, State
from kiln.spec import report
from kiln.spec.report import Report, ReportWarning


def with_precision(whole: Report, selection: Selection, state: State, result: Result | None = None) -> Report:
    options, returned = selection.options, state.at(Level.FP32)
    summary = whole.summary.model_copy(update={"precision": options.precision if state.narrow else "fp32"})
    if options.precision == "fp32":
        return whole.model_copy(update={"summary": summary})
    if result and (outcome := result.against_fp32 or result.whole) and (agreement := outcome.agreement):
        summary = summary.model_copy(
            update={
                "cosine": agreement.cosine,
                "top1_agreement": agreement.top1,
                "rank_correlation": agreement.rank_correlation,
            }
        )
    rtol, atol = selection.tolerance.of(np.dtype(np.float32))
    section = report.Precision(
        name=options.precision,
        calibration=("static" if selection.is_static else "dynamic") if options.precision == "int8" else None,
        low_precision_io=options.low_precision_io,
        nodes=tuple(map(node_record, state.narrow)),
        fp32_nodes=tuple(
            report.Fp32Node(**dict(node_record(node)), code=why.code, reason=why.message)
            for node in selection.graph.nodes
            if (why := returned.get(node))
        ),
        max_error=summary.max_error,
        cosine=summary.cosine,
        top1_agreement=summary.top1_agreement,
        rank_correlation=summary.rank_correlation,
        **asdict(selection.budget),
        rtol=rtol,
        atol=atol,
    )
    warnings = (*whole.warnings, *_warnings(selection, state))
    return whole.model_copy(update={"summary": summary, "precision": section, "warnings": warnings})


def _warnings(selection: Selection, state: State) -> Iterator[ReportWarning]:
    precision, graph, returned = selection.options.precision, selection.graph, state.at(Level.FP32)
    if not state.narrow and not returned:
        why = "is quantised already" if has_byte_products(graph) else "has no float32 node that would gain"
        why = "has no node left by precision_deny that would gain" if selection.denied else why
        message = f'precision "{precision}" changed no node, as the model {why}.'
        yield ReportWarning(code="nothing_narrowed", message=message)
    if returned:
        count, names = len(returned), quote([node.name for node in returned], 300)
        message = (
            f"{count} of the {count + len(state.narrow)} nodes meant for {precision} are in fp32: "
            f"{names}. The report's precision section says why."
        )
        yield ReportWarning(code="kept_in_fp32", message=message)
    is_dynamic = precision == "int8" and not selection.is_static and not has_byte_products(graph)
    settled = {*selection.denied, *selection.forced}
    if is_dynamic and any(node.op_type == "Conv" and node not in settled for node in graph.nodes):
        message = "Without samples, int8 leaves convolutions in fp32. Send samples to calibrate them on."
        yield ReportWarning(code="needs_calibration", message=message)
