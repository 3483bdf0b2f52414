"""Compile zoo models in each precision, and print them beside ONNX Runtime and the fp32 artifact."""

import argparse
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.measure import calls_for_a_sample, open_session, print_table, relative_error, time_pairs
from benchmarks.service import compile_over_http, private_service
from benchmarks.zoo import ZooModel, add_model_argument, add_sizes_argument
from kiln import Client
from kiln.artifact import LIBRARY_FILE, MODEL_FILE
from kiln.targets import core_count

CALIBRATED = "int8-calibrated"
PRECISIONS = ("fp16", "bf16", "int8", CALIBRATED)
SAMPLES = 4


def rows(
    client: Client, model: ZooModel, settings: argparse.Namespace, folder: Path
) -> Iterator[Mapping[str, str]]:
    sizes, threads = model.sizes(settings.sizes), core_count()
    path, feeds = model.build(), model.inputs(**sizes)
    samples = [folder / f"{seed}.npz" for seed in range(1, SAMPLES + 1)]  # Seed 0 is what is measured.
    for seed, sample in enumerate(samples, 1):
        np.savez(sample, allow_pickle=False, **model.inputs(seed=seed, **sizes))
    original = partial(open_session(path, threads).run, None, feeds)
    wide = None
    for precision in ("fp32", *settings.precisions):
        out = folder / f"{model.name}-{precision}"
        options = {"keep": "all", "precision": precision.partition("-")[0], "cache": False}
        given = samples if precision == CALIBRATED else ()
        compiled = compile_over_http(client, path, sizes, options, out, settings.target, given)
        ours = partial(open_session(out / MODEL_FILE, threads, out / LIBRARY_FILE).run, None, feeds)
        wide = wide or ours
        race = partial(time_pairs, artifact=ours, pairs=settings.pairs, calls=calls_for_a_sample(ours))
        speed, section = race(original), compiled.report.precision
        yield {
            "model": model.name,
            "precision": precision,
            "target": str(compiled.report.target),
            "MB": f"{sum(file.stat().st_size for file in out.glob(f'{MODEL_FILE}*')) / 1e6:.1f}",
            "error": f"{relative_error(ours(), original()):.0e}",
            "ms": f"{speed.artifact_ms:.3g}",
            "vs ORT fp32": f"{speed.ratio:.2f}x",
            "vs Kiln fp32": f"{race(wide).ratio:.2f}x" if section else "",
            "nodes narrow, returned": f"{len(section.nodes)}, {len(section.fp32_nodes)}" if section else "",
            "compile s": f"{compiled.seconds:.0f}",
        }


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.precision", description=__doc__)
    add_model_argument(parser)
    add_sizes_argument(parser)
    parser.add_argument("--precisions", nargs="+", choices=PRECISIONS, default=PRECISIONS)
    parser.add_argument("--pairs", type=int, default=30, help="timed pairs of runs (default: 30)")
    parser.add_argument("--target", default="cpu")
    settings = parser.parse_args(arguments)
    models = [model for model in settings.models if not model.quantised_from]
    for model in models:
        model.build()  # All first, so that no export runs between timings.
    with (
        tempfile.TemporaryDirectory(prefix="kiln-artifacts-") as scratch,
        private_service(Path(scratch, "cache")) as url,
        Client(url) as client,
    ):
        print_table(row for model in models for row in rows(client, model, settings, Path(scratch)))


if __name__ == "__main__":
    main()
