"""A report in a few lines, and the gate on its speed-up."""

import json
import platform
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from kiln.artifact import LIBRARY_FILE, LIBRARY_FILES, MODEL_FILE, REPORT_FILE, named
from kiln.base.errors import quote
from kiln.cli.causes import Cause, by_cause
from kiln.cli.failures import ResultError
from kiln.cli.terminal import Row, as_data, say, say_json, say_rows
from kiln.spec.report import Candidate, Margin, Node, Report, Summary, Throughput, Timing

_MOST_NAMES = _MOST_REASONS = 5
_MOST_OWN_REASONS = _MOST_BODIES = 3
_PADDED = "padded"  # a timing's label
_MARKS = {
    "pass": "passed",
    "rounding": "passed as rounding noise",
    "unproved": "unproved",
    "fail": "failed",
}


def conclude(report: Report, directory: Path, job_id: str | None, least: float | None, as_json: bool) -> None:
    """The end of every command that leaves an artifact."""
    document = {"directory": str(directory), "job_id": job_id, **as_data(report)}
    if not as_json:
        say_rows([*summary_rows(report), ("Artifact", str(directory))])
        files = (_library_for_this_host(report), MODEL_FILE)
        library, model = (_literal(f"{directory}/{named(file, report.name)}") for file in files)
        say(
            "\noptions = onnxruntime.SessionOptions()\n"
            f"options.register_custom_ops_library({library})\n"
            f"model = onnxruntime.InferenceSession({model}, options)"
        )
    require_speedup(report.summary.speedup, least, document)
    if as_json:
        say_json(document)


def _library_for_this_host(report: Report) -> str:
    own = (each.os for each in report.systems if each.os == platform.system().lower())
    return next(map(LIBRARY_FILES.__getitem__, own), LIBRARY_FILE)


def require_speedup(speedup: float | None, least: float | None, document: Mapping[str, object]) -> None:
    if least is not None and (speedup is None or speedup < least):
        found = "Nothing could be timed" if speedup is None else f"The speed-up is {speedup:.3f}x"
        raise ResultError(f"{found}, and --min-speedup asks for {least:g}x.", "too_slow", document)


def summary_rows(report: Report) -> Iterator[Row]:
    yield from _speed_rows(report)
    yield from _error_rows(report.summary)
    if agreement := _agreement(report.summary):
        yield "Accuracy", f"{agreement}, against fp32 at the lowest"
    yield "Compiled", f"{share_compiled(report)}, for {report.target}"
    if len(report.levels) > 1:
        yield (
            "Levels",
            ", ".join(f"{each.target} ({'' if each.verified else 'not '}verified)" for each in report.levels),
        )
    for system in report.systems if len(report.systems) > 1 else ():
        yield system.os.capitalize(), f"verified. {system.detail}" if system.verified else "not verified"
    yield from precision_rows(report)
    yield from map(_candidate_row, report.candidates)
    causes = by_cause(report.fallback_nodes)
    for cause in causes[:_MOST_REASONS]:
        first, *own = cause_lines(cause)
        yield "On ORT", f"{first} {cause.roots[0].remedy or ''}".rstrip()
        yield from (("", line) for line in own)
    if more := len(causes[_MOST_REASONS:]):
        yield "", f"{named(REPORT_FILE, report.name)} has {counted(more, 'more reason')}"
    said = {cause.roots[0].code for cause in causes[:_MOST_REASONS]}
    for warning in report.warnings:
        if not (warning.code == "not_faster" and warning.code in said):
            yield "Warning", warning.message


def _speed_rows(report: Report) -> Iterator[Row]:
    summary = report.summary
    if not (report.timings and report.environment):
        yield "Speed-up", "not timed" if summary.speedup is None else "none, as nothing was compiled"
        return
    usual, *others = report.timings
    baseline, host = "ONNX Runtime", report.environment.gpu or counted(report.environment.threads, "thread")
    if report.environment.gpu:
        baseline += " on the CPU only" if summary.raced_cpu_only else f"'s {usual.provider}"
    details = _details(usual, f"{_times(usual)}, on {host}")
    yield "Speed-up", f"{usual.speedup:.2f}x {baseline}{details}{_branch(usual, report.timings)}"
    seen = {usual.bodies}
    for timing in others:
        if timing.bodies not in seen:
            seen.add(timing.bodies)
            speed = speedup_text(timing, f"{_times(timing)}, at the {timing.label} shape")
            yield "Branch", speed + _branch(timing, report.timings)
    if padded := next((timing for timing in others if timing.label == _PADDED), None):
        gain = report.padding and report.padding.gain_if_zeroed
        advice = f"; --padded-outputs zero would be about {gain:.1f} times faster again" if gain else ""
        yield "Padded", f"{padded.speedup:.2f}x with 60% padding{_details(padded)}{advice}"
    for each in report.throughput:
        rates = f"{each.original_tokens_per_second:,.0f} before, {each.compiled_tokens_per_second:,.0f} after"
        yield (
            each.phase.capitalize(),
            speedup_text(each, f"tokens a second: {rates}, at length {each.length:,}"),
        )


def speedup_text(timing: Timing | Throughput, more: str = "") -> str:
    return f"{timing.speedup:.2f}x{_details(timing, more)}"


def _details(timing: Timing | Throughput, more: str = "") -> str:
    """The interval, its verdict unless that is a win, and `more`."""
    interval = "{:.2f}x to {:.2f}x".format(*timing.speedup_interval) if timing.speedup_interval else ""
    if timing.verdict in ("slower", "within_noise"):
        interval += f", {timing.verdict.replace('_', ' ')}"
    text = "; ".join(filter(None, (interval, more)))
    return f" ({text})" if text else ""


def _times(timing: Timing) -> str:
    return f"{milliseconds(timing.original_ms)} before, {milliseconds(timing.compiled_ms)} after"


def _branch(timing: Timing, every: Sequence[Timing]) -> str:
    """The bodies that tell it from the other timings come first."""
    bodies = sorted(timing.bodies, key=lambda body: all(body in other.bodies for other in every))
    return f", in {first_few(bodies, _MOST_BODIES)}" if bodies else ""


def _error_rows(summary: Summary) -> Iterator[Row]:
    margin, share = summary.margin, f"{summary.max_error or 0:.1e} of an output's peak"
    if summary.verified == "no":
        yield "Error", "not checked"
    elif margin is None:  # An earlier release gave the error of whatever it had verified.
        yield (
            "Error",
            f"{share}, in {'the whole model' if summary.verified == 'model' else 'the partitions only'}",
        )
    elif margin.verdict == "pass" and summary.precision == "fp32":  # Near zero, a share would only alarm.
        yield "Error", f"{_against_limit(margin)}. The whole model was compared"
    else:
        yield "Error", f"{_against_limit(margin)}. The whole model is off by at most {share}"
    if summary.partitions_margin:
        yield "Partitions", f"{_against_limit(summary.partitions_margin)}. Only these are verified"


def _against_limit(margin: Margin) -> str:
    return (
        f"{_MARKS[margin.verdict]}: {margin.error:.2g} in {quote(margin.output)}, "
        f"where {margin.allowed:.2g} is allowed"
    )


def _agreement(figures: Summary | Candidate) -> str:
    measures = [
        ("cosine {:.5f}", figures.cosine),
        ("top-1 agreement {:.1%}", figures.top1_agreement),
        ("rank correlation {:.4f}", figures.rank_correlation),
    ]
    return ", ".join(form.format(value) for form, value in measures if value is not None)


def _candidate_row(candidate: Candidate) -> Row:
    figures = [
        candidate.timing and speedup_text(candidate.timing),
        candidate.size_bytes is not None and f"{candidate.size_bytes / 1e6:,.2f} MB",
        candidate.max_error is not None and f"error {candidate.max_error:.1e}",
        _agreement(candidate),
    ]
    known = ", ".join(each for each in figures if isinstance(each, str) and each)
    outcome = "Chosen." if candidate.chosen else candidate.reason or ""
    return "Candidate", f"{candidate.precision}: {f'{known}. ' if known else ''}{outcome}"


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


def cause_lines(cause: Cause) -> Iterator[str]:
    """Where its nodes' reasons differ, each gets a line of its own."""
    stranded = f", and {counted(len(cause.stranded), 'node')} as a result" if cause.stranded else ""
    cost = f" ({milliseconds(cause.milliseconds)})" if cause.milliseconds else ""
    head, reasons = f"{census(cause.roots)}{stranded}{cost}", list(cause.reasons.items())
    if len(reasons) == 1:
        yield f"{head}: {cause.roots[0].reason}"
        return
    yield f"{head}, for {len(reasons):,} reasons of one kind."
    for reason, nodes in reasons[:_MOST_OWN_REASONS]:
        yield f"{first_few([node.name for node in nodes], 2)}: {reason}"
    if more := len(reasons[_MOST_OWN_REASONS:]):
        yield f"and {more:,} more"


def census(nodes: Sequence[Node]) -> str:
    counts = Counter(node.op_type for node in nodes)
    return first_few([f"{count:,} {op_type}" for op_type, count in counts.most_common()])


def first_few(items: Sequence[str], most: int = _MOST_NAMES) -> str:
    more = len(items) - most
    return ", ".join(items[:most]) + (f" and {more:,} more" if more > 0 else "")


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def milliseconds(value: float) -> str:
    return f"{value:,.0f} ms" if value >= 100 else f"{value:.3g} ms"


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
