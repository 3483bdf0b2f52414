"""`make demo`: take MiniLM through a real Kiln service, then run the artifact beside the original."""

import tempfile
from pathlib import Path

import kiln
from benchmarks.measure import MAX_ERROR, open_session, relative_error, time_pairs
from benchmarks.service import ServiceError, private_service
from benchmarks.zoo import ZOO, ZooError, ZooModel
from kiln.artifact import LIBRARY_FILE, MODEL_FILE
from kiln.cli.progress import showing_progress
from kiln.cli.terminal import say
from kiln.target import core_count, processor_name

PAIRS = 40


def main() -> None:
    minilm = ZOO["minilm"]
    say(f"Fetching {minilm.repository}")
    model = minilm.build()
    with tempfile.TemporaryDirectory(prefix="kiln-demo-") as scratch:
        _compile(model, minilm, Path(scratch))
        _compare(model, minilm, Path(scratch))


def _compile(model: Path, entry: ZooModel, out: Path) -> None:
    say("Starting `kiln serve`")
    with private_service() as url, kiln.Client(url) as client:
        say(f"POST {url}/compile with {entry.fixed_hints}")
        with showing_progress() as progress:
            # keep "all" shows Kiln's own kernels, even on a processor where ONNX Runtime's are faster.
            job = client.compile(model, entry.fixed_hints, keep="all", progress=progress)
            job.download(out, progress=progress)
        report = job.report()
    say(f"\nPartitions    {len(report.partitions)}, with {len(report.fallback_nodes)} nodes left on ORT")


def _compare(model: Path, entry: ZooModel, out: Path) -> None:
    threads = core_count()
    original = open_session(model, threads)
    compiled = open_session(out / MODEL_FILE, threads, out / LIBRARY_FILE)
    feeds = entry.inputs()
    error = relative_error(compiled.run(None, feeds), original.run(None, feeds))
    speed = time_pairs(lambda: original.run(None, feeds), lambda: compiled.run(None, feeds), PAIRS)
    say(f"Error         {error:.1e} of the largest output")
    say(f"ONNX Runtime  {speed.original_ms:.1f} ms")
    say(f"Kiln          {speed.artifact_ms:.1f} ms")
    say(f"Speed-up      {speed.ratio:.2f}x (median of {PAIRS} pairs, {threads} threads, {processor_name()})")
    if error > MAX_ERROR:
        raise SystemExit(f"The artifact's error is over {MAX_ERROR:g}.")


if __name__ == "__main__":
    try:
        main()
    except (kiln.KilnError, ServiceError, ZooError) as failure:
        raise SystemExit(str(failure)) from None
