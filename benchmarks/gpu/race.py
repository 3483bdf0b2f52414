"""The second half, for a GPU host: check a bundle's artifacts, and race them against their rivals."""

import argparse
import json
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Protocol

from numpy.typing import NDArray

from benchmarks.gpu import bundle, decode_step, means, rivals
from benchmarks.gpu.bundle import Arrays, Index, Variant
from benchmarks.gpu.kernel_times import kernel_rows
from benchmarks.gpu.values import Check, Outcome, run_checks, sanitize
from benchmarks.measure import (
    MAX_ERROR,
    calls_for_a_sample,
    open_session,
    print_table,
    relative_error,
    time_pairs,
)

SEEDS = (0, 1)
SANITIZERS = ("memcheck", "racecheck", "synccheck", "initcheck")
# PyTorch keeps its residual stream narrow too, so it errs more. This is to catch a different network.
BASELINE_ERRORS = {"fp32": MAX_ERROR, "tf32": 5e-2, "fp16": 5e-2, "bf16": 0.2}
# Plain PyTorch has no int8 on CUDA, so int8 meets its fastest type.
BASELINE_PRECISIONS = {"fp32": "fp32", "tf32": "tf32", "fp16": "fp16", "bf16": "bf16", "int8": "fp16"}
ALL_CORES = 0


class Side(Protocol):
    def __call__(self) -> object:
        """What is timed."""

    def outputs(self) -> list[NDArray[Any]]:
        """Of a new call, on the host."""


@dataclass(frozen=True)
class FromHost:
    run: Callable[[Arrays], list[NDArray[Any]]]
    feeds: Arrays

    def outputs(self) -> list[NDArray[Any]]:
        return self.run(self.feeds)

    __call__ = outputs


@dataclass
class Trial:
    root: Path
    scratch: Path
    index: Index
    faults: list[str] = field(default_factory=list)
    ratios: dict[tuple[str, Variant], float] = field(default_factory=dict)  # over each rival

    def vectors(self, variant: Variant, seed: int) -> Path:
        """Inputs, with the original's results on ONNX Runtime."""
        path = self.scratch / f"{variant.model}-{variant.batch}-{seed}.npz"
        if not path.exists():
            session = open_session(self.root / variant.model / bundle.ORIGINAL_FILE, ALL_CORES)
            feeds = self.index.original_of(variant).feeds(variant.batch, seed)
            names = [output.name for output in session.get_outputs()]
            bundle.save_vectors(path, feeds, dict(zip(names, session.run(names, feeds), strict=True)))
        return path

    def variant_check(self, variant: Variant) -> Check:
        """At the tolerance that a compile on a GPU would have held the artifact to."""
        folder = self.root / variant.name
        precision = json.loads((folder / "report.json").read_bytes())["precision"]
        vectors = [str(self.vectors(variant, seed)) for seed in SEEDS]
        return Check(str(folder), vectors, precision["rtol"] if precision else MAX_ERROR)

    def case_checks(self) -> list[Check]:
        folders = {self.root / case.name: case for case in self.index.cases}
        return [Check(str(at), [str(at / bundle.VECTORS_FILE)], c.rtol, c.atol) for at, c in folders.items()]

    def tally(self, what: str, checks: Sequence[Check], outcomes: Iterator[Outcome]) -> list[Outcome]:
        results = list(outcomes)
        for check, outcome in zip(checks, results, strict=True):
            if outcome.fault:
                self.fail(f"{Path(check.folder).name} ({what}): {outcome.fault}")
        print(f"{what}: {sum(not each.fault for each in results)} of {len(results)} pass", flush=True)
        return results

    def fail(self, fault: str) -> None:
        self.faults.append(fault)
        print(fault, file=sys.stderr, flush=True)

    def races(self, variant: Variant, pairs: int) -> Iterator[dict[str, str]]:
        """A row for each rival. A side that is wrong proves nothing, so it is a fault and is not timed."""
        feeds, expected = bundle.load_vectors(self.vectors(variant, SEEDS[0]))
        precision = BASELINE_PRECISIONS[variant.precision]
        for rival, theirs, ours in self._sides(variant, feeds, next(iter(expected.values())).shape):
            their_error, error = (
                relative_error(s.outputs(), list(expected.values())) for s in (theirs, ours)
            )
            if their_error > BASELINE_ERRORS[precision]:
                self.fail(f"{variant.name}: {rival} is off by {their_error:.1e}")
            elif error > self.variant_check(variant).rtol:
                self.fail(f"{variant.name}: beside {rival}, the artifact is off by {error:.1e}")
            else:
                speed = time_pairs(theirs, ours, pairs, calls=calls_for_a_sample(ours))
                self.ratios[rival, variant] = speed.ratio
                yield {
                    "artifact": variant.name,
                    "error": f"{error:.0e}",
                    "ms": f"{speed.artifact_ms:.3f}",
                    "rival": f"{rival} ({precision})",
                    "its error": f"{their_error:.0e}",
                    "its ms": f"{speed.original_ms:.3f}",
                    "speed-up": f"{speed.ratio:.2f}x",
                }

    def _sides(
        self, variant: Variant, feeds: Arrays, shape: Sequence[int]
    ) -> Iterator[tuple[str, Side, Side]]:
        """Each rival's name, its call, and the artifact's. Only fp16 meets them all."""
        from benchmarks.gpu import baseline

        original, precision = self.index.original_of(variant), BASELINE_PRECISIONS[variant.precision]
        network = baseline.network(original.name, original.read_weights(self.root), precision, "cuda")
        model, library = self.root / variant.name / "model.onnx", self.root / variant.name / "kernels.so"
        ours = FromHost(partial(open_session(model, ALL_CORES, library).run, None), feeds)
        # Captured on other inputs, so that a graph which ignored its own would show.
        others = original.feeds(variant.batch, SEEDS[1])
        yield "PyTorch", FromHost(baseline.Replay(network, others, shape), feeds), ours
        if variant.precision != "fp16":
            return
        network = baseline.compiled(network)
        yield means.COMPILED, FromHost(baseline.Replay(network, others, shape), feeds), ours
        if not rivals.has_cuda_provider():
            return
        resident = rivals.Resident(rivals.cuda_session(model, library), feeds)
        yield means.RESIDENT, baseline.ResidentReplay(network, feeds), resident
        if not (halved := self.scratch / f"{variant.model}-fp16.onnx").exists():
            rivals.write_in_float16(self.root / variant.model / bundle.ORIGINAL_FILE, halved)
        yield "ONNX Runtime", FromHost(partial(rivals.cuda_session(halved).run, None), feeds), ours


def _race_all(trial: Trial, variants: Sequence[Variant], pairs: int) -> None:
    print()
    print_table(row for variant in variants for row in trial.races(variant, pairs))
    print()
    print_table(means.mean_rows(trial.ratios))
    print()
    if not rivals.has_cuda_provider():
        print("Without onnxruntime-gpu, its CUDA provider and resident tensors were not raced.")
    elif (folder := trial.root / bundle.DECODER).exists():
        session = rivals.cuda_session(folder / "model.onnx", folder / "kernels.so")
        error, row = decode_step.time_step(session, folder, pairs)
        print_table([row])
        if error > decode_step.MOST_ERROR:
            trial.fail(f"The decode step is off by {error:.1e}")


def run(trial: Trial, variants: Sequence[Variant], settings: argparse.Namespace) -> None:
    checks, cases = list(map(trial.variant_check, variants)), [] if settings.no_cases else trial.case_checks()
    if not checks and not cases:
        raise SystemExit("The bundle has nothing that these arguments select.")
    outcomes = trial.tally("values", checks, run_checks(checks))
    case_outcomes = trial.tally("node cases", cases, run_checks(cases))
    # A wrong artifact's time means nothing.
    right = {variant: each.error for variant, each in zip(variants, outcomes, strict=True) if not each.fault}
    if settings.pairs:
        _race_all(trial, list(right), settings.pairs)
    else:
        print_table({"artifact": variant.name, "error": f"{error:.0e}"} for variant, error in right.items())
    for variant in right if settings.profile else ():
        print(f"\n{variant.name}\n")
        feeds, _ = bundle.load_vectors(trial.vectors(variant, SEEDS[0]))
        print_table(kernel_rows(trial.root / variant.name, feeds))

    sanitizer = shutil.which("compute-sanitizer")
    if settings.sanitizers and not sanitizer:
        print("compute-sanitizer is not on PATH, so it was not run.")
    watched = [
        c for c, each in zip([*checks, *cases], [*outcomes, *case_outcomes], strict=True) if not each.fault
    ]
    for tool in settings.sanitizers if sanitizer and watched else ():
        command = [str(sanitizer), "--tool", tool, "--error-exitcode", "1", "--print-limit", "5"]
        trial.tally(tool, watched, sanitize(watched, command))


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu.race", description=__doc__)
    parser.add_argument("bundle", type=Path, help="the first half's folder, or its archive")
    bundle.add_selection_arguments(parser)
    parser.set_defaults(batches=None)
    parser.add_argument("--pairs", type=int, default=50, help="timed pairs (default: 50); 0 needs no PyTorch")
    parser.add_argument("--no-cases", action="store_true", help="leave out the node cases")
    parser.add_argument("--profile", action="store_true", help="print each kernel's time")
    parser.add_argument(
        "--sanitizers",
        nargs="*",
        choices=SANITIZERS,
        default=SANITIZERS[:1],
        help="compute-sanitizer's tools (default: memcheck); name none to run none",
    )
    settings = parser.parse_args(arguments)

    def is_selected(name: str) -> bool:
        match name.split("-"):
            case [model, precision, batch]:
                in_batches = not settings.batches or int(batch) in settings.batches
                return model in settings.models and precision in settings.precisions and in_batches
            case _:
                return name in settings.models or name not in bundle.MODELS

    with tempfile.TemporaryDirectory(prefix="kiln-gpu-") as scratch:
        root = settings.bundle.absolute()
        if root.is_file():
            root = Path(scratch, "bundle")
            bundle.unpack(settings.bundle, root, is_selected)
        if not (root / bundle.INDEX_FILE).exists():
            parser.error(f"{settings.bundle} is not a bundle. Write one with: make benchmark-gpu-build")
        trial = Trial(root, Path(scratch), Index.read(root))
        run(trial, [variant for variant in trial.index.variants if is_selected(variant.name)], settings)
    return 1 if trial.faults else 0


if __name__ == "__main__":
    sys.exit(main())
