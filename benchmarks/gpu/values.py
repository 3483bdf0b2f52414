"""Compares artifacts with expected values, in a process of their own, which compute-sanitizer can watch."""

import json
import math
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.gpu.bundle import load_vectors
from benchmarks.measure import open_session, relative_error

# The host launches plainly at first, then builds a graph, and then replays it.
CALLS = 4
SECONDS_PER_CHECK = 120


@dataclass(frozen=True)
class Check:
    folder: str
    vectors: list[str]  # taken in turn
    rtol: float
    # With one, each element is held to its own tolerance. Without, rtol is a share of the largest magnitude.
    atol: float | None = None


@dataclass(frozen=True)
class Outcome:
    error: float
    fault: str = ""


def compare(check: Check) -> Outcome:
    session = open_session(Path(check.folder, "model.onnx"), 1, Path(check.folder, "kernels.so"))
    vectors = [load_vectors(Path(path)) for path in check.vectors]
    worst = 0.0
    previous: list[Any] = []
    for call in range(CALLS):
        feeds, expected = vectors[call % len(vectors)]
        outputs = session.run(list(expected), feeds)
        if check.atol is not None:
            for ours, theirs in zip(outputs, expected.values(), strict=True):
                if theirs.dtype.kind == "f":
                    np.testing.assert_allclose(ours, theirs, check.rtol, check.atol, strict=True)
                else:
                    np.testing.assert_array_equal(ours, theirs, strict=True)
            continue
        error = relative_error(outputs, list(expected.values()))
        worst = max(worst, error)
        if error > check.rtol:
            return Outcome(worst, f"call {call + 1} is off by {error:.1e}, and {check.rtol:.0e} is allowed")
        # A loose tolerance must not hide a replay of stale inputs.
        if len(vectors) > 1 and relative_error(outputs, previous) == 0:
            return Outcome(worst, f"call {call + 1} repeats the result of other inputs")
        previous = outputs
    return Outcome(worst)


def run_checks(checks: Sequence[Check], sanitizer: Sequence[str] = ()) -> Iterator[Outcome]:
    """A device fault spoils its process's context, so a new process takes over after any failure."""
    while checks:
        # A sanitizer gives one verdict for a process, which then has to be about one artifact.
        batch = checks if not sanitizer else checks[:1]
        outcomes, failure = _in_a_process(batch, sanitizer)
        if failure and (len(outcomes) == len(batch) or not any(each.fault for each in outcomes)):
            outcomes = [*outcomes[: len(batch) - 1], Outcome(math.inf, failure)]
        yield from outcomes
        checks = checks[len(outcomes) :]


def sanitize(checks: Sequence[Check], sanitizer: Sequence[str]) -> Iterator[Outcome]:
    """All in one process, as the tool is slow to start, and each alone only if that finds something."""
    outcomes, failure = _in_a_process(checks, sanitizer)
    yield from run_checks(checks, sanitizer) if failure or len(outcomes) < len(checks) else outcomes


def _in_a_process(checks: Sequence[Check], sanitizer: Sequence[str]) -> tuple[list[Outcome], str]:
    """The outcomes up to the first fault, and the process's output if it ended badly."""
    with tempfile.NamedTemporaryFile("r") as results:
        try:
            done = subprocess.run(
                [*sanitizer, sys.executable, "-m", __spec__.name, results.name],
                input=json.dumps([asdict(check) for check in checks]),
                cwd=Path(__file__).parents[2],
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
                errors="replace",
                timeout=SECONDS_PER_CHECK * (5 if sanitizer else 1) + 10 * len(checks),
                check=False,
            )
            failure = f"exit status {done.returncode}: {done.stdout[:2000]}" if done.returncode else ""
        except subprocess.TimeoutExpired as error:
            failure = f"no answer in {error.timeout:.0f} s"
        outcomes = [Outcome(**json.loads(line)) for line in results]
    return outcomes, failure or ("" if outcomes else "the check did not run")


def _serve(results: Path) -> None:
    for fields in json.load(sys.stdin):
        try:
            outcome = compare(Check(**fields))
        except Exception as error:  # ORT's errors share no base class.
            outcome = Outcome(math.inf, " ".join(str(error).split())[:400] or repr(error))
        with results.open("a") as file:
            print(json.dumps(asdict(outcome)), file=file)
        if outcome.fault:
            return


if __name__ == "__main__":
    _serve(Path(sys.argv[1]))
