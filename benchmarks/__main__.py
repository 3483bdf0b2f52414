"""Compile zoo models over HTTP with keep "all", and print each artifact beside ONNX Runtime."""

import argparse
import os
import tempfile
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path

import httpx2
import onnxruntime

from benchmarks.measure import MAX_ERROR, open_session, relative_error, time_pairs
from benchmarks.service import ServiceError, compile_over_http, connect, private_service
from benchmarks.zoo import ZooError, ZooModel, add_model_argument
from kiln.artifact import LIBRARY_FILE, MODEL_FILE
from kiln.errors import KilnError
from kiln.targets import core_count, processor_name

COLUMNS = ("model", "partitions", "nodes on ORT", "compile s", "error", "ORT ms", "Kiln ms", "speed-up")


def main(arguments: Sequence[str] | None = None) -> int:
    """Return 1 if a model failed to compile or its results differ from the original's."""
    settings = _parser().parse_args(arguments)
    try:
        for model in settings.models:
            model.build()  # All first, so that no export runs between timings.
        with (
            nullcontext(settings.server) if settings.server else private_service() as url,
            connect(url, os.environ.get("KILN_API_KEY")) as client,
            tempfile.TemporaryDirectory(prefix="kiln-artifacts-") as scratch,
        ):
            print(f"{processor_name()}, {settings.threads} threads, ONNX Runtime {onnxruntime.__version__}\n")
            _print_row(COLUMNS)
            _print_row(["---"] * len(COLUMNS))
            folder = settings.out or Path(scratch)
            passed = [_benchmark(client, model, folder / model.name, settings) for model in settings.models]
    except (ZooError, ServiceError) as error:
        raise SystemExit(str(error)) from None
    except httpx2.TransportError as error:
        raise SystemExit(f"Cannot reach the service: {error}") from None
    return 0 if all(passed) else 1


def _benchmark(client: httpx2.Client, model: ZooModel, out_dir: Path, settings: argparse.Namespace) -> bool:
    hints = model.ranged_hints if settings.ranged else model.fixed_hints
    options = {"keep": "all", "threads": settings.threads, "cache": False, "model_id": model.name}
    try:
        compiled = compile_over_http(client, model.build(), hints, options, out_dir)
    except (ServiceError, KilnError) as failure:
        _print_row([model.name, str(failure)])
        return False

    original = open_session(model.build(), settings.threads)
    artifact = open_session(out_dir / MODEL_FILE, settings.threads, out_dir / LIBRARY_FILE)
    feeds = model.inputs()
    error = relative_error(artifact.run(None, feeds), original.run(None, feeds))
    speed = time_pairs(lambda: original.run(None, feeds), lambda: artifact.run(None, feeds), settings.pairs)
    _print_row(
        [
            model.name,
            str(len(compiled.report.partitions)),
            str(len(compiled.report.fallback_nodes)),
            f"{compiled.seconds:.0f}",
            f"{error:.1e}" + ("" if error <= MAX_ERROR else " WRONG"),
            f"{speed.original_ms:.1f}",
            f"{speed.artifact_ms:.1f}",
            f"{speed.ratio:.2f}x",
        ]
    )
    return error <= MAX_ERROR


def _print_row(cells: Sequence[str]) -> None:
    """Print a Markdown row at once, since the next one may be minutes away."""
    padded = (cell.ljust(max(len(title), 10)) for cell, title in zip(cells, COLUMNS, strict=False))
    print(f"| {' | '.join(padded)} |", flush=True)


def _parser() -> argparse.ArgumentParser:
    def count(text: str) -> int:
        if int(text) < 1:
            raise argparse.ArgumentTypeError("must be 1 or more")
        return int(text)

    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add_model_argument(parser)
    parser.add_argument(
        "--threads", type=count, default=core_count(), help="for both sides (default: all cores)"
    )
    parser.add_argument("--pairs", type=count, default=30, help="timed pairs of runs (default: 30)")
    parser.add_argument("--ranged", action="store_true", help="compile for batch 1..8 and sequence 1..512")
    parser.add_argument("--out", type=Path, metavar="DIR", help="keep the unpacked artifacts in DIR/NAME")
    parser.add_argument(
        "--server", metavar="URL", help="use this service, with KILN_API_KEY if set, in place of starting one"
    )
    return parser


if __name__ == "__main__":
    raise SystemExit(main())
