"""Find the nodes behind an error in few trials, by halving the run that errs most for the work that it does.

The errors of separate nodes add roughly in quadrature, so trials of runs on their own tell when the rest
will pass. The caller checks that, and asks again if it does not.
"""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from kiln.compiler.frontend.graph.model import Node

MOST_TRIALS = 32  # Enough for three lone culprits among sixty nodes. After that, whole runs go back.

_HEADROOM = 0.9
_HARMLESS = 0.25  # A half with less than this share of the error leaves nearly all to the other.


@dataclass(frozen=True)
class Suspects:
    nodes: tuple[Node, ...]
    excess: float  # the error with only these nodes narrow, as a multiple of what is allowed


@dataclass
class Halving:
    seconds: float  # for all trials
    work: Callable[[Node], int] = lambda node: 1  # what a node gains by being narrow follows this
    runs: list[Suspects] = field(default_factory=list)
    trials: int = 0

    def culprits(
        self, nodes: Sequence[Node], excess: float, measure: Callable[[Sequence[Node]], float]
    ) -> list[Suspects]:
        """At least one run of `nodes`, which together gave `excess`."""
        self._track(nodes, excess)
        goal = _HEADROOM * min(1.0, self._total() / excess if 0 < excess < math.inf else 1.0)
        found: list[Suspects] = []
        while self.runs and (not found or self._total() > goal):
            worst = max(self.runs, key=lambda run: (self._price(run), len(run.nodes)))
            self.runs.remove(worst)
            if len(worst.nodes) == 1 or self.trials >= MOST_TRIALS or self.seconds <= 0:
                found.append(worst)
            else:
                self.runs += self._halves(worst, measure)
        # A later find may have made room again for an earlier one.
        for run in sorted(found, key=self._price):
            if len(found) > 1 and math.hypot(self._total(), run.excess) <= goal:
                found.remove(run)
                self.runs.append(run)
        return found

    def _price(self, run: Suspects) -> float:
        return run.excess * run.excess / max(sum(map(self.work, run.nodes)), 1)

    def _track(self, nodes: Sequence[Node], excess: float) -> None:
        """Keep what earlier rounds measured of these nodes."""
        live = set(nodes)
        runs = [Suspects(tuple(filter(live.__contains__, run.nodes)), run.excess) for run in self.runs]
        known = {node for run in runs for node in run.nodes}
        runs.append(Suspects(tuple(node for node in nodes if node not in known), excess))
        self.runs = [run for run in runs if run.nodes]

    def _total(self) -> float:
        return math.hypot(*(run.excess for run in self.runs))

    def _halves(self, run: Suspects, measure: Callable[[Sequence[Node]], float]) -> list[Suspects]:
        def trial(nodes: tuple[Node, ...]) -> Suspects:
            started = time.monotonic()
            excess = measure(nodes)
            self.trials, self.seconds = self.trials + 1, self.seconds - (time.monotonic() - started)
            return Suspects(nodes, excess)

        middle = (len(run.nodes) + 1) // 2
        first, rest = trial(run.nodes[:middle]), run.nodes[middle:]
        is_obvious = len(rest) > 1 and first.excess < _HARMLESS * run.excess
        return [first, Suspects(rest, run.excess) if is_obvious else trial(rest)]
