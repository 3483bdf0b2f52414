"""The measured search behind `tune_seconds`.

On a CPU, each round makes one change to every matmul and convolution at once, and times their kernels inside
the whole model, where caches are as cold as in use. One build therefore tries a candidate for every site.
On a GPU, `gpu_trials.py` times each site's candidates apart, and only the winners are built into the model.
"""

import hashlib
import logging
import shutil
import time
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from pydantic import TypeAdapter

from kiln.compiler.fusion.tuning import Variant
from kiln.compiler.measure.kernel_times import step_seconds
from kiln.compiler.search import gpu_trials
from kiln.compiler.search.building import ArtifactBuilder, Built
from kiln.compiler.search.evaluation import Result
from kiln.compiler.support import cache
from kiln.compiler.support.disposable import Failure, attempt
from kiln.spec.options import GPU_TUNE_SECONDS
from kiln.target import gpu_for, processor_name

log = logging.getLogger("kiln")

# The likeliest gains first, since the budget may end the search at any round.
CHANGES: tuple[Mapping[str, Any], ...] = (
    {"tile": 1},
    {"run_scale": 0.5},
    {"algorithm": 1},
    {"block_scale": 0.5},
    {"task_scale": 0.5},
    {"run_scale": 3.0},
    {"block_scale": 3.0},
    {"task_scale": 2.0},
    {"tile": 2},
    {"run_scale": 0.25},
    {"algorithm": 2},
)
# On a GPU, `run_scale` steers split-K and `block_scale` the depth of the pipeline.
GPU_CANDIDATES = (
    Variant(),
    Variant(tile=1),
    Variant(run_scale=0.5),
    Variant(run_scale=2.0),
    Variant(tile=2),
    Variant(block_scale=1.5),
    Variant(tile=3),
    Variant(block_scale=0.5),
    Variant(run_scale=0.25),
    Variant(run_scale=4.0),
    Variant(tile=1, run_scale=0.5),
    Variant(tile=1, run_scale=2.0),
)
FEW_GPU_CANDIDATES = 6  # are all that a budget up to the default tries
LEAST_GAIN_AT_A_SITE, LEAST_GAIN_IN_ALL = 1.02, 1.005
_SECONDS_FOR_A_TRIAL = 1.5


@dataclass(frozen=True)
class Tuned:
    variant: Variant
    rounds: int  # how many of its target's changes or candidates it has been through


TunedSites = dict[str, Tuned]
_RESULTS = TypeAdapter(TunedSites)


def recall(builder: ArtifactBuilder) -> TunedSites:
    """What searches on this kind of processor or GPU have found, by site. The longest search counts."""
    files = sorted(cache.entries_dir().glob(f"{_prefix(builder)}*.json"))
    whole = (file for file in files if cache.is_cached(file.name))
    found = [item for file in whole for item in _RESULTS.validate_json(file.read_bytes()).items()]
    return dict(sorted(found, key=lambda item: item[1].rounds))


def remember(builder: ArtifactBuilder, results: TunedSites) -> None:
    text = _RESULTS.dump_json(results)
    name = f"{_prefix(builder)}{hashlib.sha256(text).hexdigest()[:16]}.json"
    cache.cached_file(name, lambda path: path.write_bytes(text))


def _prefix(builder: ArtifactBuilder) -> str:
    gpu = gpu_for(builder.target)
    device = gpu.name if gpu else processor_name()
    host = f"{device} {builder.target} {builder.threads} {sorted(builder.options.disable_passes)}"
    return f"tuned_{hashlib.sha256(host.encode()).hexdigest()[:16]}_"


def variants_of(results: TunedSites) -> dict[str, Variant]:
    return {site: result.variant for site, result in results.items()}


def budget(builder: ArtifactBuilder) -> float:
    """In seconds. By default only a GPU's schedules are measured, and never so that a job runs late."""
    options = builder.options
    if options.tune_seconds is not None:
        return options.tune_seconds
    is_default = builder.target.device.has_tensor_cores and options.verify
    return min(GPU_TUNE_SECONDS, options.timeout_seconds / 10) if is_default else 0


def tune(start: Result) -> Result:
    """A faster build that passes the same checks, or else the one that was given."""
    builder = start.builder
    if builder.target.device.has_tensor_cores:
        built, found = _gpu_search(start, recall(builder))
    else:
        built, found = _Search(start, deadline=time.monotonic() + budget(builder)).run(recall(builder))
    result = replace(start, built=built)
    if built is not start.built and builder.options.verify:
        result = result.checked()
        if result.has_fault:
            log.warning("The tuned kernels failed their check, so the untuned ones stay")
            return start
    if found:
        remember(builder, found)
    builder = replace(builder, variants={**builder.variants, **variants_of(found)})
    return replace(result, builder=builder)


def _gpu_search(start: Result, known: TunedSites) -> tuple[Built, TunedSites]:
    """As `_Search.run`."""
    builder, seconds = start.builder, budget(start.builder)
    candidates = GPU_CANDIDATES if seconds > GPU_TUNE_SECONDS else GPU_CANDIDATES[:FEW_GPU_CANDIDATES]
    partitions = zip(start.plan.groups, start.built.kernels, strict=True)
    kernels = (kernel for group, own in partitions if not builder.lost_passes(group) for kernel in own)
    sites = {kernel.site for kernel in kernels if kernel.site and not kernel.is_idle}
    sites -= {site for site, result in known.items() if result.rounds >= len(candidates)}
    unchanged: TunedSites = {}
    winners: TunedSites = {}
    for measured in gpu_trials.measure(start, sites, candidates, seconds) if sites else ():
        for site in measured.sites:
            unchanged[site] = Tuned(builder.variants.get(site, Variant()), measured.tried)
        times = list(measured.seconds.values())
        if times and times[0] > LEAST_GAIN_AT_A_SITE * min(times):
            best = min(measured.seconds, key=measured.seconds.__getitem__)
            winners |= dict.fromkeys(measured.sites, Tuned(best, measured.tried))
    if not winners:
        return start.built, unchanged
    built = replace(builder, variants={**builder.variants, **variants_of(winners)}).artifact(start.plan)
    if isinstance(built, Failure) or (gain := _gain_in_all(start, built)) is None:
        log.warning("The tuned kernels did not build or run, so the untuned ones stay")
        return start.built, {}
    log.info("With the schedules that measured best, the model runs at %.3fx its speed", gain)
    return (built, unchanged | winners) if gain >= 1 else (start.built, unchanged)


def _gain_in_all(start: Result, built: Built) -> float | None:
    """Among the others, and overlapping them, a kernel may be slower than it was alone."""
    stopwatch, reference = start.builder.stopwatch, start.checker.reference
    case = reference.answers[0].case

    def race() -> float:
        before, after = (
            start.checker.artifact_runner(b.directory).bound(case.feeds) for b in (start.built, built)
        )
        for run in (before, after):
            run()  # The race leaves out one more call, which builds the graph.
        return stopwatch.race(before, after, case, _SECONDS_FOR_A_TRIAL).speedup

    with stopwatch.alone():
        gain = attempt(race, reference.timeout)
    return None if isinstance(gain, Failure) else gain


@dataclass(frozen=True)
class _Trial:
    """A candidate's build, and the nanoseconds by site of the starting build and of it."""

    built: Built
    before: Counter[str]
    after: Counter[str]


@dataclass(frozen=True)
class _Search:
    start: Result  # what every candidate is timed beside
    deadline: float

    def run(self, known: TunedSites) -> tuple[Built, TunedSites]:
        """The build to go on with, which is `start`'s unless another measured faster, and what is new."""
        built = self.start.built
        sites = {kernel.site for kernels in built.kernels for kernel in kernels} - {""}
        initial = {site: known.get(site, Tuned(Variant(), 0)) for site in sorted(sites)}
        best, gains = variants_of(initial), dict.fromkeys(sites, 1.0)
        first = rounds = min((result.rounds for result in initial.values()), default=len(CHANGES))
        longest = 0.0
        # There must be time for a round, and then for the trial of the winners together.
        while rounds < len(CHANGES) and (began := time.monotonic()) + 2 * longest < self.deadline:
            candidates = {site: replace(variant, **CHANGES[rounds]) for site, variant in best.items()}
            if (trial := self._trial(candidates)) is None:
                break
            shutil.rmtree(trial.built.directory)
            for site in sites:
                gain = trial.before[site] / max(trial.after[site], 1e-9)
                if gain > gains[site] * LEAST_GAIN_AT_A_SITE:
                    best[site], gains[site] = candidates[site], gain
            rounds, longest = rounds + 1, max(longest, time.monotonic() - began)
        if best != variants_of(initial):
            if (trial := self._trial(best)) is None:
                return built, {}
            gain = trial.before.total() / trial.after.total()
            log.info("After %d rounds of tuning, the kernels run at %.3fx their speed", rounds, gain)
            built, best = (trial.built, best) if gain >= LEAST_GAIN_IN_ALL else (built, variants_of(initial))
        results = {site: Tuned(best[site], max(rounds, initial[site].rounds)) for site in initial}
        return built, results if rounds > first else {}

    def _trial(self, variants: Mapping[str, Variant]) -> _Trial | None:
        """None if it failed or the time ran out."""
        start = self.start
        builder = replace(start.builder, variants=variants, deadline=self.deadline)
        if isinstance(built := builder.artifact(start.plan), Failure):
            return None
        folders = start.built.directory, built.directory
        feeds = start.checker.reference.unpadded_feeds
        with builder.stopwatch.alone():
            left = self.deadline - time.monotonic()
            budget = min(_SECONDS_FOR_A_TRIAL, left / 4)
            times = attempt(lambda: step_seconds(folders, feeds, builder.threads, budget), max(left, 0.0))
        if isinstance(times, Failure):
            return None
        return _Trial(built, _by_site(start.built, times[0]), _by_site(built, times[1]))


def _by_site(built: Built, times: Mapping[int, list[float]]) -> Counter[str]:
    total: Counter[str] = Counter()
    for number, kernels in enumerate(built.kernels):
        for kernel, seconds in zip(kernels, times[number][: len(kernels)], strict=True):
            total[kernel.site] += round(seconds * 1e9)
    return total
