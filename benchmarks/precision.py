"""Compile zoo models in each precision, and race them with the fp32 artifact, ONNX Runtime and OpenVINO."""

import argparse
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks import sentences
from benchmarks.baselines import PAUSE_SECONDS, has_openvino, openvino_runner
from benchmarks.measure import calls_for_a_sample, open_session, print_table, relative_error, time_pairs
from benchmarks.quantised_files import quantised_files
from benchmarks.service import compile_over_http, private_service
from benchmarks.zoo import Images, Tokens, ZooModel, add_model_argument, add_sizes_argument
from kiln import Client
from kiln.artifact import LIBRARY_FILE, MODEL_FILE
from kiln.target import core_count

CALIBRATED, QDQ = "int8-calibrated", "int8-qdq"  # The second is the baselines' own file, compiled as it is.
PRECISIONS = ("fp16", "bf16", "int8", CALIBRATED, QDQ)
SAMPLES = 4

Run = Callable[[], object]


def rows(
    client: Client, model: ZooModel, settings: argparse.Namespace, folder: Path
) -> Iterator[Mapping[str, str]]:
    sizes, threads, has_convolutions = (
        model.sizes(settings.sizes),
        core_count(),
        isinstance(model.signature, Images),
    )
    path, feeds = model.build(), model.timed_inputs(**sizes)
    samples = [
        model.inputs(seed=seed, **sizes) for seed in range(1, SAMPLES + 1)
    ]  # Seed 0 is what is measured.
    for number, sample in enumerate(samples):
        np.savez(folder / f"{number}.npz", allow_pickle=False, **sample)
    real = list(sentences.tokenised(model, feeds)) if isinstance(model.signature, Tokens) else [feeds]
    original, wide = open_session(path, threads), None
    # Convolutions need samples, and the rest gains nothing from them.
    usual = ("fp16", "bf16", *((CALIBRATED, QDQ) if has_convolutions else ("int8",)))
    for precision in ("fp32", *(settings.precisions or usual)):
        out, name = folder / f"{model.name}-{precision}", precision.partition("-")[0]
        files = quantised_files(path, samples, has_convolutions=has_convolutions) if name == "int8" else []
        options = {"keep": "all", "precision": "fp32" if precision == QDQ else name, "cache": False}
        given = [folder / f"{number}.npz" for number in range(SAMPLES) if precision == CALIBRATED]
        source = files[0] if precision == QDQ else path
        compiled = compile_over_http(client, source, sizes, options, out, settings.target, given)
        session = open_session(out / MODEL_FILE, threads, out / LIBRARY_FILE)
        ours, section = partial(session.run, None, feeds), compiled.report.precision
        wide = wide or ours
        race = partial(_against_fastest, ours, settings.pairs)
        speed = time_pairs(
            partial(original.run, None, feeds), ours, settings.pairs, calls=calls_for_a_sample(ours)
        )
        has_bf16 = name == "bf16" and str(compiled.report.target).endswith("bf16")
        openvino = [(file, "f32") for file in files] or [(path, "bf16")] * has_bf16
        yield {
            "model": model.name,
            "precision": precision,
            "target": str(compiled.report.target),
            "MB": f"{sum(file.stat().st_size for file in out.glob(f'{MODEL_FILE}*')) / 1e6:.1f}",
            "error": f"{relative_error(ours(), original.run(None, feeds)):.0e}",
            "cosine": f"{min(sentences.cosine(session, original, each) for each in real):.4f}",
            "ms": f"{speed.artifact_ms:.3g}",
            "vs ORT fp32": f"{speed.ratio:.2f}x",
            "vs Kiln fp32": race([wide] if precision != "fp32" else []),
            "vs ORT int8": race(partial(open_session(file, threads).run, None, feeds) for file in files),
            "vs OpenVINO": race(
                (
                    openvino_runner(file, feeds, threads, floats)
                    for file, floats in openvino
                    if has_openvino()
                ),
                PAUSE_SECONDS,
            ),
            "nodes narrow, returned": f"{len(section.nodes)}, {len(section.fp32_nodes)}" if section else "",
            "compile s": f"{compiled.seconds:.0f}",
        }


def _against_fastest(ours: Run, pairs: int, baselines: Iterable[Run | None], pause: float = 0.0) -> str:
    calls = calls_for_a_sample(ours)
    ratios = [
        time_pairs(baseline, ours, pairs, pause=pause, calls=calls).ratio
        for baseline in baselines
        if baseline
    ]
    return f"{min(ratios):.2f}x" if ratios else ""


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.precision", description=__doc__)
    add_model_argument(parser)
    add_sizes_argument(parser)
    parser.add_argument(
        "--precisions", nargs="+", choices=PRECISIONS, help="default: those that suit each model"
    )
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
