"""The geometric means of the races, beside their targets."""

import statistics
from collections.abc import Iterator, Mapping

from benchmarks.gpu.bundle import Variant

COMPILED, RESIDENT = "torch.compile", "torch.compile, resident"
# By batch, against torch.compile in fp16 on an H100.
TARGETS, LEAST_OF_A_MODEL = {1: 1.5, 32: 1.25}, 1.0


def mean_rows(ratios: Mapping[tuple[str, Variant], float]) -> Iterator[dict[str, str]]:
    """`ratios` has the speed-up of each artifact over each rival."""
    races: dict[tuple[str, str, int], dict[str, float]] = {}
    for (rival, variant), ratio in ratios.items():
        races.setdefault((rival, variant.precision, variant.batch), {})[variant.model] = ratio
    for (rival, precision, batch), by_model in sorted(races.items()):
        mean, worst = statistics.geometric_mean(by_model.values()), min(by_model, key=by_model.__getitem__)
        verdict = ""
        if rival in (COMPILED, RESIDENT) and (target := TARGETS.get(batch)):
            is_met = mean >= target and by_model[worst] >= LEAST_OF_A_MODEL
            verdict = f"{target:.2f}x, none under {LEAST_OF_A_MODEL:.2f}x: {'met' if is_met else 'missed'}"
        yield {
            "rival": rival,
            "precision": precision,
            "batch": str(batch),
            "models": str(len(by_model)),
            "geometric mean": f"{mean:.2f}x",
            "lowest": f"{by_model[worst]:.2f}x ({worst})",
            "target on an H100": verdict,
        }
