"""Time `kiln compile` on the zoo with an empty kernel cache, by turns with an earlier commit."""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from benchmarks.measure import print_table
from benchmarks.zoo import ZOO, ZooModel, add_model_argument

REPOSITORY = Path(__file__).parent.parent


def compile_seconds(checkout: Path, model: ZooModel, scratch: Path) -> float:
    """From the start of the process to its end. The linker's own cache stays, as it would on a worker."""
    cache = scratch / "caches" / checkout.name
    for folder in (cache / "kernels", scratch / "artifact"):
        shutil.rmtree(folder, ignore_errors=True)
    command = [sys.executable, "-m", "kiln", "compile", str(model.build()), "--keep", "all"]
    command += ["--shapes", json.dumps(model.fixed_hints), "-o", str(scratch / "artifact")]
    environment = os.environ | {"KILN_CACHE_DIR": str(cache), "PYTHONPATH": str(checkout)}
    start = time.perf_counter()
    subprocess.run(command, cwd=checkout, env=environment, check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - start


def rows(settings: argparse.Namespace, scratch: Path) -> Iterator[Mapping[str, str]]:
    earlier = scratch / "earlier"
    archive = scratch / "earlier.tar"
    subprocess.run(["git", "archive", "--output", archive, settings.against], cwd=REPOSITORY, check=True)
    shutil.unpack_archive(archive, earlier)
    checkouts = (earlier, REPOSITORY)
    for checkout in checkouts:
        compile_seconds(checkout, ZOO["mlp"], scratch)  # Sets up the linker.

    def row(name: str, before: float, now: float, ratio: float) -> Mapping[str, str]:
        return {"model": name, "before s": f"{before:.1f}", "now s": f"{now:.1f}", "ratio": f"{ratio:.2f}"}

    total_before = total_now = 0.0
    for model in settings.models:
        pairs = [[compile_seconds(each, model, scratch) for each in checkouts] for _ in range(settings.pairs)]
        before, now = map(statistics.median, zip(*pairs, strict=True))
        total_before, total_now = total_before + before, total_now + now
        yield row(model.name, before, now, statistics.median(new / old for old, new in pairs))
    yield row("total", total_before, total_now, total_now / total_before)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.compile_time", description=__doc__)
    add_model_argument(parser)
    parser.add_argument("--against", required=True, metavar="COMMIT")
    parser.add_argument("--pairs", type=int, default=3)
    with tempfile.TemporaryDirectory() as scratch:
        print_table(rows(parser.parse_args(arguments), Path(scratch)))


if __name__ == "__main__":
    main()
