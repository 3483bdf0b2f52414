"""Compile each zoo model with no hints and with ranges, and run it at sizes that verification never saw."""

import argparse
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks.measure import allowed_error, open_session, relative_error
from benchmarks.service import compile_over_http, private_service
from benchmarks.zoo import ZooModel, add_model_argument
from kiln import Client
from kiln.artifact import LIBRARY_FILE, MODEL_FILE
from kiln.spec.report import Report
from kiln.target import core_count

LEAST_COMPILED_SHARE = 0.95
CANDIDATES = ((2, 2), (5, 11), (4, 70), (6, 19), (2, 333), (7, 5))


def unseen_sizes(model: ZooModel, report: Report) -> Iterator[dict[str, int]]:
    seen = {shape for check in report.checks for shape in check.input_shapes.values()}
    for candidate in CANDIDATES:
        sizes = dict(zip(model.signature.usual, candidate, strict=False))
        if seen.isdisjoint(array.shape for array in model.inputs(**sizes).values()):
            yield sizes


def check(model: ZooModel, report: Report, folder: Path) -> list[tuple[float, float]]:
    """For each unseen size, the error and what is allowed."""
    original = open_session(model.build(), core_count())
    artifact = open_session(folder / MODEL_FILE, core_count(), folder / LIBRARY_FILE)
    errors = []
    for sizes in unseen_sizes(model, report):
        feeds = model.inputs(seed=7, **sizes)
        actual, expected = artifact.run(None, feeds), original.run(None, feeds)
        errors.append((relative_error(actual, expected), allowed_error(model, feeds, expected)))
    return errors


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.shapes", description=__doc__)
    add_model_argument(parser)
    models, passed = parser.parse_args().models, True
    with private_service() as url, Client(url) as client:
        for model in models:
            for label, hints in (("no hints", {}), ("ranges", model.ranged_hints)):
                with tempfile.TemporaryDirectory() as folder:
                    compiled = compile_over_http(client, model.build(), hints, {"keep": "all"}, Path(folder))
                    errors = check(model, compiled.report, Path(folder))
                share = compiled.report.summary.compiled_share
                is_right = all(error <= allowed for error, allowed in errors)
                passed &= is_right and share >= LEAST_COMPILED_SHARE
                print(
                    f"{model.name}, {label}: {share:.1%} compiled in "
                    f"{len(compiled.report.partitions)} partitions, "
                    f"{compiled.seconds:.0f} s; error {max(errors)[0]:.1e} over {len(errors)} unseen sizes"
                    + ("" if is_right else " WRONG"),
                    flush=True,
                )
    return 0 if passed else 1


if __name__ == "__main__":
    raise SystemExit(main())
