"""Compile one case as a caller would, and say what came of it."""

import re
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from kiln.compiler.support.disposable import Failure, attempt
from tests.support import compile_artifact

_SECONDS = 120

COMPILED, LEFT, REPAIRED, WRONG, FAILED = OUTCOMES = (
    "compiled",
    "left on ORT",
    "repaired",
    "wrong",
    "failed",
)

# Any other code counts as a repair, so that a new kind of fault cannot pass for a refusal.
_PLANNED = {
    "cheap_producer",
    "control_flow",
    "data_dependent_size",
    "min_ops",
    "needs_samples",
    "not_entered",
    "nothing_compiled",
    "only_reshapes",
    "only_scalars",
    "size_arithmetic",
    "unknown_shape",
    "unsupported",
}


@dataclass(frozen=True)
class Verdict:
    outcome: str
    reason: str = ""


def judge(case, reference, target="cpu"):
    with tempfile.TemporaryDirectory(prefix="kiln-conformance-") as folder:
        try:
            samples = _samples(case.feeds, Path(folder))
            artifact = compile_artifact(case.model, folder, target=target, samples=samples)
        except Exception as error:  # Whatever it is, the run goes on to the other cases.
            return Verdict(FAILED, _one_line(f"{type(error).__name__}: {error}"))
        # Not in this process: once it had used CUDA, the forks that check the next case could not.
        outputs = attempt(lambda: artifact.run(case.feeds), _SECONDS)
    if isinstance(outputs, Failure):
        return Verdict(FAILED, _one_line(outputs.message))
    try:
        case.assert_close(outputs, reference)
    except (AssertionError, ValueError) as error:
        return Verdict(WRONG, _one_line(str(error)))
    left = sorted(artifact.report.fallback_nodes, key=lambda node: node.code != "unsupported")
    for node in left:
        if node.code not in _PLANNED:
            return Verdict(REPAIRED, _one_line(f"{node.op_type}: {node.reason}"))
    if left:
        return Verdict(LEFT, _one_line(re.sub(r"(?<!\w)'.*?'", "…", left[0].reason)))
    if not artifact.report.partitions:
        return Verdict(LEFT, "Every output is known at compile time.")
    return Verdict(COMPILED)


def _samples(feeds, folder):
    """A sample file holds arrays of numpy's own numbers only."""
    arrays = feeds.values()
    if not feeds or not all(isinstance(x, np.ndarray) and x.dtype.isbuiltin == 1 for x in arrays):
        return []
    if any(x.dtype.kind not in "biuf" for x in arrays):
        return []
    np.savez(folder / "sample.npz", **feeds)
    return [folder / "sample.npz"]


def _one_line(text):
    return " ".join(text.split())[:300]
