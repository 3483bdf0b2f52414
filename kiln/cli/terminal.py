"""What the commands print."""

import sys
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from kiln.report import Report

_MAX_REASONS = 5


def say(text: str, *, err: bool = False) -> None:
    """Print text that may hold names from a model, without letting them drive the terminal."""
    shown = "".join(c if c.isprintable() or c == "\n" else c.encode("unicode_escape").decode() for c in text)
    print(shown, file=sys.stderr if err else sys.stdout, flush=True)


class StageLines:
    """Prints a line whenever the stage changes. It starts no thread, since the compiler forks."""

    def __init__(self) -> None:
        self._stage = ""

    def __call__(self, stage: str, progress: float) -> None:
        if stage != self._stage:
            self._stage = stage
            say(f"{progress:4.0%} {stage}", err=True)


def precision_lines(report: "Report") -> list[str]:
    if (precision := report.precision) is None:
        return []
    name = " ".join(filter(None, (precision.calibration, precision.name)))
    return [f"Precision  {len(precision.nodes)} node(s) in {name}"]


def describe(report: "Report", directory: Path) -> str:
    summary = report.summary
    lines = [
        f"Artifact   {directory}",
        f"Compiled   {summary.compiled_share:.1%} of arithmetic, in {len(report.partitions)} partition(s)",
        f"Verified   {summary.verified}",
    ]
    if summary.max_error is not None:
        lines.append(f"Error      {summary.max_error:.1e} of the largest output")
    if summary.speedup is not None:
        lines.append(f"Speed      {summary.speedup:.2f}x ONNX Runtime's")
    lines += precision_lines(report)
    reasons = Counter(node.reason for node in report.fallback_nodes)
    lines += [f"On ORT     {count} node(s): {reason}" for reason, count in reasons.most_common(_MAX_REASONS)]
    if len(reasons) > _MAX_REASONS:
        lines.append(f"           report.json has {len(reasons) - _MAX_REASONS} more reason(s)")
    lines += [f"Warning    {warning.message}" for warning in report.warnings]
    return "\n".join(lines)
