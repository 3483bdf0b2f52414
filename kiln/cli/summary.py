"""A report in a few lines, and the gate on its speed-up."""

import json
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from kiln.artifact import LIBRARY_FILE, MODEL_FILE, REPORT_FILE, named
from kiln.cli.causes import Cause, by_cause
from kiln.cli.failures import ResultError
from kiln.cli.terminal import Row, as_data, say, say_json, say_rows
from kiln.spec.report import Node, Report

_MOST_NAMES = _MOST_REASONS = 5
_COMPARED = {"model": "the whole model was compared", "partitions": "only the partitions could be compared"}


def conclude(report: Report, directory: Path, job_id: str | None, least: float | None, as_json: bool) -> None:
    """The end of every command that leaves an artifact."""
    document = {"directory": str(directory), "job_id": job_id, **as_data(report)}
    if not as_json:
        say_rows([*summary_rows(report), ("Artifact", str(directory))])
        library, model = (
            _literal(f"{directory}/{named(file, report.name)}") for file in (LIBRARY_FILE, MODEL_FILE)
        )
        say(
            "\noptions = onnxruntime.SessionOptions()\n"
            f"options.register_custom_ops_library({library})\n"
            f"model = onnxruntime.InferenceSession({model}, options)"
        )
    require_speedup(report.summary.speedup, least, document)
    if as_json:
        say_json(document)


def require_speedup(speedup: float | None, least: float | None, document: Mapping[str, object]) -> None:
    if least is not None and (speedup is None or speedup < least):
        found = "Nothing could be timed" if speedup is None else f"The speed-up is {speedup:.3f}x"
        raise ResultError(f"{found}, and --min-speedup asks for {least:g}x.", "too_slow", document)


def summary_rows(report: Report) -> Iterator[Row]:
    summary = report.summary
    if report.timings and report.environment:
        usual, threads = report.timings[0], counted(report.environment.threads, "thread")
        times = f"{milliseconds(usual.original_ms)} before, {milliseconds(usual.compiled_ms)} after"
        if gpu := report.environment.gpu:
            baseline = "ONNX Runtime" + (
                " on the CPU only" if summary.raced_cpu_only else f"'s {usual.provider}"
            )
            yield "Speed-up", f"{usual.speedup:.2f}x {baseline} ({times}, on {gpu})"
        else:
            yield "Speed-up", f"{usual.speedup:.2f}x ONNX Runtime ({times}, on {threads})"
    else:
        yield "Speed-up", "not timed" if summary.speedup is None else "none, as nothing was compiled"
    if summary.speedup_padded is not None:
        gain = report.padding and report.padding.gain_if_zeroed
        advice = f"; --padded-outputs zero would be about {gain:.1f} times faster again" if gain else ""
        yield "Padded", f"{summary.speedup_padded:.2f}x with 60% padding{advice}"
    for each in report.throughput:
        rates = f"{each.original_tokens_per_second:,.0f} before, {each.compiled_tokens_per_second:,.0f} after"
        yield (
            each.phase.capitalize(),
            f"{each.speedup:.2f}x (tokens a second: {rates}, at length {each.length:,})",
        )
    if summary.verified == "no":
        yield "Error", "not checked"
    else:
        yield "Error", f"{summary.max_error or 0:.1e} of the largest output; {_COMPARED[summary.verified]}"
    if summary.cosine is not None:
        top1 = "" if summary.top1_agreement is None else f"; top-1 agreement {summary.top1_agreement:.1%}"
        yield "Cosine", f"{summary.cosine:.5f} to fp32 at the lowest{top1}"
    yield "Compiled", f"{share_compiled(report)}, for {report.target}"
    if len(report.levels) > 1:
        yield (
            "Levels",
            ", ".join(f"{each.target} ({'' if each.verified else 'not '}verified)" for each in report.levels),
        )
    yield from precision_rows(report)
    causes = by_cause(report.fallback_nodes)
    for cause in causes[:_MOST_REASONS]:
        yield "On ORT", f"{cause_line(cause)} {cause.roots[0].remedy or ''}".rstrip()
    if more := len(causes[_MOST_REASONS:]):
        yield "", f"{named(REPORT_FILE, report.name)} has {counted(more, 'more reason')}"
    said = {node.reason for cause in causes[:_MOST_REASONS] for node in cause.roots}
    for warning in report.warnings:
        if not (warning.code == "not_faster" and warning.message.startswith(tuple(said))):
            yield "Warning", warning.message


def share_compiled(report: Report) -> str:
    def percent(share: float) -> str:
        return "over 99.9%" if share >= 0.9995 and report.fallback_nodes else f"{share:.1%}"

    summary = report.summary
    share = percent(summary.compiled_share) if summary.compiled_share_known else "an unknown share"
    text = f"{share} of the arithmetic"
    if summary.time_share is not None and report.partitions and report.fallback_nodes:
        text += f" and {percent(summary.time_share)} of ONNX Runtime's time"
    return f"{text}, in {counted(len(report.partitions), 'partition')}"


def precision_rows(report: Report) -> Iterator[Row]:
    if precision := report.precision:
        name = " ".join(filter(None, (precision.calibration, precision.name)))
        yield "Precision", f"{counted(len(precision.nodes), 'node')} in {name}"


def cause_line(cause: Cause) -> str:
    first = cause.roots[0]
    stranded = f", and {counted(len(cause.stranded), 'node')} as a result" if cause.stranded else ""
    cost = f" ({milliseconds(cause.milliseconds)})" if cause.milliseconds else ""
    return f"{census(cause.roots)}{stranded}{cost}: {first.reason}"


def census(nodes: Sequence[Node]) -> str:
    counts = Counter(node.op_type for node in nodes)
    return first_few([f"{count:,} {op_type}" for op_type, count in counts.most_common()])


def first_few(items: Sequence[str]) -> str:
    more = len(items) - _MOST_NAMES
    return ", ".join(items[:_MOST_NAMES]) + (f" and {more:,} more" if more > 0 else "")


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def milliseconds(value: float) -> str:
    return f"{value:,.0f} ms" if value >= 100 else f"{value:.3g} ms"


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
