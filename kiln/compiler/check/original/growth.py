"""Where a graph hides its cost, grow each generated case from a small one for as long as it stays cheap.

The original runs on one thread, in a process of its own for each size, with caps on time and memory.
"""

import math
import resource
import signal
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeAlias

from kiln.compiler.check.cases.inputs import HARD_LABELS, InputGenerator
from kiln.compiler.check.cases.padding import PADDED
from kiln.compiler.check.cases.recipes import Recipe
from kiln.compiler.check.cases.sizes import awkward_sizes
from kiln.compiler.check.original.runner import Runner
from kiln.compiler.frontend.analysis.decoders import find_decoder
from kiln.compiler.frontend.analysis.sizes import consistent
from kiln.compiler.frontend.graph.model import Graph, Sizes
from kiln.compiler.frontend.partition.work import has_known_work
from kiln.compiler.support.disposable import Failure, attempt


@dataclass(frozen=True)
class Budget:
    """For one run of the original. A compile runs each case a dozen times, and holds its tensors."""

    seconds: float  # of one processor, so that a busy host chooses the sizes that an idle one does
    bytes: int


FULL_BUDGET = Budget(1.0, 256 << 20)  # for the usual and the largest shape
SMALL_BUDGET = Budget(0.25, 128 << 20)

_FIRST_SIZE = 4
_CAP = 4  # times the budget, at which a run is stopped
_GROWING_SECONDS = 600.0

# The share of its budget that a run took; None if the original rejects the inputs.
Meter: TypeAlias = Callable[[Sizes], float | None]


def hides_cost(graph: Graph) -> bool:
    """Whether the input sizes alone cannot tell, as with a subgraph or a size that depends on data."""
    has_inner_sizes = any(source.value.producer for source in graph.symbols.values())
    return has_inner_sizes or not all(map(has_known_work, graph.nodes))


def affordable_recipes(graph: Graph, model: Path, recipes: Mapping[str, Recipe]) -> Mapping[str, Recipe]:
    """The recipes, at smaller sizes where need be. Only a size that Kiln guessed goes below its usual one."""
    if "usual" not in recipes or not recipes["usual"].choices[0] or not hides_cost(graph):
        return recipes
    if (decoder := find_decoder(graph)) and decoder.layout != "growing":
        return recipes  # Its lengths cannot grow apart, and were chosen by the cost of its products.
    fitted = attempt(lambda: _Grower(graph, model).fit(recipes), _GROWING_SECONDS)
    return recipes if isinstance(fitted, Failure) else fitted  # The reference run will say what is wrong.


class _Grower:
    def __init__(self, graph: Graph, model: Path) -> None:
        self._graph = graph
        self._generator = InputGenerator(graph)
        self._runner = Runner(model, threads=1, pinned=graph.constants)
        self._runner.session  # noqa: B018  Loaded once, for every fork.

    def fit(self, recipes: Mapping[str, Recipe]) -> dict[str, Recipe]:
        guessed = recipes["usual"].choices[0]
        least = {symbol: max(symbol.low, min(size, _FIRST_SIZE)) for symbol, size in guessed.items()}
        hinted = {symbol: size for symbol, size in guessed.items() if symbol not in self._graph.free}
        fitted = {"usual": self._grown(recipes["usual"], _ladder(least | hinted, guessed), FULL_BUDGET)}
        usual = fitted["usual"].choices[0]
        for label, recipe in recipes.items():
            if label in ("usual", "smallest", "empty"):
                fitted.setdefault(label, recipe)
            elif label == PADDED:
                fitted[label] = fitted["usual"]
            elif label == "largest":
                grown = self._grown(recipe, _ladder(usual, recipe.choices[0]), FULL_BUDGET)
                if larger := [sizes for sizes in grown.choices if sizes != usual]:
                    fitted[label] = replace(recipe, choices=larger)
            else:
                grown = self._grown(recipe, self._modest_ladder(label, recipe, least), SMALL_BUDGET)
                last_resort = [usual] if label in HARD_LABELS else []
                fitted[label] = replace(recipe, choices=[*grown.choices, *last_resort])
        return fitted

    def _modest_ladder(self, label: str, recipe: Recipe, least: Sizes) -> list[Sizes]:
        wished = recipe.choices[0]
        if label != "awkward" and label not in HARD_LABELS:
            return _ladder(least, wished)
        lower = [awkward_sizes(sizes) for sizes in _ladder(least, wished)[:-1]]
        return [*({s: min(size, wished[s]) for s, size in sizes.items()} for sizes in lower), wished]

    def _grown(self, recipe: Recipe, ladder: list[Sizes], budget: Budget) -> Recipe:
        ladder = [consistent(self._graph, sizes) for sizes in ladder]
        if len(ladder) == 1:
            return replace(recipe, choices=ladder)
        return replace(recipe, choices=_climb(ladder, lambda sizes: self._share(recipe, sizes, budget)))

    def _share(self, recipe: Recipe, sizes: Sizes, budget: Budget) -> float | None:
        def measure() -> float | None:
            held = resource.getrusage(resource.RUSAGE_SELF)
            _cap(budget)
            for style in recipe.styles:
                try:
                    self._runner.run(self._generator.feeds(sizes, style, recipe.seed))
                except MemoryError:
                    return math.inf
                except Exception:  # ORT's errors share no narrower base.
                    continue
                used = resource.getrusage(resource.RUSAGE_SELF)
                grown = 1024 * (used.ru_maxrss - held.ru_maxrss)
                return max((used.ru_utime - held.ru_utime) / budget.seconds, grown / budget.bytes)
            return None

        share = attempt(measure, _GROWING_SECONDS)
        return math.inf if isinstance(share, Failure) else share


def _ladder(start: Sizes, end: Sizes) -> list[Sizes]:
    """From `start`, every size doubles until it is that in `end`."""

    def rungs() -> Iterator[Sizes]:
        sizes = {symbol: min(start[symbol], size) for symbol, size in end.items()}
        while sizes != end:
            yield sizes
            sizes = {symbol: min(max(2 * sizes[symbol], 1), size) for symbol, size in end.items()}
        yield end

    return list(rungs())


def _climb(ladder: list[Sizes], meter: Meter) -> list[Sizes]:
    """The sizes to try in turn: the last rung within the budget, or else the first."""
    accepted: list[Sizes] = []
    rung, last = 0, len(ladder) - 1
    while (share := meter(ladder[rung])) is None or share <= 1:
        if share is not None:
            accepted = [ladder[rung]]
        if rung == last:
            return accepted if share is not None else [ladder[last], *accepted]
        if share is not None and share > 0.6:  # The next rung would about double it.
            break
        rung = min(rung + (2 if share is not None and share < 1 / 16 else 1), last)
    return accepted or ladder[:1]


def _cap(budget: Budget) -> None:
    """End this process, or fail its allocations, once it is far beyond the budget."""
    signal.signal(signal.SIGVTALRM, signal.SIG_DFL)
    signal.setitimer(signal.ITIMER_VIRTUAL, _CAP * budget.seconds)
    mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    soft, hard = resource.getrlimit(resource.RLIMIT_AS)
    limit = mapped + _CAP * budget.bytes
    resource.setrlimit(
        resource.RLIMIT_AS, (limit if soft == resource.RLIM_INFINITY else min(limit, soft), hard)
    )
