"""The cases to check on: the caller's samples, and generated inputs at profiles or at sizes of our own."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from kiln.base.errors import InvalidOptionsError, LimitExceededError, did_you_mean, quote
from kiln.compiler.check.case_sizes import Sizes, consistent, generated_sizes, input_symbols
from kiln.compiler.check.decoder_sizes import PHASES, decoder_sizes, related
from kiln.compiler.check.decoders import InPlace, find_decoder
from kiln.compiler.check.inputs import HARD_STYLES, STYLES, Feeds, InputGenerator, Style, required_inputs
from kiln.compiler.frontend.graph.model import Graph
from kiln.compiler.frontend.partition.work import shape_at
from kiln.compiler.ir import dims
from kiln.spec.options import Options
from kiln.spec.report import ReportWarning

MAX_GENERATED_ELEMENTS = 1 << 29


@dataclass(frozen=True)
class Case:
    label: str
    dimensions: dict[str, int]
    feeds: Feeds
    is_sample: bool = False
    is_timed: bool = True

    @property
    def is_hard(self) -> bool:
        """Such a case can show a fault, but the original need not accept it or be stable on it."""
        return self.label in HARD_STYLES


@dataclass(frozen=True)
class Recipe:
    """How to generate a case. Sizes and styles are tried in turn, until the original accepts some."""

    choices: Sequence[Sizes]
    styles: Sequence[Style]
    seed: int


def by_name(sizes: Sizes) -> dict[str, int]:
    return {symbol.name: size for symbol, size in sizes.items()}


def with_usual_sizes(graph: Graph, options: Options, samples: Sequence[Case]) -> Graph:
    """The usual shape is the first profile's, or else the median sample's, or else what the hints say."""
    profiles = [_profile_sizes(graph, profile) for profile in options.profiles]
    if not profiles and not samples:
        return graph
    usual = {**graph.usual, **(profiles[0] if profiles else _profile_sizes(graph, samples[0].dimensions))}
    free = {symbol.name: usual[symbol] for symbol in input_symbols(graph) if symbol in graph.free}
    message = (
        "Dimensions without a hint stay free. The usual sizes for checking and timing are those of "
        f"{'the first profile' if profiles else samples[0].label}: {quote(free, 400)}."
    )
    warnings = tuple(
        ReportWarning(code=warning.code, message=message) if warning.code == "free_dimension" else warning
        for warning in graph.warnings
    )
    return replace(graph, usual=usual, warnings=warnings)


def recipes(graph: Graph, options: Options, samples: Sequence[Case]) -> dict[str, Recipe]:
    """For each generated check's label, how to make its inputs. The usual shape comes first."""
    if options.profiles:
        plans = {
            f"profile {n}": [_profile_sizes(graph, sizes)] for n, sizes in enumerate(options.profiles, 1)
        }
    else:
        plans = generated_sizes(graph, [sample.dimensions for sample in samples])
        if decoder := find_decoder(graph):
            plans = decoder_sizes(graph, decoder, plans, has_samples=bool(samples))
    distinct: dict[str, list[Sizes]] = {}
    for label, choices in plans.items():
        if all(choices[0] != earlier[0] for earlier in distinct.values()):
            distinct[label] = choices
    made = {label: Recipe(distinct[label], STYLES, seed) for seed, label in enumerate(distinct)}
    # The awkward shape is the cheapest that has several rows.
    modest = [*distinct.get("awkward", ()), *next(iter(distinct.values()))]
    return made | {str(style): Recipe(modest, [style], 0) for style in HARD_STYLES}


def candidates(
    graph: Graph, recipes: Mapping[str, Recipe], samples: Sequence[Case]
) -> dict[str, Iterator[Case]]:
    """For each check's label, the inputs to try in turn. The first check is at the usual shape."""
    generator, decoder = InputGenerator(graph), find_decoder(graph)

    def generated(label: str, recipe: Recipe) -> Iterator[Case]:
        for sizes in recipe.choices:
            _check_size(graph, sizes)
            is_timed = _is_worth_timing(graph, label, sizes, samples)
            if decoder and (label in PHASES or label in ("smallest", "largest")):
                is_timed = label in PHASES or (is_timed and decoder.layout == "growing")
            for style in recipe.styles:
                feeds = generator.feeds(sizes, style, recipe.seed)
                if decoder and decoder.layout != "growing" and label == "decode":
                    fits = decoder.longest(sizes) <= dims.evaluate(decoder.rooms[0], sizes)
                    feeds = InPlace(feeds, decoder.caches) if fits else feeds
                yield Case(label, by_name(sizes), feeds, is_timed=is_timed)

    made = {label: generated(label, recipe) for label, recipe in recipes.items()}
    hard = {label: made.pop(label) for label in HARD_STYLES if label in made}
    given = {sample.label: iter([sample]) for sample in samples}
    return (given | made if "usual" in made else made | given) | hard


def _is_worth_timing(graph: Graph, label: str, sizes: Sizes, samples: Sequence[Case]) -> bool:
    """Not at a batch that nobody asked for, nor at free sizes far from those of the samples."""
    if label in ("awkward", "empty", *HARD_STYLES):
        return False
    if label.startswith("profile"):
        return True
    for symbol in graph.free.intersection(sizes):
        seen = [sample.dimensions.get(symbol.name, graph.usual[symbol]) for sample in samples]
        if sizes[symbol] > 1 == max(seen, default=graph.usual[symbol]):
            return False
        if 2 * sizes[symbol] < min(seen, default=0) and label not in ("prefill", "decode"):
            return False
    return True


def _check_size(graph: Graph, sizes: Sizes) -> None:
    elements = sum(math.prod(shape_at(value, {**graph.usual, **sizes})) for value in required_inputs(graph))
    if elements > MAX_GENERATED_ELEMENTS:
        raise LimitExceededError(f"inputs of {elements:,} elements are too large to generate")


def _profile_sizes(graph: Graph, profile: Mapping[str, int]) -> Sizes:
    symbols = {symbol.name: symbol for symbol in input_symbols(graph)}
    # A profile may repeat a size that a hint has fixed, though that is no longer a dimension.
    profile = {name: size for name, size in profile.items() if graph.fixed.get(name) != size}
    for name, size in profile.items():
        if name in graph.fixed:
            raise InvalidOptionsError(
                f"A profile sets {quote(name)} to {size}, but the shape hints fix it at {graph.fixed[name]}. "
                "Change the profile, or hint a range."
            )
        if name not in symbols:
            raise InvalidOptionsError(
                f"A profile names {quote(name)}, which is not a dimension that can vary."
                f"{did_you_mean(name, symbols)} Those are: {quote(list(symbols), 400)}."
            )
        if not (symbol := symbols[name]).allows(size):
            raise InvalidOptionsError(
                f"A profile sets {quote(name)} to {size}, outside {symbol.low}..{symbol.high}"
                f"{symbol.steps_text}. Change the profile, or widen the shape hints."
            )
    sizes = {symbol: profile.get(name, graph.usual[symbol]) for name, symbol in symbols.items()}
    pinned, decoder = [symbols[name] for name in profile], find_decoder(graph)
    return related(graph, decoder, sizes, pinned) if decoder else consistent(graph, sizes, pinned)
