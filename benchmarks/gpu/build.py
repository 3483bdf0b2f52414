"""The first half, which needs no GPU: build artifacts, check their device code, and write a bundle."""

import argparse
import os
import random
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from benchmarks.gpu import bundle, models
from benchmarks.gpu.bundle import Index, NodeCase, Variant
from benchmarks.gpu.device_code import inspect_levels, judge_kernels, slow_code
from benchmarks.gpu.originals import write_original
from benchmarks.measure import print_table
from kiln.artifact import DATA_FILE, LIBRARY_FILE, MODEL_FILE, REPORT_FILE
from kiln.compiler.pipeline import compile_model
from kiln.compiler.support.cache import cache_dir
from kiln.compiler.support.disposable import Failure, attempt
from kiln.spec.report import Report
from kiln.spec.request import CompileRequest
from kiln.target import Target, levels_here

BUILD_SECONDS = 1800
CALIBRATION_SEEDS = range(100, 104)  # The second half's inputs have other seeds.
_COLUMNS = (
    "launches",
    "matmul FLOPs on tensor cores",
    "by wgmma",
    "attention kernels",
    "most registers",
    "bytes spilled",
)


def compile_unverified(
    model: Path,
    folder: Path,
    target: str,
    precision: str = "fp32",
    hints: Mapping[str, object] | None = None,
    samples: Sequence[Path] = (),
) -> Report:
    request = CompileRequest.parse(hints, target, {"verify": False, "precision": precision})
    report = compile_model(model, request, folder, samples=samples)
    # Test vectors do not compress, and the second half makes its own.
    for path in folder.iterdir():
        if path.is_dir():
            shutil.rmtree(path)
        elif path.name not in (MODEL_FILE, DATA_FILE, LIBRARY_FILE, REPORT_FILE):
            path.unlink()
    return report


@dataclass
class Bundler:
    root: Path
    target: str
    index: Index = field(default_factory=lambda: Index([], [], []))
    faults: list[str] = field(default_factory=list)

    def add_variant(self, variant: Variant, hints: Mapping[str, int]) -> dict[str, str]:
        """Returns its row of the table."""
        started = time.monotonic()
        with tempfile.TemporaryDirectory(prefix="kiln-gpu-") as scratch:
            result = attempt(partial(self._build, variant, hints, Path(scratch)), BUILD_SECONDS)
        if isinstance(result, Failure):
            result = dict.fromkeys(_COLUMNS, ""), [result.message]
        else:
            self.index.variants.append(variant)
        cells, faults = result
        self.faults += [f"{variant.name}: {fault}" for fault in faults]
        seconds = f"{time.monotonic() - started:.0f}"
        return {"artifact": variant.name, **cells, "s": seconds, "verdict": "FAILED" if faults else "ok"}

    def _build(
        self, variant: Variant, hints: Mapping[str, int], scratch: Path
    ) -> tuple[dict[str, str], list[str]]:
        # With no cached kernels nvcc has to run, and it leaves behind the PTX that went into the artifact.
        (cache_dir() / "zig").mkdir(parents=True, exist_ok=True)
        (scratch / "zig").symlink_to(cache_dir() / "zig")
        os.environ["KILN_CACHE_DIR"] = str(scratch)
        os.environ["NVCC_APPEND_FLAGS"] = (
            f"{os.environ.get('NVCC_APPEND_FLAGS', '')} --keep --keep-dir {scratch}"
        )
        samples = []
        if variant.precision == "int8":
            for seed in CALIBRATION_SEEDS[: max(len(CALIBRATION_SEEDS) // variant.batch, 1)]:
                samples.append(scratch / f"{seed}.npz")
                feeds = self.index.original_of(variant).feeds(variant.batch, seed)
                np.savez(samples[-1], allow_pickle=False, **feeds)
        model, folder = self.root / variant.model / bundle.ORIGINAL_FILE, self.root / variant.name
        report = compile_unverified(model, folder, self.target, variant.precision, hints, samples)
        levels = inspect_levels(scratch)
        calls = [call for partition in report.partitions for call in partition.calls]
        nodes = [node for partition in report.partitions for node in partition.nodes]
        softmaxes = sum(
            node.op_type == "Softmax" for node in nodes
        )  # In these models, each is an attention's.
        # The report lists the launches of one level. Of any other, the tensor cores' kernels are checked.
        *others, code = sorted(levels, key=lambda level: all(call.kernel in level for call in calls))
        has_wgmma = levels_here(Target.named(report.target or self.target))[-1].has_wgmma
        cells, faults = judge_kernels(calls, code, variant.precision, softmaxes, has_wgmma=has_wgmma)
        for level in others:
            faults += slow_code({name: each for name, each in level.items() if each.mma_types})
        if report.fallback_nodes or len(report.partitions) != 1:
            reasons = "; ".join(f"{node.op_type}: {node.reason}" for node in report.fallback_nodes[:2])
            left = len(report.fallback_nodes)
            faults.insert(0, f"not whole: {len(report.partitions)} partitions, {left} nodes left ({reasons})")
        return cells, faults

    def add_decoder(self, **sizes: int) -> None:
        folder = self.root / bundle.DECODER
        with tempfile.TemporaryDirectory(prefix="kiln-gpu-") as scratch:
            models.write_decoder(model := Path(scratch, "decoder.onnx"), **sizes)
            build = partial(compile_unverified, model, folder, self.target, "fp16", models.DECODER_HINTS)
            if isinstance(report := attempt(build, BUILD_SECONDS), Failure) or report.fallback_nodes:
                reason = report.message if isinstance(report, Failure) else report.fallback_nodes[0].reason
                self.faults.append(f"{bundle.DECODER}: {reason}")
                shutil.rmtree(folder, ignore_errors=True)
            else:
                models.write_step(model, folder)

    def add_node_cases(self, count: int) -> None:
        """The first `count` that Kiln takes whole. Those that it declines are passed over."""
        cases = _sampled_cases()
        while len(self.index.cases) < count and (case := next(cases, None)):
            if (outputs := case.reference()) is None:
                continue
            folder = self.root / case.name
            with tempfile.TemporaryDirectory(prefix="kiln-gpu-") as scratch:
                model, sample = Path(scratch, "case.onnx"), Path(scratch, "sample.npz")
                onnx.save(case.model, model)
                np.savez(sample, **case.feeds)
                build = partial(compile_unverified, model, folder, self.target, samples=[sample])
                report = attempt(build, BUILD_SECONDS)
            if isinstance(report, Failure) or report.repairs:
                reason = report.message if isinstance(report, Failure) else report.repairs[0].reason
                self.faults.append(f"{case.name}: {reason}")
                count -= 1  # or a broken toolchain would be tried on every case
            elif report.partitions and not report.fallback_nodes:
                expected = {value.name: x for value, x in zip(case.model.graph.output, outputs, strict=True)}
                bundle.save_vectors(folder / bundle.VECTORS_FILE, case.feeds, expected)
                self.index.cases.append(NodeCase(case.name, case.rtol, case.atol))
                continue
            shutil.rmtree(folder, ignore_errors=True)


def _sampled_cases() -> Iterator[Any]:
    """Small cases that numpy can hold, in a seeded order that takes one of each op before a second of any."""
    from tests.conformance.cases import node_cases

    def is_plain(array: object) -> bool:
        if not isinstance(array, np.ndarray):
            return False
        return array.dtype.isbuiltin == 1 and array.dtype.kind in "biuf" and array.nbytes <= 1 << 16

    cases = [c for c in node_cases() if c.feeds and all(map(is_plain, [*c.feeds.values(), *c.expected]))]
    random.Random(0).shuffle(cases)
    by_op: dict[str, list[Any]] = {}
    for case in cases:
        if not case.expanded:
            by_op.setdefault(case.model.graph.node[-1].op_type, []).append(case)
    for turn in range(max(map(len, by_op.values()))):
        yield from (each[turn] for each in by_op.values() if turn < len(each))


def _rows(bundler: Bundler, settings: argparse.Namespace) -> Iterator[dict[str, str]]:
    for name in settings.models:
        inputs = {key: list(array.shape[1:]) for key, array in models.SOURCES[name].inputs().items()}
        model, generated = onnx.load(models.SOURCES[name].build()), settings.weights == "generated"
        bundler.index.originals.append(
            write_original(model, inputs, bundler.root / name, generated=generated)
        )
    for variant in bundle.selected_variants(settings):
        yield bundler.add_variant(variant, models.SOURCES[variant.model].sizes({"batch_size": variant.batch}))


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu.build", description=__doc__)
    bundle.add_selection_arguments(parser)
    parser.add_argument("--target", default="cuda-sm_90")
    parser.add_argument(
        "--weights",
        choices=("generated", "real"),
        default="generated",
        help="generated ones also give OUT.tar.xz, which is small; real ones give only the folder",
    )
    parser.add_argument("--cases", type=int, default=60, help="node cases to build (default: 60)")
    parser.add_argument("--out", type=Path, default=Path("build/gpu"), help="default: build/gpu")
    settings = parser.parse_args(arguments)
    root, archive = settings.out.absolute(), Path(f"{settings.out}.tar.xz")
    if (root / bundle.INDEX_FILE).exists():
        shutil.rmtree(root)
        archive.unlink(missing_ok=True)
    elif root.exists() and any(root.iterdir()):
        parser.error(f"{root} holds files that are not a bundle. Name another folder with --out.")
    root.mkdir(parents=True, exist_ok=True)

    bundler = Bundler(root, settings.target)
    try:
        print_table(_rows(bundler, settings))
        if settings.models and "fp16" in settings.precisions:
            bundler.add_decoder()
        if settings.cases:
            bundler.add_node_cases(settings.cases)
    finally:
        bundler.index.write(root)
    print(
        f"\n{len(bundler.index.variants)} artifacts and {len(bundler.index.cases)} node cases are in {root}"
    )
    print(*bundler.faults, sep="\n", file=sys.stderr, flush=True)
    if settings.weights == "generated":
        bundle.pack(root, archive)
        print(f"{archive} has {archive.stat().st_size / 2**20:.1f} MiB")
    return 1 if bundler.faults else 0


if __name__ == "__main__":
    sys.exit(main())
