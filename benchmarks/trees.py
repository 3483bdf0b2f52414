"""Race tree ensembles against ONNX Runtime and lleaves. Each is compiled once, with no hints or options."""

import argparse
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import lleaves
import numpy as np

import kiln
from benchmarks.measure import (
    MAX_ERROR,
    calls_for_a_sample,
    open_session,
    print_table,
    relative_error,
    time_pairs,
)
from benchmarks.tree_models import INPUT, TREE_MODELS, TreeModel
from kiln.artifact import LIBRARY_FILE, MODEL_FILE

ROWS = 10_000
MOST_BYTES_FOR_LLEAVES = 4 << 20  # It makes code of every node, which for a larger model takes many minutes.
# The speed-ups that the first model must reach.
GOALS = {"vs ORT": 2.0, "vs lleaves": 1.2, "one row, vs ORT": 1.1}


def race(model: TreeModel, target: str, threads: int, pairs: int) -> tuple[dict[str, str], list[str]]:
    """The cells, and what fell short."""
    path, (x, _) = model.build(), model.table(ROWS, seed=1)
    with tempfile.TemporaryDirectory() as folder:
        started = time.perf_counter()
        report = kiln.compile(path, target=target, output=folder).report()
        cells = {"model": model.name, "compile": f"{time.perf_counter() - started:.0f} s"}
        if not report.partitions:
            raise SystemExit(f"{model.name} was not compiled: {report.fallback_nodes[0].reason}")
        ours = open_session(Path(folder, MODEL_FILE), threads, Path(folder, LIBRARY_FILE))
    # On one thread, as on more ORT breaks ties between classes in another way.
    theirs, witness = open_session(path, threads), open_session(path, 1)
    error = max(relative_error(*(s.run(None, {INPUT: each}) for s in (ours, witness))) for each in (x, x[:1]))
    cells["error"], faults = f"{error:.0e}", [] if error <= MAX_ERROR else ["its values are wrong"]

    rivals: dict[str, tuple[Callable[[], object] | None, np.ndarray]] = {
        "vs ORT": (partial(theirs.run, None, {INPUT: x}), x),
        "vs lleaves": (lleaves_runner(path.with_suffix(".txt"), x, threads), x),
        "one row, vs ORT": (partial(theirs.run, None, {INPUT: x[:1]}), x[:1]),
    }
    for column, (rival, rows) in rivals.items():
        if rival is None:
            cells[column] = ""
            continue
        run = partial(ours.run, None, {INPUT: rows})
        speed = time_pairs(rival, run, pairs, calls=calls_for_a_sample(run))
        cells[column] = f"{speed.ratio:.2f}x, {speed.artifact_ms:.3g} ms"
        if model.name == next(iter(TREE_MODELS)) and speed.ratio < GOALS[column]:
            faults.append(f"{column} is under {GOALS[column]}x")
    return cells, [f"{model.name}: {fault}" for fault in faults]


def lleaves_runner(booster: Path, x: np.ndarray, threads: int) -> Callable[[], object] | None:
    """None but for a small LightGBM model. The input has its type already, so that no call copies it."""
    if not booster.exists() or booster.stat().st_size > MOST_BYTES_FOR_LLEAVES:
        return None
    compiled = lleaves.Model(model_file=str(booster))
    compiled.compile(cache=str(booster.with_suffix(".o")))
    return partial(compiled.predict, x.astype(np.float64), n_jobs=threads)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.trees", description=__doc__)
    parser.add_argument(
        "models", nargs="*", metavar="MODEL", help=f"of {', '.join(TREE_MODELS)}; all by default"
    )
    parser.add_argument("--target", default="cpu")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--pairs", type=int, default=20)
    options, faults = parser.parse_args(), list[str]()
    if unknown := set(options.models) - set(TREE_MODELS):
        parser.error(f"there is no model {min(unknown)}")

    def row(name: str) -> dict[str, str]:
        cells, found = race(TREE_MODELS[name], options.target, options.threads, options.pairs)
        faults.extend(found)
        return cells

    print(f"{ROWS:,} rows on {options.threads} threads. Each cell has the speed-up and Kiln's time.")
    print_table(map(row, options.models or TREE_MODELS))
    for fault in faults:
        print(fault)
    return 1 if faults else 0


if __name__ == "__main__":
    raise SystemExit(main())
