"""Compile models over HTTP with keep "all", and print each artifact beside ONNX Runtime and OpenVINO."""

import argparse
import statistics
import tempfile
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime

from benchmarks import baselines, generated, padding
from benchmarks.chart import speedup_chart
from benchmarks.footprint import measure_footprint
from benchmarks.measure import (
    MAX_ERROR,
    allowed_error,
    calls_for_a_sample,
    open_session,
    print_table,
    relative_error,
    time_pairs,
)
from benchmarks.published import PUBLISHED, PublishedModel, spectrogram
from benchmarks.service import Compiled, ServiceError, compile_over_http, private_service
from benchmarks.zoo import ZOO, Feeds, ZooError, ZooModel, add_model_argument, add_sizes_argument
from kiln import Client
from kiln.artifact import LIBRARY_FILE, MODEL_FILE
from kiln.base.errors import KilnError
from kiln.target import core_count, processor_name


@dataclass
class Benchmark:
    client: Client
    settings: argparse.Namespace
    folder: Path
    threads: int
    passed: bool = True
    # By group, model and baseline.
    ratios: defaultdict[str, dict[str, dict[str, float]]] = field(default_factory=lambda: defaultdict(dict))

    def compile(
        self, path: Path, hints: Mapping[str, object], name: str, samples: Sequence[Path] = (), **more: object
    ) -> Compiled:
        options = {"keep": "all", "threads": self.threads, "cache": False, "tune_seconds": self.settings.tune}
        return compile_over_http(
            self.client, path, hints, {**options, **more}, self.folder / name, self.settings.target, samples
        )

    def session(self, name: str) -> onnxruntime.InferenceSession:
        return open_session(self.folder / name / MODEL_FILE, self.threads, self.folder / name / LIBRARY_FILE)

    def zoo_row(self, model: ZooModel) -> dict[str, str]:
        sizes = model.sizes(self.settings.sizes)
        path, feeds, name = model.build(), model.inputs(**sizes), model.name
        compiled = self.compile(path, sizes, name)
        ours, theirs = self.session(name), open_session(path, self.threads)
        expected = theirs.run(None, feeds)
        error = relative_error(ours.run(None, feeds), expected)
        cells = self.result(name, compiled, error, allowed_error(model, feeds, expected))
        feeds = model.timed_inputs(**sizes)
        cells |= self.race(name, path, feeds, ours, theirs, "real fp32" * model.counts_in_mean)
        if self.settings.ranged:
            self.compile(path, model.ranged_hints, f"{name}-ranged")
            fixed, ranged = (
                partial(each.run, None, feeds) for each in (ours, self.session(f"{name}-ranged"))
            )
            speed = time_pairs(fixed, ranged, self.settings.pairs, calls=calls_for_a_sample(fixed))
            cells["ranged vs fixed"] = f"{speed.ratio:.2f}x"
        if self.settings.retrained:
            generated.save_retrained(path, self.folder / "retrained.onnx")
            again = self.compile(self.folder / "retrained.onnx", sizes, "retrained")
            counts = again.report.kernel_counts
            cells["with new weights"] = (
                f"{again.seconds:.1f} ({counts.reused} kernels reused, {counts.built} built)"
            )
        return cells

    def padded_row(self, model: ZooModel) -> dict[str, str]:
        def compiled(
            path: Path, hints: Mapping[str, object], name: str, options: Mapping[str, object]
        ) -> onnxruntime.InferenceSession:
            self.compile(path, hints, name, (), **options)
            return self.session(name)

        cells, is_right = padding.padded_row(model, compiled, self.threads, self.settings.pairs)
        self.passed &= is_right
        return cells

    def published_row(self, model: PublishedModel) -> dict[str, str]:
        path, feeds, name, sample = model.build(), model.inputs(1), model.name, self.folder / "sample.npz"
        np.savez(sample, allow_pickle=False, **model.inputs(0))
        compiled = self.compile(path, {}, name, [sample])
        ours, theirs = self.session(name), open_session(path, self.threads)

        def error_of(session: onnxruntime.InferenceSession, given: Feeds) -> float:
            results = (each.run(None, given) for each in (session, theirs))
            return relative_error(
                *(list(map(spectrogram, r)) if model.compares_spectra else r for r in results)
            )

        cases, allowed = [feeds, *model.other_inputs()], MAX_ERROR
        if model.compares_spectra:
            plain = open_session(path, self.threads, optimize=False)
            allowed += 2 * max(error_of(plain, given) for given in cases)
        cells = self.result(name, compiled, max(error_of(ours, given) for given in cases), allowed)
        return cells | self.race(name, path, feeds, ours, theirs, "published")

    def result(self, name: str, compiled: Compiled, error: float, allowed: float) -> dict[str, str]:
        self.passed &= error <= allowed
        report = compiled.report
        return {
            "model": name,
            "partitions, nodes on ORT": f"{len(report.partitions)}, {len(report.fallback_nodes)}",
            "error": f"{error:.0e}" + ("" if error <= allowed else " WRONG"),
            "compile s": f"{compiled.seconds:.1f}",
        }

    def race(
        self,
        name: str,
        path: Path,
        feeds: Feeds,
        artifact: onnxruntime.InferenceSession,
        original: onnxruntime.InferenceSession,
        group: str,
    ) -> dict[str, str]:
        """The model counts in the mean of `group`, if that is not empty."""
        ours = partial(artifact.run, None, feeds)
        race = partial(time_pairs, pairs=self.settings.pairs, calls=calls_for_a_sample(ours))
        speed = race(partial(original.run, None, feeds), ours)
        ratios, baseline_cells = {"vs ORT": speed.ratio}, {}
        if baselines.has_openvino():
            baseline_cells["vs OpenVINO"] = "it cannot run it"
            if baseline := baselines.openvino_runner(path, feeds, self.threads):
                ratios["vs OpenVINO"] = race(baseline, ours, pause=baselines.PAUSE_SECONDS).ratio
            del baseline
        if group:
            self.ratios[group][name] = ratios
        before = measure_footprint(path, None, feeds, self.threads)
        after = measure_footprint(
            self.folder / name / MODEL_FILE, self.folder / name / LIBRARY_FILE, feeds, self.threads
        )
        return {
            "ORT ms": f"{speed.original_ms:.3g}",
            "Kiln ms": f"{speed.artifact_ms:.3g}",
            "vs ORT": "",
            **baseline_cells,
            **{title: f"{ratio:.2f}x" for title, ratio in ratios.items()},
            "load s (ORT)": f"{after.load_seconds:.2f} ({before.load_seconds:.2f})",
            "peak MB (ORT)": f"{after.peak_megabytes:.0f} ({before.peak_megabytes:.0f})",
        }

    def run(self) -> bool:
        print(f"\n{processor_name()}, {self.threads} thread(s), ONNX Runtime {onnxruntime.__version__}\n")
        print_table(self.zoo_row(each) for each in self.settings.models if isinstance(each, ZooModel))
        print()
        print_table(
            self.published_row(each) for each in self.settings.models if isinstance(each, PublishedModel)
        )
        print()
        print_table(self.padded_row(each) for each in self.settings.models if each.name in padding.ENCODERS)
        for group, models in self.ratios.items():
            by_baseline: defaultdict[str, list[float]] = defaultdict(list)
            for title, ratio in (pair for ratios in models.values() for pair in ratios.items()):
                by_baseline[title].append(ratio)
            means = (f"{statistics.geometric_mean(each):.2f}x {title}" for title, each in by_baseline.items())
            print(f"\nGeometric mean of the {group} models: {', '.join(means)}")
        if self.settings.chart and self.ratios:
            title = f"Kiln's speed-up on {self.threads} thread(s), {processor_name()}"
            speedups = {name: ratios for models in self.ratios.values() for name, ratios in models.items()}
            self.settings.chart.write_text(speedup_chart(title, speedups), encoding="utf-8")
        return self.passed


def main(arguments: Sequence[str] | None = None) -> int:
    """Return 1 if a model failed to compile or its results differ from the original's."""
    settings = _parser().parse_args(arguments)
    try:
        for model in settings.models:
            model.build()  # All first, so that no export runs between timings.
        with (
            tempfile.TemporaryDirectory(prefix="kiln-artifacts-") as scratch,
            nullcontext(settings.server)
            if settings.server
            else private_service(Path(scratch, "cache")) as url,
            Client(url) as client,
        ):
            runs = [Benchmark(client, settings, settings.out or Path(scratch), n) for n in settings.threads]
            # The kernel cache starts empty, but the linker's set-up, once for a worker, is no model's cost.
            generated.save_identity(Path(scratch, "first.onnx"))
            runs[0].compile(Path(scratch, "first.onnx"), {}, "first")
            passed = [benchmark.run() for benchmark in runs]
    except (ZooError, ServiceError, KilnError) as error:
        raise SystemExit(str(error)) from None
    return 0 if all(passed) else 1


def _parser() -> argparse.ArgumentParser:
    def count(text: str) -> int:
        if int(text) < 1:
            raise argparse.ArgumentTypeError("must be 1 or more")
        return int(text)

    def counts(text: str) -> list[int]:
        return [count(item) for item in text.split(",")]

    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add_model_argument(parser, {**ZOO, **PUBLISHED})
    add(
        "--threads",
        type=counts,
        default=[core_count()],
        help="for all sides, such as 1,2 (default: all cores)",
    )
    add("--pairs", type=count, default=30, help="timed pairs of runs (default: 30)")
    add_sizes_argument(parser)
    add("--target", default="cpu", help="to cap OpenVINO likewise, set ONEDNN_MAX_CPU_ISA")
    add("--tune", type=float, default=0, metavar="SECONDS", help="the option tune_seconds")
    add("--ranged", action="store_true", help="also compile for batch 1..8 and sequence 1..512")
    add("--retrained", action="store_true", help="also time a compile with other weights")
    add("--chart", type=Path, metavar="SVG", help="draw the real models' speed-ups in this file")
    add("--out", type=Path, metavar="DIR", help="keep the unpacked artifacts in DIR/NAME")
    add(
        "--server", metavar="URL", help="use this service, with KILN_API_KEY if set, in place of starting one"
    )
    return parser


if __name__ == "__main__":
    raise SystemExit(main())
